"""Features that are not directions: labels that lie in order on a circle, or on a line that bends."""
