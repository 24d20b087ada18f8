"""Counting a network that is not one of ours, by watching it run."""

import math
import statistics
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from lapis_snn.common.batches import Batches, Inputs, tensors_of
from lapis_snn.energy.host_operators import BITS
from lapis_snn.energy.host_watcher import KnownLevels, ModuleLog, Watcher
from lapis_snn.graph.cost import Cost, Work
from lapis_snn.hosts.neurons import is_synapses, neurons_of
from lapis_snn.hosts.running import (
    Predict,
    batch_sizes,
    evaluating,
    filled_batches,
    run_window,
    spike_trains,
)


@dataclass
class LayerCount:
    """One module's own work, without its children's, summed over the samples.

    Attributes:
        macs: Of one run of the dense network.
        dense_runs: How often that network runs the module: once, or once for each frame.
    """

    work: Counter[Work] = field(default_factory=Counter)
    macs: float = 0
    nonzero_macs: float = 0
    neurons: int = 0
    spikes: float = 0
    dense_runs: int = 0

    def add(self, cost: Cost, steps: int) -> None:
        """The SNN did in ``steps`` what one run of a dense network does."""
        for work in cost.work:
            self.work[work._replace(number=1)] += work.number  # type: ignore[assignment]
        self.macs += cost.macs / steps
        self.nonzero_macs += cost.nonzero_macs / steps

    def cost(self, samples: int) -> Cost:
        work = [one._replace(number=n / samples) for one, n in self.work.items()]
        return Cost(work, round(self.macs / samples), self.nonzero_macs / samples, BITS, BITS)


@dataclass
class NetworkCount:
    """The work of all batches.

    Attributes:
        attention: Names the modules that multiply two of their own signals.
        real_macs: Of the layers that read real values; once, where every step repeats them.
        most_spikes: The most that a neuron can give in one step.
    """

    layers: dict[str, LayerCount] = field(default_factory=dict)
    attention: set[str] = field(default_factory=set)
    samples: int = 0
    window: int = 0
    real_macs: float = 0
    most_spikes: int = 1


def count_host(model: nn.Module, batches: Batches, predict: Predict | None) -> NetworkCount:
    count = NetworkCount()
    levels: KnownLevels = {}
    # In inference mode a watcher sees layers, and not the operators that they are made of.
    with torch.inference_mode(False), evaluating(model):
        for inputs in filled_batches(batches):
            if any(x.isnan().any() for x in tensors_of(inputs)):
                raise ValueError("a batch holds NaN, for which there is no spike; remove it first")
            watcher = Watcher(model, levels)
            _add_batch(count, model, inputs, watcher, *_run(model, inputs, predict, watcher))
    if not count.layers:
        raise ValueError(f"{type(model).__name__} ran no synapses and no neurons to count")
    return count


def _run(
    model: nn.Module, inputs: Inputs, predict: Predict | None, watcher: Watcher
) -> tuple[int, int]:
    """Run one batch, and tell its numbers of steps and samples."""
    sizes = batch_sizes(inputs)
    if neurons_of(model):
        trains = spike_trains(model, inputs, predict, watcher.watching())
        shapes = [window.spikes.shape for layer in trains.values() for window in layer]
        # Some layers fold the batch into the steps, or tokens into the batch.
        steps = statistics.mode(shape[0] for shape in shapes)
        return steps, next((n for x in shapes for n in x[1:2] if n in sizes), sizes[0])
    with watcher.watching():
        run_window(model, inputs, predict)
    # Activations that round have no state, and are given a batch, or a window of batches.
    rounded = [shape for log in watcher.logs.values() if log.updates for shape in log.shapes]
    if rounded and all(x[1:2] == sizes[:1] and x[0] != sizes[0] for x in rounded):
        return rounded[0][0], sizes[0]
    return 1, sizes[0]


