"""Classifying the events of a live camera, with a decision after every frame."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lapis_snn.datasets import EventPreprocessing
from lapis_snn.datasets.events.arrays import EVENT, Column, Events, check_on_sensor, make_events
from lapis_snn.datasets.events.clock import Frame, FrameCounter, PlacedEvents
from lapis_snn.datasets.events.fields import named_fields
from lapis_snn.datasets.events.files import check_time_unit
from lapis_snn.datasets.model_data import preprocessing_of
from lapis_snn.graph.network import FrozenNetwork
from lapis_snn.graph.runner import HostedNetwork
from lapis_snn.hosts.running import device_of, evaluating
from lapis_snn.measure.accuracy import logits_of

__all__ = ["Decision", "Stream", "overall_logits"]

_FRAMES_AT_ONCE = 32


@dataclass(frozen=True, eq=False)
class Decision:
    """What a `Stream` makes of the events before one point in time.

    Attributes:
        time: The end of the frame, in the events' microseconds.
        logits: One for each class, on the CPU: a mean of the recent ``frame_logits``, weighted by
            their ``events``, and by a ramp that falls to nothing over ``memory_ms``.
        label: The class with the largest of them.
        events: How many the model's input held. With few or none, nothing is moving.
        frame_logits: The model's answer to that input alone.
    """

    time: int
    logits: Tensor
    label: int
    events: int
    frame_logits: Tensor


class Stream:
    """Takes events in pieces of any size, for ever, in constant memory.

    The decisions are the same in every bit however the events are cut. The first frame begins at
    the first event. After 10,000 empty frames in a row, as when a clock jumps, there are no more
    decisions until the frame of the next event.

    Args:
        model: A QNN, integer network or SNN whose ``preprocessing`` has a ``frame_ms``.
        memory_ms: In place of the model's own. A shorter one reacts sooner, and errs more.
        time_unit: Of the times that are fed, as in `read_events`: by default whole microseconds.

    >>> from lapis_snn.models import lapis_vit
    >>> model = lapis_vit("tiny", image_size=8, channels=2, classes=3)
    >>> model.preprocessing = EventPreprocessing((2, 8, 8), (128, 128, 2), frame_ms=50)
    >>> stream = Stream(model)
    >>> events = {"x": [5, 90], "y": [7, 7], "t": [1_000, 120_000], "p": [1, 0]}
    >>> [x.time for x in stream.feed(events)], [x.time for x in stream.flush()]
    ([51000, 101000], [151000])
    """

    def __init__(
        self, model: nn.Module, *, memory_ms: float | None = None, time_unit: str | None = None
    ) -> None:
        check_time_unit(time_unit)
        if isinstance(model, HostedNetwork):
            raise ValueError("a host's network takes many calls for one input; pass its .snn")
        own = preprocessing_of(model)
        if not isinstance(own, EventPreprocessing) or own.frame_ms is None:
            raise ValueError(
                f"this {type(model).__name__} was not made for streams; pass a model from "
                "lapis-snn train --frame-ms, or one whose preprocessing is an EventPreprocessing "
                "with frame_ms"
            )
        self._model, self._time_unit = model, time_unit
        self._preprocessing = own if memory_ms is None else replace(own, memory_ms=memory_ms)
        self._counter = FrameCounter(self._preprocessing._clock)
        self._recent: deque[tuple[int, Column]] = deque(maxlen=self._counter.clock.memory)
        self._now: int | None = None
        # A sum of floats depends on the batch's size, and so on the pieces. One of integers never.
        self._batch = _FRAMES_AT_ONCE if isinstance(model, FrozenNetwork) else 1

    def feed(
        self, events: Events | Mapping[str, Any] | None = None, *, until: float | None = None
    ) -> list[Decision]:
        """Take the next events, and decide on each frame that has ended.

        Args:
            events: A structured array or a dict with the fields x, y, t and p, in order of time.
            until: The camera's time now, if known. A frame otherwise ends only with a later event,
                which in a still scene may be long in coming.

        Raises:
            ValueError: An event is out of order or outside the sensor. The whole piece is then
                left out, and the stream goes on as if it had never come.
        """
        piece = _as_events(events, self._time_unit)
        check_on_sensor(piece["x"], piece["y"], piece["p"], self._preprocessing.sensor_size)
        placed = self._preprocessing._placed(piece)
        self._check_order(placed.times)
        times = placed.times[-1:].tolist()
        if until is not None:
            times += _as_events({"x": 0, "y": 0, "t": until, "p": 0}, self._time_unit)["t"].tolist()
        return self._advance(placed, max(times)) if times else []

    def flush(self) -> list[Decision]:
        """End the open frame early, as at the end of a recording, if it holds any events.

        The stream can go on, with events from that decision's ``time`` on.
        """
        if self._counter.end is None or not self._counter.holds_events:
            return []
        return self._advance(self._preprocessing._placed(np.empty(0, EVENT)), self._counter.end)

    def _check_order(self, times: Column) -> None:
        if len(early := np.flatnonzero(times[1:] < times[:-1])):
            raise ValueError(
                f"events must come in order of time, but event {early[0] + 1} of this piece is at "
                f"{times[early[0] + 1]} us, after one at {times[early[0]]} us; sort the piece by "
                "t, and feed it again"
            )
        if len(times) and self._now is not None and int(times[0]) < self._now:
            raise ValueError(
                f"events must come in order of time, but this piece begins at {times[0]} us, and "
                f"the stream has reached {self._now} us; leave out the earlier events, or if the "
                "clock has started again, make a new Stream"
            )

    def _advance(self, events: PlacedEvents, until: int) -> list[Decision]:
        # On copies, so that even an interrupt or a failing model leaves the stream as it was.
        counter, recent = self._counter.copy(), self._recent.copy()
        now = until if self._now is None else max(until, self._now)
        frames, decisions = counter.count(events, now), []
        if first := next(frames, None):
            with evaluating(self._model) if self._is_training() else torch.no_grad():
                for frame, logits in self._answers(itertools.chain([first], frames)):
                    recent.append((frame.events, logits))
                    decisions.append(_decide(frame, recent))
        self._counter, self._recent, self._now = counter, recent, now
        return decisions

    def _is_training(self) -> bool:
        """Setting every module's mode, and setting it back, takes as long as a frame."""
        frozen = isinstance(self._model, FrozenNetwork)
        return not frozen and any(x.training for x in self._model.modules())

    def _answers(self, frames: Iterator[Frame]) -> Iterator[tuple[Frame, Column]]:
        """Each frame with the model's logits, which for an empty input are computed only once."""
        to_nothing: Any = None
        while some := list(itertools.islice(frames, self._batch)):
            inputs = [x.input for x in some if x.input is not None]
            answers = iter(self._logits(torch.stack(inputs)) if inputs else ())
            if to_nothing is None and len(inputs) < len(some):
                (to_nothing,) = self._logits(torch.zeros(1, *self._preprocessing.shape))
            for frame in some:
                yield frame, to_nothing if frame.input is None else next(answers)

    def _logits(self, inputs: Tensor) -> Column:
        model = self._model
        # A frozen network has no parameters, for which device_of would first search every node.
        device = model.device if isinstance(model, FrozenNetwork) else device_of(model)
        return logits_of(model(inputs.to(device))).float().numpy()


