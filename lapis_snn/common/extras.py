"""Imports of optional libraries."""

import importlib
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Import ``module``, or raise an ImportError that says how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"this needs {error.name}, which is not installed; run "
            f'pip install "lapis-snn[{extra}]", or pip install ".[{extra}]" in a clone'
        ) from error
