"""From `apply_uncert`'s arguments to the hooks of a torch model. Nothing changes until all fit."""

from itertools import pairwise

from torch import Tensor, nn

from lapis_snn.hosts.spike_levels import why_no_timing
from lapis_snn.nn import Quantizer
from lapis_snn.nn.layouts import check_layout
from lapis_snn.nn.uncert.heads import head_width, wrong_width
from lapis_snn.uncert.arguments import Blocks, Heads, heads_by_block, name_blocks, prunable
from lapis_snn.uncert.handle import Settings
from lapis_snn.uncert.hosts.causality import check_not_causal
from lapis_snn.uncert.hosts.find_blocks import Family, block_width, find_family, grid_layer
from lapis_snn.uncert.hosts.hooks import CODES, HookHandle, Pruner
from lapis_snn.uncert.hosts.observe_model import observe


def hook_blocks(
    model: nn.Module,
    settings: Settings,
    blocks: Blocks,
    head: Heads,
    layout: str | None,
    grid: tuple[int, int] | None,
    example: Tensor | None,
) -> HookHandle:
    found = find_family(model)
    if found is None and any(argument is None for argument in (blocks, head, layout)):
        found = observe(model, example)
    family = found or Family(model, [], {}, [])
    if blocks is None and not family.inputs:
        if reason := why_no_timing(model):
            raise ValueError(f"found no spike trains to score in {type(model).__name__}; {reason}")
        raise ValueError(
            f"found no transformer blocks in {type(model).__name__}; name them, the head and the "
            'layout, as in apply_uncert(model, blocks=model.blocks, head=model.head, layout="TBNC")'
            + ("" if found else ", or pass example=, a batch on which it runs")
        )
    if layout != CODES:
        check_layout(layout)
    known = list(family.inputs)
    names = name_blocks(model, blocks, known)
    heads = heads_by_block(model, names, head)

    pruners, skipped = {}, {}
    for name in names:
        block = model.get_submodule(name)
        if layer := grid_layer(block, family):
            skipped[name] = f"its {layer} needs the whole grid"
            continue
        check_not_causal(name, block, settings.score)
        own_layout, channels = family.inputs.get(name, (None, None))
        pruner = Pruner(name, heads.get(name), family, layout or own_layout, grid, settings)
        _check_head(pruner)
        if (width := head_width(pruner.head)) and (error := _misfit(name, block, width, channels)):
            if blocks is None:
                skipped[name] = str(error)
                continue
            if settings.needs_head:
                raise error
        pruners[name] = pruner

    chosen = prunable(names, skipped, blocks)
    settings = settings.for_blocks(chosen if blocks is None else names, heads)
    order = known if set(chosen) <= set(known) else [name for name, _ in model.named_modules()]
    in_order = [pruners[name] for name in sorted(chosen, key=order.index)]
    _check_apart(chosen)
    if not settings.restore:
        _check_no_grid_follows(family, in_order[0].name)
        for earlier, pruner in pairwise(in_order):
            pruner.earlier = earlier
    return HookHandle(model, in_order, skipped, settings)


def _check_head(pruner: Pruner) -> None:
    head, model = pruner.head, pruner.family.model
    if head is None and pruner.settings.needs_head:
        raise ValueError(
            f"found no classifier in {type(model).__name__}; pass it, as in head=model.head"
        )
    begins_with_codes = isinstance(head, nn.Sequential) and isinstance(head[0], Quantizer)
    if pruner.layout == CODES and not begins_with_codes:
        raise ValueError(
            'layout="BNC" is for a QNN, with head=nn.Sequential(quantizer, classifier); any other '
            'block must take a whole window, in layout="TBNC", "TBCN" or "TBCHW"'
        )


def _misfit(name: str, block: nn.Module, width: int, channels: int | None) -> ValueError | None:
    """An unknown block's layers may be listed in any order, so any of their sizes could be C."""
    sizes = set() if channels else {n for weight in block.parameters() for n in weight.shape}
    channels = channels or block_width(block)
    return (
        wrong_width(width, channels, name) if channels and width not in sizes | {channels} else None
    )


def _check_apart(names: list[str]) -> None:
    for outer in names:
        if inner := [name for name in names if name.startswith(f"{outer}.")]:
            raise ValueError(f"blocks holds both {outer} and its part {inner[0]}; pass only one")


def _check_no_grid_follows(family: Family, first: str) -> None:
    """Only blocks in the same container, and a known model's stages, are known to come later."""
    path, dot, own = first.rpartition(".")
    siblings = dict(family.model.get_submodule(path).named_children())
    after = list(siblings)[list(siblings).index(own) + 1 :]
    later = [f"{path}{dot}{name}" for name in after if grid_layer(siblings[name], family)]
    if any(first in stage for stage in family.stages[:-1]):
        later.append("the next stage")
    if later:
        raise ValueError(
            f"restore=False drops tokens at {first}, but {later[0]} needs the whole grid; "
            "leave restore=True, or pass only the blocks after it"
        )
