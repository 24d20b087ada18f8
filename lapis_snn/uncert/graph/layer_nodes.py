"""A QNN's layers as nodes, so that one pass serves every form of a network."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from lapis_snn.graph.node import Node
from lapis_snn.hosts.running import evaluating
from lapis_snn.nn import Quantizer, wiring
from lapis_snn.nn.network import Layer, QuantizedNetwork
from lapis_snn.nn.signature import Signature

# torch's own layers cannot speak for themselves.
_TORCH_ROLES = {
    "linear": nn.Linear,
    "conv": nn.Conv1d | nn.Conv2d | nn.Conv3d,
    "idle": nn.Dropout | nn.Identity,
}
_TORCH_TOKENWISE = nn.Linear | nn.Dropout | nn.Identity | nn.ReLU | nn.Hardtanh


class LayerNode(Node, saved=False):
    """A layer of a QNN, or any function, with a node's name, inputs and shape."""

    layer: Callable[..., Tensor]

    def __init__(self, *arguments: Any, layer: Any, **fields: Any) -> None:
        super().__init__(*arguments, layer=layer, **fields)
        of_torch = (role for role, kind in _TORCH_ROLES.items() if isinstance(layer, kind))
        self.role = getattr(layer, "role", None) or next(of_torch, "")
        self.fires = isinstance(layer, Quantizer)

    def on_codes(self, *inputs: Tensor) -> Tensor:
        return self.layer(*inputs)

    def is_tokenwise(self, shape: Sequence[int]) -> bool:
        own = getattr(self.layer, "is_tokenwise", None)
        return own(shape) if own else isinstance(self.layer, _TORCH_TOKENWISE)

    def changed(self, **attributes: Any) -> "LayerNode":
        if self.role == "reshape":
            attributes["layer"] = wiring.Reshape(attributes.get("shape", self.shape))
        return super().changed(**attributes)


def as_nodes(layers: list[Layer], signature: Signature) -> list[Node]:
    """A run on no sample shows each layer's shape."""
    with evaluating(network := QuantizedNetwork(layers, signature=signature)):
        return [
            LayerNode(name, inputs, "real", x.shape[1:], 0, 0, layer=module)
            for (name, module, inputs), x in network.trace(network.example(0))
        ]


def as_layer(node: Node) -> Layer:
    module = operation(node)
    return Layer(node.name, module if isinstance(module, nn.Module) else node, node.inputs)


def operation(node: Node) -> Any:
    """The QNN's layer that a node stands for, or else the node."""
    return node.layer if isinstance(node, LayerNode) else node
