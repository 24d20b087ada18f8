"""Arrays as text that Verilog's ``$readmemh`` loads."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from lapis_snn.common.files import PathLike, as_path, check_writable, replacing

INDEX = "vectors.json"


def check_folder(folder: PathLike) -> Path:
    """Refuse a folder that could not be made, or whose files are not an earlier export's."""
    path = as_path(folder)
    if not path.exists():
        return check_writable(path)
    if not path.is_dir():
        raise ValueError(f"{path} is a file; name a folder for the hex files")
    if not (path / INDEX).exists() and any(path.glob("*.hex")):
        raise ValueError(f"{path} holds other hex files; name a new folder, or remove them")
    _earlier_files(path)
    check_writable(path / INDEX)
    return path


def write_hex_files(folder: Path, arrays: dict[str, np.ndarray], graph: dict[str, Any]) -> None:
    """One file an array, with a word a line, and an index. They replace an earlier export's."""
    folder.mkdir(exist_ok=True)
    earlier, files = _earlier_files(folder), {}
    for number, (key, values) in enumerate(arrays.items()):
        name = f"{number:04}_{re.sub(r'[^A-Za-z0-9]', '_', key)[-100:]}.hex"
        words = values.astype(values.dtype.newbyteorder(">")).tobytes().hex("\n", values.itemsize)
        with replacing(folder / name) as temporary:
            temporary.write_text(f"{words}\n", "ascii")
        files[key] = {"file": name, "type": values.dtype.name, "shape": values.shape}
    with replacing(folder / INDEX) as temporary:
        temporary.write_text(json.dumps(graph | {"arrays": files}, indent=1), "utf-8")
    for path in folder.glob("*.hex"):
        if path.name in earlier - {each["file"] for each in files.values()}:
            path.unlink()


def _earlier_files(folder: Path) -> set[Any]:
    if not (index := folder / INDEX).exists():
        return set()
    try:
        return {each["file"] for each in json.loads(index.read_text("utf-8"))["arrays"].values()}
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{index} is not from export_vectors; name another folder") from error
