"""Telling the files that lapis-snn wrote, which a command may replace, from a user's."""

import json
import zipfile
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from lapis_snn import plot
from lapis_snn.common.files import PathLike, check_writable
from lapis_snn.storage.container import FORMAT
from lapis_snn.storage.limits import LONGEST_HEADER

_START_BYTES = 2048
# Another program's PDF may embed one of our plots, with its metadata, but does not begin so.
_MATPLOTLIBS_PDF = b"%PDF-1.4\n%\xac\xdc \xab\xba\n"


def check_replaceable(path: PathLike) -> None:
    """Refuse an output that would replace the content of a file that is not ours."""
    target = check_writable(path)
    if target.exists() and target.stat().st_size and not is_ours(target):
        raise ValueError(
            f"{target} exists, and does not bear lapis-snn's mark, so it is left as it is; "
            "choose another name, or pass --force to replace it"
        )


def is_ours(path: Path) -> bool:
    """By the content alone, whatever the file's name."""
    try:
        with path.open("rb") as file:
            start = file.read(_START_BYTES)
        if start.startswith(b"\x89HDF"):
            return _is_export(path)
        if start.startswith(b"PK\x03\x04") and zipfile.is_zipfile(path):
            with np.load(path) as arrays:
                return {"format", "nodes"} <= json.loads(arrays["graph"].item()).keys()
        if start.startswith(b"<?xml"):
            return f"<dc:title>{plot.CREATOR}</dc:title>".encode() in start
        if start.startswith(_MATPLOTLIBS_PDF):
            return f"/Creator ({plot.CREATOR})".encode() in path.read_bytes()
        if start[8:9] == b"{" and (length := int.from_bytes(start[:8], "little")) <= LONGEST_HEADER:
            with path.open("rb") as file:
                return json.loads(file.read(8 + length)[8:])["__metadata__"]["format"] == FORMAT
        with Image.open(path, formats=["PNG", "JPEG", "WEBP"]) as image:
            return image.getexif().get(ExifTags.Base.Software) == plot.CREATOR
    except Exception:  # Readers raise nearly anything at a file of another kind.
        return False


def _is_export(path: Path) -> bool:
    """A network for Lava or for netx by its attributes, and a NIR graph by its nodes' names."""
    import h5py

    with h5py.File(path, "r") as file:
        return (
            any(key.startswith("lapis_snn") for key in file.attrs)
            or any(
                {"spiking", "delay_shift"} <= set(x.attrs) for x in file.get("layer", {}).values()
            )
            or "node/nodes/n0_input" in file
        )
