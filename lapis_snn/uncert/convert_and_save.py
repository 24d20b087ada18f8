"""What becomes of Uncert when a model is converted or saved: it follows, or it is refused."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor, nn

from lapis_snn.common.copies import Model, copy_of
from lapis_snn.graph.runner import FrozenNetwork
from lapis_snn.nn.uncert.heads import TokenHead
from lapis_snn.uncert.apply import put_on
from lapis_snn.uncert.graphs.handle import DetourHandle
from lapis_snn.uncert.handle import Handle, find_handle

Network = TypeVar("Network", bound=FrozenNetwork)

_PREFIX = "uncert."


def unpruned_copy(model: Model) -> tuple[Model, Callable[[Network], Network]]:
    """A copy of ``model`` without Uncert, and what puts the same Uncert on its frozen form."""
    model = copy_of(model)
    handle = _following(model, "a frozen network")
    if handle is None:
        return model, lambda network: network
    handle.remove()

    def prune(network: Network) -> Network:
        DetourHandle(network, handle._settings, handle.blocks)
        return network

    return model, prune


def describe_pruning(model: nn.Module) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """What a file holds of a model's Uncert: the arguments that put it on, and any fitted heads."""
    handle = _following(model, "a file") if isinstance(model, nn.Module) else None
    if handle is None:
        return {}, {}
    settings, ranking = handle._settings, handle._settings.ranking
    if callable(ranking.score):
        raise ValueError(
            "a file holds no code, and so no score of your own; call handle.remove() first "
            "(lapis_snn.uncert.find_handle(model) gives it), and apply_uncert again after load"
        )
    arguments = {"keep": handle.keep, "blocks": handle.blocks}
    arguments |= {"mode": settings.mode, "restore": settings.restore}
    arguments |= {"score": ranking.score, "lam": float(ranking.lam), "seed": int(ranking.seed)}
    tensors = {
        f"{_PREFIX}{name}.{part}": x
        for name, head in settings.heads.items()
        for part, x in head.state_dict().items()
    }
    return {"uncert": arguments}, tensors


def take_pruning(
    description: dict[str, Any], tensors: dict[str, Tensor]
) -> Callable[[nn.Module], object]:
    """Take the heads out of a file's ``tensors``, and give what puts its Uncert on the model."""
    if "uncert" not in description:
        return lambda model: None
    arguments = description["uncert"]
    heads = {
        name: TokenHead(*(tensors.pop(f"{_PREFIX}{name}.{part}") for part in ("weight", "bias")))
        for name in arguments["blocks"]
        if f"{_PREFIX}{name}.weight" in tensors
    }
    return lambda model: put_on(model, **arguments, head=heads or None)


def _following(model: nn.Module, target: str) -> Handle | None:
    handle = find_handle(model)
    if handle and not handle._follows:
        raise ValueError(
            f"{target} is scored by its own head, or by those of fit_heads, so this Uncert cannot "
            "follow it; call handle.remove() first (lapis_snn.uncert.find_handle(model) gives it)"
        )
    return handle
