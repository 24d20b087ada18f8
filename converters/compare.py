"""How far one form of a network is from another, at its results and layer by layer."""

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lapis_snn.common.batches import (
    Batches,
    Inputs,
    call_with,
    count_samples,
    map_tensors,
    real_tokens,
    refuse_nan,
    split_samples,
    tensors_of,
    to_device,
    with_labels,
)
from lapis_snn.common.copies import copy_of
from lapis_snn.converters.comparison import Comparison
from lapis_snn.converters.deviation import Deviation
from lapis_snn.converters.float_layers import as_layers, departs
from lapis_snn.converters.frontend.prepare import unwrapped
from lapis_snn.graph import Node
from lapis_snn.graph.runner import FrozenNetwork
from lapis_snn.hosts.running import device_of
from lapis_snn.nn.network import is_listed
from lapis_snn.nn.signature import tensors_in

# Every layer of the reference is held for one piece, of about this many input values.
_VALUES_AT_ONCE = 2**18


@torch.no_grad()
def compare(reference: nn.Module, network: nn.Module, batches: Batches) -> Comparison:
    """Measure what ``network`` has lost against ``reference``. Print the result for a table.

    Each may be a float model, a QNN, an integer network or an SNN. Both are read as in evaluation
    mode, and left as they are. Layers are paired by name; a frozen network shows its neurons.

    Args:
        batches: An iterable of inputs, or of ``(inputs, labels)``. Labels only tell whether the
            results are classes: whole numbers say so, and floats say not.

    >>> from lapis_snn.converters import freeze, quantize
    >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(64, 4)
    >>> report = compare(model, freeze(quantize(model, [x], window=255)), [x])
    >>> list(report.layers), report.error < 0.03
    (['input', '1'], True)
    """
    for name, model in (("reference", reference), ("network", network)):
        if not isinstance(model, nn.Module):
            raise ValueError(
                f"{name} must be a model, got {type(model).__name__}; load opens a file"
            )
    pieces = _pieces(batches)
    first, labels = next(pieces, (None, None))
    if first is None:
        raise ValueError(
            "batches holds no sample, so nothing was compared; is it a spent iterator?"
        )
    raw = all(isinstance(model, FrozenNetwork) for model in (reference, network))
    expected, found = (Form(unwrapped(model), first, raw=raw) for model in (reference, network))
    inputs = itertools.chain([first], (piece for piece, _ in pieces))
    return compare_forms(expected, found, inputs, labels)


def compare_forms(
    expected: "Form", found: "Form", pieces: Iterable[Inputs], labels: Any = None
) -> Comparison:
    """`compare`, on pieces that are small enough to hold every layer of."""
    squares: dict[str, Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))
    results: dict[int, Deviation] = defaultdict(Deviation)
    agreeing = choices = samples = 0
    early = fired_early(found.sources, expected.sources)
    for piece in pieces:
        wanted = {key: x.value.cpu() for x in expected.run(piece) for key in (x.port, x.name)}
        for port, name, value in found.run(piece):
            keys = (name, name.removesuffix(".codes"), port)
            match = next((wanted[key] for key in keys if key in wanted), None)
            if match is not None and match.shape == value.shape and name not in early:
                squares[name] += _squares(match, value)
        for at, (a, b) in enumerate(_paired(expected.results, found.results)):
            results[at].add(a, b, real_tokens(piece, a))
        a, b = expected.results[0].cpu(), found.results[0].cpu()
        same = (_choices(a) == _choices(b)) & ~b.isnan().any()
        if (real := real_tokens(piece, a)) is not None and a.dim() == 3:
            same = same[real.cpu()[..., 0]]
        agreeing, choices = agreeing + int(same.sum()), choices + same.numel()
        samples += count_samples(piece)

    classes = _has_classes(expected.model, found.model, labels)
    axes = [_output_axes(x, piece) for x in expected.results]
    # Classes share one unit, so their scores are measured together.
    error = max(results[at].error([] if classes and not at else x) for at, x in enumerate(axes))
    may_choose = classes or (classes is None and _count_choices(a) > 1)
    layers = {
        name: (x[0] / x[1]).nan_to_num(0 if x[0] == 0 else 1, 1).sqrt().item()
        for name, x in squares.items()
        if not (expected.departed or found.departed)
    }
    agreement = agreeing / max(1, choices) if may_choose else None
    added = _added(layers, found.sources)
    return Comparison(agreement, error, layers, added, samples, classes=bool(classes))


def fired_early(sources: Mapping[str, Sequence[str]], other_form: Iterable[str]) -> set[str]:
    """The neurons that come before a layer that they follow in another form, as with max pools."""
    place = {name: at for at, name in enumerate(other_form)}

    def place_of(neurons: str) -> int:
        return place.get(neurons, place.get(neurons.removesuffix(".codes"), -1))

    return {
        source
        for name, inputs in sources.items()
        for source in inputs
        if place.get(name, math.inf) <= place_of(source)
    }


