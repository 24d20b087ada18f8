"""One file for each family of layers: what it matches, needs and gives, and how it is lowered."""

# Importing a module enters its rules in the tables.
from lapis_snn.converters.rules import (  # noqa: F401
    arithmetic,
    attention,
    exact,
    fire,
    linear,
    matrix_product,
    means,
    norm,
    padding,
    pointwise,
    pool,
    product,
    resample,
    shape,
    softmax,
    staircase,
    text,
    transposed,
)
from lapis_snn.converters.rules.rule import RULES, own_layers

__all__ = ["RULES", "own_layers"]
