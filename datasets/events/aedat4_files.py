"""AEDAT 4.0, decoded by the aedat library once the lengths that the file states are checked."""

import struct
from pathlib import Path

import numpy as np

from lapis_snn.common.extras import require
from lapis_snn.datasets.events.arrays import Column, Events, joined, make_events
from lapis_snn.datasets.events.fields import chosen_camera

FIRST_LINE_BYTES = 14
EVENT_BYTES = 16
# Places in the FlatBuffers tables of the header and of a packet of events.
COMPRESSION, INDEX_POSITION, DESCRIPTION = range(3)
ELEMENTS = 0


def read_aedat4(path: Path, camera: str | None) -> Events:
    """Read one event stream. Their names are their numbers."""
    aedat = require("aedat", "events")
    _check_lengths(np.asarray(np.memmap(path, mode="r")))
    try:
        decoder = aedat.Decoder(str(path))
        streams = [str(n) for n, x in decoder.id_to_stream().items() if x["type"] == "events"]
        if not streams:
            raise ValueError("it holds 0 event streams where one is needed")
        chosen = int(chosen_camera(sorted(streams), camera))
        return joined(_converted(x["events"]) for x in decoder if x["stream_id"] == chosen)
    except BaseException as error:
        # The library reports some damage as a Rust panic, which is no Exception.
        if not isinstance(error, RuntimeError) and type(error).__name__ != "PanicException":
            raise
        if "frame format" in str(error):
            raise ValueError(
                'aedat cannot decode its frames; run pip install --upgrade "aedat>=2.3"'
            ) from error
        raise ValueError(f"it is cut short or damaged ({error})") from error


def _converted(packet: Events) -> Events:
    # The name of the last field differs between the library's versions.
    names = zip("txyp", packet.dtype.names or (), strict=True)
    return make_events({ours: packet[theirs] for ours, theirs in names})


def _check_lengths(content: Column) -> None:
    """The library trusts every length, so a wrong one would end the process."""
    try:
        header = _sized(content, FIRST_LINE_BYTES)
        _check_vector(header, DESCRIPTION, 1)
        compressed = (at := _field(header, COMPRESSION)) and _number("<i", header, at)
        index = _number("<q", header, at) if (at := _field(header, INDEX_POSITION)) else -1
        at = FIRST_LINE_BYTES + 4 + len(header)
        while at < (len(content) if index < 0 else index):
            packet = _sized(content, at + 4)
            if not compressed and bytes(packet[8:12]) == b"EVTS":
                _check_vector(_sized(packet, 0), ELEMENTS, EVENT_BYTES)
            at += 8 + len(packet)
    except struct.error as error:
        raise ValueError("it is cut short or damaged: an offset points outside it") from error


def _number(kind: str, content: Column, at: int) -> int:
    return struct.unpack_from(kind, content.data, at if at >= 0 else len(content))[0]


def _sized(content: Column, at: int, item_bytes: int = 1) -> Column:
    """The items that follow their count."""
    claimed, rest = _number("<I", content, at) * item_bytes, content[at + 4 :]
    if claimed > len(rest):
        raise ValueError(
            f"it is cut short or damaged: a part of it claims {claimed:,} bytes where "
            f"{len(rest):,} remain"
        )
    return rest[:claimed]


def _field(buffer: Column, place: int) -> int:
    """Where a field of a FlatBuffer's root table lies, or 0 if it has its default."""
    table = _number("<I", buffer, 0)
    offsets = table - _number("<i", buffer, table)
    if 4 + 2 * place >= _number("<H", buffer, offsets):
        return 0
    offset = _number("<H", buffer, offsets + 4 + 2 * place)
    return table + offset if offset else 0


def _check_vector(buffer: Column, place: int, item_bytes: int) -> None:
    if at := _field(buffer, place):
        _sized(buffer, at + _number("<I", buffer, at), item_bytes)
