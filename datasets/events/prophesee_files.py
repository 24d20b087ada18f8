"""Prophesee's DAT, EVT 2 and EVT 3. Each reader raises ValueError with the cause alone."""

import re
from pathlib import Path

import numpy as np

from lapis_snn.datasets.events.arrays import (
    EVENT,
    LARGEST_SENSOR,
    MOST_STRAYS,
    Column,
    Events,
    SensorSize,
    check_on_sensor,
    make_events,
    records,
    unwrapped,
)

# Data may begin with "%" too, but not with a line of text.
HEADER_LINE = re.compile(rb"%[ \t][^\x00-\x08\x0e-\x1f]*\n")
LONGEST_LINE = 2**16
DAT_POLARITY_EVENTS = (0, 12)
EVT2_ON, EVT_TIME_HIGH = 1, 8


def read_dat(path: Path) -> Events:
    """After two bytes of type and size, each event is 32 bits of time and 32 of p, y and x."""
    header, content = _header_and_content(path)
    if (version := _setting(header, r"version (\S+)") or "2") != "2":
        raise ValueError(f"it is DAT version {version}, and only 2 is read")
    if len(content) < 2:
        raise ValueError("it is cut short inside its header")
    if content[0] not in DAT_POLARITY_EVENTS or content[1] != 8:
        raise ValueError(
            f"it holds records of type {content[0]} and {content[1]} bytes, not polarity events; "
            "those are in the file that ends in _td.dat or _cd.dat"
        )
    t, address = records(content[2:], ("<u4", 2)).T
    x, y, p = address & 0x3FFF, address >> 14 & 0x3FFF, address >> 28
    return _on_sensor(make_events({"x": x, "y": y, "t": unwrapped(t, 32), "p": p}), header)


def read_raw(path: Path) -> Events:
    """Read the stream of words as the camera sent it, in the encoding that the header names."""
    header, content = _header_and_content(path)
    version = _setting(header, r"(?:evt |format evt)([\d.]+)")
    if version in ("2", "2.0"):
        return _on_sensor(_decode_evt2(records(content, "<u4")), header)
    if version in ("3", "3.0"):
        return _on_sensor(_decode_evt3(records(content, "<u2"), header), header)
    found = f"it is EVT {version}" if version else "its header names no encoding"
    raise ValueError(
        f"{found}, and only EVT 2.0 and 3.0 are read; convert it with metavision_file_to_dat"
    )


def _decode_evt2(words: Column) -> Events:
    """An event holds 6 bits of its time, and the last clock word before it the other 28."""
    is_clock = words >> 28 == EVT_TIME_HIGH
    high = unwrapped(words[is_clock] & 0xFFFFFFF, 28)
    clocks_so_far = is_clock.cumsum(dtype=np.min_scalar_type(len(high)))
    kept = (words >> 28 <= EVT2_ON) & (clocks_so_far > 0)
    words = words[kept]
    t = high[clocks_so_far[kept] - 1] << 6 | words >> 22 & 63
    return make_events({"x": words >> 11 & 2047, "y": words & 2047, "t": t, "p": words >> 28})


def _decode_evt3(words: Column, header: str) -> Events:
    from lapis_snn.datasets.events.kernels import decode_evt3

    # Counting first takes no more memory than the events need.
    events = np.empty(decode_evt3(words, np.empty(0, EVENT)), EVENT)
    decode_evt3(words, events)
    # A sound camera sends a row outside its sensor now and then, which Prophesee's decoder drops.
    outside = events["y"] >= (_sensor_size(header) or LARGEST_SENSOR)[1]
    return events[~outside] if 0 < outside.sum() <= MOST_STRAYS * len(events) else events


def _header_and_content(path: Path) -> tuple[str, Column]:
    lines: list[bytes] = []
    with path.open("rb") as file:
        while HEADER_LINE.fullmatch(line := file.readline(LONGEST_LINE)):
            lines.append(line)
            if line.strip() == b"% end":
                break
    if not lines:
        raise ValueError('it does not begin with the "% " lines of a Prophesee recording')
    if line.startswith(b"% ") and line.decode("latin-1").isprintable():
        raise ValueError("it is cut short inside its header")
    header = b"".join(lines)
    return header.decode(errors="replace"), np.fromfile(path, np.uint8, offset=len(header))


def _setting(header: str, pattern: str) -> str | None:
    match = re.search(rf"^%\s+{pattern}", header, re.IGNORECASE | re.MULTILINE)
    return match[1] if match else None


def _on_sensor(events: Events, header: str) -> Events:
    """Damage shows as events outside the sensor, where the header states its size."""
    if sensor_size := _sensor_size(header):
        check_on_sensor(events["x"], events["y"], events["p"], sensor_size)
    return events


def _sensor_size(header: str) -> SensorSize | None:
    width = _setting(header, r"(?:geometry |width |format .*width=)(\d+)")
    height = _setting(header, r"(?:geometry \d+x|height |format .*height=)(\d+)")
    return (int(width), int(height), 2) if width and height else None
