"""Which of a model's neurons `replace_neurons` replaces, in either host."""

import inspect
import logging
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import TypeVar

from torch import nn

from lapis_snn.hosts.neurons import fires_once, is_neuron, surrogate_of
from lapis_snn.hosts.spike_levels import gives_binary_spikes, rounding_activations, why_no_timing

logger = logging.getLogger("lapis_snn")

Model = TypeVar("Model", bound=nn.Module)
Names = str | Iterable[str] | None


def choose_neurons(
    model: nn.Module, names: Names, host: str, kinds: tuple[str, ...]
) -> list[nn.Module]:
    """The named neurons that behave as one of the ``host``'s classes called ``kinds``."""
    if not isinstance(model, nn.Module):
        raise ValueError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    patterns = ["*"] if names is None else [names] if isinstance(names, str) else list(names)
    if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
        raise ValueError(f"names must hold at least one name of a module, got {names!r}")
    neurons = {name: x for name, x in model.named_modules(remove_duplicate=False) if is_neuron(x)}
    chosen: dict[nn.Module, None] = {}
    left: dict[str, str] = {}
    for pattern in patterns:
        named = {name: x for name, x in neurons.items() if _fits(name, pattern)}
        reasons = {name: _reason_to_leave(x, host, kinds) for name, x in named.items()}
        if all(reasons.values()):
            where = type(model).__name__ if names is None else repr(pattern)
            listed = "; ".join(f"{name}: {why}" for name, why in list(reasons.items())[:3])
            advice = listed or why_no_timing(model) or "print the model to see its neurons' names"
            raise ValueError(f"found no neuron to replace in {where}; {advice}")
        chosen |= {x: None for name, x in named.items() if not reasons[name]}
        left |= {name: why for name, why in reasons.items() if why and not fires_once(named[name])}
    for name in rounding_activations(model):
        if any(_fits(name, pattern) for pattern in patterns):
            left[name] = (
                f"it only rounds, and is no neuron of {host}; quantize converts such layers"
            )
    for name, reason in left.items():
        logger.warning("left %s: %s", name, reason)
    logger.info("%d layers of neurons now fire once", len(chosen))
    return list(chosen)


def _fits(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def _reason_to_leave(neuron: nn.Module, host: str, kinds: tuple[str, ...]) -> str | None:
    if fires_once(neuron):
        return "it fires once already"
    # A subclass that only sets arguments behaves as its base does.
    kind = next(
        kind
        for kind in type(neuron).__mro__
        if kind.__module__.startswith(f"{host}.")
        or any(inspect.isfunction(x) for name, x in vars(kind).items() if name != "__init__")
    )
    if not kind.__module__.startswith(f"{host}.") or kind.__name__ not in kinds:
        return f"{type(neuron).__name__} is none of {host}'s {', '.join(kinds[:3])}"
    if not gives_binary_spikes(surrogate_of(neuron)):
        return "its surrogate function gives other values than 0 and 1, which one spike cannot"
    return None
