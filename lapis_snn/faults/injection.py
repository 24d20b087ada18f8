"""Putting faults on a network's layers of neurons, and taking them off again."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn

from lapis_snn.common.text import printable
from lapis_snn.faults.draws import Faults, check_faults
from lapis_snn.faults.trains import Trains
from lapis_snn.functional.coding import Coding
from lapis_snn.graph import Node
from lapis_snn.graph.runner import FrozenNetwork, HostedNetwork
from lapis_snn.hosts.neurons import neurons_of, spikes_of
from lapis_snn.nn import Quantizer

FaultsOf = Callable[[str], Faults]


def inject(
    snn: nn.Module, drop: float = 0.0, jitter: float = 0.0, seed: int = 0
) -> AbstractContextManager[None]:
    """Within a ``with`` block, lose and move spikes at random, those of the input included.

    A spike is lost for all its targets at once. One that is moved comes a step earlier or later,
    equally often; it cannot come before the first step, and past the last it is lost.

    An SNN and its integer network meet the same faults for one seed, however the samples are
    batched, unless an attention layer has over 2^20 pairs. In a host, a fault strikes a neuron's
    output but not its reset, and a neuron that takes one step a call can only be late.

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
        self._layers = {layer: (name, strike) for layer, name, strike in _layers_of(model, "")}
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
                for layer, (name, strike) in self._layers.items():
                    strike(layer, name, self._faults_of, undo)
            yield


def _layers_of(
    module: nn.Module, name: str
) -> Iterator[tuple[nn.Module, str, Callable[..., None]]]:
    """The outermost modules that give spikes, each with what puts faults on it."""
    if isinstance(module, FrozenNetwork | HostedNetwork):
        yield getattr(module, "snn", module), name, _strike_nodes
    elif isinstance(module, Quantizer):
        yield module, name, _strike_quantizer
    elif "" in neurons_of(module) or Trains.is_slayers(module):
        yield module, name, _strike_neurons
    else:
        for key, child in module.named_children():
            yield from _layers_of(child, f"{name}{key}.")


def _strike_nodes(network: FrozenNetwork, name: str, faults_of: FaultsOf, undo: ExitStack) -> None:
    def on_node(node: Node, output: Tensor) -> Tensor:
        if not node.fires:
            return output
        strikes = faults_of(name + node.name).next(output)
        codes = strikes.on(network.decoded(node, output.take(strikes.places).long()), node.coding)
        # Decoding is its own inverse.
        return output.put(strikes.places, network.decoded(node, codes).to(output))

    undo.enter_context(network.hooked(on_node))


def _strike_quantizer(layer: Quantizer, name: str, faults_of: FaultsOf, undo: ExitStack) -> None:
    struck = functools.partial(_on_levels, faults_of(name), layer.coding)
    _after(layer, "forward", lambda values: struck(values, *layer.grid), undo)
    _after(layer, "codes", lambda codes: struck(codes, 1, 0), undo)


def _strike_neurons(layer: nn.Module, name: str, faults_of: FaultsOf, undo: ExitStack) -> None:
    trains = Trains(layer, faults_of(name))

    def on_spikes(_: nn.Module, inputs: Any, output: Any) -> Any:
        spikes = trains.struck(spikes_of(output))
        return spikes if isinstance(output, Tensor) else (spikes, *output[1:])

    undo.enter_context(layer.register_forward_hook(on_spikes))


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
    """Until ``undo``, the method gives ``then(its result)``."""
    original = getattr(owner, method)
    undo.enter_context(patch.object(owner, method, lambda *a, **k: then(original(*a, **k))))
