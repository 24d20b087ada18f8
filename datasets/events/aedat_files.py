"""AEDAT 2.0 and 3.1, told from 4.0. Each reader raises ValueError with the cause alone."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from lapis_snn.datasets.events.aedat4_files import read_aedat4
from lapis_snn.datasets.events.arrays import EVENT, Column, Events, make_events, records, unwrapped

MAGIC = b"#!AER-DAT"
ALL_TIME = (0, 2**63 - 1)
DVS128_TRIGGER = 1 << 15
DAVIS_TRIGGER = 1 << 10
DAVIS_FRAME_OR_IMU = 1 << 31
CHIP_NAMES = {"DVS128": "dvs128|tmpdiff128", "DVS640": "dvs640", "DAVIS": "davis|dvs240|sbret"}


def aedat_version(path: Path) -> str:
    """The version that the first line names; the file's suffix does not tell."""
    with path.open("rb") as file:
        line = file.readline(32)
    if not line.startswith(MAGIC):
        raise ValueError("it is empty" if not line else "it does not begin with #!AER-DAT")
    return line.removeprefix(MAGIC).strip().decode(errors="replace")


def read_aedat(path: Path, camera: str | None = None) -> Events:
    """Read the polarity events of any version that we know."""
    readers: dict[str, Callable[[Path], Events]] = {
        "2.0": read_aedat2,
        "3.1": read_aedat3,
        "4.0": partial(read_aedat4, camera=camera),
    }
    version = aedat_version(path)
    if version not in readers:
        raise ValueError(f"it is AEDAT {version}, and only {', '.join(readers)} are read")
    return readers[version](path)


def read_aedat2(path: Path) -> Events:
    """Read pairs of big-endian address and time, from a DVS128, a DVS640 or a DAVIS."""
    header = _header(path)
    pairs = records(np.fromfile(path, np.uint8, offset=len(header)), (">u4", 2))
    address, t = pairs[:, 0].astype(np.uint32), unwrapped(pairs[:, 1], 32)
    chip = _chip(header, address)
    if chip == "DAVIS":
        kept = address & (DAVIS_FRAME_OR_IMU | DAVIS_TRIGGER) == 0
        address = address[kept]
        x, y, p = address >> 12 & 1023, address >> 22, address >> 11 & 1
    elif chip == "DVS640":
        kept = np.ones(len(address), bool)
        x, y, p = address >> 1 & 1023, address >> 11, address & 1
    else:
        kept = address < DVS128_TRIGGER
        address = address[kept]
        x, y, p = address >> 1 & 127, address >> 8, address & 1
    return make_events({"x": x, "y": y, "t": t[kept], "p": p})


def _chip(header: bytes, address: Column) -> str:
    """jAER names the chip in the header; old files and other writers leave only the addresses."""
    name = match[1].decode() if (match := re.search(rb"AEChip: *[\w.]*?(\w+)\s", header)) else ""
    chips = [x for x, known in CHIP_NAMES.items() if not name or re.search(known, name, re.I)]
    if not chips:
        raise ValueError(
            f"it is from a {name}, but AEDAT 2.0 is read only for {', '.join(CHIP_NAMES)}"
        )
    largest = int(address.max(initial=0))
    fits = {
        # The simulator v2e writes no DVS128, whose addresses are also those of a DVS640's top rows.
        "DVS128": largest <= 0xFFFF and bool(name or b" in v2e" not in header),
        "DVS640": largest >> 11 < 480 and (address >> 1 & 1023 < 640).all(),
        # A DAVIS leaves the ten lowest bits of a polarity event empty.
        "DAVIS": not (address[address & (DAVIS_FRAME_OR_IMU | DAVIS_TRIGGER) == 0] & 1023).any(),
    }
    if chip := next((chip for chip in chips if fits[chip]), None):
        return chip
    raise ValueError(
        f"its addresses, up to {largest:#x}, lie outside the sensor of a "
        f"{name or ' or a '.join(chips)}; it is damaged, or from another camera"
    )


def read_aedat3(path: Path, interval: tuple[int, int] = ALL_TIME) -> Events:
    """Read the valid polarity events with ``interval[0] <= t < interval[1]``."""
    from lapis_snn.datasets.events.kernels import decode_packets

    first = len(_header(path, last_line=b"#!END-HEADER"))
    content = np.asarray(np.memmap(path, mode="r"))
    # Counting first keeps memory to the interval's own events.
    found, reached = decode_packets(content, first, *interval, np.empty(0, EVENT))
    if reached != len(content):
        raise ValueError(
            f"it is cut short, damaged or compressed: the packet at byte {reached:,} claims more "
            f"than the remaining {len(content) - reached:,} bytes hold, or contradicts itself"
        )
    events = np.empty(found, EVENT)
    decode_packets(content, first, *interval, events)
    return events


def _header(path: Path, last_line: bytes | None = None) -> bytes:
    size = path.stat().st_size
    with path.open("rb") as file:
        header = bytearray()
        while (start := file.read(4)).startswith(b"#"):
            # The address of an event in a DAVIS's rows 140 to 143 begins with "#" too.
            if not last_line and start[3:] == b"\0" and (size - len(header)) % 8 == 0:
                break
            file.seek(len(header))
            header += (line := file.readline())
            if not line.endswith(b"\n"):
                raise ValueError("it is cut short inside its header")
            if line.strip() == last_line:
                return bytes(header)
    if last_line:
        raise ValueError(f"its header is cut short before {last_line.decode()}")
    return bytes(header)
