"""A network as a plain list of layers, which needs none of its author's classes."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lapis_snn.common.batches import Inputs
from lapis_snn.nn.signature import Signature
from lapis_snn.nn.text import Tokens


class Layer(NamedTuple):
    """A module with its path in the original model, and the layers whose outputs it takes."""

    name: str
    module: nn.Module
    inputs: tuple[str, ...]

    def rewired(self, old: str, new: str) -> "Layer":
        """The same layer, reading ``new`` where it read ``old``."""
        return self._replace(inputs=tuple(new if name == old else name for name in self.inputs))


class QuantizedNetwork(nn.Module):
    """Layers in running order.

    Attributes:
        layers: Each with its name and inputs; ``network[name]`` finds a module.
        class_names: The name of each logit, if known.
        signature: Which layers read the inputs and give the results. By default the first reads
            one tensor, and the last gives one.
        preprocessing: How a photograph or a recording becomes an input, if known.
        trained_on: Digests of the training samples, if known.
        detour: While `apply_uncert` is on the network, the layers that run in place of ``layers``.
    """

    detour: list[Layer] | None = None
    preprocessing: Any = None
    trained_on: Any = None

    def __init__(
        self,
        layers: Iterable[Layer],
        class_names: list[str] | None = None,
        signature: Signature | None = None,
    ) -> None:
        super().__init__()
        self.names, modules, self.inputs = zip(*layers, strict=True)
        self.steps = nn.ModuleList(modules)
        self.class_names = class_names
        self.signature = Signature.for_layers(
            dict(zip(self.names, self.inputs, strict=True)), signature
        )

    @property
    def layers(self) -> list[Layer]:
        return [Layer(*row) for row in zip(self.names, self.steps, self.inputs, strict=True)]

    @property
    def running(self) -> list[Layer]:
        """The layers that `trace` runs."""
        return self.detour or self.layers

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        """``.to()`` also moves what only the detour holds."""
        for layer in self.detour or ():
            layer.module._apply(fn)
        return super()._apply(fn, recurse)

    def __getitem__(self, name: str) -> nn.Module:
        if name not in self.names:
            raise KeyError(f"there is no layer {name!r}; print the network to see the names")
        return self.steps[self.names.index(name)]

    def forward(self, x: Inputs | None = None, *others: Tensor, **named: Tensor) -> Any:
        outputs, values = (
            self.signature.outputs,
            self.trace(self.signature.gather(x, others, named)),
        )
        return self.signature.result({name: x for name, x in values if name in outputs})

    def trace(self, x: Inputs) -> Iterator[tuple[str, Tensor]]:
        """Run the layers in order, and yield each one's name with its output."""
        layers, batches = self.running, self.signature.by_layer(x)
        last_reader = {source: layer.name for layer in layers for source in layer.inputs}
        values: dict[str, Tensor] = {}
        for name, module, inputs in layers:
            values[name] = module(*([values[source] for source in inputs] or [batches[name]]))
            yield name, values[name]
            for source in {source for source in inputs if last_reader[source] == name}:
                del values[source]

    def example(self, samples: int) -> dict[str, Tensor]:
        """A batch of random inputs within the range of their codes; the same one every time."""
        random = torch.Generator().manual_seed(0)
        batch = {}
        for keyword, name in self.signature.inputs.items():
            entry: Any = self[name] if name else self.steps[0]
            if isinstance(entry, Tokens):
                batch[keyword] = torch.zeros(
                    samples, *entry.shape, dtype=torch.int64, device=next(self.parameters()).device
                )
                continue
            scale, zero_point = entry.grid
            codes = torch.randint(entry.window + 1, (samples, *entry.shape), generator=random)
            batch[keyword] = (codes.to(scale) - zero_point) * scale
        return batch

    def __repr__(self) -> str:
        lines = (
            f"{name} <- {', '.join(inputs) or 'the batch'}: {module}"
            for name, module, inputs in self.layers
        )
        return "\n".join(["QuantizedNetwork(", *lines]).replace("\n", "\n  ") + "\n)"


def leading_to(outputs: Iterable[str], layers: Iterable[Layer]) -> list[Layer]:
    """The layers on which ``outputs`` depend."""
    layers, needed = list(layers), set(outputs)
    for layer in reversed(layers):
        if layer.name in needed:
            needed.update(layer.inputs)
    return [layer for layer in layers if layer.name in needed]


def unused(name: str, taken: Collection[str]) -> str:
    """``name``, numbered if it is taken."""
    number, candidate = 1, name
    while candidate in taken:
        number += 1
        candidate = f"{name}_{number}"
    return candidate
