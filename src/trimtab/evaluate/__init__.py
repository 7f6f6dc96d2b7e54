"""What several kinds of study use to evaluate a result."""
