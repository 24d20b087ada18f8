"""Putting faults on a network's layers of neurons, and taking them off again."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from lapis_snn.common.text import printable
from lapis_snn.faults.draws import Faults, check_faults
from lapis_snn.faults.trains import Trains
from lapis_snn.functional.coding import Coding
from lapis_snn.graph import IntegerNetwork, Node
from lapis_snn.graph.runner import FrozenNetwork
from lapis_snn.hosts.neurons import neurons_of, spikes_of
from lapis_snn.nn import Quantizer


def inject(
    snn: nn.Module, drop: float = 0.0, jitter: float = 0.0, seed: int = 0
) -> AbstractContextManager[None]:
    """Within a ``with`` block, lose and move spikes at random, those of the input included.

    A spike is lost for all its targets at once. One that is moved comes a step earlier or later,
    equally often; it cannot come before the first step, and past the last it is lost.

    Args:
        snn: An SNN or integer network, which meet the same faults; a QNN, which keeps its
            gradients; or a network of spikingjelly's, snntorch's or slayer's neurons.
        drop: The share of spikes that is lost.
        jitter: The share of the others that is moved by one step.
        seed: Every call in the block draws new faults, and a block with the same seed repeats them.

    >>> import torch
    >>> codes = Quantizer(window=3)
    >>> with inject(codes, drop=0.25):
    ...     print(round(codes(torch.ones(100_000)).mean().item(), 2))
    0.75
    """
    return Injection(snn, drop, jitter, seed).applied()


class Injection:
    """One sequence of faults, which goes on where it left off each time that it is applied."""

    def __init__(self, model: nn.Module, drop: float, jitter: float, seed: int) -> None:
        check_faults(drop, jitter, seed)
        if not isinstance(model, nn.Module):
            raise ValueError(f"faults need a network, got {type(model).__name__}")
        self._layers = dict(_layers_of(model, ""))
        if not self._layers:
            raise ValueError(
                f"{printable(type(model).__name__)} has no spiking neuron or quantiser whose "
                "spikes could be lost; quantize a float model first"
            )
        self._faulty = bool(drop or jitter)
        self._faults_of = functools.cache(lambda name: Faults(drop, jitter, seed, name))

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as undo:
            if self._faulty:
                for layer, name in self._layers.items():
                    self._strike(layer, name, undo)
            yield

    def _strike(self, layer: Any, name: str, undo: ExitStack) -> None:
        if isinstance(layer, FrozenNetwork):
            on_codes = isinstance(layer, IntegerNetwork)
            _after(layer, "_run", functools.partial(self._on_node, name, on_codes), undo)
        elif _is_converted(layer):
            _after(layer, "_output", functools.partial(self._on_node, name, False), undo)
        elif isinstance(layer, Quantizer):
            struck = functools.partial(_on_levels, self._faults_of(name), layer.coding)
            _after(layer, "forward", lambda values, *_: struck(values, *layer.grid), undo)
            _after(layer, "codes", lambda codes, *_: struck(codes, 1, 0), undo)
        else:
            trains = Trains(layer, self._faults_of(name))

            def on_spikes(_: nn.Module, inputs: Any, output: Any) -> Any:
                spikes = trains.struck(spikes_of(output))
                return spikes if isinstance(output, Tensor) else (spikes, *output[1:])

            undo.enter_context(layer.register_forward_hook(on_spikes))

    def _on_node(self, prefix: str, on_codes: bool, output: Tensor, node: Node, *_: Any) -> Tensor:
        if not node.fires:
            return output
        strikes = self._faults_of(prefix + node.name).next(output)
        before = output.take(strikes.places).long()
        codes = strikes.on(before if on_codes else node.coding.codes(before), node.coding)
        after = codes if on_codes else node.coding.times(codes)
        return output.put(strikes.places, after.to(output))


def _layers_of(module: nn.Module, name: str) -> Iterator[tuple[nn.Module, str]]:
    """The outermost modules that give spikes."""
    own = isinstance(module, FrozenNetwork | Quantizer) or _is_converted(module)
    if own or "" in neurons_of(module) or Trains.is_slayers(module):
        yield module, name
    else:
        for key, child in module.named_children():
            yield from _layers_of(child, f"{name}{key}.")


def _is_converted(module: nn.Module) -> bool:
    """Whether it is a host's ``ConvertedNetwork``, which has an SNN's nodes."""
    return any(kind.__name__ == "HostNetwork" for kind in type(module).__mro__)


def _on_levels(
    faults: Faults, coding: Coding, values: Tensor, scale: Any, zero_point: Any
) -> Tensor:
    """Strike a quantiser's ``values``, which are ``(code - zero_point) * scale``."""
    strikes = faults.next(values)
    scale, zero_point = (
        x.detach().expand_as(values).take(strikes.places) if isinstance(x, Tensor) else x
        for x in (scale, zero_point)
    )
    codes = (values.detach().take(strikes.places) / scale + zero_point).round()
    after = strikes.on(codes, coding)
    moved = after != coding.silent
    lost = ~moved & (codes != coding.silent)
    # A moved spike passes its gradient straight on; a lost one says nothing of its neuron.
    if moved.any():
        shifts = ((after - codes) * scale).to(values.dtype)
        values = values.put(strikes.places[moved], shifts[moved], accumulate=True)
    silence = ((after - zero_point) * scale).to(values.dtype)
    return values.put(strikes.places[lost], silence[lost])


def _after(owner: nn.Module, method: str, then: Callable[..., Any], undo: ExitStack) -> None:
    """Until ``undo``, the method gives ``then(its result, *its arguments)``."""
    original = getattr(owner, method)
    if method in vars(owner):
        undo.callback(setattr, owner, method, original)
    else:
        undo.callback(delattr, owner, method)
    setattr(owner, method, lambda *args, **named: then(original(*args, **named), *args))
