"""Swapping Lapis in for the attention of an existing model."""

import importlib
import logging
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch
from spikingjelly.activation_based import layer
from torch import nn

from lapis_snn.hosts.neurons import is_neuron, neurons_of
from lapis_snn.hosts.spike_levels import why_no_timing
from lapis_snn.neurons.mixing import SpikeTimeAttention
from lapis_snn.neurons.spikingjelly.swap.matching import (
    Match,
    NoProductError,
    looks_like_attention,
    match_attention,
)
from lapis_snn.neurons.spikingjelly.swap.products import UnmatchedError
from lapis_snn.neurons.spikingjelly.swap.rerouting import LAYOUT, rerouted
from lapis_snn.nn.layouts import check_layout

logger = logging.getLogger("lapis_snn")

Model = TypeVar("Model", bound=nn.Module)


class _Swap(NamedTuple):
    subclass: type[nn.Module]
    layout: str
    heads: str


_swaps: dict[type[nn.Module], _Swap] = {}


def register_attention(
    original: type[nn.Module], *, layout: str, heads: str = "num_heads"
) -> Callable[[type[Model]], type[Model]]:
    """Teach ``replace_attention`` a class that it cannot match, by decorating a subclass of it.

    The subclass overrides ``forward``, and calls ``self.lapis(q, k, v)`` on spikes where the
    original multiplied them. Its ``__init__`` is never called.

    Args:
        original: Your attention class.
        layout: That of the q, k and v that you pass: ``"TBNC"``, ``"TBCN"`` or ``"TBCHW"``.
        heads: The name of the attribute that holds the number of heads.
    """
    check_layout(layout or "")

    def register(subclass: type[Model]) -> type[Model]:
        if not isinstance(subclass, type) or original not in subclass.__mro__[1:]:
            raise ValueError(
                f"register_attention({original.__name__}) decorates a subclass of "
                f"{original.__name__} that overrides forward, got {subclass!r}"
            )
        _swaps[original] = _Swap(subclass, layout, heads)
        return subclass

    return register


def replace_attention(
    model: Model,
    *,
    spike_driven: bool = False,
    tau: float | None = None,
    gain: float | None = None,
    normalize: str = "pow2",
    causal: bool = False,
    window: int | None = None,
) -> Model:
    """Make every token-pair attention in ``model`` a Lapis attention, in place.

    Each layer keeps its weights, neurons, names and hooks, and gains a ``SpikeTimeAttention``
    called ``lapis``. Create the optimiser afterwards, and train: the function changes.

    Args:
        model: Any model. A layer counts as attention if, run on made-up tokens, it multiplies
            three tensors of spikes; or if its class has been given to ``register_attention``.
        spike_driven: Replace the Spike-driven Transformer's attention too. Its cost then grows
            with the square of the number of tokens, no longer linearly.
        tau: The first value of tau. By default it follows the window and the head's width.
        gain: The first value of the factor that replaces the host's scale. By default it is 8
            times the threshold of the neurons that take the product, which makes them fire; else 4.
        normalize: ``"pow2"`` or ``"exact"``.
        causal: Let step t see only the spikes up to t.
        window: Measure first-spike times anew every so many steps. Each call starts a window.

    Returns:
        ``model``.

    Raises:
        ValueError: There is nothing to replace. The model is unchanged.
    """
    if hasattr(layer, "SpikingSelfAttention"):
        importlib.import_module("lapis_snn.neurons.spikingjelly.swap.host_attention")
    if not isinstance(model, nn.Module):
        raise ValueError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    chosen: dict[str, tuple[nn.Module, Match | _Swap]] = {}
    left: dict[str, str] = {}
    for name, module, form in _attention_layers(model, ""):
        label = f"{name or 'the model'} ({type(module).__name__})"
        if isinstance(form, Match) and form.spike_driven and not spike_driven:
            form = "its cost is linear in the tokens; pass spike_driven=True to replace it anyway"
        if isinstance(form, str):
            left[label] = form
        elif all(module is not other for other, _ in chosen.values()):
            chosen[label] = module, form
    if not chosen:
        advice = why_no_timing(model) or _why_none(left)
        raise ValueError(f"found no attention to replace in {type(model).__name__}; {advice}")

    mixers = [
        SpikeTimeAttention(
            form.heads if isinstance(form, Match) else _heads_of(module),
            layout=LAYOUT if isinstance(form, Match) else form.layout,
            tau=tau,
            gain=8 * _next_threshold(module, form) if gain is None else gain,
            normalize=normalize,
            causal=causal,
            window=window,
        )
        for module, form in chosen.values()
    ]
    for (label, (module, form)), mixer in zip(chosen.items(), mixers, strict=True):
        if (weight := next(module.parameters(), None)) is not None:
            mixer.to(weight)
        mixer._may_get_one_step = True
        module.lapis = mixer.train(module.training)
        if isinstance(form, Match):
            vars(module)["_match"] = form
        module.__class__ = rerouted(type(module)) if isinstance(form, Match) else form.subclass  # type: ignore[arg-type]
        logger.info("replaced %s with Lapis attention", label)
    for label, reason in left.items():
        logger.warning("left %s: %s", label, reason)
    logger.warning(
        "replaced %d attention layers with Lapis; an optimiser made before this call lacks "
        "their new parameters lapis.log_tau and lapis.gain, so create it afterwards",
        len(chosen),
    )
    return model


