"""Token reduction in networks that are lists: results of `quantize`, integer networks and SNNs.

It is a pass from one list to another, which runs as the network's ``detour``.
"""
