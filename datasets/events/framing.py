"""Turning events into frames of counts, and into first-spike codes."""

import math
import warnings
import weakref
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from lapis_snn.common.counts import check_count
from lapis_snn.datasets.events.arrays import Column, Events, SensorSize, check_on_sensor, columns
from lapis_snn.functional.coding import check_window

MOST_COUNTS = 2**31
AnyEvents = Events | Mapping[str, Column]
# By each transform's id, and not in the transform, where it would change the key of a DiskCache.
_most_left_out: dict[int, int] = {}


@dataclass(frozen=True)
class ToFrames:
    """Count events into frames, so that every event lands in exactly one.

    Called on a structured array or a dict with the fields x, y, t and p, in any order of time,
    it returns int32 counts shaped ``[frames, P, H, W]``; channel 1 holds the ON events.

    Args:
        sensor_size: ``(W, H, P)``, as in tonic. If H is 1 the events need no y, and if P is 1 no p.
        frames: Number of frames.
        split_by: ``"time"`` cuts the span into equal parts. ``"count"`` gives each frame the same
            number of events, to within one.
        start: The time in microseconds at which the span begins; by default the first event's.
        duration: Its length in microseconds; by default it ends with the last event. Events
            outside it are left out, with a warning whenever they are more than ever before.

    >>> events = {"x": [0, 0, 0], "t": [100_000, 250_000, 900_000]}
    >>> ToFrames((1, 1, 1), frames=5, start=0, duration=1_000_000)(events).ravel().tolist()
    [1, 1, 0, 0, 1]
    """

    sensor_size: SensorSize
    frames: int = 16
    split_by: Literal["time", "count"] = "time"
    start: float | None = None
    duration: float | None = None

    def __post_init__(self) -> None:
        if np.shape(self.sensor_size) != (3,) or self.sensor_size[2] not in (1, 2):
            raise ValueError(
                "sensor_size must be (width, height, 2), or (width, height, 1) for one polarity; "
                f"got {self.sensor_size!r}"
            )
        if self.split_by not in ("time", "count"):
            raise ValueError(f'split_by must be "time" or "count", got {self.split_by!r}')
        width, height, polarities = (check_count("sensor_size", side) for side in self.sensor_size)
        if check_count("frames", self.frames) * polarities * height * width > MOST_COUNTS:
            raise ValueError(
                f"{self.frames:,} frames of {width} x {height} pixels would pass the limit of "
                "8 GiB a recording; use fewer frames"
            )
        if self.start is not None and not _is_finite(self.start):
            raise ValueError(f"start must be a time in microseconds, got {self.start!r}")
        if self.duration is not None and not (_is_finite(self.duration) and self.duration > 0):
            raise ValueError(f"duration must be above 0 microseconds, got {self.duration!r}")

    def __call__(self, events: AnyEvents) -> NDArray[np.int32]:
        return self._count(events, self)

    def count_outside(self, events: AnyEvents) -> int:
        """How many of the events ``start`` and ``duration`` leave out."""
        t = self._in_order(events)[2]
        bounds = self._bounds(t)
        return len(t) - (bounds[-1] - bounds[0])

    def _count(self, events: AnyEvents, transform: object) -> NDArray[np.int32]:
        from lapis_snn.datasets.events.kernels import count_events

        x, y, t, p = self._in_order(events)
        width, height, polarities = self.sensor_size
        frames = np.zeros((self.frames, polarities, height, width), np.int32)
        bounds = self._bounds(t)
        if polarities == 1:
            p = _one_polarity(p)
        if not count_events(x, y, p, np.array(bounds, np.int64), frames):
            check_on_sensor(x, y, p, self.sensor_size)
        _report_left_out(transform, bounds[0], len(t) - bounds[-1], t)
        return frames

    def _in_order(self, events: AnyEvents) -> tuple[Column, Column, Column, Column]:
        from lapis_snn.datasets.events.kernels import is_sorted

        sizes = zip("yp", self.sensor_size[1:], strict=True)
        x, y, t, p = columns(events, optional=[name for name, size in sizes if size == 1])
        if is_sorted(t):
            return x, y, t, p
        order = np.argsort(t, kind="stable")
        return x[order], y[order], t[order], p[order]

    def _bounds(self, t: Column) -> list[int]:
        """The index of each frame's first event, and the index after the last frame's last."""
        frames = int(self.frames)
        if len(t) == 0:
            return [0] * (frames + 1)
        start = _plain(t[0] if self.start is None else self.start)
        span = max(_plain(t[-1]) - start, 0) if self.duration is None else _plain(self.duration)

        def first_of(frame: int) -> int:
            # Python's integers neither overflow nor round, whatever the type and size of t.
            return bisect_left(t, frame * (span or 1), key=lambda x: (x.item() - start) * frames)

        first, end = first_of(0), len(t) if self.duration is None else first_of(frames)
        if self.split_by == "count":
            return [first - (-k * (end - first) // frames) for k in range(frames + 1)]
        return [first, *map(first_of, range(1, frames)), end]


@dataclass(frozen=True)
class ToFirstSpikeCodes:
    """Code each pixel by the time of its first event of each polarity.

    The span is cut into ``window`` equal steps. A first event in step s gives the code
    ``window - s``, which ``encode_ttfs`` turns into one spike at step s; no event gives 0.
    Called on events, it returns uint8 codes shaped ``[P, H, W]``.

    Args:
        sensor_size: ``(W, H, P)``, as in `ToFrames`.
        window: Number of time steps.
        start: The time in microseconds at which the span begins; by default the first event's.
        duration: Its length in microseconds; by default it ends with the last event.

    >>> events = {"x": [0, 1, 0], "y": [0, 0, 0], "t": [0, 5, 10], "p": [1, 1, 1]}
    >>> ToFirstSpikeCodes((3, 1, 2), window=4)(events)[1, 0].tolist()
    [4, 2, 0]
    """

    sensor_size: SensorSize
    window: int = 15
    start: float | None = None
    duration: float | None = None

    def __post_init__(self) -> None:
        check_window(self.window)
        self._steps()

    def __call__(self, events: AnyEvents) -> NDArray[np.uint8]:
        active = self._steps()._count(events, self) > 0
        code_of_step = np.arange(self.window, 0, -1, dtype=np.uint8).reshape(-1, 1, 1, 1)
        return (active * code_of_step).max(0)

    def count_outside(self, events: AnyEvents) -> int:
        """How many of the events ``start`` and ``duration`` leave out."""
        return self._steps().count_outside(events)

    def _steps(self) -> ToFrames:
        return ToFrames(self.sensor_size, self.window, "time", self.start, self.duration)


def _is_finite(value: object) -> bool:
    return isinstance(value, Real) and math.isfinite(value)


def _plain(number: Any) -> float:
    """A Python number, and an integer if it is whole, so that ``duration=1e6`` stays exact."""
    return int(number) if number == int(number) else float(number)


def _one_polarity(p: Column) -> Column:
    if len(p) and p.min() != p.max():
        raise ValueError(
            "sensor_size has one polarity, but the events have two; end it in 2, or apply "
            "tonic's MergePolarities first"
        )
    return np.zeros(len(p), np.int8)


def _report_left_out(transform: object, early: int, late: int, t: Column) -> None:
    """Warn only of a new record: a line for every sample of a data set would bury it."""
    if early + late > _most_left_out.get(id(transform), 0):
        if id(transform) not in _most_left_out:
            weakref.finalize(transform, _most_left_out.pop, id(transform))
        _most_left_out[id(transform)] = early + late
        warnings.warn(
            f"{early + late:,} of {len(t):,} events are left out, {early:,} before start and "
            f"{late:,} after the duration; the recording runs from {t[0]} to {t[-1]} us",
            stacklevel=4,
        )
