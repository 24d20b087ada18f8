"""First-spike attention, one-spike conversion, token pruning and Laplace-kernel layers."""

from lapis_snn import converters, energy, faults, functional, models, nn, uncert
from lapis_snn.common.version import VERSION as __version__
from lapis_snn.storage import load, save
from lapis_snn.uncert import apply_uncert

__all__ = [
    "__version__",
    "apply_uncert",
    "converters",
    "energy",
    "faults",
    "functional",
    "load",
    "models",
    "nn",
    "save",
    "uncert",
]
