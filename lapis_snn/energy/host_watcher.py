"""Watching a network run one batch, and filing what each of its modules does."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.backends import mha
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from lapis_snn.energy.host_operators import Product, dense_cost, product_cost, wiring_cost
from lapis_snn.energy.host_signals import Signals, Sums
from lapis_snn.graph.cost import Cost
from lapis_snn.hosts.neurons import is_neuron, is_synapses, spikes_of
from lapis_snn.hosts.running import first_input
from lapis_snn.hosts.spike_levels import Levels, find_levels, may_be_staircase

#: For a module and the shape of its input. Finding them takes runs, so batches share them.
KnownLevels = dict[tuple[nn.Module, torch.Size], Levels | None]


class CountedByFormula(nn.Module):
    """Attention that states its own cost, whichever kernel computes it."""

    def cost(self, *args: Any, **kwargs: Any) -> Cost:
        """What a call with these arguments spends, beside dot-product attention at each step."""
        raise NotImplementedError


@dataclass
class ModuleLog:
    """What one module did itself, without its children.

    Attributes:
        products: The costs of its synapses and products of matrices, each with its output.
        wiring: Those of its gates and sums.
        real_rows: A number for each row of the real values that it multiplied, in order.
        shapes: Of its input in each call.
        updates: For neurons, the values that they gave.
        most_spikes: The most that one such value can stand for.
    """

    products: list[tuple[Cost, Sums | None]] = field(default_factory=list)
    wiring: list[Cost] = field(default_factory=list)
    real_rows: list[Tensor] = field(default_factory=list)
    shapes: list[torch.Size] = field(default_factory=list)
    updates: int = 0
    spikes: float = 0
    most_spikes: int = 1


class Watcher(TorchDispatchMode):
    """Files the cost of each operator under the innermost module that is running.

    Attributes:
        logs: By the module's name, in the order in which they first did something.
        attention: The modules that multiply two of their own signals.
    """

    def __init__(self, model: nn.Module, levels: KnownLevels) -> None:
        super().__init__()
        self.logs: dict[str, ModuleLog] = {}
        self.attention: set[str] = set()
        self._shapes: dict[str, list[torch.Size]] = defaultdict(list)
        self._names = {module: name for name, module in model.named_modules()}
        self._synapses = {name for module, name in self._names.items() if is_synapses(module)}
        self._by_formula = {name for x, name in self._names.items() if _has_formula(x)}
        self._levels = levels
        self._signals = Signals([*model.parameters(), *model.buffers()])
        self._running = [""]
        self._firing: list[tuple[nn.Module, Levels | None]] = []
        self._is_on = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            for module in self._names:
                before = module.register_forward_pre_hook(
                    _unseen(self._enter), prepend=True, with_kwargs=True
                )
                stack.enter_context(before)
                stack.enter_context(module.register_forward_hook(_unseen(self._leave)))
            # torch's fused attention shows no products.
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
            mha.set_fastpath_enabled(False)
            stack.callback(self._switch, False)
            self._switch(True)
            yield

    def _switch(self, on: bool) -> None:
        if on != self._is_on:
            self.__enter__() if on else self.__exit__(None, None, None)
            self._is_on = on

    def _log(self) -> ModuleLog:
        name = self._running[-1]
        return self.logs.setdefault(name, ModuleLog(shapes=self._shapes[name]))

    def _enter(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        name, x = self._names[module], first_input(args, kwargs)
        self._running.append(name)
        self._switch(False)
        if isinstance(x, Tensor):
            self._shapes[name].append(x.shape)
            self._note_neurons(module, x, is_alone=len(args) + len(kwargs) == 1)
        if isinstance(module, CountedByFormula):
            self._file(Product(module.cost(*args, **kwargs)))
            self.attention.add(name.rpartition(".")[0])
        elif name in self._by_formula:
            # A LAPLEX layer stands for its matrix, however it is computed.
            self._file(dense_cost(x, module.out_features, self._signals))
        self._resume()

    def _resume(self) -> None:
        self._switch(self._by_formula.isdisjoint(self._running))

    def _note_neurons(self, module: nn.Module, x: Tensor, is_alone: bool) -> None:
        """An activation that rounds, as in E-SpikeFormer and QCFS, is a layer of neurons too."""
        fires = is_neuron(module)
        if self._firing or not (fires or (is_alone and may_be_staircase(module))):
            return
        if (module, x.shape) not in self._levels:
            self._levels[module, x.shape] = find_levels(module, x)
        if (levels := self._levels[module, x.shape]) or fires:
            self._firing.append((module, levels))
            self._signals.mark_read(x)
            self._log()

    def _leave(self, module: nn.Module, _: Any, output: Any) -> None:
        self._switch(False)
        if self._firing and self._firing[-1][0] is module:
            (_, levels), output, log = self._firing.pop(), spikes_of(output), self._log()
            spikes = levels.spikes(output) if levels else output != 0
            log.updates += output.numel()
            log.spikes += spikes.cpu().sum(dtype=torch.float64).item()
            if levels:
                log.most_spikes = max(log.most_spikes, levels.most or int(spikes.max()))
                self._signals.mark_spikes(output, spikes)
        self._running.pop()
        if len(self._running) == 1:
            self._signals.mark_read(output)
        self._resume()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, self._running[-1]
        output = func(*args, **kwargs)
        if product := product_cost(func, args, output, self._signals):
            has_weights = any(isinstance(x, Tensor) and self._signals.is_constant(x) for x in args)
            if self._firing and not self._is_synapses_of_neurons(name, args):
                self._log().wiring.append(Cost(product.cost.work))
            else:
                self._file(product)
                if not has_weights and name not in self._synapses:
                    self.attention.add(name)
            return output
        if not self._firing and (cost := wiring_cost(func, args, output, self._signals)).work:
            self._log().wiring.append(cost)
            if cost.macs:
                self.attention.add(name)
        self._signals.follow(func, args, kwargs, output)
        return output

    def _is_synapses_of_neurons(self, name: str, args: Any) -> bool:
        """Products inside neurons move their membranes, but for recurrent or input weights."""
        rnn: Any = getattr(self._firing[-1][0], "rnn", None)
        if not hasattr(rnn, "weight_ih_l0"):
            return name in self._synapses
        # LeakyParallel keeps its input weights in an RNN, whose own weights are the leak.
        return args[-1].untyped_storage() is rnn.weight_ih_l0.untyped_storage()

    def _file(self, product: Product) -> None:
        log = self._log()
        log.products.append((product.cost, product.sums))
        if (x := product.real_input) is not None:
            rows = torch.atleast_2d(x).flatten(1).cpu().double()
            log.real_rows.append(rows @ torch.linspace(1, 2, rows.shape[1], device="cpu").double())


def _has_formula(module: nn.Module) -> bool:
    return isinstance(module, CountedByFormula) or hasattr(module, "to_dense")


def _unseen(hook: Callable[..., None]) -> Callable[..., None]:
    """Attention that was swapped for Lapis would take the hook's products for its own."""

    def run(*arguments: Any) -> None:
        with torch._C.DisableTorchFunction():
            hook(*arguments)

    return run
