"""Made-up input, on which a part of a user's model shows what it does."""

import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lapis_snn.hosts.neurons import input_width
from lapis_snn.hosts.running import Call, isolated_eval, recording

STEPS, SAMPLES = 3, 2


class Trial(NamedTuple):
    """A window of ``tokens`` in ``layout``, and then whatever else ``forward`` requires."""

    layout: str
    tokens: int
    arguments: tuple[Any, ...]


def trials(module: nn.Module) -> Iterator[Trial]:
    """Each layout, with each width that the module's synapses take."""
    widths = dict.fromkeys(filter(None, map(input_width, module.modules())))
    for width in widths:
        # No axis of channels or heads can then be mistaken for the tokens.
        side = next(side for side in (7, 5, 11, 13) if width % side**2)
        shapes = {"TBNC": (side**2, width), "TBCN": (width, side**2), "TBCHW": (width, side, side)}
        for layout, shape in shapes.items():
            window = noise((STEPS, SAMPLES, *shape), next(module.parameters()))
            yield Trial(layout, side**2, (window, *_other_arguments(module, side)))


def successful_trials(block: nn.Module) -> Iterator[tuple[Trial, list[Call]]]:
    """Those whose shape ``block`` keeps, each with the calls that it made."""
    for trial in trials(block):
        try:
            with (
                isolated_eval(block),
                torch.no_grad(),
                recording(dict(block.named_modules())) as calls,
            ):
                block(*trial.arguments)
        except Exception:  # A user's code may object to a layout in any way.
            continue
        if getattr(calls[-1].output, "shape", None) == trial.arguments[0].shape:
            yield trial, calls


def noise(shape: tuple[int, ...], like: Tensor, seed: int = 0) -> Tensor:
    """Normal numbers, which leave the user's generator where it is."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed), device="cpu")
    return values.to(like.device, like.dtype if like.is_floating_point() else torch.float32)


def _other_arguments(module: nn.Module, side: int) -> list[int | None]:
    """The grid's sides where they are asked for, and None for a mask or an earlier attention."""
    return [
        side if name.lower() in ("h", "w", "height", "width") else None
        for name, argument in list(inspect.signature(module.forward).parameters.items())[1:]
        if argument.default is argument.empty and argument.kind is argument.POSITIONAL_OR_KEYWORD
    ]
