"""A model's files, tokens and modules, and edits to it. Nothing here changes a model that it is given."""
