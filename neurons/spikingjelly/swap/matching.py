"""Finding out, by running a layer on made-up tokens, whether it is token-pair attention."""

import math
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lapis_snn.hosts.neurons import neurons_of, takes_windows
from lapis_snn.hosts.running import Call, isolated_eval, recording
from lapis_snn.hosts.trials import SAMPLES, STEPS, Trial, noise, trials
from lapis_snn.neurons.spikingjelly.swap.products import Products, UnmatchedError

_CLASS_NAME = re.compile(r"Attention|Attn|SSA|SDSA")
_CHILD_NAME = re.compile(r"(q|qk|qkv|query)(_|$)|attn_lif")
# So strong a current makes any neuron fire, however the layer has been trained.
_CURRENT = 100.0


class NoProductError(UnmatchedError):
    """The layer did not run, or did not multiply."""


@dataclass(frozen=True)
class Match:
    """How a layer's three factors, each ``[T, B, heads]`` matrices, are q, k and v.

    Attributes:
        spike_driven: Whether they are multiplied element by element.
        channels_first: Whether a matrix has a row for each channel, and not for each token.
        scaled: For each factor, whether its spikes come multiplied by a constant.
        neuron: The name of the neurons that take the product, if any do.
    """

    heads: int
    spike_driven: bool
    channels_first: bool
    scaled: tuple[bool, ...]
    neuron: str | None


def looks_like_attention(layer: nn.Module) -> bool:
    children = (name for name, _ in layer.named_children())
    return bool(_CLASS_NAME.search(type(layer).__name__)) or any(map(_CHILD_NAME.match, children))


def match_attention(layer: nn.Module) -> Match:
    """Raise an `UnmatchedError` with the reason, if the layer is not one for Lapis."""
    failure = "it has no weights from which to tell its width"
    for trial in trials(layer):
        try:
            return _match_on(layer, trial)
        except UnmatchedError:
            raise
        except Exception as error:  # A user's code may object to a layout in any way.
            failure = f"it ran on no window of made-up tokens ({type(error).__name__}: {error})"
    raise NoProductError(failure)


def _match_on(layer: nn.Module, trial: Trial) -> Match:
    run = _Run(layer, trial, spike_driven=False)
    if run.products.pending is None and run.products.gates:
        with suppress(UnmatchedError):
            run = _Run(layer, trial, spike_driven=True)
        if not (run.factors and run.neuron):
            error = UnmatchedError if looks_like_attention(layer) else NoProductError
            raise error("it is a gate, with no v and no token pairs")
    if run.products.pending is None:
        raise NoProductError("it makes no product of q, k and v")
    if not run.factors:
        raise UnmatchedError("it makes one product of two tensors, and none with a third")
    if run.stepwise:
        raise UnmatchedError(
            f"its {run.stepwise} does not take the input's first axis as time, and Lapis needs a "
            'whole window; call set_step_mode(model, "m") first'
        )
    levels = [x[x != 0].unique() for x in run.factors]
    if any(len(found) > 1 for found in levels):
        raise UnmatchedError("its q, k and v are not all binary spikes")
    first, _, last = run.factors
    channels_first = first.shape[-2] != trial.tokens
    if channels_first and last.shape[-1] != trial.tokens:
        raise UnmatchedError("its product is not over all of its input's tokens")
    scaled = tuple(bool((found != 1).any()) for found in levels)
    heads = _heads(run.factors)
    return Match(heads, run.products.spike_driven, channels_first, scaled, run.neuron)


def _heads(factors: tuple[Tensor, ...]) -> int:
    leading = tuple(factors[0].shape[:-2])
    heads, rows = math.prod(leading) // (STEPS * SAMPLES), STEPS * SAMPLES
    known = [(STEPS, SAMPLES, heads), (STEPS, SAMPLES * heads), (rows, heads), (rows * heads,)]
    if leading not in known or any(x.shape[:-2] != leading for x in factors):
        raise UnmatchedError("the axes of its q, k and v do not begin with steps, batch and heads")
    return heads


class _Run:
    """One run of a layer, which leaves no trace in it."""

    def __init__(self, layer: nn.Module, trial: Trial, spike_driven: bool) -> None:
        self.products = Products(self._note_factors, spike_driven)
        self.factors: tuple[Tensor, ...] = ()
        self.neuron: str | None = None
        self._names = {module: name for name, module in neurons_of(layer).items()}
        self._is_bypassed = False
        with isolated_eval(layer), torch.no_grad():
            with recording(neurons_of(layer)) as calls:
                for neuron in self._names:
                    neuron.register_forward_pre_hook(self._excite)
                    neuron.register_forward_hook(self._bypass)
                with self.products.watching(layer):
                    layer.forward(*trial.arguments)
            self.stepwise = _stepwise_neuron(calls)

    def _note_factors(self, *factors: Tensor) -> Tensor:
        self.factors = factors
        first, middle, last = factors
        return first * last if self.products.spike_driven else first @ middle @ last

    def _excite(self, neuron: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        x, products = args[0], self.products
        if x is products.pending and not products.spike_driven:
            return args
        self._is_bypassed = x is products.pending
        if self.neuron is None and (self._is_bypassed or products.is_result(x)):
            self.neuron = self._names[neuron]
        return _CURRENT * noise(x.shape, x, seed=list(self._names).index(neuron)), *args[1:]

    def _bypass(self, *_: Any) -> Tensor | None:
        return self.products.pending if self._is_bypassed else None


def _stepwise_neuron(calls: list[Call]) -> str | None:
    """The first neurons that went through the window neither in one call nor in a loop."""
    counts = Counter(call.name for call in calls)
    for call in calls:
        # QKFormer's last neurons take the steps with the batch folded in.
        at_once = len(call.input) in (STEPS, STEPS * SAMPLES) and takes_windows(
            call.module, call.input
        )
        if not at_once and counts[call.name] < STEPS:
            return call.name
    return None
