"""Recognising, running and probing a network of any host library, without importing one."""
