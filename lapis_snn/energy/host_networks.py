"""Counting a spikingjelly or snntorch network, by watching it run."""

import math
import statistics
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from lapis_snn.common.batches import Batches, Inputs, tensors_of
from lapis_snn.energy.host_operators import BITS, operator_cost, synapses_cost, wiring_cost
from lapis_snn.graph.cost import Cost, Work
from lapis_snn.hosts.neurons import is_neuron, is_synapses
from lapis_snn.hosts.running import (
    Predict,
    batch_sizes,
    evaluating,
    filled_batches,
    first_input,
    spike_trains,
)


@dataclass
class LayerCount:
    """One module's own work, without its children's, summed over the samples."""

    work: Counter[tuple[str, int, Any]] = field(default_factory=Counter)
    macs: float = 0
    nonzero_macs: float = 0
    neurons: int = 0
    spikes: int = 0

    def add(self, cost: Cost, steps: int) -> None:
        """A dense network has no steps, so it does once what the SNN did in ``steps``."""
        for kind, number, bits, circuit in cost.work:
            self.work[kind, bits, circuit] += number  # type: ignore[assignment]
        self.macs += cost.macs / steps
        self.nonzero_macs += cost.nonzero_macs / steps

    def cost(self, samples: int) -> Cost:
        work = [Work(kind, n / samples, bits, how) for (kind, bits, how), n in self.work.items()]
        return Cost(work, round(self.macs / samples), self.nonzero_macs / samples, BITS, BITS)


@dataclass
class NetworkCount:
    """``attention`` names the modules that multiply two of their own signals."""

    layers: dict[str, LayerCount] = field(default_factory=dict)
    attention: set[str] = field(default_factory=set)
    samples: int = 0
    window: int = 0


def count_host(model: nn.Module, batches: Batches, predict: Predict | None) -> NetworkCount:
    count = NetworkCount()
    # In inference mode a watcher sees layers, and not the operators that they are made of.
    with torch.inference_mode(False), evaluating(model):
        for inputs in filled_batches(batches):
            if any(x.isnan().any() for x in tensors_of(inputs)):
                raise ValueError("a batch holds NaN, for which there is no spike; remove it first")
            _count_batch(model, inputs, predict, count)
    return count


def _count_batch(
    model: nn.Module, inputs: Inputs, predict: Predict | None, count: NetworkCount
) -> None:
    watcher = _Watcher(model)
    trains = spike_trains(model, inputs, predict, watcher.watching())
    windows = [window.spikes for layer in trains.values() for window in layer]
    # Some layers fold the batch into the steps, or tokens into the batch.
    steps = statistics.mode(map(len, windows))
    sizes = batch_sizes(inputs)
    samples = next((n for x in windows for n in x.shape[1:2] if n in sizes), sizes[0])
    count.samples, count.window = count.samples + samples, max(count.window, steps)
    count.attention |= watcher.attention
    for name, costs in watcher.costs.items():
        layer, module = count.layers.setdefault(name, LayerCount()), model.get_submodule(name)
        runs_once = _runs_once(module, watcher.shapes.get(name, []), steps, samples)
        for cost in costs:
            layer.add(cost, 1 if runs_once else steps)
        for _, spikes in trains.get(name, ()):
            layer.add(_neurons_cost(module, spikes.numel()), steps)
            layer.neurons += spikes.numel() // steps
            layer.spikes += int(spikes.count_nonzero())


def _runs_once(module: nn.Module, shapes: list[torch.Size], steps: int, samples: int) -> bool:
    """Whether synapses take a batch without steps, as a head that reads mean rates does."""
    if not is_synapses(module) or len(shapes) != 1 or shapes[0][0] != samples:
        return False
    return len(shapes[0]) == 2 + len(getattr(module, "kernel_size", ())) or shapes[0][1] != steps


def _neurons_cost(neuron: Any, updates: int) -> Cost:
    """Each step adds the input to the membrane, lets it leak, and compares it."""
    work = [Work("membrane", updates, BITS), Work("comparison", updates, BITS)]
    if hasattr(neuron, "beta"):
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


class _Watcher(TorchDispatchMode):
    """Files the cost of each operator under the innermost module that is running."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.costs: dict[str, list[Cost]] = {}
        self.shapes: dict[str, list[torch.Size]] = {}
        self.attention: set[str] = set()
        self._names = {module: name for name, module in model.named_modules()}
        self._neurons = {name for module, name in self._names.items() if is_neuron(module)}
        self._synapses = {name for module, name in self._names.items() if is_synapses(module)}
        self._weights = {_memory(x) for x in model.state_dict().values() if isinstance(x, Tensor)}
        self._running = [""]
        self._is_on = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            for module in self._names:
                before = module.register_forward_pre_hook(
                    self._enter, prepend=True, with_kwargs=True
                )
                stack.enter_context(before)
                stack.enter_context(module.register_forward_hook(self._leave))
            stack.callback(self._switch, False)
            self._switch(True)
            yield

    def _switch(self, on: bool) -> None:
        if on != self._is_on:
            self.__enter__() if on else self.__exit__(None, None, None)
            self._is_on = on

    def _enter(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        name, x = self._names[module], first_input(args, kwargs)
        self._running.append(name)
        if isinstance(x, Tensor):
            self.shapes.setdefault(name, []).append(x.shape)
        if name in self._neurons:
            self.costs.setdefault(name, [])
        if _has_own_kernel(module):
            self._switch(False)
            if is_synapses(module):
                self._file(synapses_cost(x, module.out_features))
            else:
                self._file(module._cost(*args, **kwargs))
                self.attention.add(name.rpartition(".")[0])

    def _leave(self, module: nn.Module, *_: Any) -> None:
        self._running.pop()
        if _has_own_kernel(module):
            self._switch(True)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        name = self._running[-1]
        cost = operator_cost(func, args, output, self._is_weight)
        if not cost.work and self._neurons.isdisjoint(self._running):
            cost = wiring_cost(func, args, output, self._is_weight)
        if cost.work:
            self._file(cost)
            has_weights = any(isinstance(x, Tensor) and self._is_weight(x) for x in args)
            if cost.macs and not has_weights and name not in self._synapses:
                self.attention.add(name)
        return output

    def _file(self, cost: Cost) -> None:
        self.costs.setdefault(self._running[-1], []).append(cost)

    def _is_weight(self, x: Tensor) -> bool:
        return _memory(x) in self._weights


def _has_own_kernel(module: nn.Module) -> bool:
    """Lapis and LAPLEX layers are counted by formula, whichever way they are computed."""
    return hasattr(module, "_cost") or hasattr(module, "to_dense")


def _memory(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()
