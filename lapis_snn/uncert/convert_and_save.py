"""What becomes of Uncert when a model is converted or saved: it follows, or it is refused."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor, nn

from lapis_snn.common.copies import Model, copy_of
from lapis_snn.nn.uncert.heads import TokenHead
from lapis_snn.uncert.graph.handle import PassHandle
from lapis_snn.uncert.handle import Settings, find_handle

Form = TypeVar("Form", bound=nn.Module)

_PREFIX = "uncert."
_WAY_OUT = "call handle.remove() first (lapis_snn.uncert.find_handle(model) gives it)"


def unpruned_copy(model: Model) -> tuple[Model, Callable[[Form], Form]]:
    """A copy of ``model`` without Uncert, and what puts the same Uncert on another form of it."""
    model = copy_of(model)
    arguments, heads = _arguments(model, "a frozen network")
    if handle := find_handle(model):
        handle.remove()
    return model, lambda network: _prune(network, arguments, heads)


def describe_pruning(model: nn.Module) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """What a file holds of a model's Uncert: the arguments that put it on, and any fitted heads."""
    arguments, heads = _arguments(model, "a file")
    if callable(arguments.get("score")):
        raise ValueError(
            f"a file holds no code, and so no function as a score; {_WAY_OUT}, and apply_uncert "
            "again after load"
        )
    tensors = {
        f"{_PREFIX}{name}.{part}": x
        for name, head in heads.items()
        for part, x in head.state_dict().items()
    }
    return {"uncert": arguments} if arguments else {}, tensors


def take_pruning(description: dict[str, Any], tensors: dict[str, Tensor]) -> Callable[[Form], Form]:
    """Take the heads out of a file's ``tensors``, and give what puts its Uncert on the model."""
    arguments = description.get("uncert", {})
    heads = {
        name: TokenHead(*(tensors.pop(f"{_PREFIX}{name}.{part}") for part in ("weight", "bias")))
        for name in arguments.get("blocks", ())
        if f"{_PREFIX}{name}.weight" in tensors
    }
    return lambda network: _prune(network, arguments, heads)


def _arguments(model: nn.Module, target: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings and the heads of the Uncert on a model; nothing, if there is none."""
    if (handle := find_handle(model)) is None:
        return {}, {}
    given = handle._settings
    heads = {name: given.heads[name] for name in handle.blocks if name in given.heads}
    if not all(isinstance(head, TokenHead) for head in heads.values()):
        raise ValueError(
            f"{target} is scored by its own head, or by those of fit_heads, so this Uncert cannot "
            f"follow it; {_WAY_OUT}"
        )
    arguments = {"keep": handle.keep, "mode": given.mode, "restore": given.restore}
    arguments |= {"score": given.score, "lam": float(given.lam), "seed": int(given.seed)}
    return arguments | {"blocks": handle.blocks}, heads


def _prune(network: Form, arguments: dict[str, Any], heads: dict[str, Any]) -> Form:
    if arguments:
        settings = Settings(**{key: x for key, x in arguments.items() if key != "blocks"})
        PassHandle(network, settings, arguments["blocks"], heads)
    return network