def _why_none(left: dict[str, str]) -> str:
    """Each reason once, with the first layer for which it holds."""
    if not left:
        return "teach it your attention class with register_attention"
    first = {reason: label for label, reason in reversed(left.items())}
    reasons = "; ".join(f"{first[reason]}: {reason}" for reason in dict.fromkeys(left.values()))
    return (
        f"{reasons}. Lapis compares the first spikes of a q and a k. replace_neurons and "
        "energy.estimate need no such layer"
    )


def _heads_of(module: nn.Module) -> int:
    attribute = _swaps[type(module)].heads
    if not hasattr(module, attribute):
        raise ValueError(
            f"{type(module).__name__} has no attribute {attribute!r}; "
            "tell register_attention where the number of heads is, with heads="
        )
    return getattr(module, attribute)


def _next_threshold(module: nn.Module, form: Match | _Swap) -> float:
    name = form.neuron if isinstance(form, Match) else "attn_lif"
    threshold = getattr(neurons_of(module).get(name or "attn_lif"), "v_threshold", 0.5)
    return torch.as_tensor(threshold).mean().item()


class _Unsure(str):
    """Why a layer that looks like attention showed no product. The layer around it may."""


_Found = list[tuple[str, nn.Module, Match | _Swap | str]]


def _attention_layers(module: nn.Module, name: str) -> _Found:
    """The innermost attention layers, each with its Lapis form or the reason why it has none."""
    if is_neuron(module) or isinstance(module, SpikeTimeAttention):
        return []
    if isinstance(getattr(module, "lapis", None), SpikeTimeAttention):
        return [(name, module, "it is Lapis already")]
    if type(module) in _swaps:
        return [(name, module, _swaps[type(module)])]
    inner = [
        found
        for key, child in module.named_children()
        for found in _attention_layers(child, f"{name}.{key}".lstrip("."))
    ]
    is_settled = not all(isinstance(form, _Unsure) for *_, form in inner)
    is_a_list = isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential)
    if is_settled or is_a_list or not (neurons_of(module) or looks_like_attention(module)):
        return inner
    form = _form_of(module)
    return [(name, module, form)] if isinstance(form, Match) or (form and not inner) else inner


def _form_of(module: nn.Module) -> Match | str | None:
    try:
        return match_attention(module)
    except NoProductError as reason:
        advice = "if it is token-pair attention, teach it with register_attention"
        return _Unsure(f"{reason}; {advice}") if looks_like_attention(module) else None
    except UnmatchedError as reason:
        return str(reason)
