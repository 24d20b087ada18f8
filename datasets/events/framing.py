"""Turning events into frames of counts, and into first-spike codes."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from lapis_snn._counts import check_count
from lapis_snn.datasets.events.arrays import Column, Events, SensorSize, check_on_sensor, columns
from lapis_snn.functional.coding import check_window

MOST_COUNTS = 2**31


@dataclass(frozen=True)
class ToFrames:
    """Count events into frames, so that every event lands in exactly one.

    Called on a structured array or a dict with the fields x, y, t and p, in any order of time,
    it returns int32 counts shaped ``[frames, 2, H, W]``; channel 1 holds the ON events.

    Args:
        sensor_size: ``(W, H, 2)``, as in tonic.
        frames: Number of frames.
        split_by: ``"time"`` cuts the span from the first event to the last into equal parts.
            ``"count"`` gives each frame the same number of events, to within one.

    >>> events = {"x": [0, 1, 1], "y": [0, 0, 0], "t": [0, 1, 10], "p": [1, 1, 1]}
    >>> ToFrames((2, 1, 2), frames=2)(events)[:, 1, 0].tolist()
    [[1, 1], [0, 1]]
    """

    sensor_size: SensorSize
    frames: int = 16
    split_by: Literal["time", "count"] = "time"

    def __post_init__(self) -> None:
        if np.shape(self.sensor_size) != (3,) or self.sensor_size[2] != 2:
            raise ValueError(f"sensor_size must be (width, height, 2), got {self.sensor_size!r}")
        if self.split_by not in ("time", "count"):
            raise ValueError(f'split_by must be "time" or "count", got {self.split_by!r}')
        width, height = (check_count("sensor_size", side) for side in self.sensor_size[:2])
        if check_count("frames", self.frames) * 2 * height * width > MOST_COUNTS:
            raise ValueError(
                f"{self.frames:,} frames of {width} x {height} pixels would pass the limit of "
                "8 GiB a recording; use fewer frames"
            )

    def __call__(self, events: Events | Mapping[str, Column]) -> NDArray[np.int32]:
        from lapis_snn.datasets.events.kernels import count_events, is_sorted

        x, y, t, p = columns(events)
        width, height, _ = self.sensor_size
        frames = np.zeros((self.frames, 2, height, width), np.int32)
        if len(t) == 0:
            return frames
        if not is_sorted(t):
            order = np.argsort(t, kind="stable")
            x, y, t, p = x[order], y[order], t[order], p[order]
        if not count_events(x, y, p, np.array([*self._starts(t), len(t)], np.int64), frames):
            check_on_sensor(x, y, p, self.sensor_size)
        return frames

    def _starts(self, t: Column) -> list[int]:
        """The index of each frame's first event."""
        frames = int(self.frames)
        if self.split_by == "count":
            return [-(-k * len(t) // frames) for k in range(frames)]
        # Python's integers neither overflow nor round, whatever the type and size of t.
        first, span = t[0].item(), (t[-1].item() - t[0].item()) or 1
        return [
            bisect_left(t, k * span, key=lambda time: (time.item() - first) * frames)
            for k in range(frames)
        ]


@dataclass(frozen=True)
class ToFirstSpikeCodes:
    """Code each pixel by the time of its first event of each polarity.

    The recording is cut into ``window`` equal steps. A first event in step s gives the code
    ``window - s``, which ``encode_ttfs`` turns into one spike at step s; no event gives 0.
    Called on events, it returns uint8 codes shaped ``[2, H, W]``.

    Args:
        sensor_size: ``(W, H, 2)``, as in tonic.
        window: Number of time steps.

    >>> events = {"x": [0, 1, 0], "y": [0, 0, 0], "t": [0, 5, 10], "p": [1, 1, 1]}
    >>> ToFirstSpikeCodes((3, 1, 2), window=4)(events)[1, 0].tolist()
    [4, 2, 0]
    """

    sensor_size: SensorSize
    window: int = 15

    def __post_init__(self) -> None:
        check_window(self.window)
        ToFrames(self.sensor_size, self.window)

    def __call__(self, events: Events | Mapping[str, Column]) -> NDArray[np.uint8]:
        active = ToFrames(self.sensor_size, self.window)(events) > 0
        code_of_step = np.arange(self.window, 0, -1, dtype=np.uint8).reshape(-1, 1, 1, 1)
        return (active * code_of_step).max(0)
