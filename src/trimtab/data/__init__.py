"""Read users' files into tables, and split them by group."""
