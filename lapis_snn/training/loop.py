"""A training run that can be left alone: it logs, checkpoints and resumes."""

import dataclasses
import logging
import math
import time
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lapis_snn.common.copies import copy_of
from lapis_snn.common.files import PathLike, check_writable, claiming
from lapis_snn.converters.frontend.prepare import unwrapped
from lapis_snn.datasets import Split
from lapis_snn.datasets.model_data import is_for_streams, remember_data
from lapis_snn.faults import inject
from lapis_snn.hosts.running import device_of
from lapis_snn.nn import InputQuantizer
from lapis_snn.nn.network import Network
from lapis_snn.training import processes
from lapis_snn.training.augmentation import RandomMoments, augment, mirror, mix
from lapis_snn.training.checkpoints import Run
from lapis_snn.training.divergence import Watch
from lapis_snn.training.evaluation import (
    Loader,
    batches,
    checked_logits,
    progress_bar,
    score_samples,
    take,
)
from lapis_snn.training.identity import settings_of
from lapis_snn.training.optimizers import learning_rate, make_optimizers, update
from lapis_snn.training.recipes import Recipe
from lapis_snn.training.recomputing import recomputing
from lapis_snn.training.sparsifying import SparsitySchedule, has_dead_zones
from lapis_snn.training.student import Student, check_student

logger = logging.getLogger(__name__)


def train(
    model: nn.Module,
    split: Split,
    recipe: Recipe,
    *,
    teacher: nn.Module | None = None,
    seed: int = 0,
    validation: Split | None = None,
    checkpoint: PathLike | None = None,
    resume: bool = False,
    origin: str | None = None,
    amp: bool = False,
    workers: int = 0,
    progress: bool = False,
) -> list[dict[str, float]]:
    """Train a classifier in place, on its device, and leave it in evaluation mode.

    If a process group exists, as under ``torchrun``, its processes share each batch.

    Args:
        model: Any module that maps samples to logits; the recipe's own model is not built here.
        split: The training samples.
        recipe: Schedule, optimiser and augmentation.
        teacher: The float model of a QNN, for the recipe's ``distillation``.
        seed: Of the order and the augmentation.
        validation: Scored after each epoch, for the log only. For streams, by the busiest inputs.
        checkpoint: A file to write after each epoch.
        resume: Continue from ``checkpoint`` if it exists, to the weights of an unbroken run.
        origin: A name for the weights that a fine-tune starts from. A resumed run must repeat it.
        amp: Compute in bfloat16 where autocast finds that safe.
        workers: Processes that load samples.
        progress: Show progress bars.

    Returns:
        For each epoch its ``epoch``, ``loss``, ``seconds`` and perhaps ``validation_accuracy``.

    Raises:
        FloatingPointError: The loss or a gradient is not finite. The checkpoint is left as it was.
    """
    if min(len(split), recipe.batch_size) < processes.count():
        raise ValueError(f"a batch needs a sample for each of {processes.count()} processes")
    if not any(x.requires_grad for x in model.parameters()):
        raise ValueError(
            f"{type(model).__name__} has no weight to learn; train a QNN, then freeze it"
        )
    path = None if checkpoint is None else check_writable(checkpoint)
    with claiming(path) if path and processes.rank() == 0 else nullcontext():
        settings = settings_of(model, split, recipe, seed, amp, origin) if path else {}
        learner = _with_further_losses(model, teacher, split, recipe)
        schedule = _sparsity_schedule(model, split, recipe)
        remember_data(model, split)
        run = _start(model, split, recipe, settings)
        if path and path.exists():
            if not resume:
                raise ValueError(f"{path} holds an earlier run; resume it (--resume), or delete it")
            run.restore(path)
            logger.info("resuming after epoch %d", len(run.history))
        elif resume:
            logger.info("there is no checkpoint %s, so the run starts anew", path)

        result = run.models["average" if recipe.averaging else "model"]
        shared = DistributedDataParallel(learner) if processes.count() > 1 else learner
        for epoch in range(len(run.history), recipe.epochs):
            began = time.perf_counter()
            loss = _train_epoch(
                run, shared, schedule, split, recipe, epoch, seed, amp, workers, progress
            )
            processes.share_buffers(run.models)
            record = {"epoch": epoch + 1, "loss": float(loss)}
            if validation is not None:
                score = score_samples(result, validation, workers=workers)
                record["validation_accuracy"] = score.accuracy
            run.history.append(record | {"seconds": time.perf_counter() - began})
            _report(run, recipe, path)
    model.load_state_dict(result.state_dict())
    if schedule:
        schedule.finish()
    model.eval()
    return run.history