def _add_batch(
    count: NetworkCount,
    model: nn.Module,
    inputs: Inputs,
    watcher: Watcher,
    steps: int,
    samples: int,
) -> None:
    count.samples, count.window = count.samples + samples, max(count.window, steps)
    count.attention |= watcher.attention
    # A dense network runs a still image once, but it must run each of a recording's frames.
    first = next((log for log in watcher.logs.values() if log.products), ModuleLog())
    is_still = _repeats(first, steps, samples) or not _holds_frames(inputs, steps, samples)
    for name, log in watcher.logs.items():
        layer, module = count.layers.setdefault(name, LayerCount()), model.get_submodule(name)
        runs = 1 if _runs_once(module, log.shapes, steps, samples) else steps
        layer.dense_runs += samples * (1 if is_still else runs)
        copies = runs if _repeats(log, steps, samples) else 1
        for cost, sums in log.products:
            is_folded_away = sums is not None and sums.is_folded and not sums.is_read
            layer.add(replace(cost, work=()) if is_folded_away else cost, runs)
            count.real_macs += sum(x.number for x in cost.work if x.circuit == "float mac") / copies
        for cost in log.wiring:
            layer.add(cost if name in watcher.attention else _outside_attention(cost), runs)
        if log.updates:
            layer.add(_neurons_cost(module, log.updates), steps)
            layer.neurons += log.updates // steps
            layer.spikes += log.spikes
            count.most_spikes = max(count.most_spikes, log.most_spikes)


def _outside_attention(cost: Cost) -> Cost:
    """A sum of spikes stands for synapses only in attention. Elsewhere it pools, or reads out."""
    work = [x._replace(kind="membrane") if x.kind == "synaptic" else x for x in cost.work]
    return replace(cost, work=work)


def _repeats(log: ModuleLog, steps: int, samples: int) -> bool:
    """Whether a layer multiplied the same real values at every step."""
    if not log.real_rows or len(rows := torch.cat(log.real_rows)) % (steps * samples):
        return False
    arranged = rows.view(1, steps, -1), rows.view(samples, steps, -1)
    return any(torch.allclose(x, x[:, :1], rtol=1e-9, atol=0) for x in arranged)


def _holds_frames(inputs: Inputs, steps: int, samples: int) -> bool:
    """Whether the input has an axis of time, along which it changes."""
    x = tensors_of(inputs)[0]
    axes = [axis for axis in (0, 1) if x.shape[axis : axis + 1] == (steps,) and x.dim() > 2]
    frames = [x.movedim(axis, 0) for axis in axes if x.shape[1 - axis] == samples]
    return bool(frames) and not any((x == x[:1]).all() for x in frames)


def _runs_once(module: nn.Module, shapes: list[torch.Size], steps: int, samples: int) -> bool:
    """Whether synapses take a batch without steps, as a head that reads mean rates does."""
    if not is_synapses(module) or len(shapes) != 1 or shapes[0][0] != samples:
        return False
    return len(shapes[0]) == 2 + len(getattr(module, "kernel_size", ())) or shapes[0][1] != steps


def _neurons_cost(neuron: Any, updates: int) -> Cost:
    """Each step adds the input to the membrane, lets it leak, and compares it."""
    work = [Work("membrane", updates, BITS), Work("comparison", updates, BITS)]
    if isinstance(getattr(neuron, "rnn", None), nn.RNN):
        leak = 1 - neuron.rnn.weight_hh_l0.diagonal()
    elif hasattr(neuron, "beta"):
        leak = 1 - torch.as_tensor(neuron.beta).clamp(0, 1)
    elif isinstance(getattr(neuron, "w", None), Tensor):
        leak = neuron.w.sigmoid()
    else:
        leak = 1 / torch.as_tensor(getattr(neuron, "tau", math.inf))
    if leak.any():
        is_a_shift = bool((torch.frexp(leak.float().cpu()).mantissa == 0.5).all())
        multiplying = Work("multiplication", updates, BITS, "multiply")
        work.append(Work("shift", updates, BITS) if is_a_shift else multiplying)
    return Cost(work)
