"""The kinds of study. Each has a folder with its spec, its stages and its section of the report."""