def _with_further_losses(
    model: nn.Module, teacher: nn.Module | None, split: Split, recipe: Recipe
) -> nn.Module:
    if not (recipe.spike_penalty or (recipe.distillation and teacher is not None)):
        return model
    example = next(iter(batches(take(split, 32))))[0].to(device_of(model))
    return Student(model.eval(), teacher, example, recipe.distillation, recipe.spike_penalty)


def _sparsity_schedule(model: nn.Module, split: Split, recipe: Recipe) -> SparsitySchedule | None:
    if not (recipe.sparsity or has_dead_zones(model)):
        return None
    check_student(model)
    samples = torch.cat([x for x, _ in batches(take(split, 64))]).to(device_of(model))
    return SparsitySchedule(model, samples, recipe.sparsity)


def _start(model: nn.Module, split: Split, recipe: Recipe, settings: dict[str, Any]) -> Run:
    for layer in model.modules():
        # Here and not on each process's first batch, so that all agree.
        if isinstance(layer, InputQuantizer) and not layer.calibrated:
            layer.calibrate(torch.cat([x for x, _ in batches(take(split, 64))]), signed=True)
    models = nn.ModuleDict({"model": model})
    if recipe.averaging:
        models["average"] = copy_of(model)
    return Run(settings, models, make_optimizers(model, recipe))


def _train_epoch(
    run: Run,
    model: nn.Module,
    schedule: SparsitySchedule | None,
    split: Split,
    recipe: Recipe,
    epoch: int,
    seed: int,
    amp: bool,
    workers: int,
    progress: bool,
) -> Tensor:
    seed, device = int(seed) % 2**64, device_of(model)
    order = np.random.default_rng([seed, epoch]).permutation(len(split))
    # Batches of almost equal size: a last one of two samples would spoil batch norm.
    count = min(math.ceil(len(split) / recipe.batch_size), len(split) // processes.count())
    mine = [x[processes.rank() :: processes.count()].tolist() for x in np.array_split(order, count)]
    pin = device.type == "cuda"
    samples = RandomMoments(split, [seed, epoch, 0]) if is_for_streams(split) else split
    loader = Loader(samples, batch_sampler=mine, num_workers=workers, pin_memory=pin)
    random = np.random.default_rng([seed, epoch, 1 + processes.rank()])

    model.train()
    losses, watch = [], Watch(model, device, epoch)
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[device] if pin else []))
        # For dropout, in a model that has it.
        noise_seed = int(random.integers(2**63))
        torch.manual_seed(noise_seed)
        if recipe.drop or recipe.jitter:
            stack.enter_context(inject(model, recipe.drop, recipe.jitter, noise_seed))
        if recipe.activation_checkpointing:
            stack.enter_context(recomputing(model))
        title = f"epoch {epoch + 1}/{recipe.epochs}" * progress
        for step, batch in enumerate(progress_bar(loader, title), epoch * count):
            if schedule:
                schedule.before_update(step, recipe.epochs * count)
            x, labels = (part.to(device, non_blocking=pin) for part in batch)
            x, labels = _augmented(x, labels, split, recipe, random)
            x, share = mix(x, recipe.mixup, random)
            try:
                loss = _accumulate(model, x, labels, share, split, recipe, amp)
            except ValueError:
                # Weights that have diverged unseen may be what a layer refuses.
                watch.look()
                raise
            losses.append(processes.total(loss) / processes.count())
            watch.gradients(losses[-1])
            update(run.optimizers, learning_rate(recipe, step, recipe.epochs * count))
            watch.taus()
            if recipe.averaging:
                # The early weights are poor, so at first the average forgets quickly.
                _average(run.models, min(recipe.averaging, step / (step + 9)))
    watch.look()
    return torch.stack(losses).mean()


