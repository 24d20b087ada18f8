"""The loops that touch every event or packet, compiled."""

import numpy as np
from numpy.typing import NDArray

from lapis_snn.datasets.events.arrays import Column, Events
from lapis_snn.ops.jit import kernel

PACKET_HEADER_BYTES = 28
# The types of EVT 3's words, in their top four bits.
ROW, OTHER_ROW, COLUMN, VECTOR_BASE, VECTOR_12, VECTOR_8, TIME_LOW = range(7)
TIME_HIGH = 8
# The clock wraps every 16.8 s. Only a step back of at most a second is taken for a glitch.
LONGEST_GLITCH = 256


@kernel
def is_sorted(t: Column) -> bool:
    in_order = True
    for i in range(1, len(t)):
        in_order &= t[i] >= t[i - 1]
    return in_order


@kernel
def count_events(
    x: Column, y: Column, p: Column, bounds: NDArray[np.int64], frames: NDArray[np.int32]
) -> bool:
    """Count the events from ``bounds[k]`` up to ``bounds[k + 1]`` into frame k.

    Returns False at the first event that has no place in a frame.
    """
    height, width = frames.shape[2:]
    for k in range(len(frames)):
        frame = frames[k]
        for i in range(bounds[k], bounds[k + 1]):
            if not (0 <= x[i] < width and 0 <= y[i] < height and -1 <= p[i] <= 1):
                return False
            frame[np.uint64(p[i] > 0), np.uint64(y[i]), np.uint64(x[i])] += 1
    return True


@kernel
def _word(content: NDArray[np.uint8], at: int) -> np.int64:
    """A little-endian uint32; packets of odd sizes leave later ones unaligned."""
    word = np.int64(0)
    for byte in range(4):
        word |= np.int64(content[np.uint64(at + byte)]) << 8 * byte
    return word


@kernel
def decode_packets(
    content: NDArray[np.uint8], at: int, start: int, stop: int, events: Events
) -> tuple[int, int]:
    """Fill ``events`` with the AEDAT 3.1 polarity events whose time is in ``start..stop - 1``.

    Returns how many there are, whether or not ``events`` has room, and the offset at which
    decoding ended: the end of ``content``, or the first packet that is cut or damaged.
    """
    found = 0
    while at + PACKET_HEADER_BYTES <= len(content):
        kind, size = _word(content, at) & 0xFFFF, _word(content, at + 4)
        overflow, capacity = _word(content, at + 12), _word(content, at + 16)
        number, valid = _word(content, at + 20), _word(content, at + 24)
        first = at + PACKET_HEADER_BYTES
        if (
            size == 0
            or capacity > (len(content) - first) // size
            or not valid <= number <= capacity
        ):
            break
        if kind >= 0x8000 or (kind == 1 and size != 8):
            break
        for i in range(number if kind == 1 else 0):
            address = _word(content, first + 8 * i)
            t = overflow << 31 | _word(content, first + 8 * i + 4)
            if start <= t < stop and (valid == number or address & 1):
                if found < len(events):
                    event = events[found]
                    event["x"], event["y"] = address >> 17, address >> 2 & 0x7FFF
                    event["t"], event["p"] = t, address & 2 != 0
                found += 1
        at = first + capacity * size
    return found, at


@kernel
def decode_evt3(words: NDArray[np.uint16], events: Events) -> int:
    """Fill ``events``, and return how many there are, whether or not it has room.

    Most words only set a part of the time or address, which holds until it is set again. Events
    that come before all their parts are left out.
    """
    found, wraps, high, low, y, base, polarity = 0, 0, -1, 0, -1, -1, 0
    for word in words:
        kind, value = int(word) >> 12, int(word) & 4095
        x, p, mask = base, polarity, 0
        if kind == TIME_HIGH and value != high:
            wraps += high - value > LONGEST_GLITCH
            high, low = value, 0
        elif kind == TIME_LOW:
            low = value
        elif kind in (ROW, OTHER_ROW):
            y = value & 2047 if kind == ROW else -1
        elif kind == COLUMN:
            x, p, mask = value & 2047, value >> 11, 1
        elif kind == VECTOR_BASE:
            base, polarity = value & 2047, value >> 11
        elif kind in (VECTOR_12, VECTOR_8) and base >= 0:
            bits = 12 if kind == VECTOR_12 else 8
            # Damage must not carry x past what an event can hold.
            mask, base = value & (1 << bits) - 1, min(base + bits, 2**14)
        while mask and high >= 0 and y >= 0:
            if mask & 1 and found < len(events):
                event = events[found]
                event["x"], event["y"], event["p"] = x, y, p != 0
                event["t"] = wraps << 24 | high << 12 | low
            found, x, mask = found + (mask & 1), x + 1, mask >> 1
    return found
