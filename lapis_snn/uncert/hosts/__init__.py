"""Token reduction in a host's model, by hooks on its blocks."""
