"""Importing Lava, which lives on Python 3.10 and has its own ideas about multiprocessing."""

import multiprocessing
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from lapis_snn.common.extras import require


def require_lava(module: str) -> ModuleType:
    """Import a module of Lava, or raise an ImportError that says how to get it."""
    try:
        # On import the runtime sets the start method, which fails once a DataLoader worker has run.
        with start_method(None):
            require("lava.magma.runtime.runtime", "lava")
        return require(module, "lava")
    except ImportError as error:
        if sys.version_info[:2] == (3, 10):
            raise
        raise ImportError(
            "this needs lava-dl, which installs on Python 3.10 only, and this is Python "
            f"{sys.version_info.major}.{sys.version_info.minor}. Give it its own environment:\n"
            "  python3.10 -m venv lava-env\n"
            '  lava-env/bin/pip install "lapis-snn[lava]"    # or ".[lava]" in a clone'
        ) from error


@contextmanager
def start_method(method: str | None) -> Iterator[None]:
    """Set multiprocessing's start method, and afterwards restore any that had been chosen."""
    chosen = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(method, force=True)
    try:
        yield
    finally:
        if chosen is not None:
            multiprocessing.set_start_method(chosen, force=True)
