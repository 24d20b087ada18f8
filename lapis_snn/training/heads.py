"""A new last layer for a trained network, fitted to the features that it already gives."""

import dataclasses
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from lapis_snn.converters.passes.sample import spread
from lapis_snn.datasets import Split
from lapis_snn.datasets.model_data import carry_over
from lapis_snn.hosts.running import device_of
from lapis_snn.nn import QuantizedLinear, Quantizer
from lapis_snn.nn.network import Layer, QuantizedNetwork, unused
from lapis_snn.nn.synapses import RoundedSynapses
from lapis_snn.training.distillation import usual_window
from lapis_snn.training.evaluation import batches
from lapis_snn.uncert.convert_and_save import unpruned_copy

# Training follows, so a head needs only this many samples for each class, or in all.
_SAMPLES_A_CLASS, _FEWEST_SAMPLES = 40, 1000
_RIDGE = 10.0


class Classifier(nn.Module):
    """A pretrained model without its own head, if it had one, and a new head that is still zero.

    Args:
        backbone: From `load_pretrained`; it is changed in place.
        image_size: The side of the images, if not the one that it was trained at.
    """

    def __init__(self, backbone: Any, image_size: int | None = None) -> None:
        super().__init__()
        self.backbone, self.preprocessing = backbone, backbone.preprocessing
        if image_size:
            shape = (self.preprocessing.shape[0], image_size, image_size)
            self.preprocessing = dataclasses.replace(self.preprocessing, shape=shape)
            _allow_size(backbone, image_size)
        self.features = _remove_head(backbone, self.preprocessing.shape)
        self.head: nn.Module = nn.Identity()
        self.class_names: list[str] | None = None
        self.trained_on: Any = None

    def add_head(self, class_names: list[str]) -> None:
        self.head = nn.Linear(self.features, len(class_names), device=device_of(self))
        self.head.load_state_dict({k: 0 * x for k, x in self.head.state_dict().items()})
        self.class_names = class_names

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.backbone(x))


def _allow_size(backbone: Any, side: int) -> None:
    """Have position embeddings interpolated, in the models that do not do so unasked."""
    if hasattr(backbone, "set_input_size"):
        backbone.set_input_size((side, side))
    elif "interpolate_pos_encoding" in inspect.signature(backbone.forward).parameters:
        backbone.register_forward_pre_hook(_interpolating, with_kwargs=True)


def _interpolating(model: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    return args, kwargs | {"interpolate_pos_encoding": True}


@torch.no_grad()
def _remove_head(model: nn.Module, shape: tuple[int, ...]) -> int:
    """Take out the linear layer that gives the result, if one does, and count the features."""
    x, outputs = torch.zeros(2, *shape, device=device_of(model)), {}
    hooks = [
        layer.register_forward_hook(lambda _, __, y, path=path: outputs.update({path: y}))
        for path, layer in model.named_modules()
        if isinstance(layer, nn.Linear)
    ]
    try:
        result = model(x)
    except (RuntimeError, ValueError, AssertionError) as error:
        raise ValueError(
            f"{type(model).__name__} fails on images shaped {list(shape)} ({error}); "
            "choose another image_size (--image-size)"
        ) from error
    finally:
        for hook in hooks:
            hook.remove()
    for path, output in outputs.items():
        if output is result:
            parent, _, name = path.rpartition(".")
            setattr(model.get_submodule(parent), name, nn.Identity())
            return model(x).shape[1]
    return result.shape[1]


def fitted_to_classes(qnn: QuantizedNetwork, split: Split, progress: bool) -> QuantizedNetwork:
    """The QNN if it has these classes, or else its layers with a new head for a last linear one."""
    if qnn.class_names is None:
        # As in evaluate, a model without names fits any set with as many classes.
        with torch.no_grad():
            shape = getattr(qnn(qnn.example(1)), "shape", None)
        qnn.class_names = split.classes if shape == (1, len(split.classes)) else None
    if qnn.class_names == split.classes:
        return qnn
    qnn, prune_alike = unpruned_copy(qnn)
    *layers, last = qnn.own_layers
    if qnn.signature.outputs != [last.name]:
        raise ValueError("a QNN with several results cannot get a new head; train it in Python")
    replaced = isinstance(last.module, QuantizedLinear) and last.inputs == (layers[-1].name,)
    layers += [] if replaced else [last]
    features, labels = features_of(QuantizedNetwork(layers), split, progress)
    if replaced:
        name, old = last.name, last.module
    else:
        name = unused("head", qnn.names)
        old = [x for x in qnn.modules() if isinstance(x, RoundedSynapses)][-1]
        codes = Quantizer(usual_window(qnn))
        codes.calibrate(features, signed=True)
        layers.append(Layer(unused(f"{name}.codes", qnn.names), codes, (last.name,)))
    settings: Any = {"weight_bits": old.weight_bits, "scaled_input": replaced and old.scaled_input}
    head = QuantizedLinear(features.shape[1], len(split.classes), **settings)
    if head.scaled_input:
        head.input_gains.copy_(old.input_gains)  # type: ignore[arg-type]
    fit_head(head, features, labels)
    layers.append(Layer(name, head, (layers[-1].name,)))
    network = QuantizedNetwork(layers, signature=dataclasses.replace(qnn.signature, returns=name))
    carry_over(qnn, network)
    network.class_names = split.classes
    return prune_alike(network.to(device_of(qnn)).eval())


@torch.no_grad()
def features_of(body: nn.Module, split: Split, progress: bool) -> tuple[Tensor, Tensor]:
    """What ``body`` gives for some samples of each class, and their labels."""
    most = max(_SAMPLES_A_CLASS, _FEWEST_SAMPLES // len(split.classes))
    members = ((split.labels == label).nonzero()[:, 0] for label in split.labels.unique())
    chosen = torch.cat([x[spread(len(x), most)] for x in members])
    device, each = device_of(body.eval()), batches(split, chosen.tolist(), title="head" * progress)
    features = torch.cat([body(x.to(device)) for x, _ in each])
    if features.dim() != 2:
        raise ValueError(
            f"a head needs one vector a sample, but the model gives {list(features.shape[1:])}; "
            "pool or flatten its output"
        )
    return features, split.labels[chosen].to(device)


def fit_head(head: Any, features: Tensor, labels: Tensor) -> None:
    """Logistic regression, with a ridge on the weights of the centred and scaled features."""
    mean, size = features.mean(0), features.var(0, correction=0).mean().sqrt().clamp(min=1e-12)
    x = (features - mean) / size
    weight, bias = (x.new_zeros(y.shape, requires_grad=True) for y in (head.weight, head.bias))
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=100, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        total = nn.functional.cross_entropy(nn.functional.linear(x, weight, bias), labels)
        total = total + _RIDGE / 2 * (weight.square().sum() + bias.square().sum()) / len(x)
        total.backward()
        return total.detach()

    optimizer.step(loss)
    with torch.no_grad():
        head.weight.copy_(weight / size)
        head.bias.copy_(bias - weight @ mean / size)
