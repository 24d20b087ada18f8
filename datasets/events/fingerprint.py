"""A digest of a dataset that changes when its files, its settings or its transforms do."""

import dis
import hashlib
import io
import os
import pickle
import sys
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor

from lapis_snn.common.version import VERSION


def fingerprint(dataset: object) -> str:
    """Digest everything that ``dataset`` holds. It is the same in every process."""
    try:
        return _digest((VERSION, dataset), ())
    except (pickle.PicklingError, TypeError, ValueError, RecursionError) as error:
        raise ValueError(
            f"cannot tell this dataset from others, as a part of it cannot be inspected ({error}); "
            "keep open files and similar objects out of the dataset and its transforms"
        ) from error


def _digest(value: object, enclosing: tuple[object, ...]) -> str:
    describer = _Describer(description := io.BytesIO(), protocol=4)
    describer.enclosing = enclosing
    # Without the memo, equal objects are written alike whether or not they are the same object.
    describer.fast = True
    describer.dump(value)
    return hashlib.sha256(description.getbuffer()).hexdigest()[:32]


class _Describer(pickle.Pickler):
    """Pickle walks the objects; this replaces those that it would write by name alone."""

    enclosing: tuple[object, ...]

    def persistent_id(self, value: Any) -> object:
        if isinstance(value, os.PathLike) or (isinstance(value, str) and os.sep in value):
            return _file_state(Path(value))
        if isinstance(value, FunctionType | type):
            return self._definition(value)
        if isinstance(value, CodeType):
            return self._nested((value.co_code, value.co_consts, value.co_names))
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, set | frozenset):
            return sorted(map(self._nested, value))
        if isinstance(value, Tensor):
            return self._nested((str(value.dtype), np.array(value.detach().cpu().double().numpy())))
        return None

    def _nested(self, value: object) -> str:
        return _digest(value, self.enclosing)

    def _definition(self, value: FunctionType | type) -> object:
        """A library's code goes by its version, and the user's own by what it says."""
        name = f"{value.__module__}.{value.__qualname__}"
        if any(value is outer for outer in self.enclosing):
            return name
        version = _library_version(str(value.__module__).partition(".")[0])
        parts: list[object] = [name, version]
        if isinstance(value, FunctionType):
            parts += [cell.cell_contents for cell in value.__closure__ or ()]
            if version is None:
                used = {n: value.__globals__.get(n) for n in _global_names(value.__code__)}
                parts += [value.__code__, value.__defaults__, value.__kwdefaults__, used]
        elif version is None:
            members = {n: _unwrapped(member) for n, member in vars(value).items()}
            parts += [value.__bases__, {n: m for n, m in members.items() if _matters(n)}]
        return _digest(parts, (*self.enclosing, value))


def _file_state(path: Path) -> object:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    # A folder's time changes with any file beside the data, the cache included.
    stamp = () if path.is_dir() else (status.st_size, status.st_mtime_ns)
    return [os.fsencode(path.absolute()), *stamp]


@cache
def _library_version(package: str) -> str | None:
    """None for code that the user may be editing."""
    module = sys.modules.get(package)
    installed = {"site-packages", "dist-packages"} & {
        *Path(getattr(module, "__file__", None) or "").parts
    }
    if package != "__main__" and (installed or package in {"lapis_snn", *sys.stdlib_module_names}):
        return str(getattr(module, "__version__", ""))
    return None


def _global_names(code: CodeType) -> list[str]:
    inner = [name for c in code.co_consts if isinstance(c, CodeType) for name in _global_names(c)]
    return [*inner, *(i.argval for i in dis.get_instructions(code) if i.opname == "LOAD_GLOBAL")]


def _unwrapped(member: object) -> object:
    return getattr(member, "__func__", None) or getattr(member, "fget", member)


def _matters(name: str) -> bool:
    return name in ("__call__", "__getitem__") or not name.startswith(("__", "_abc"))
