"""Finding the blocks and the head of a host's transformer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import nn
from torch.nn.modules.conv import _ConvNd

from lapis_snn.hosts.trials import successful_trials
from lapis_snn.nn.uncert.heads import Head, head_width

# Classes are known by name, so that no host is imported.
_HOST = "spikingjelly.activation_based.model."
_HOST_MODELS = ("Spikformer", "QKFormer", "MaxFormer", "SpikeDrivenTransformer")
_STAGES = ("blocks", "stage1", "stage2", "stage3")


@dataclass
class Family:
    """What is known of a model, by the names of its modules.

    Attributes:
        stages: The blocks of each, in running order.
        inputs: For each block, the layout and the channels of its input.
        head_layers: What turns a token of the last block into logits.
        called: The modules that ran, if the model was run.
    """

    model: nn.Module
    stages: list[list[str]]
    inputs: dict[str, tuple[str, int | None]]
    head_layers: list[str]
    called: set[nn.Module] = field(default_factory=set)

    def head(self) -> Head:
        """The classifier as it is now, with the neurons that feed it."""
        layers = [self.model.get_submodule(name) for name in self.head_layers]
        return layers[0] if len(layers) == 1 else nn.Sequential(*layers)


def find_family(model: nn.Module) -> Family | None:
    """The one known transformer in ``model``, which may be wrapped, compiled or a subclass."""
    found = [
        {key: f"{name}.{key}".lstrip(".") for key, _ in module.named_children()}
        for name, module in model.named_modules()
        if any(
            kind.__module__.startswith(_HOST) and kind.__name__ in _HOST_MODELS
            for kind in type(module).__mro__
        )
    ]
    if len(found) != 1:
        return None
    paths, part = found[0], model.get_submodule
    containers = [paths[key] for key in _STAGES if key in paths]
    stages = [[f"{x}.{name}" for name, _ in part(x).named_children()] for x in containers]
    inputs = {name: ("TBCHW", block_width(part(name))) for stage in stages for name in stage}
    return Family(model, stages, inputs, [paths[x] for x in ("head_lif", "head") if x in paths])


def grid_layer(block: nn.Module, family: Family) -> str | None:
    """The first layer that ``block`` calls to combine a token with its neighbours, if any."""
    layers = {name: layer for name, layer in block.named_modules() if _has_a_window(layer)}
    called: set[nn.Module] | None = family.called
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
