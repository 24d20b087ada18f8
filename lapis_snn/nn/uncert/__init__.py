"""Uncert as a layer, and its parts. `lapis_snn.uncert` prunes whole models with them."""

from lapis_snn.nn.uncert import difference  # noqa: F401 (importing a score registers it)
from lapis_snn.nn.uncert.selector import UncertSelector

__all__ = ["UncertSelector"]
