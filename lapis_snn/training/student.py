"""What a converted network minimises beside its labels: its distance from a teacher, and spikes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lapis_snn.common.batches import Inputs, call_with, map_tensors, take_samples
from lapis_snn.converters.float_layers import as_layers, shapes_of
from lapis_snn.converters.frontend.prepare import private_copy, unwrapped
from lapis_snn.hosts.running import device_of
from lapis_snn.models import LapisViT
from lapis_snn.nn import Quantizer
from lapis_snn.nn.network import Network, QuantizedNetwork
from lapis_snn.nn.signature import tensors_in
from lapis_snn.nn.staircase import Staircase
from lapis_snn.nn.wiring import Add
from lapis_snn.training.errors import feature_error, result_error

# A teacher's results, and its features by the names of the student's layers.
Lesson = Callable[[Inputs], tuple[list[Tensor], dict[str, Tensor]]]

# A code z counts as 1 - exp(-|z| / soft) spikes, where soft is this share of the window.
_SOFTNESS = 1 / 8


class Student(nn.Module):
    """Runs a QNN, and gives its result with ``distillation * distance + spike_penalty * firing``.

    The distance adds three relative squared errors: of the results, of what the last layer reads,
    and the mean of those after each residual addition. Features are paired by their layers' names.

    Args:
        teacher: It is copied, and stays as it is.
        example: A batch.
    """

    def __init__(
        self,
        qnn: Any,
        teacher: nn.Module | None,
        example: Inputs,
        distillation: float,
        spike_penalty: float,
    ) -> None:
        super().__init__()
        check_student(qnn)
        self.qnn = qnn
        self.distillation, self.spike_penalty = distillation, spike_penalty
        self._shares: dict[str, float] = {}
        self._lesson: Lesson | None = None
        if teacher is not None and distillation:
            with torch.no_grad():
                self._lesson = self._listen_to(teacher, take_samples(example, slice(3)))

    def forward(self, x: Inputs) -> tuple[Any, Tensor]:
        with torch.no_grad():
            wanted, features = self._lesson(x) if self._lesson else ([], {})
        outputs, errors, spikes, neurons = {}, [], [], 0
        for (name, layer, _), value in self.qnn.trace(x):
            if name in self.qnn.signature.outputs:
                outputs[name] = value
            if name in features:
                errors.append(self._shares[name] * feature_error(value, features.pop(name)))
            if self.spike_penalty and type(layer) in (Quantizer, Staircase):
                spikes.append(_soft_spikes(layer, value))
                neurons += value.numel()
        result = self.qnn.signature.result(outputs, x)
        errors += map(result_error, tensors_in(result), wanted)
        loss = self.distillation * sum(errors) + self.spike_penalty * sum(spikes) / max(1, neurons)
        return result, torch.as_tensor(loss)

    def _listen_to(self, teacher: nn.Module, example: Inputs) -> Lesson:
        model = private_copy(unwrapped(teacher)).to(device_of(self.qnn))

        def results(x: Inputs) -> list[Tensor]:
            # A model may write into its input.
            return tensors_in(call_with(model, map_tensors(torch.clone, x)))

        _check_results(results(example), tensors_in(self.qnn(example)))
        # A teacher that cannot be traced still teaches its results.
        try:
            network = as_layers(model, example)
        except ValueError:
            return lambda x: (results(x), {})
        partners = self._pair_features(network, example)
        needed = {*partners.values(), *network.signature.outputs}

        def lesson(x: Inputs) -> tuple[list[Tensor], dict[str, Tensor]]:
            values = {y.name: value for y, value in network.trace(x) if y.name in needed}
            features = {own: values[other] for own, other in partners.items()}
            return tensors_in(network.signature.result(values, x)), features

        return lesson

    def _pair_features(self, teacher: Network[Any], example: Inputs) -> dict[str, str]:
        own, others = shapes_of(self.qnn, example), shapes_of(teacher, example)
        partners = {x: x if x in others else x.removesuffix(".codes") for x in own}
        partners = {x: other for x, other in partners.items() if others.get(other) == own[x]}
        layers = self.qnn.layers
        sums = [x.name for x in layers if isinstance(x.module, Add) and x.name in partners]
        self._shares = {name: 1 / len(sums) for name in sums}
        self._shares |= {name: 1.0 for name in layers[-1].inputs if name in partners}
        return {name: partners[name] for name in self._shares}


def check_student(qnn: nn.Module) -> None:
    if not isinstance(qnn, LapisViT | QuantizedNetwork):
        raise ValueError(
            f"distillation, sparsity and spike_penalty are for a lapis_vit or a QNN that quantize "
            f"made, got {type(qnn).__name__}; pass the model through quantize first"
        )


def _check_results(wanted: list[Tensor], found: list[Tensor]) -> None:
    shapes = [[list(x.shape[1:]) for x in results] for results in (wanted, found)]
    if shapes[0] != shapes[1]:
        raise ValueError(
            f"the teacher gives results shaped {shapes[0]}, but the QNN {shapes[1]}; "
            "pass the float model that the QNN was made from"
        )


def _soft_spikes(layer: Quantizer, value: Tensor) -> Tensor:
    sizes = (value.float() - layer.centre).abs() / layer.grid[0]
    return value.numel() - (sizes / -max(1, _SOFTNESS * layer.window)).exp().sum()
