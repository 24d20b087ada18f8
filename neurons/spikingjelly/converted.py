"""A converted SNN as a spikingjelly network."""

import math
from collections.abc import Callable
from typing import Any

import torch
from spikingjelly.activation_based import base, functional, layer
from torch import Tensor, nn

from lapis_snn.common.batches import Inputs, map_tensors
from lapis_snn.graph import SpikingNetwork
from lapis_snn.neurons.converted import THRESHOLD, HostNetwork
from lapis_snn.neurons.spikingjelly.neuron import TTFSLIFNode
from lapis_snn.neurons.spikingjelly.stepping import through


class ConvertedNetwork(base.MemoryModule, HostNetwork):
    """The result of `to_snn`, rebuilt from ``layer.Linear``, convolutions and `TTFSLIFNode`.

    Give it the same batch for ``steps`` steps, and call ``reset_net`` before the next. Its
    output is zero until the last step, which gives the logits. Every spike equals the SNN's.

    Args:
        snn: From `to_snn` or `load`. It is copied.
        step_mode: ``"s"`` takes ``[B, ...]``, and ``"m"`` takes ``[steps, B, ...]``.

    Attributes:
        steps: How many steps one input takes: a window for each layer of neurons in series.
        layer_names: The name of the child that stands for each of the SNN's layers.
    """

    register_memory: Callable[[str, Any], None]
    _through = staticmethod(through)

    def __init__(self, snn: SpikingNetwork, *, step_mode: str = "s") -> None:
        super().__init__()
        self.register_memory("progress", None)
        self._build(snn, layer)
        functional.set_step_mode(self, step_mode)

    def single_step_forward(self, x: Inputs | None = None, *others: Tensor, **named: Tensor) -> Any:
        return self._step(x, *others, **named)

    def multi_step_forward(
        self, x_seq: Inputs | None = None, *others: Tensor, **named: Tensor
    ) -> Any:
        x = map_tensors(self._repeated_batch, self.snn.signature.gather(x_seq, others, named))
        stages = [self._advance(x, steps) for steps in self._stage_steps]
        joined = {name: torch.cat([stage[name] for stage in stages]) for name in stages[0]}
        return self._packed(joined, x)

    def _repeated_batch(self, x_seq: Tensor) -> Tensor:
        if x_seq.shape[:1] != (self.steps,) or (x_seq.nan_to_num() != x_seq[0].nan_to_num()).any():
            raise ValueError(
                f"expected one batch repeated for net.steps = {self.steps} steps, got "
                f"{list(x_seq.shape)}; pass x.expand(net.steps, *x.shape)"
            )
        return x_seq[0]

    def _make_neuron(self) -> nn.Module:
        return TTFSLIFNode(tau=math.inf, decay_input=False, v_threshold=THRESHOLD)
