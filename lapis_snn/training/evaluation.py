"""Accuracy on labelled samples, and choosing which samples."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from tqdm.auto import tqdm

from lapis_snn.datasets.model_data import check_framing, is_for_streams
from lapis_snn.datasets.split import Identity, Split
from lapis_snn.hosts.running import device_of
from lapis_snn.measure.accuracy import Trial, main_result, run_trials
from lapis_snn.training import processes
from lapis_snn.training.stream_scores import StreamScore, courses, summed_up


class Score(NamedTuple):
    """The share of samples, from 0 to 1, whose largest logit is their label's."""

    accuracy: float
    samples: int


def evaluate(model: nn.Module, split: Split, *, workers: int = 0, progress: bool = False) -> Score:
    """Score a QNN, integer network or SNN, on its device. Logits with a NaN count as wrong.

    Under ``torchrun`` the processes share the work, and each sample counts once. A model for
    streams is scored on whole recordings, as in `evaluate_stream`.
    """
    _check_fit(model, split)
    if not (is_for_streams(model) and is_for_streams(split)):
        return score_samples(model, split, workers=workers, progress=progress)
    mine = progress_bar(_own_share(split), "evaluate" * progress)
    return _score(model, split, [course.overall for course in courses(model, split, mine)])


def evaluate_stream(
    model: nn.Module, split: Split, *, joined: bool = False, seed: int = 0, progress: bool = False
) -> StreamScore:
    """Play recordings to a model for streams, and score its decisions as they run.

    Args:
        model: A QNN, integer network or SNN, as `Stream` takes it.
        split: From `load_split`, with the model's ``preprocessing``.
        joined: Play all to one stream, in a random order and with no pause or reset between them.
        seed: Of that order.
        progress: Show a progress bar.
    """
    _check_fit(model, split)
    order = torch.randperm(len(split), generator=torch.Generator().manual_seed(seed)).tolist()
    found = list(courses(model, split, progress_bar(order, "evaluate" * progress), joined))
    return summed_up(found, split.preprocessing._clock.frame)


def score_samples(
    model: nn.Module, split: Split, *, workers: int = 0, progress: bool = False
) -> Score:
    """By one input a sample, which for a stream is the busiest of a recording."""
    _check_fit(model, split)
    mine, pin = _own_share(split), device_of(model).type == "cuda"
    # A GPU idles on small batches. An SNN splits them again to bound its memory.
    room = 8 if pin else 1
    loader = batches(split, mine, workers=workers, title="evaluate" * progress, pin=pin, room=room)
    trial = Trial()
    if mine:
        run_trials(model, loader, [trial], lambda net, x: checked_logits(net(x), len(x), split))
    return _score(model, split, trial.hits)


def _check_fit(model: nn.Module, split: Split) -> None:
    if len(split) == 0:
        raise ValueError("there is no sample to evaluate")
    check_framing(model, split)


def _own_share(split: Split) -> range:
    return range(processes.rank(), len(split), processes.count())


def _score(model: nn.Module, split: Split, hits: list[bool]) -> Score:
    correct = processes.total(torch.tensor(sum(hits), device=device_of(model)))
    return Score(correct.item() / len(split), len(split))


def checked_logits(output: Any, samples: int, split: Split) -> Tensor:
    """Refuse logits that would broadcast against the labels, or that lack one of them."""
    logits, classes = main_result(output), int(split.labels.max()) + 1
    shape = list(logits.shape) if isinstance(logits, Tensor) else None
    if shape is None or len(shape) != 2 or shape[0] != samples or shape[1] < classes:
        raise ValueError(
            f"the model gave {type(logits).__name__ if shape is None else shape}, but these "
            f"samples need logits [{samples}, {classes}]; flatten its output, or give it a head "
            "for these classes"
        )
    return logits


class Loader(DataLoader[Any]):
    """Reports a file that a worker could not read in the reader's words, without the traceback."""

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        try:
            yield from super().__iter__()
        except (ValueError, OSError, ImportError) as error:
            pieces = re.split(rf"^{type(error).__name__}: ", str(error), flags=re.MULTILINE)
            if len(pieces) == 1:
                raise
            raise type(error)(pieces[-1].strip()) from error


def batches(
    split: Split,
    indices: Sequence[int] | None = None,
    *,
    workers: int = 0,
    title: str = "",
    pin: bool = False,
    room: int = 1,
) -> Iterable[Any]:
    """Batches of samples in order, under a progress bar if it has a ``title``.

    Those of large samples are ``room`` times as large as suits a CPU.
    """
    # About as many values as a hundred CIFAR images, however large a sample is.
    size = min(256, room * max(8, 2**18 // torch.Size(split.shape).numel()))
    loader = Loader(
        split,
        size,
        sampler=indices,
        num_workers=workers,
        pin_memory=pin,
        generator=torch.Generator(),
    )
    return progress_bar(loader, title)


def progress_bar(steps: Iterable[Any], title: str) -> Iterable[Any]:
    shown = bool(title) and processes.rank() == 0
    # None leaves the bar out of logs that are no terminal.
    return tqdm(steps, title, leave=False, disable=None if shown else True)


class Part(Split):
    """Some samples of a split."""

    def __init__(self, whole: Split, indices: Tensor) -> None:
        super().__init__(whole.classes, whole.labels[indices].numpy(), whole.shape)
        self.kind, self._whole, self._indices = whole.kind, whole, indices.tolist()
        self.mirrored_labels, self.preprocessing = whole.mirrored_labels, whole.preprocessing
        self.drawn = whole.drawn

    def _sample(self, index: int) -> Tensor:
        return self._whole[self._indices[index]][0]

    def _events(self, index: int) -> Any:
        return self._whole._events(self._indices[index])

    def _identity(self, index: int) -> Identity:
        return self._whole._identity(self._indices[index])

    def _fingerprint(self) -> object:
        return self._whole._fingerprint(), self._indices


def take(split: Split, count: int) -> Split:
    """The first ``count`` samples, or of a split that is sorted by class, evenly spaced ones."""
    if count >= len(split):
        return split
    return Part(split, _taken(split, count))


def leave(split: Split, count: int) -> Split:
    """The samples that `take` does not take."""
    return parted(split, _taken(split, count))[0]


def hold_out(split: Split, count: int) -> tuple[Split, Split]:
    """Part a split into the rest and its last ``count`` samples, spaced out as in `take`."""
    if not 0 < count < len(split):
        raise ValueError(f"validation must be 1 to {len(split) - 1} samples here, got {count}")
    return parted(split, _spaced(split, count) if _is_sorted(split) else slice(-count, None))


def parted(split: Split, chosen: Tensor | slice) -> tuple[Split, Split]:
    """The other samples and the chosen ones, which are given as indices, a mask or a slice."""
    held = torch.zeros(len(split), dtype=torch.bool)
    held[chosen] = True
    return Part(split, (~held).nonzero()[:, 0]), Part(split, held.nonzero()[:, 0])


def _taken(split: Split, count: int) -> Tensor:
    return _spaced(split, count) if _is_sorted(split) else torch.arange(count)


def _is_sorted(split: Split) -> bool:
    return len(split.labels.unique_consecutive()) == len(split.labels.unique())


def _spaced(split: Split, count: int) -> Tensor:
    return (2 * torch.arange(count) + 1) * len(split) // (2 * count)
