"""The one container of every form of a network: a list of named layers, run in order."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, NamedTuple, TypeGuard, TypeVar

import torch
from torch import Tensor, nn

from lapis_snn.common.batches import Inputs
from lapis_snn.nn.signature import Signature, tensors_in
from lapis_snn.nn.text import Tokens

#: A QNN's `Layer`, or a frozen network's `Node`. Each has a ``name`` and ``inputs``.
Entry = TypeVar("Entry", bound=Any)


class Layer(NamedTuple):
    """A module with its path in the original model, and the layers whose outputs it takes."""

    name: str
    module: nn.Module
    inputs: tuple[str, ...]

    def rewired(self, old: str, new: str) -> "Layer":
        """The same layer, reading ``new`` where it read ``old``."""
        return self._replace(inputs=tuple(new if name == old else name for name in self.inputs))


class Network(nn.Module, Generic[Entry]):
    """A traced float model, a QNN, an integer network or an SNN.

    Attributes:
        signature: Which layers read the inputs and give the results.
        class_names: The name of each logit, if known.
        preprocessing: How a photograph or a recording becomes an input, if known.
        trained_on: Digests of the training samples, if known.
    """

    _rewritten: tuple[list[Entry], list[Entry]]
    signature: Signature
    class_names: list[str] | None = None
    preprocessing: Any = None
    trained_on: Any = None

    def __init__(self) -> None:
        super().__init__()
        self._layer_hooks: list[Callable[[Entry, Tensor], Tensor]] = []
        self._pass: Callable[[list[Entry]], list[Entry]] | None = None
        self._forget_rewritten()
        self.register_load_state_dict_post_hook(Network._forget_rewritten)

    @property
    def own_layers(self) -> list[Entry]:
        """The layers that its ``state_dict`` and its file hold."""
        raise NotImplementedError

    @property
    def layers(self) -> list[Entry]:
        """The layers that run, in order: its own, or what a pass makes of them."""
        own = self.own_layers
        if self._pass and own != self._rewritten[0]:
            self._rewritten = own, self._pass(own)
        return self._rewritten[1] if self._pass else own

    def rewrite(self, layers_pass: Callable[[list[Entry]], list[Entry]] | None) -> None:
        """Run ``layers_pass(own_layers)`` from now on. It is redone when those are replaced."""
        own = self.own_layers
        self._rewritten = (own, layers_pass(own)) if layers_pass else ([], [])
        self._pass = layers_pass

    def _forget_rewritten(self, *_: object) -> None:
        self._rewritten = [], []

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        self._forget_rewritten()
        return super()._apply(fn, recurse)

    def __iter__(self) -> Iterator[Entry]:
        return iter(self.layers)

    def __getitem__(self, name: str) -> Any:
        """The module of this name."""
        for layer in self:
            if layer.name == name:
                return layer.module if isinstance(layer, Layer) else layer
        raise KeyError(f"there is no layer {name!r}; print the network to see the names")

    @property
    def runs_its_layers(self) -> bool:
        """Whether a call goes through `trace`, and not through a ``forward`` of its own."""
        return True

    def forward(self, x: Inputs | None = None, *others: Tensor, **named: Tensor) -> Any:
        batch, outputs = self.signature.gather(x, others, named), self.signature.outputs
        values = {layer.name: value for layer, value in self.trace(batch) if layer.name in outputs}
        return self.signature.result(values, batch)

    def trace(self, x: Inputs) -> Iterator[tuple[Entry, Tensor]]:
        """Run the layers in order, and yield each with its output."""
        return self._walk(x, lambda layer, inputs: layer.module(*inputs))

    @contextmanager
    def hooked(self, hook: Callable[[Entry, Tensor], Tensor]) -> Iterator[None]:
        """Meanwhile each layer gives ``hook(layer, output)``, unless it is left to its reader."""
        self._layer_hooks.append(hook)
        try:
            yield
        finally:
            self._layer_hooks.remove(hook)

    def through_hooks(self, layer: Entry, output: Tensor) -> Tensor:
        for hook in self._layer_hooks:
            output = hook(layer, output)
        return output

    def count_logits(self) -> int:
        """The length of the first result's last axis, or 1, from a run on no sample."""
        return (1, *tensors_in(self(self.example(0)))[0].shape[1:])[-1]

    def checked_inputs(self, x: Inputs) -> dict[str, Tensor]:
        """The batch that each input layer reads, by the layer's name."""
        return self.signature.by_layer(x)

    def decoded(self, layer: Entry, output: Tensor) -> Tensor:
        """A traced output as numbers: an SNN's spikes become the integer network's codes."""
        return output

    def example(self, samples: int) -> dict[str, Tensor]:
        """A QNN's batch of random inputs within the range of their codes; the same every time."""
        random = torch.Generator().manual_seed(0)
        batch = {}
        for keyword, name in self.signature.inputs.items():
            entry = self[name or self.layers[0].name]
            if isinstance(entry, Tokens):
                batch[keyword] = torch.zeros(
                    samples, *entry.shape, dtype=torch.int64, device=next(self.parameters()).device
                )
                continue
            scale, zero_point = entry.grid
            codes = torch.randint(entry.coding.top + 1, (samples, *entry.shape), generator=random)
            batch[keyword] = (codes.to(scale) - zero_point) * scale
        return batch

    def _walk(
        self, x: Inputs, run: Callable[[Entry, list[Any]], Any]
    ) -> Iterator[tuple[Entry, Any]]:
        """``run`` may give something other than a tensor, for the layer's readers to finish."""
        batches, layers = self.checked_inputs(x), self.layers
        last_reader = {source: layer for layer in layers for source in layer.inputs}
        values: dict[str, Any] = {}
        for layer in layers:
            value = run(layer, [values[source] for source in layer.inputs] or [batches[layer.name]])
            if isinstance(value, Tensor):
                value = self.through_hooks(layer, value)
            values[layer.name] = value
            yield layer, value
            for source in layer.inputs:
                if last_reader[source] is layer:
                    values.pop(source, None)


class QuantizedNetwork(Network[Layer]):
    """A network of torch layers, which needs none of its author's classes."""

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
    def own_layers(self) -> list[Layer]:
        return list(map(Layer, self.names, self.steps, self.inputs))

    def __repr__(self) -> str:
        lines = (
            f"{name} <- {', '.join(inputs) or 'the batch'}: {module}"
            for name, module, inputs in self.layers
        )
        return "\n".join(["QuantizedNetwork(", *lines]).replace("\n", "\n  ") + "\n)"


def is_listed(model: object) -> TypeGuard[Network[Any]]:
    """Whether a model needs no tracing, because its ``layers`` are all that it does."""
    return isinstance(model, Network) and model.runs_its_layers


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
