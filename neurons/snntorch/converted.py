"""A converted SNN as an snntorch network."""

from typing import Any

from torch import Tensor, nn

from lapis_snn.common.batches import Inputs
from lapis_snn.graph import SpikingNetwork
from lapis_snn.neurons.converted import THRESHOLD, HostNetwork
from lapis_snn.neurons.snntorch.neuron import TTFSLeaky
from lapis_snn.neurons.snntorch.resetting import Resettable
from lapis_snn.neurons.snntorch.stepping import through


class ConvertedNetwork(Resettable, HostNetwork):
    """The result of `to_snn`, rebuilt from ``nn.Linear``, convolutions and `TTFSLeaky`.

    Call it with the same batch for ``steps`` steps, and ``utils.reset`` it before the next. Its
    output is zero until the last step, which gives the logits. Every spike equals the SNN's.

    Args:
        snn: From `to_snn` or `load`. It is copied.

    Attributes:
        steps: How many steps one input takes: a window for each layer of neurons in series.
        layer_names: The name of the child that stands for each of the SNN's layers.
    """

    _through = staticmethod(through)

    def __init__(self, snn: SpikingNetwork) -> None:
        super().__init__()
        self.progress = None
        self._build(snn, nn)

    def forward(self, x: Inputs | None = None, *others: Tensor, **named: Tensor) -> Any:
        # A reset may visit the neurons alone.
        if all(child._is_at_rest for child in self.children() if isinstance(child, TTFSLeaky)):
            self.progress = None
        return self._step(x, *others, **named)

    def reset_mem(self) -> None:
        """Get ready for the next input."""
        self.progress = None
        for child in self.children():
            if isinstance(child, TTFSLeaky):
                child.reset_mem()

    def _make_neuron(self) -> nn.Module:
        return TTFSLeaky(beta=1.0, threshold=THRESHOLD, init_hidden=True)
