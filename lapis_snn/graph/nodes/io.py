"""Where spikes begin and end: the input, and the readout."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from lapis_snn.graph.cost import Activity, Cost, Work
from lapis_snn.graph.node import Wire
from lapis_snn.graph.nodes.fire import Neurons


class Encode(Neurons):
    """Turn an input into codes, as its QNN does. The one rounding of floats.

    ``step`` and ``zero_point`` are numbers, or nested lists with one for each channel. Unlike
    tensors, these are not rounded by ``.half()`` on the network.
    """

    step: Any
    zero_point: Any

    def on_codes(self, x: Tensor) -> Tensor:
        x = x.float()
        scaled = x * x.new_tensor(self.step).reciprocal()
        codes = scaled.add_(0.5).floor_().add_(x.new_tensor(self.zero_point))
        # The runner turns the logits of such a sample into NaN.
        return self.silenced(codes.nan_to_num_(0).clamp_(0, self.coding.top).to(torch.uint8))

    def on_spikes(self, neurons: ModuleType, x: Tensor) -> Tensor:
        return self.coding.times(self.on_codes(x))

    def cost(self, *inputs: Activity) -> Cost:
        return Cost([Work("multiplication", self.neurons, 32, "float mac")])


class EncodeOnLadder(Encode):
    """The same with any rounding: a code counts the ``levels`` ``[..., window]`` that are met."""

    levels: Any

    def on_codes(self, x: Tensor) -> Tensor:
        levels = torch.tensor(self.levels, dtype=torch.float64, device=x.device)
        x, codes = x.float().double(), torch.zeros_like(x, dtype=torch.uint8)
        for level in levels.unbind(-1):
            codes += x >= level
        return codes


class Readout(Wire):
    """Give membranes in the float model's units, of which ``unit`` is a nested list.

    ``target`` is the hardware that `freeze` was asked to keep to, if any.
    """

    role = "readout"
    unit: Any
    target: str | None = None

    def is_tokenwise(self, shape: Sequence[int]) -> bool:
        return len(self.unit) == 1

    def on_codes(self, membrane: Tensor) -> Tensor:
        unit = torch.tensor(self.unit, dtype=torch.float64, device=membrane.device)
        return (membrane * unit).float()

    def cost(self, *inputs: Activity) -> Cost:
        return Cost([Work("multiplication", self.neurons, 32, "float mac")])
