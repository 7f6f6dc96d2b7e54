"""Train a backdoor into a model, and put ways of detecting it to the test."""
