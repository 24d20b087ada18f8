"""The file itself: safetensors, with a version, a JSON description and a checksum."""

import json
import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from lapis_snn.common.files import PathLike, replacing
from lapis_snn.common.version import VERSION
from lapis_snn.storage import format_1
from lapis_snn.storage.limits import LONGEST_HEADER, Refused, parse

FORMAT = "lapis-snn"
FORMAT_VERSION = 3


def write(path: PathLike, description: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    copies = {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in tensors.items()
    }
    text = to_json(description)
    metadata = {
        "format": FORMAT,
        "format_version": str(FORMAT_VERSION),
        "library_version": VERSION,
        "description": text,
        "checksum": checksum(text, copies),
    }
    content = safetensors.torch.save(copies, metadata)
    try:
        _check_header_length(content)
        parse(text)
    except Refused as error:
        raise ValueError(f"{path} could not be opened again: it {error}") from None
    with replacing(path) as temporary:
        # Not save_file, which reports a full disk as its own error and ignores the umask.
        temporary.write_bytes(content)


def to_json(description: Mapping[str, Any]) -> str:
    def plain(value: object) -> object:
        if isinstance(value, np.generic):
            return value.item()
        raise ValueError(f"a file cannot hold the setting {value!r}; make it a plain number")

    return json.dumps(description, default=plain)


def read(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    if path.is_dir():
        raise ValueError(f"{path} is a folder; name the .safetensors file inside it")
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not an ordinary file; name a .safetensors file")
    # safetensors would call a file that it may not read missing.
    with path.open("rb") as file:
        start = file.read(9)
    if start[8:] != b"{" and (len(start) > 8 or any(start[4:])):
        raise ValueError(
            f"{path} is not a lapis-snn model: it is no safetensors file; write one with save"
        )
    try:
        _check_header_length(start)
        return _read(path)
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is cut short or damaged ({path.stat().st_size:,} bytes); copy or save it again"
        ) from error
    except Refused as error:
        raise ValueError(f"{path} {error}; copy or save it again") from None


def _read(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    with path.open("rb") as stream, safetensors.safe_open(_utf_8_name(stream), "pt") as file:
        metadata = file.metadata() or {}
        version = _check_version(path, metadata)
        try:
            # Copies, or the model would change with the file that it is mapped from.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        except (AttributeError, TypeError, RuntimeError) as error:
            raise Refused(f"holds a tensor that torch cannot make ({error})") from error
    text = metadata.get("description", "")
    if metadata.get("checksum") != checksum(text, tensors, version):
        raise Refused("is damaged: it fails its checksum")
    description = parse(text)
    if version == 1:
        format_1.check_tensors(description, tensors)
    return description, tensors


def _utf_8_name(stream: BinaryIO) -> str:
    """safetensors takes no other, but a Unix file's name may be any bytes."""
    stray_bytes = re.search("[\udc80-\udcff]", stream.name)
    return f"/dev/fd/{stream.fileno()}" if stray_bytes else stream.name


def _check_header_length(start: bytes) -> None:
    if int.from_bytes(start[:8], "little") > LONGEST_HEADER:
        raise Refused(f"has a header of more than {LONGEST_HEADER // 2**20} MiB")


def _check_version(path: Path, metadata: Mapping[str, str]) -> int:
    version = metadata.get("format_version", "")
    if metadata.get("format") != FORMAT or not re.fullmatch("[1-9][0-9]{0,8}", version):
        raise ValueError(
            f"{path} is a safetensors file of another program, not a lapis-snn model; "
            "load it with that program, and pass the model to quantize"
        )
    if int(version) > FORMAT_VERSION:
        raise ValueError(
            f"{path} has the newer format {version}, from lapis-snn "
            f"{metadata.get('library_version')}; this version reads up to {FORMAT_VERSION}, "
            "so upgrade lapis-snn"
        )
    return int(version)


def checksum(text: str, tensors: Mapping[str, Tensor], version: int = FORMAT_VERSION) -> str:
    total = zlib.crc32(text.encode())
    for name in sorted(tensors):
        tensor = tensors[name].detach()
        if version > 1:
            dtype = str(tensor.dtype).removeprefix("torch.")
            total = zlib.crc32(json.dumps([name, dtype, list(tensor.shape)]).encode(), total)
        total = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, total)
    return f"{total:08x}"
