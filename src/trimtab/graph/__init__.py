"""A study's assets: how a kind of study declares them, and the runner that builds them."""
