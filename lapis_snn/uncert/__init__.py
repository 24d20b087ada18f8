"""Pruning and merging the tokens of a trained transformer, and measuring what that does."""

from lapis_snn.nn.uncert.scores import TokenScore
from lapis_snn.nn.uncert.tokens import Tokens
from lapis_snn.uncert.apply import apply_uncert
from lapis_snn.uncert.fitting import fit_heads
from lapis_snn.uncert.handle import Handle, find_handle
from lapis_snn.uncert.plot import plot_kept
from lapis_snn.uncert.run_search import Choice, search
from lapis_snn.uncert.run_sweep import sweep
from lapis_snn.uncert.sweep_table import Sweep

__all__ = [
    "Choice",
    "Handle",
    "Sweep",
    "TokenScore",
    "Tokens",
    "apply_uncert",
    "find_handle",
    "fit_heads",
    "plot_kept",
    "search",
    "sweep",
]