def overall_logits(decisions: Iterable[Decision]) -> Tensor:
    """One answer for a whole recording: the mean of its ``frame_logits``, weighted by events."""
    pairs = [(x.events, x.frame_logits.numpy()) for x in decisions if x.events]
    if not pairs:
        raise ValueError("no decision saw an event; feed a recording, and then call flush")
    return torch.from_numpy(_mean(pairs))


def _decide(frame: Frame, recent: deque[tuple[int, Column]]) -> Decision:
    oldest = (recent.maxlen or 0) - len(recent) + 1
    pairs = [(rank * events, x) for rank, (events, x) in enumerate(recent, oldest) if events]
    own = recent[-1][1]
    logits = _mean(pairs) if pairs else own.copy()
    return Decision(
        frame.time,
        torch.from_numpy(logits),
        int(logits.argmax()),
        frame.events,
        torch.from_numpy(own.copy()),
    )


def _mean(weighted: Sequence[tuple[int, Column]]) -> Column:
    weights, logits = (np.array(x, np.float64) for x in zip(*weighted, strict=True))
    return np.average(logits, 0, weights).astype(np.float32)


def _as_events(piece: Any, time_unit: str | None) -> Events:
    """Also of one event alone, and of fields that go by a camera driver's names."""
    if piece is None or (isinstance(piece, list | tuple | np.ndarray) and np.size(piece) == 0):
        return np.empty(0, EVENT)
    dtype = getattr(piece, "dtype", None)
    names = list(piece) if isinstance(piece, Mapping) else getattr(dtype, "names", None) or []
    if not set("xytp") <= set(names):
        places, stated_unit = named_fields(map(str, names))
        if len(places) < 4:
            return make_events(piece, time_unit)
        piece = {field: piece[names[place]] for field, place in places.items()}
        time_unit = stated_unit or time_unit
    return make_events({field: np.atleast_1d(piece[field]) for field in "xytp"}, time_unit)
