"""Putting Uncert on a model."""

import logging
import warnings

import torch
from torch import Tensor, nn

from lapis_snn.hosts.neurons import neurons_of
from lapis_snn.nn.network import Network
from lapis_snn.nn.uncert.scores import Score
from lapis_snn.nn.uncert.selection import check_grid
from lapis_snn.uncert.arguments import Blocks, Heads
from lapis_snn.uncert.graph.handle import PassHandle
from lapis_snn.uncert.handle import Handle, Keep, Settings, find_handle
from lapis_snn.uncert.hosts.hooks import CODES
from lapis_snn.uncert.hosts.place_hooks import hook_blocks

logger = logging.getLogger("lapis_snn")


class UnseenTokensWarning(UserWarning):
    """A head is asked about tokens of a kind that it was never trained on."""


def apply_uncert(
    model: nn.Module,
    keep: Keep = 0.8,
    *,
    mode: str = "prune",
    score: Score = "uncert",
    blocks: Blocks = None,
    head: Heads = None,
    layout: str | None = None,
    lam: float = 0.9,
    restore: bool = True,
    grid: tuple[int, int] | None = None,
    seed: int | None = None,
    example: Tensor | None = None,
) -> Handle:
    """Send only some tokens through a transformer's blocks, with no training.

    The model changes in place, but its weights and ``state_dict`` do not. A one-spike network, in
    any of its three forms, needs no more arguments, and its class and register tokens always stay.
    A host's spiking transformer is run once, without leaving a trace, to find whichever of
    ``blocks``, ``head`` and ``layout`` is not given.

    With ``restore``, a block adds nothing to a pruned token, and to a merged one what it added to
    its group. Without, a later mean over tokens is over those that remain.

    Args:
        model: A trained transformer.
        keep: The share of tokens that go through each of the blocks, in (0, 1]; or one a block.
        mode: ``"prune"``, or ``"merge"`` to join each other token to a kept one: in a one-spike
            network that with the nearest spike times, and in a host's the nearest on the grid.
        score: ``"uncert"``, the classifier's uncertainty; its ``"mean"`` or ``"std"`` alone;
            ``"attention"``, from the class token or else from all; ``"difference"`` from the
            neighbours in space and time; ``"firing_rate"``; ``"random"``; the name of
            your own `TokenScore`; or a function of
            ``(tokens)`` or ``(tokens, logits)``, which turns ``[T, B, N, C]`` and
            ``[T, B, N, classes]`` into ``[B, N]``. The highest scores are kept.
        blocks: Modules, names or numbers, or ``"all"``. By default, the last half. A block that
            needs the whole grid is left alone, and listed in ``handle.skipped``.
        head: Turns a token's channels into logits. A list gives each block its own, as does the
            result of `fit_heads`.
        layout: Of a block's input: ``"TBNC"``, ``"TBCN"``, ``"TBCHW"``, or a QNN's ``"BNC"``.
        lam: The weight of the uncertainty's standard deviation over the steps.
        restore: Whether the other tokens return to their places after each block. If not, they
            are gone, and each block keeps its share of what is left.
        grid: The rows and columns of N tokens. By default a square, if N is one, or a single row.
            A one-spike network knows its own.
        seed: Of ``score="random"``; by default the last ``torch.manual_seed``.
        example: A batch for that run, where made-up images, frames or tokens do not fit.

    Returns:
        A handle, with ``keep``, ``blocks``, ``skipped``, ``kept(inputs)`` and ``remove()``.

    >>> from lapis_snn.models import lapis_vit
    >>> model = lapis_vit("tiny", image_size=8, channels=1, classes=10)
    >>> handle = apply_uncert(model, keep=0.5)
    >>> handle.kept(torch.rand(3, 1, 8, 8))["blocks.1"].sum((1, 2)).tolist()
    [8, 8, 8]
    >>> handle.remove()
    """
    seed = torch.initial_seed() if seed is None else seed
    settings = Settings(keep, mode, bool(restore), score, lam, seed)
    check_grid(grid)
    if example is not None and not isinstance(example, Tensor):
        raise ValueError(f"example must be one batch of inputs, got {type(example).__name__}")
    if not isinstance(model, nn.Module):
        raise ValueError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if find_handle(model):
        raise ValueError(
            "Uncert is on this model already; set handle.keep, or call handle.remove() first. "
            "lapis_snn.uncert.find_handle(model) gives the handle"
        )
    own = [path for path, part in model.named_modules() if isinstance(part, Network)]
    handle: Handle
    if len(own) == 1 and layout in (None, CODES) and not neurons_of(model):
        handle = PassHandle(model, settings, blocks, head, own[0])
    else:
        handle = hook_blocks(model, settings, blocks, head, layout, grid, example)
    logger.info("%s", repr(handle).partition("\n")[0])
    for name, reason in handle.skipped.items():
        logger.warning("Uncert left %s alone: %s", name, reason)
    if settings.needs_head and handle._unseen_by_head:
        warnings.warn(
            "this model's head has only ever read its class token, so its uncertainty about other "
            'tokens means little; pass score="attention", or head=fit_heads(model, batches)',
            UnseenTokensWarning,
            stacklevel=2,
        )
    return handle
