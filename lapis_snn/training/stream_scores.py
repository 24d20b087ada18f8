"""How often a model for streams is right: on whole recordings, and as they run."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from torch import nn

from lapis_snn.datasets import Split
from lapis_snn.datasets.events.clock import PlacedEvents
from lapis_snn.streaming import Decision, Stream, overall_logits

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_TIMES = 500
_FRAMES_AT_ONCE = 64


class StreamScore(NamedTuple):
    """Shares of the recordings, from 0 to 1, that got their label.

    Attributes:
        accuracy: By the `overall_logits` of all of a recording's frames.
        samples: The number of recordings.
        middle: By the last decision before a recording's middle.
        end: By the decision on the frame that holds its last event.
        times: Microseconds since a recording began.
        over_time: By the last decision at each of these. A recording that is over keeps its last.
    """

    accuracy: float
    samples: int
    middle: float
    end: float
    times: list[int]
    over_time: list[float]

    def plot(self) -> "Figure":
        """Accuracy against the time since a recording began."""
        from matplotlib.figure import Figure

        figure = Figure(figsize=(6.4, 3.6), layout="constrained")
        axes = figure.subplots()
        seconds, percent = np.array(self.times) / 1e6, 100 * np.array(self.over_time)
        axes.plot(seconds, percent, ".-", drawstyle="steps-post", label="the latest decision")
        axes.axhline(100 * self.accuracy, color="0.4", linestyle=":", label="whole recordings")
        axes.set(xlabel="time since the recording began, s", ylabel="accuracy, %")
        axes.set(title=f"{self.samples:,} recordings", xlim=(0, None), ylim=(0, 102))
        axes.legend(loc="lower right", frameon=False)
        return figure


class Course(NamedTuple):
    """Whether the decisions on one recording were right, at ``times`` since it began."""

    duration: int
    overall: bool
    times: list[int]
    hits: list[bool]

    def hit_at(self, time: float) -> bool:
        made = bisect_right(self.times, time)
        return bool(made) and self.hits[made - 1]


def courses(
    model: nn.Module, split: Split, order: Iterable[int], joined: bool = False
) -> Iterator[Course]:
    """Play each recording to a stream of its own, or all to one, with no pause between them."""
    if not joined:
        for index in order:
            yield from courses(model, split, [index], joined=True)
        return
    stream, start = Stream(model), 0
    # No score depends on a QNN's last bits, for which a stream takes one frame at a time.
    stream._batch = _FRAMES_AT_ONCE
    decisions: list[Decision] = []
    # A recording waits here until the frame of its last event has ended.
    waiting: list[tuple[int, int, int]] = []
    for index in order:
        times, places = split._events(index)
        if not len(times):
            yield Course(0, False, [], [])
            continue
        last = start + int(times[-1])
        decisions += stream._advance(PlacedEvents(times.astype(np.int64) + start, places), last)
        waiting.append((start, last, int(split.labels[index])))
        start = last + 1
        while waiting and decisions and decisions[-1].time > waiting[0][1]:
            yield _course(decisions, *waiting.pop(0))
        decisions = [x for x in decisions if x.time > waiting[0][0]]
    decisions += stream.flush()
    yield from (_course(decisions, *each) for each in waiting)


def summed_up(found: list[Course], frame: int) -> StreamScore:
    """The score of recordings that were cut into frames of so many microseconds."""
    frames = math.ceil(max(x.times[-1] if x.times else frame for x in found) / frame)
    stride = math.ceil(frames / _MOST_TIMES)
    times = [count * frame for count in range(stride, frames + stride, stride)]

    def share(hits: Iterable[bool]) -> float:
        return sum(hits) / len(found)

    return StreamScore(
        share(x.overall for x in found),
        len(found),
        share(x.hit_at(x.duration / 2) for x in found),
        share(x.hit_at(math.inf) for x in found),
        times,
        [share(x.hit_at(time) for x in found) for time in times],
    )


def _course(decisions: list[Decision], start: int, last: int, label: int) -> Course:
    times = [x.time for x in decisions]
    own = decisions[bisect_right(times, start) : bisect_right(times, last) + 1]
    logits = overall_logits(own)
    return Course(
        last - start,
        int(logits.argmax()) == label and not logits.isnan().any(),
        [x.time - start for x in own],
        [x.label == label and not x.logits.isnan().any() for x in own],
    )
