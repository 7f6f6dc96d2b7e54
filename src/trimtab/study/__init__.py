"""A study: the one YAML file that says what to find, how to choose, and what to measure."""
