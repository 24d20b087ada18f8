"""The structured array that holds events, and the checks on its fields."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

# The same fields as tonic.io.events_struct, with t in microseconds.
EVENT = np.dtype([("x", np.int16), ("y", np.int16), ("t", np.int64), ("p", np.bool_)])
LARGEST_SENSOR = (2**15, 2**15, 2)
# Up to this share of a recording, events outside the sensor are noise, and not another camera.
MOST_STRAYS = 0.01
NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
# As microseconds this is over 3,000 years; a Unix time in nanoseconds is above it.
TOO_LATE = 10**17

Events = NDArray[np.void]
Column = NDArray[Any]
SensorSize = tuple[int, int, int]


def columns(
    events: Events | Mapping[str, Column], optional: Collection[str] = ()
) -> tuple[Column, Column, Column, Column]:
    """The fields x, y, t and p in this machine's byte order, with all but t as whole numbers.

    A field in ``optional`` is all zeros if the events lack it.
    """
    try:
        present = events.dtype.names or () if isinstance(events, np.ndarray) else events
        fields = {
            name: np.zeros(len(events["x"]), np.int8)
            if name in optional and name not in present
            else np.asarray(events[name])
            for name in "xytp"
        }
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise ValueError(
            "events must be a structured array or a dict with the fields x, y, t and p, got "
            f"{getattr(events, 'dtype', type(events).__name__)}"
        ) from error
    for name, values in fields.items():
        if values.ndim != 1 or values.shape != fields["x"].shape or values.dtype.kind not in "biuf":
            raise ValueError(
                f"each field must hold one number an event, but {name} is {values.dtype} shaped "
                f"{values.shape}, and x is shaped {fields['x'].shape}"
            )
        if values.dtype.kind == "f":
            fields[name] = _checked_floats(name, values)
    x, y, t, p = (
        values.astype(values.dtype.newbyteorder("="), copy=False) for values in fields.values()
    )
    return x, y, t, p


def make_events(fields: Events | Mapping[str, Column], time_unit: str | None = "us") -> Events:
    """Pack fields of any type into ``EVENT``, refusing values that would wrap around.

    With no ``time_unit``, times are microseconds if they can be.
    """
    x, y, t, p = columns(fields)
    check_on_sensor(x, y, p, LARGEST_SENSOR)
    events = np.empty(len(t), EVENT)
    events["x"], events["y"], events["p"] = x, y, p > 0
    events["t"] = _microseconds(t, time_unit)
    return events


def joined(blocks: Iterable[Events]) -> Events:
    return np.concatenate([np.empty(0, EVENT), *blocks])


def records(content: Column, record: DTypeLike) -> Column:
    """View bytes as records of one size."""
    size = np.dtype(record).itemsize
    if len(content) % size:
        raise ValueError(f"it is cut short, {len(content) % size} bytes into a record of {size}")
    return np.frombuffer(content, record)


def unwrapped(clock: Column, bits: int) -> Column:
    """Continue a counter of ``bits`` bits past each place where it starts again from 0."""
    t = clock.astype(np.int64)
    if (wrapped := np.diff(t) < -(2 ** (bits - 1))).any():
        t[1:] += wrapped.cumsum() << bits
    return t


def check_on_sensor(x: Column, y: Column, p: Column, sensor_size: SensorSize) -> None:
    """Refuse coordinates outside the sensor, and polarities that are neither on nor off."""
    if len(x) == 0:
        return
    width, height, _ = sensor_size
    for name, values, size in (("x", x, width), ("y", y, height)):
        # Numpy finds extremes several times as fast once a record's field lies in one piece.
        values = np.ascontiguousarray(values)
        low, high = int(values.min()), int(values.max())
        if low < 0 or high >= size:
            raise ValueError(
                f"an event has {name} = {low if low < 0 else high}, outside the sensor of "
                f"{width} x {height} pixels"
            )
    low, high = (0, 1) if p.dtype == bool else (int(p.min()), int(p.max()))
    if low < -1 or high > 1:
        raise ValueError(
            f"an event has the polarity {low if low < -1 else high}; "
            "polarity must be 0/1, -1/+1 or bool"
        )


def _microseconds(t: Column, time_unit: str | None) -> Column:
    nanoseconds = NANOSECONDS[time_unit or "us"]
    latest = max(int(t.max(initial=0)), -int(t.min(initial=0)))
    if latest * nanoseconds // 1000 >= 2**63:
        raise ValueError(f"t must be below 2^63 microseconds, got {latest} {time_unit or 'us'}")
    if time_unit is None:
        unusual = t[t != np.floor(t)] if t.dtype.kind == "f" else t[:0]
        if len(unusual) or latest >= TOO_LATE:
            raise ValueError(
                f"a time such as {unusual[0] if len(unusual) else latest} is not in whole "
                'microseconds, and no unit is named; give time_unit (--time-unit) as "s", '
                '"ms", "us" or "ns"'
            )
    if t.dtype.kind == "f":
        return np.floor(t / 1000 + 0.5) if time_unit == "ns" else np.rint(t * (nanoseconds // 1000))
    # Integers stay integers: a float cannot hold a Unix time in nanoseconds.
    t = t if t.dtype == np.uint64 else t.astype(np.int64, copy=False)
    return t // 1000 + (t % 1000 >= 500) if time_unit == "ns" else t * (nanoseconds // 1000)


def _checked_floats(name: str, values: Column) -> Column:
    if not (in_range := np.abs(values, dtype=np.float64) < 2.0**63).all():
        raise ValueError(f"{name} must be a finite 64-bit number, got {values[~in_range][0]}")
    if name == "t":
        return values.astype(np.float64, copy=False)
    if (broken := values != np.floor(values)).any():
        raise ValueError(
            f"{name} must hold whole numbers, got {values[broken][0]}; round it first, or remove "
            "a thousands separator"
        )
    return values.astype(np.int64)
