"""From `apply_uncert`'s arguments to the hooks of a torch model. Nothing changes until all fit."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from lapis_snn.hosts.spike_levels import why_no_timing
from lapis_snn.models.vit import Block
from lapis_snn.nn import Quantizer
from lapis_snn.nn.layouts import check_layout
from lapis_snn.nn.uncert.heads import Head, TokenHead, check_head, head_width, wrong_width
from lapis_snn.uncert import find_blocks
from lapis_snn.uncert.causality import check_not_causal
from lapis_snn.uncert.find_blocks import CODES, Blocks, Family
from lapis_snn.uncert.handle import Settings
from lapis_snn.uncert.hooks import HookHandle, Pruner
from lapis_snn.uncert.lapis_hooks import LapisPruner
from lapis_snn.uncert.observe_model import observe

Heads = Head | str | list[Head] | tuple[Head, ...] | Mapping[str, Head] | None


@dataclass
class _Given:
    """The user's own head, in the place of `Family.head`."""

    head: Head

    def __call__(self) -> Head:
        return self.head


def hook_blocks(
    model: nn.Module,
    settings: Settings,
    blocks: Blocks,
    head: Heads,
    layout: str | None,
    grid: tuple[int, int] | None,
    example: Tensor | None,
) -> HookHandle:
    family = find_blocks.find_family(model)
    if family is None and any(argument is None for argument in (blocks, head, layout)):
        family = observe(model, example)
    known = [name for stage in family.stages for name in stage] if family else []
    if blocks is None and not known:
        if reason := why_no_timing(model):
            raise ValueError(f"found no spike trains to score in {type(model).__name__}; {reason}")
        raise ValueError(
            f"found no transformer blocks in {type(model).__name__}; name them, the head and the "
            'layout, as in apply_uncert(model, blocks=model.blocks, head=model.head, layout="TBNC")'
            + ("" if family else ", or pass example=, a batch on which it runs")
        )
    if layout != CODES:
        check_layout(layout)
    names = known if blocks is None else find_blocks.name_blocks(model, blocks, known)

    is_lapis = set(names) <= set(known) and layout in (None, CODES)
    is_lapis &= all(isinstance(model.get_submodule(name), Block) for name in names)
    pruners, skipped = {}, {}
    for name, own_head in zip(names, _for_each(names, head), strict=True):
        block = model.get_submodule(name)
        if layer := find_blocks.grid_layer(block, family):
            skipped[name] = f"its {layer} needs the whole grid"
            continue
        if not is_lapis:
            check_not_causal(name, block, settings.ranking)
        own_family = family if name in known else None
        own_layout = layout or (own_family.layout_of(name) if own_family else None)
        find_head = _head_finder(model, family, own_head, own_layout, settings)
        if (width := head_width(find_head())) and (
            error := _misfit(name, block, width, own_family)
        ):
            if blocks is None:
                skipped[name] = str(error)
                continue
            if settings.ranking.needs_head:
                raise error
        own_grid = grid or (family.grid if family else None)
        kind = LapisPruner if is_lapis else Pruner
        pruners[name] = kind(name, find_head, own_layout, own_grid, settings)

    chosen = find_blocks.prunable(names, skipped, len(known) if blocks is None else None)
    settings = settings.for_blocks(chosen if blocks is None else names)
    order = known if set(chosen) <= set(known) else [name for name, _ in model.named_modules()]
    in_order = [pruners[name] for name in sorted(chosen, key=order.index)]
    _check_apart(chosen)
    if not settings.restore:
        _check_no_grid_follows(model, family, in_order[0].name)
        for earlier, pruner in pairwise(in_order):
            pruner.earlier = earlier
    for pruner, following in zip(in_order, [*in_order[1:], None], strict=True):
        pruner.settings = settings
        if isinstance(pruner, LapisPruner):
            end = known.index(following.name) if following else len(known)
            later = known[known.index(pruner.name) : end]
            pruner.reach = tuple(map(model.get_submodule, later[:1] if settings.restore else later))
            pruner.is_last = following is None and not settings.restore
    return HookHandle(model, in_order, skipped)


def _for_each(names: list[str], head: Heads) -> list[Any]:
    if isinstance(head, Mapping):
        return [head.get(name) for name in names]
    if not isinstance(head, list | tuple):
        return [head] * len(names)
    if len(head) != len(names):
        raise ValueError(
            f"head lists {len(head)} heads for {len(names)} blocks; pass one, or one for each block"
        )
    return list(head)


def _head_finder(
    model: nn.Module, family: Family | None, head: Any, layout: str | None, settings: Settings
) -> Any:
    if head is None and family and family.has_head:
        return family.head
    if isinstance(head, str):
        head = dict(model.named_modules(remove_duplicate=False)).get(head, head)
    if head is None and settings.ranking.needs_head:
        raise ValueError(
            f"found no classifier in {type(model).__name__}; pass it, as in head=model.head"
        )
    head = nn.Identity() if head is None else head
    check_head(head)
    if isinstance(head, TokenHead) and family and family.is_quantized:
        return _Given(head)
    if layout != CODES or (isinstance(head, nn.Sequential) and isinstance(head[0], Quantizer)):
        return _Given(head)
    if family and family.is_quantized and isinstance(head, nn.Module):
        return _Given(nn.Sequential(family.transformer.get_submodule("output_codes"), head))
    raise ValueError(
        'layout="BNC" is for a QNN, with head=nn.Sequential(quantizer, classifier); any other '
        'block must take a whole window, in layout="TBNC", "TBCN" or "TBCHW"'
    )


def _misfit(name: str, block: nn.Module, width: int, family: Family | None) -> ValueError | None:
    """An unknown block's layers may be listed in any order, so any of their sizes could be C."""
    channels = family.width_of(name, block) if family else find_blocks.block_width(block)
    sizes = {channels} if family else {n for weight in block.parameters() for n in weight.shape}
    return (
        wrong_width(width, channels, name) if channels and width not in sizes | {channels} else None
    )


def _check_apart(names: list[str]) -> None:
    for outer in names:
        if inner := [name for name in names if name.startswith(f"{outer}.")]:
            raise ValueError(f"blocks holds both {outer} and its part {inner[0]}; pass only one")


def _check_no_grid_follows(model: nn.Module, family: Family | None, first: str) -> None:
    """Only blocks in the same container, and a known model's stages, are known to come later."""
    path, dot, own = first.rpartition(".")
    siblings = dict(model.get_submodule(path).named_children())
    after = list(siblings)[list(siblings).index(own) + 1 :]
    later = [
        f"{path}{dot}{name}" for name in after if find_blocks.grid_layer(siblings[name], family)
    ]
    if family and any(first in stage for stage in family.stages[:-1]):
        later.append("the next stage")
    if later:
        raise ValueError(
            f"restore=False drops tokens at {first}, but {later[0]} needs the whole grid; "
            "leave restore=True, or pass only the blocks after it"
        )