class _Value(NamedTuple):
    """A layer's output. Forms name their inputs differently, so ``port`` numbers those."""

    port: str
    name: str
    value: Tensor


class Form:
    """Any form of a network. Its own forward gives the results, and its layers have names.

    Args:
        layers: A float model's trace, if it has been made already.
        raw: Whether to show a frozen network's integers that are no codes.

    Attributes:
        sources: What each layer reads.
        results: Of the last run.
        departed: Whether a float model's trace has given other results than the model.
    """

    def __init__(
        self,
        model: nn.Module,
        example: Inputs,
        layers: Any = None,
        raw: bool = False,
    ) -> None:
        self.raw, self.device, self.departed = raw, device_of(model), False
        self.results: list[Tensor] = []
        self.sources: dict[str, tuple[str, ...]] = {}
        if any(x.training for x in model.modules()):
            model = copy_of(model).eval()
        self.dtype = next((x.dtype for x in model.parameters()), torch.float32)
        self.model, self.listed = model, layers
        # A model that cannot be traced is still compared by its results.
        with contextlib.suppress(ValueError):
            self.listed = as_layers(model, self._fitted(example)) if layers is None else layers
            self.sources = {layer.name: layer.inputs for layer in self.listed}

    def run(self, x: Inputs) -> Iterator[_Value]:
        if self.listed is self.model:
            self.results = yield from self._run_layers(self._fitted(x))
            return
        self.results = tensors_in(call_with(self.model, self._fitted(x)))
        if self.listed is not None:
            # A trace holds for one shape, and the model may take others.
            with contextlib.suppress(ValueError, RuntimeError):
                traced = yield from self._run_layers(self._fitted(x))
                self.departed |= departs(self.listed, x, traced, self.results)

    def _run_layers(self, x: Inputs) -> Generator[_Value, None, list[Tensor]]:
        signature, outputs = self.listed.signature, {}
        inputs = {name: f".{at}" for at, name in enumerate(signature.inputs.values())}
        for layer, output in self.listed.trace(x):
            name, value = layer.name, self.listed.decoded(layer, output)
            if name in signature.outputs:
                outputs[name] = value
            if isinstance(layer, Node):
                if layer.grid is not None:
                    scale, zero_point = (torch.tensor(x, device=value.device) for x in layer.grid)
                    value = (value - zero_point.float()) * scale
                elif not self.raw:
                    continue
            yield _Value(inputs.get(name, name), name, value)
        return tensors_in(signature.result(outputs, x))

    def _fitted(self, x: Inputs) -> Inputs:
        def cast(tensor: Tensor) -> Tensor:
            return tensor.to(self.dtype, copy=True) if tensor.is_floating_point() else tensor

        return map_tensors(cast, to_device(x, self.device))


def _pieces(batches: Batches) -> Iterator[tuple[Inputs, Any]]:
    for batch, labels in with_labels(batches):
        if count_samples(batch):
            refuse_nan(batch)
            values = sum(x[0].numel() for x in tensors_of(batch))
            for piece in split_samples(batch, min(256, max(1, _VALUES_AT_ONCE // values))):
                yield piece, labels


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


def _has_classes(reference: nn.Module, network: nn.Module, labels: Any) -> bool | None:
    """Whether the first result scores classes, or None if nothing tells."""
    # As timm has it, a model that gives features has 0 classes.
    if getattr(reference, "num_classes", None) == 0:
        return False
    for model in (reference, network):
        if getattr(model, "class_names", None) or (is_listed(model) and model.signature.softmax):
            return True
    return not labels.is_floating_point() if isinstance(labels, Tensor) else None


def _output_axes(result: Tensor, x: Inputs) -> list[int]:
    """Of ``[B, C]``, ``[B, C, H, W]`` and tokens ``[B, N, C]``; of signals also ``[B, C, N]``."""
    if result.dim() == 3:
        return [1, 2] if all(part.is_floating_point() for part in tensors_of(x)) else [2]
    return [1] if result.dim() > 1 else []


def _class_axis(logits: Tensor) -> int:
    """Of samples, of tokens ``[B, N, classes]`` or of pixels ``[B, classes, H, W]``."""
    return 1 if logits.dim() > 3 else -1


def _count_choices(logits: Tensor) -> int:
    return logits.shape[_class_axis(logits)] if logits.dim() > 1 else 1


def _choices(logits: Tensor) -> Tensor:
    if _count_choices(logits) > 1:
        return logits.argmax(_class_axis(logits))
    return (logits if logits.dim() == 1 else logits.squeeze(_class_axis(logits))) > 0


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
