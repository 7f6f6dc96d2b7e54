"""Dictionary features: the features of a sparse autoencoder that go with a concept."""
