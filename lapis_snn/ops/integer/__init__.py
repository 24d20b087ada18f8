"""The arithmetic of a frozen network's nodes on whole numbers. Every form gives the same values."""

import importlib
from types import ModuleType

from torch import Tensor

from lapis_snn.ops.backends import is_plain_call
from lapis_snn.ops.integer import reference

#: For fewer values, torch's own operators are as fast as a kernel, and need no compiling.
VALUES_WORTH_A_LAUNCH = 2**13


def form_for(x: Tensor) -> ModuleType:
    """``cpu`` or ``reference``, whichever serves a node whose input is ``x``."""
    if worth_a_launch(x, x.numel()):
        return importlib.import_module(f"{__package__}.cpu")
    return reference


def worth_a_launch(x: Tensor, values: int) -> bool:
    """Whether the CPU's kernels serve for so many values that come from ``x``."""
    return x.is_cpu and values >= VALUES_WORTH_A_LAUNCH and is_plain_call(x)