def _accumulate(
    model: nn.Module,
    x: Tensor,
    labels: Tensor,
    share: float,
    split: Split,
    recipe: Recipe,
    amp: bool,
) -> Tensor:
    """Set the gradients of the batch's mean loss, a micro-batch at a time, and give that loss."""
    count = math.ceil(len(x) / (recipe.micro_batch_size or len(x)))
    pieces = zip(*(y.tensor_split(count) for y in (x, labels, labels.roll(1))), strict=True)
    model.zero_grad()
    total = torch.zeros((), device=x.device)
    for number, (samples, own, partners) in enumerate(pieces, 1):
        # The processes need only exchange the whole batch's gradient.
        alone = isinstance(model, DistributedDataParallel) and number < count
        with model.no_sync() if alone else nullcontext():  # type: ignore[operator]
            with torch.autocast(x.device.type, torch.bfloat16) if amp else nullcontext():
                logits, further = _forward(model, samples, split)
            loss = _loss(logits, own, partners, share, recipe.label_smoothing) + further
            loss = loss * (len(samples) / len(x))
            loss.backward()
        total += loss.detach()
    return total


def _augmented(
    x: Tensor, labels: Tensor, split: Split, recipe: Recipe, random: np.random.Generator
) -> tuple[Tensor, Tensor]:
    if recipe.flip and split.mirrored_labels:
        x, labels = mirror(x, labels, split.mirrored_labels, random)
        recipe = dataclasses.replace(recipe, flip=False)
    return augment(x, recipe, random, events=split.kind == "events"), labels


def _forward(model: nn.Module, x: Tensor, split: Split) -> tuple[Tensor, Tensor | float]:
    """The logits, and what a `Student` adds to the loss."""
    inner = unwrapped(model)
    try:
        output, further = model(x) if isinstance(inner, Student) else (model(x), 0.0)
    except ValueError as error:
        if "more than 1 value per channel" not in str(error):
            raise
        raise ValueError(
            "a batch of one sample leaves this model's batch norm a single value; "
            "use at least 2 samples and a batch size of at least 3, in each process and micro-batch"
        ) from error
    logits = checked_logits(output, len(x), split).float()
    network = inner.qnn if isinstance(inner, Student) else inner
    if isinstance(network, Network) and network.signature.softmax == "softmax":
        # The logarithms of probabilities are the logits again, but for a constant.
        logits = logits.clamp(min=torch.finfo(logits.dtype).tiny).log()
    return logits, further


def _loss(
    logits: Tensor, labels: Tensor, partners: Tensor, share: float, smoothing: float
) -> Tensor:
    own, others = (nn.functional.one_hot(x, logits.shape[1]).float() for x in (labels, partners))
    targets = others.lerp(own, share)
    return nn.functional.cross_entropy(logits, targets, label_smoothing=smoothing)


def _average(models: nn.ModuleDict, decay: float) -> None:
    states = (models[name].state_dict().values() for name in ("average", "model"))
    for average, latest in zip(*states, strict=True):
        if average.is_floating_point():
            average.lerp_(latest, 1 - decay)
        else:
            average.copy_(latest)


def _report(run: Run, recipe: Recipe, path: Path | None) -> None:
    if not all(x.isfinite().all() for x in run.models.state_dict().values()):
        raise FloatingPointError("a weight is no longer finite; lower the learning rate")
    if processes.rank() == 0:
        if path:
            run.write(path)
        figures = {key: value for key, value in run.history[-1].items() if key != "epoch"}
        line = ", ".join(f"{key.replace('_', ' ')} {value:.4g}" for key, value in figures.items())
        logger.info("epoch %d/%d: %s", len(run.history), recipe.epochs, line)
