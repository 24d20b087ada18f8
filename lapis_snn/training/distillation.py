"""Training a converted network against its float model, with no labels."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from lapis_snn.common.batches import Batches, count_samples, to_device
from lapis_snn.common.copies import copy_of
from lapis_snn.common.counts import check_count
from lapis_snn.converters.passes.sample import checked_batches, keep_samples
from lapis_snn.functional.coding import check_window
from lapis_snn.hosts.running import device_of
from lapis_snn.nn import InputQuantizer, LapisAttention, Quantizer
from lapis_snn.nn.converted_attention import ConvertedAttention, DistanceAttention
from lapis_snn.nn.network import Layer, Network
from lapis_snn.nn.synapses import RoundedSynapses
from lapis_snn.training.divergence import Watch
from lapis_snn.training.evaluation import progress_bar
from lapis_snn.training.optimizers import learning_rate as rate_at
from lapis_snn.training.optimizers import make_optimizers, update
from lapis_snn.training.recipes import Recipe
from lapis_snn.training.sparsifying import SparsitySchedule
from lapis_snn.training.student import Student, check_student

logger = logging.getLogger(__name__)

Qnn = TypeVar("Qnn", bound=Network[Layer])

_SAMPLES_KEPT = 256


def distill(
    qnn: Qnn,
    teacher: nn.Module,
    batches: Batches,
    *,
    epochs: int = 1,
    windows: Sequence[int] = (),
    sparsity: float | None = None,
    spike_penalty: float = 0.0,
    learning_rate: float | None = None,
    amp: bool = False,
    progress: bool = False,
) -> Qnn:
    """Quantisation-aware training on a teacher's results and features, with no labels.

    The loss adds three relative squared errors: of the results, of what the last layer reads, and
    the mean of those after each residual sum. A shorter window covers the same ranges with fewer
    codes, and tau shrinks with them. For the gradient of the spike penalty, a code z counts as ``1
    - exp(-8 |z| / T)`` spikes.

    Args:
        qnn: From `quantize` or `lapis_vit`. It is left as it is, and so is the teacher.
        teacher: The float model that it was made from. Of another, only the results are matched,
            and those features whose layers have the same name and shape.
        batches: As for `quantize`, but read once an epoch. An iterator is kept in memory.
        epochs: Of each stage.
        windows: One stage for each, in falling order, such as ``(31, 15)``. A layer that was given
            a longer window than the rest keeps it. By default one stage keeps all windows.
        sparsity: As in `quantize`, but reached gradually. None keeps what the QNN has.
        spike_penalty: The weight of the share of neurons that fire, against squared errors of
            about 0.1. ``sparsity`` saves far more.
        learning_rate: The peak, as a share of each tensor's root mean square. By default it is
            0.0004, or 0.0012 for weights of fewer than 8 bits. At 8 bits, 0.002 spoils a pretrained
            transformer, but a small network may need more.
        amp: Compute in bfloat16 where autocast finds that safe, as in `train`.
        progress: Show progress bars.

    Returns:
        A trained copy in evaluation mode, on the QNN's device.

    >>> from lapis_snn.converters import quantize
    >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 2)), torch.randn(64, 4)
    >>> qnn = distill(quantize(model, [x], window=63), model, x.split(16), windows=(31, 15))
    >>> qnn["1.codes"].window
    15
    """
    check_student(qnn)
    if not isinstance(teacher, nn.Module):
        raise ValueError(f"teacher must be a float torch.nn.Module, got {type(teacher).__name__}")
    recipe = Recipe(
        epochs=check_count("epochs", epochs),
        optimizer="scaled-adamw",
        learning_rate=_usual_rate(qnn) if learning_rate is None else learning_rate,
        weight_decay=0.0,
        sparsity=sparsity,
        spike_penalty=spike_penalty,
    )
    windows = list(windows) or [usual_window(qnn)]
    check_stages(usual_window(qnn), windows)
    if isinstance(batches, torch.Tensor | dict) or not isinstance(batches, Sized):
        batches = list(checked_batches(batches))
    with torch.inference_mode(False), torch.enable_grad():
        qnn = copy_of(qnn).requires_grad_()
        example = to_device(next(checked_batches(batches)), device_of(qnn))
        student = Student(qnn.eval(), teacher, example, 1.0, spike_penalty)
        samples = to_device(keep_samples(_first_batches(batches), _SAMPLES_KEPT), device_of(qnn))
        schedule = SparsitySchedule(qnn, samples, sparsity)
        for stage, window in enumerate(windows):
            shorten_window(qnn, window)
            updates = recipe.epochs * len(batches)
            adjust = partial(_adjust, schedule, stage * updates, len(windows) * updates)
            _stage(student, batches, recipe, f"window {window}", adjust, amp, progress)
        schedule.finish()
    qnn.zero_grad()
    return qnn


def _usual_rate(qnn: nn.Module) -> float:
    """A weight starts on a level, and changes nothing until it is halfway to the next."""
    bits = [x.weight_bits for x in qnn.modules() if isinstance(x, RoundedSynapses)]
    return 0.0012 if bits and max(bits) < 8 else 0.0004


def check_stages(window: int, windows: Sequence[int]) -> None:
    for each in windows:
        check_window(each)
    if [window, *windows] != sorted([window, *windows], reverse=True):
        raise ValueError(
            f"windows must fall from the QNN's own, which is {window}, got {list(windows)}; "
            "for a longer window, quantize the model again"
        )


def usual_window(qnn: nn.Module) -> int:
    """The window that most layers of neurons have."""
    layers = [x for x in qnn.modules() if isinstance(x, Quantizer)]
    inner = [x for x in layers if not isinstance(x, InputQuantizer)]
    return Counter(x.window for x in inner or layers).most_common(1)[0][0]


@torch.no_grad()
def shorten_window(qnn: nn.Module, window: int) -> None:
    """Let fewer codes cover the same ranges, in place."""
    usual = usual_window(qnn)
    for layer in qnn.modules():
        if window < getattr(layer, "window", 0) <= usual:
            change_window(layer, window)


@torch.no_grad()
def change_window(layer: Any, window: int) -> None:
    """Give one layer, but not its children, ``window`` codes over the same ranges."""
    if not isinstance(layer, Quantizer | ConvertedAttention | LapisAttention):
        return
    ratio, layer.window = torch.tensor(layer.window / window), int(window)
    if isinstance(layer, Quantizer):
        scales, zero_points = layer.grid
        layer.set_grid(scales * ratio, (zero_points / ratio).round().long())
        if layer.spared_tokens is not None:
            sizes = ((layer.dead_zone + 0.5) / ratio).floor().clamp(max=window - 1)
            layer.set_dead_zone(sizes, layer.spared_tokens)
    elif isinstance(layer, DistanceAttention | LapisAttention):
        layer.log_tau.sub_(ratio.log())
        if hasattr(layer, "shifts"):
            layer.shifts.div_(ratio)  # type: ignore[operator]


def _first_batches(batches: Batches) -> Iterator[Any]:
    """As many as hold the samples on which sparsity is measured; an epoch could be very long."""
    count = 0
    for batch in checked_batches(batches):
        yield batch
        if (count := count + count_samples(batch)) >= _SAMPLES_KEPT:
            return


def _adjust(schedule: SparsitySchedule, earlier: int, updates: int, update: int) -> None:
    schedule.before_update(earlier + update, updates)


def _stage(
    student: Student,
    batches: Any,
    recipe: Recipe,
    title: str,
    adjust: Callable[[int], None],
    amp: bool,
    progress: bool,
) -> None:
    device, optimizers = device_of(student), make_optimizers(student.qnn, recipe)
    for epoch in range(recipe.epochs):
        losses, watch = [], Watch(student, device, epoch)
        name = f"{title}, epoch {epoch + 1}/{recipe.epochs}"
        each = checked_batches(progress_bar(batches, name * progress))
        for step, x in enumerate(each, epoch * len(batches)):
            adjust(step)
            student.zero_grad()
            with torch.autocast(device.type, torch.bfloat16) if amp else nullcontext():
                loss = student(to_device(x, device))[1]
            loss.backward()
            losses.append(loss.detach())
            watch.gradients(losses[-1])
            update(optimizers, rate_at(recipe, step, recipe.epochs * len(batches)))
            watch.taus()
        watch.look()
        logger.info("%s: loss %.4g", name, torch.stack(losses).mean())
