"""Great Expectations suites for data, activations and directions. Results are cached like any stage."""
