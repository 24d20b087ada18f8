"""Compiling CPU kernels, and keeping the machine code between runs."""

import hashlib
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache

from lapis_snn.common.version import VERSION
from lapis_snn.ops.threads import parallel_for

__all__ = ["allocating_step", "kernel", "lean_kernel", "parallel_for", "step"]

# Numba's stubs leave out the options and attributes that this module uses.
_njit: Any = numba.njit
_STEP_OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    """Compile ``function`` on first use, without the GIL, and cache the machine code.

    The cache lies beside the source, or else in the user's cache folder. Where neither can be
    written, each process compiles for itself.
    """
    compiled = _njit(function, nogil=True, error_model="numpy", **options)
    with suppress(RuntimeError, OSError):
        compiled._cache = _KernelCache(function)
    return compiled


def lean_kernel(function: Callable[..., Any]) -> Any:
    """A `kernel` that cannot allocate, so that its slices need no reference counts."""
    return kernel(function, _nrt=False)


def step(function: Callable[..., Any]) -> Any:
    """Compile a part of a kernel. It cannot allocate, so its slices need no reference counts."""
    return _njit(function, _nrt=False, **_STEP_OPTIONS)


def allocating_step(function: Callable[..., Any]) -> Any:
    """Compile a part of a kernel that makes arrays."""
    return _njit(function, **_STEP_OPTIONS)


class _KernelCache(FunctionCache):
    """Numba's cache, but stale when an imported step changes too, and never a cause of failure."""

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        sources = _source_digest(self._py_func.__module__)
        return super()._index_key(signature, codegen), VERSION, sources

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:  # Unpickling a damaged file can raise anything.
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):
            super().save_overload(signature, compiled)


@cache
def _source_digest(module: str) -> str:
    """A hash of ``module`` and of every module of this package that it takes a function from."""
    sources = [module]
    for source in sources:
        for value in list(vars(sys.modules[source]).values()):
            origin = getattr(value, "__module__", None) or ""
            if origin.startswith("lapis_snn.") and origin not in sources:
                sources.append(origin)
    files = (Path(str(sys.modules[source].__file__)) for source in sorted(sources))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
