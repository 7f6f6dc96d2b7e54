"""Training chosen neurons and no other weight, beside random sets of the same size."""
