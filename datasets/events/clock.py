"""Frames that follow the clock: the input at any time of a recording, or of an endless stream."""

import copy
import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lapis_snn.datasets.events.arrays import Column
from lapis_snn.datasets.split import Shape

#: After this many empty frames in a row, a stream skips to its next event.
LONGEST_PAUSE = 10_000
_MOST_COUNTS_KEPT = 2**28
_LATEST = 2**63 - 1
# Of a usual recording's length: what an input shows, and what a decision remembers.
_INPUT_SHARE, _MEMORY_SHARE = 0.3, 0.45
# Longer recordings repeat an action, which a live decision should not wait for.
_LONGEST_ACTION_MS = 4000


class PlacedEvents(NamedTuple):
    """Events in order of time: their microseconds, and their places in a flat ``[2, H, W]``."""

    times: Column
    places: Column


class Frame(NamedTuple):
    """A frame that has ended, and the number of ``events`` in the model's input at that time."""

    time: int
    events: int
    input: Tensor | None


@dataclass(frozen=True)
class Clock:
    """The timing of a model for streams, in whole microseconds and frames.

    Attributes:
        shape: Of the input, whose slices are in order of time and have two channels each.
        frame: The microseconds from one decision to the next.
        merged: How many frames are added up into each slice.
        memory: Over how many frames logits are averaged.
    """

    shape: Shape
    frame: int
    merged: int
    memory: int

    @classmethod
    def nearest(
        cls, shape: Shape, frame_ms: float, input_ms: float | None, memory_ms: float | None
    ) -> "Clock":
        """Round to whole frames; None stands for the fewest.

        >>> Clock.nearest((8, 32, 32), frame_ms=50, input_ms=1170, memory_ms=None)
        Clock(shape=(8, 32, 32), frame=50000, merged=6, memory=1)
        """
        check_lengths(frame_ms=frame_ms, input_ms=input_ms, memory_ms=memory_ms)
        merged = max(1, round((input_ms or 0) / frame_ms / (shape[0] // 2)))
        memory = max(1, round((memory_ms or 0) / frame_ms))
        clock = cls(shape, round(frame_ms * 1000), merged, memory)
        if clock.frames + memory > LONGEST_PAUSE or merged * math.prod(shape) > _MOST_COUNTS_KEPT:
            raise ValueError(
                f"a stream would have to keep {clock.frames + memory:,} frames of {frame_ms:g} ms, "
                "which are too many; raise frame_ms (--frame-ms), or lower input_ms and memory_ms"
            )
        return clock

    @property
    def frames(self) -> int:
        """How many frames an input shows."""
        return self.merged * (self.shape[0] // 2)

    @property
    def places(self) -> int:
        return 2 * self.shape[1] * self.shape[2]

    def input_of(self, counts: Column) -> Tensor:
        """Roots of the counts, so that a short window holds both a lone event and a busy pixel."""
        return torch.from_numpy(np.sqrt(counts, dtype=np.float32)).view(self.shape)

    def input_at(self, events: PlacedEvents, end: int) -> Tensor:
        """The input that shows the events just before ``end``."""
        edges = end - np.arange(self.frames, -1, -self.merged) * self.frame
        bounds = events.times.searchsorted(edges)
        slices = np.split(events.places, bounds)[1:-1]
        return self.input_of(np.stack([np.bincount(x, minlength=self.places) for x in slices]))

    def busiest_input(self, events: PlacedEvents) -> Tensor:
        """Of the inputs that a stream makes of a recording from time 0, that with most events."""
        frames = events.times.astype(np.int64) // self.frame
        busy = frames[np.diff(frames, prepend=-1) > 0]
        held = frames.searchsorted(busy, "right") - frames.searchsorted(busy - self.frames, "right")
        return self.input_at(events, (busy[held.argmax()] + 1) * self.frame if len(busy) else 0)

    def random_input(self, events: PlacedEvents, random: np.random.Generator) -> Tensor:
        """The input at a random time, soon after a random event.

        Early times are the likelier, since an action is hardest to tell when it has just begun.
        """
        which, delay = random.random(2) ** 2
        shown = int(events.times[int(which * len(events.times))]) if len(events.times) else 0
        return self.input_at(events, shown + 1 + int(delay * self.frames * self.frame))


class FrameCounter:
    """Counts the pieces of a stream into frames, the first of which begins at the first event.

    Attributes:
        end: The time at which the open frame ends, once there is one.
    """

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.end: int | None = None
        # Each place's events since the stream began. An array is replaced and never changed, so
        # frames with no events between them share one.
        self._total: Column = np.zeros(clock.places, np.int64)
        self._totals = deque([self._total] * (clock.frames + 1), clock.frames + 1)
        self._empty_frames = 0

    @property
    def holds_events(self) -> bool:
        """Whether the open frame does."""
        return self._total is not self._totals[-1]

    def copy(self) -> "FrameCounter":
        other = copy.copy(self)
        other._totals = self._totals.copy()
        return other

    def count(self, events: PlacedEvents, until: int) -> Iterator[Frame]:
        """Add events that are not after ``until``, and yield each frame that has ended by then."""
        (times, places), frame, at = events, self.clock.frame, 0
        if self.end is None and len(times):
            self.end = int(times[0]) + frame
        while self.end is not None and self.end <= until:
            stop = int(times.searchsorted(min(self.end - 1, _LATEST), "right"))
            self._add(places[at:stop])
            at = stop
            if self._empty_frames < LONGEST_PAUSE or self.holds_events:
                yield self._close(self.end)
            else:
                resumed = int(times[at]) if at < len(times) else until
                self.end += (resumed - self.end) // frame * frame
            self.end += frame
        self._add(places[at:])

    def _add(self, places: Column) -> None:
        if len(places):
            self._total = self._total + np.bincount(places, minlength=self.clock.places)

    def _close(self, time: int) -> Frame:
        self._empty_frames = 0 if self.holds_events else self._empty_frames + 1
        self._totals.append(self._total)
        if self._totals[0] is self._total:
            return Frame(time, 0, None)
        edges = [self._totals[at] for at in range(0, len(self._totals), self.clock.merged)]
        counts = np.diff(edges, axis=0)
        return Frame(time, int(counts.sum()), self.clock.input_of(counts))


def usual_lengths(durations: Sequence[int]) -> tuple[float, float]:
    """The ``input_ms`` and ``memory_ms`` that suit recordings of these microseconds.

    Together they stay within one recording, so that its last decision owes nothing to the
    recording before it.
    """
    usual = float(np.clip(np.median(durations) / 1000, 1, _LONGEST_ACTION_MS))
    return _INPUT_SHARE * usual, _MEMORY_SHARE * usual


def check_lengths(**lengths: Any) -> None:
    """Refuse ``frame_ms`` and its companions, unless each is None or a usable time."""
    for name, ms in lengths.items():
        if ms is None:
            continue
        if isinstance(ms, bool) or not isinstance(ms, Real) or not 0.001 <= float(ms) <= 1e9:
            raise ValueError(f"{name} must be milliseconds from 0.001 to 1e9, got {ms!r}")
        if lengths.get("frame_ms", ms) is None:
            raise ValueError(f"{name} is for a model of streams; give frame_ms (--frame-ms) too")
