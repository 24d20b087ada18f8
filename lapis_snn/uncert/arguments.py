"""What `apply_uncert`'s ``blocks`` and ``head`` stand for in a model."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any

from torch import nn

from lapis_snn.nn.uncert.heads import Head, check_head

BlockName = int | str | nn.Module
Blocks = BlockName | Iterable[BlockName] | None
Heads = Head | str | list[Head] | tuple[Head, ...] | Mapping[str, Head] | None


def heads_by_block(model: nn.Module, names: list[str], head: Heads) -> dict[str, Head]:
    """The user's head for each of these blocks that has one."""
    if isinstance(head, Mapping):
        head = [head.get(name) for name in names]  # type: ignore[misc]
    each: Any = head if isinstance(head, list | tuple) else [head] * len(names)
    if len(each) != len(names):
        raise ValueError(
            f"head lists {len(each)} heads for {len(names)} blocks; pass one, or one for each block"
        )
    modules = dict(model.named_modules(remove_duplicate=False))
    heads = (modules.get(x, x) if isinstance(x, str) else x for x in each)
    return {name: check_head(x) for name, x in zip(names, heads, strict=True) if x is not None}


def prunable(names: Sequence[str], skipped: dict[str, str], blocks: Blocks) -> list[str]:
    """Those that were not skipped; if the user named no ``blocks``, the last half at most."""
    left = [name for name in names if name not in skipped]
    if not left:
        name, reason = list(skipped.items())[-1]
        raise ValueError(
            f"no block can be pruned; for {name}, {reason}. Uncert takes tokens out of a block, "
            "so only attention with no mask but padding may join them; energy.estimate, and in "
            "a host replace_neurons, work without that"
        )
    return left[-math.ceil(len(names) / 2) :] if blocks is None else left


def name_blocks(model: nn.Module, blocks: Blocks, known: Sequence[str]) -> list[str]:
    """The names that the user's ``blocks`` stand for; a number counts among the ``known``."""
    if blocks is None:
        return list(known)
    if isinstance(blocks, str):
        inside = [name for name in known if blocks == "all" or name.startswith(f"{blocks}.")]
        blocks = inside or ([blocks] if blocks in known else _module(model, blocks, known))
    listed = isinstance(blocks, Iterable) and not isinstance(blocks, nn.ModuleDict)
    entries: Any = blocks if listed else [blocks]
    names = [name for entry in entries for name in _names(model, entry, known)]
    if not names:
        raise ValueError("blocks is empty; pass at least one, or leave it out for the default")
    return list(dict.fromkeys(names))


def _names(model: nn.Module, entry: object, known: Sequence[str]) -> Iterator[str]:
    if isinstance(entry, Integral) and not isinstance(entry, bool):
        if not -len(known) <= int(entry) < len(known):
            raise ValueError(
                f"there is no block number {entry}, since {len(known)} blocks were found; "
                "pass a number among them, a name or a module"
            )
        yield known[int(entry)]
    elif isinstance(entry, str):
        yield from [entry] if entry in known else _names(model, _module(model, entry, known), known)
    elif isinstance(entry, nn.ModuleList | nn.ModuleDict):
        for block in entry.children():
            yield from _names(model, block, known)
    else:
        names = [name for name, module in model.named_modules() if module is entry and name]
        if not names:
            raise ValueError(
                f"blocks holds a {type(entry).__name__} that is no part of the model; "
                "pass its own modules, such as model.blocks, or their names"
            )
        yield names[0]


def _module(model: nn.Module, name: str, known: Sequence[str]) -> nn.Module:
    if not name or name not in dict(model.named_modules(remove_duplicate=False)):
        advice = f"its blocks are {', '.join(known)}" if known else "print it to see the names"
        raise ValueError(f"the model has no block {name!r}; {advice}")
    return model.get_submodule(name)
