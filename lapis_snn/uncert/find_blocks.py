"""Finding a model's blocks and its head, and choosing the blocks to prune."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from torch import nn
from torch.nn.modules.conv import _ConvNd

from lapis_snn.hosts.trials import successful_trials
from lapis_snn.models.vit import LapisViT
from lapis_snn.nn.uncert.heads import Head, head_width

BlockName = int | str | nn.Module
Blocks = BlockName | Iterable[BlockName] | None

#: A QNN's stream has no axis of steps: its codes stand for them.
CODES = "BNC"

# Classes are known by name, so that no host is imported.
_HOST = "spikingjelly.activation_based.model."
_HOST_MODELS = ("Spikformer", "QKFormer", "MaxFormer", "SpikeDrivenTransformer")
_STAGES = ("blocks", "stage1", "stage2", "stage3")
_HEAD_LAYERS = ("output_codes", "head_lif", "head")


@dataclass
class Family:
    """A transformer of a known class, and where it lies in the user's model."""

    transformer: nn.Module
    prefix: str

    @property
    def stages(self) -> list[list[str]]:
        """The names of each stage's blocks."""
        children = dict(self.transformer.named_children())
        return [
            [f"{self.prefix}{stage}.{name}" for name, _ in children[stage].named_children()]
            for stage in _STAGES
            if stage in children
        ]

    @property
    def has_head(self) -> bool:
        return True

    @property
    def is_quantized(self) -> bool:
        return isinstance(self.transformer, LapisViT)

    def layout_of(self, name: str) -> str:
        return CODES if self.is_quantized else "TBCHW"

    def width_of(self, name: str, block: nn.Module) -> int | None:
        return block_width(block)

    @property
    def grid(self) -> tuple[int, int] | None:
        transformer = self.transformer
        return transformer.architecture.grid if isinstance(transformer, LapisViT) else None

    def head(self) -> Head:
        """The classifier as it is now, with the neurons that feed it."""
        children: dict[str, Any] = dict(self.transformer.named_children())
        layers = [children[name] for name in _HEAD_LAYERS if name in children]
        return layers[0] if len(layers) == 1 else nn.Sequential(*layers)


def find_family(model: nn.Module) -> Family | None:
    """The one known transformer in ``model``, which may be wrapped, compiled or a subclass."""
    found = [
        Family(module, f"{name}." if name else "")
        for name, module in model.named_modules()
        if isinstance(module, LapisViT)
        or any(
            kind.__module__.startswith(_HOST) and kind.__name__ in _HOST_MODELS
            for kind in type(module).__mro__
        )
    ]
    return found[0] if len(found) == 1 else None


def prunable(names: Sequence[str], skipped: dict[str, str], total: int | None) -> list[str]:
    """Those that were not skipped; of a model's ``total`` blocks, the last half at most."""
    left = [name for name in names if name not in skipped]
    if not left:
        name, reason = list(skipped.items())[-1]
        raise ValueError(
            f"no block can be pruned; for {name}, {reason}. Uncert takes tokens out of a block, "
            "so only attention without a mask may join them; energy.estimate, and in a host "
            "replace_neurons, work without that"
        )
    return left if total is None else left[-math.ceil(total / 2) :]


def name_blocks(model: nn.Module, blocks: Blocks, known: Sequence[str]) -> list[str]:
    """The names that the user's ``blocks`` stand for; a number counts among the ``known``."""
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


def grid_layer(block: nn.Module, family: Family | None) -> str | None:
    """The first layer that ``block`` calls to combine a token with its neighbours, if any."""
    layers = {name: layer for name, layer in block.named_modules() if _has_a_window(layer)}
    called = getattr(family, "called", None)
    if layers and not (called and block in called):
        called = next(({x.module for x in calls} for _, calls in successful_trials(block)), None)
    for name, layer in layers.items():
        if called is None or layer in called:
            return f"{name} ({type(layer).__name__})".strip()
    return None


def _has_a_window(layer: nn.Module) -> bool:
    if not isinstance(layer, _ConvNd) and "Pool" not in type(layer).__name__:
        return False
    sizes = (getattr(layer, size, 1) for size in ("kernel_size", "stride"))
    return any(math.prod(size) > 1 if isinstance(size, Sequence) else size > 1 for size in sizes)


def block_width(block: nn.Module) -> int | None:
    """The input channels of a block's first synapses."""
    widths = (getattr(layer, "in_channels", None) or head_width(layer) for layer in block.modules())
    return next(filter(None, widths), None)
