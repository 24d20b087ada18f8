"""How far one form of a network is from another, at its results and layer by layer."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lapis_snn.common.batches import (
    Batches,
    Inputs,
    call_with,
    count_samples,
    inputs_of,
    map_tensors,
    refuse_nan,
    split_samples,
    tensors_of,
    to_device,
)
from lapis_snn.common.copies import copy_of
from lapis_snn.converters.comparison import Comparison
from lapis_snn.converters.float_layers import as_layers
from lapis_snn.converters.frontend.prepare import unwrapped
from lapis_snn.graph import Node
from lapis_snn.graph.runner import FrozenNetwork
from lapis_snn.hosts.running import device_of
from lapis_snn.nn.signature import tensors_in

# Every layer of the reference is held for one piece, of about this many input values.
_VALUES_AT_ONCE = 2**18


@torch.no_grad()
def compare(reference: nn.Module, network: nn.Module, batches: Batches) -> Comparison:
    """Measure what ``network`` has lost against ``reference``. Print the result for a table.

    Each may be a float model, a QNN, an integer network or an SNN. Both are read as in evaluation
    mode, and left as they are. Layers are paired by name; a frozen network shows its neurons.

    Args:
        batches: An iterable of inputs, or of ``(inputs, labels)``.

    >>> from lapis_snn.converters import freeze, quantize
    >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(64, 4)
    >>> report = compare(model, freeze(quantize(model, [x], window=255)), [x])
    >>> list(report.layers), report.error < 0.02
    (['input', '1'], True)
    """
    for name, model in (("reference", reference), ("network", network)):
        if not isinstance(model, nn.Module):
            raise ValueError(
                f"{name} must be a model, got {type(model).__name__}; load opens a file"
            )
    pieces = _pieces(batches)
    first = next(pieces, None)
    if first is None:
        raise ValueError(
            "batches holds no sample, so nothing was compared; is it a spent iterator?"
        )
    raw = all(isinstance(model, FrozenNetwork) for model in (reference, network))
    expected, found = (_Form(unwrapped(model), first, raw) for model in (reference, network))

    squares: dict[str | None, Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))
    agreeing = choices = samples = 0
    for piece in itertools.chain([first], pieces):
        wanted = {key: x.value.cpu() for x in expected.run(piece) for key in (x.port, x.name)}
        for port, name, value in found.run(piece):
            keys = (name, name.removesuffix(".codes"), port)
            match = next((wanted[key] for key in keys if key in wanted), None)
            if match is not None and match.shape == value.shape:
                squares[name] += _squares(match, value)
        for a, b in _paired(expected.results, found.results):
            squares[None] += _squares(a, b)
        same = _choices(expected.results[0]).cpu() == _choices(found.results[0]).cpu()
        same &= ~found.results[0].isnan().any().cpu()
        agreeing, choices = agreeing + int(same.sum()), choices + same.numel()
        samples += count_samples(piece)
    errors = {
        name: (x[0] / x[1]).nan_to_num(0 if x[0] == 0 else 1, 1).sqrt().item()
        for name, x in squares.items()
    }
    error = errors.pop(None)
    layers: Any = errors
    return Comparison(agreeing / choices, error, layers, _added(layers, found.sources), samples)


class _Value(NamedTuple):
    """A layer's output. Forms name their inputs differently, so ``port`` numbers those."""

    port: str
    name: str
    value: Tensor


class _Form:
    """Any form of a network, as layers with names.

    Attributes:
        sources: What each layer reads.
        results: Of the last run.
    """

    def __init__(self, model: nn.Module, example: Inputs, raw: bool) -> None:
        self.raw, self.device = raw, device_of(model)
        self.results: list[Tensor] = []
        self.sources: dict[str, tuple[str, ...]] = {}
        if any(x.training for x in model.modules()):
            model = copy_of(model).eval()
        self.dtype = next((x.dtype for x in model.parameters()), torch.float32)
        self.model: Any = model
        # A model that cannot be traced is still compared by its results.
        with contextlib.suppress(ValueError):
            self.model = as_layers(model, self._fitted(example))
            self.sources = {layer.name: layer.inputs for layer in self.model}

    def run(self, x: Inputs) -> Iterator[_Value]:
        x = self._fitted(x)
        if not self.sources:
            self.results = tensors_in(call_with(self.model, x))
            return
        signature, outputs = self.model.signature, {}
        inputs = {name: f".{at}" for at, name in enumerate(signature.inputs.values())}
        for layer, output in self.model.trace(x):
            name, value = layer.name, self.model.decoded(layer, output)
            if name in signature.outputs:
                outputs[name] = value
            if isinstance(layer, Node):
                if layer.grid is not None:
                    scale, zero_point = (torch.tensor(x, device=value.device) for x in layer.grid)
                    value = (value - zero_point.float()) * scale
                elif not self.raw:
                    continue
            yield _Value(inputs.get(name, name), name, value)
        self.results = tensors_in(signature.result(outputs))

    def _fitted(self, x: Inputs) -> Inputs:
        def cast(tensor: Tensor) -> Tensor:
            return tensor.to(self.dtype, copy=True) if tensor.is_floating_point() else tensor

        return map_tensors(cast, to_device(x, self.device))


def _pieces(batches: Batches) -> Iterator[Inputs]:
    for batch in inputs_of(batches):
        if count_samples(batch):
            refuse_nan(batch)
            values = sum(x[0].numel() for x in tensors_of(batch))
            yield from split_samples(batch, min(256, max(1, _VALUES_AT_ONCE // values)))


def _paired(expected: list[Tensor], found: list[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    shapes = [[list(x.shape) for x in results] for results in (expected, found)]
    if shapes[0] != shapes[1] or not expected:
        raise ValueError(
            f"the reference gives tensors shaped {shapes[0]}, but the network {shapes[1]}; "
            "compare two forms of one network"
        )
    return zip(expected, found, strict=True)


def _squares(expected: Tensor, found: Tensor) -> Tensor:
    expected, found = expected.cpu(), found.cpu()
    difference = found - expected if found.is_floating_point() else found.double() - expected
    return torch.stack(
        [torch.linalg.vector_norm(x.double()).square() for x in (difference, expected)]
    )


def _choices(logits: Tensor) -> Tensor:
    """The top class of each sample, token ``[B, N, classes]`` or pixel ``[B, classes, H, W]``."""
    if logits.dim() == 1 or logits.shape[axis := 1 if logits.dim() > 3 else -1] == 1:
        return logits > 0
    return logits.argmax(axis)


def _added(errors: dict[str, float], sources: dict[str, tuple[str, ...]]) -> dict[str, float]:
    """How much each layer's error exceeds the largest that reaches it."""
    passed_on: dict[str, float] = {}
    added = {}
    for name, inputs in sources.items():
        arriving = max((passed_on[source] for source in inputs), default=0.0)
        passed_on[name] = errors.get(name, arriving)
        if name in errors:
            added[name] = errors[name] - arriving
    return added
