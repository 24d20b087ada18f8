"""Token reduction in our own networks: one pass from a list of layers to another."""
