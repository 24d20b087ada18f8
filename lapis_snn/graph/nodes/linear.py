"""Integer synapses, which charge membranes from spikes."""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from lapis_snn.graph.cost import Activity, Cost, Work, charging, scaling, signed_bits
from lapis_snn.graph.node import Node
from lapis_snn.graph.sliding import pad, windows
from lapis_snn.nn.tokenwise import ByValue, same_for_all_tokens
from lapis_snn.ops.integer.reference import FLOAT32_IS_EXACT_BELOW, exact_product
from lapis_snn.ops.spiking.reference import accumulate

FLOAT64_IS_EXACT_BELOW = 2**53


class Affine(Node, saved=False):
    """``membrane = gain * (weight . z) + bias``, where z is a code less the silent one.

    Attributes:
        weight: int8, output channels first.
        gain: One for each channel. Where it is a power of two, it is a shift.
        pooled: Whether the input is ``counts``, whose spikes share their synapses.
        silent_charge: ``gain * (weight . codes)`` of the silent code. The integer network
            multiplies the bytes as they are, and takes this off.
    """

    weight: Tensor
    weight_bits: int
    gain: Tensor
    bias: Tensor
    pooled: bool
    silent_charge: Tensor | int = 0
    channel_axis = -1

    def on_codes(self, codes: Tensor) -> Tensor:
        if self.pooled or self._float32_is_exact(codes):
            sums = self.weigh(codes.double() if self.pooled else codes.float()).round_().long()
        else:
            sums = exact_product(self._fields_of(codes), self.synapses().mT, self.coding.top)
            sums = self._arranged(sums, codes)
        return self._charged(sums, self.bias_of_bytes)

    def on_spikes(self, neurons: ModuleType, spikes: Tensor) -> Tensor:
        if not self.pooled:
            fields = self._fields_of(spikes, spiking=True)
            sums = neurons.integrate(fields, self.synapses().mT, *self.coding)
            return self._charged(self._arranged(sums, spikes), self.bias)
        arrivals = by_step(self.weigh(spikes.double()).round_(), self.window)
        return self._charged(accumulate(lambda step: arrivals[step], self.window), self.bias)

    def cost(self, *inputs: Activity) -> Cost:
        largest_sum = self._heaviest_row() * inputs[0].largest
        deliveries, nonzero_macs = self._traffic(inputs[0])
        work = [
            *charging(self, deliveries, largest_sum),
            *scaling(self, self.gain),
            Work("membrane", self.neurons, signed_bits(self.bound)),
        ]
        macs = self.neurons * self.weight[0].numel()
        bits, fan_out = signed_bits(largest_sum), self.synapses().shape[1]
        return Cost(work, macs, nonzero_macs, bits, self.weight_bits, fan_out)

    def weigh(self, x: Tensor) -> Tensor:
        """The weighted sums of floats ``x``, without gain and bias."""
        raise NotImplementedError

    def synapses(self) -> Tensor:
        """The weights as ``[groups, outputs, taps]``."""
        raise NotImplementedError

    def _fields_of(self, x: Tensor, spiking: bool = False) -> Tensor:
        """The codes or spikes ``[groups, rows, taps]`` that each row of outputs reads."""
        raise NotImplementedError

    def _arranged(self, sums: Tensor, x: Tensor) -> Tensor:
        """``[groups, rows, outputs]`` in the shape of the output for ``x``."""
        raise NotImplementedError

    def _traffic(self, source: Activity) -> tuple[float, float]:
        """How many synapses get a spike, and how many a value. A weight of zero is no synapse."""
        raise NotImplementedError

    def _heaviest_row(self) -> int:
        return int(self.weight.flatten(1).short().abs_().sum(1, dtype=torch.int32).max())

    @property
    def bias_of_bytes(self) -> Tensor:
        """The bias that goes with codes as they are held."""
        return self.bias - self.silent_charge

    def _charged(self, sums: Tensor, bias: Tensor) -> Tensor:
        return torch.addcmul(bias, sums, self.gain, out=sums)

    def _float32_is_exact(self, codes: Tensor) -> bool:
        # Other libraries than oneDNN may convolve by Winograd or FFT, which round on the way.
        # Bytes pass unharmed through the TF32 or bfloat16 products that it can be set to use.
        direct = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
        if codes.device.type != "cpu" or not direct:
            return False
        # Most layers are too narrow to need a look at their weights.
        if 128 * self.weight[0].numel() * self.coding.top < FLOAT32_IS_EXACT_BELOW:
            return True
        return self._heaviest_row() * self.coding.top < FLOAT32_IS_EXACT_BELOW


class Linear(Affine):
    """Synapses from all of the last axis."""

    role = "linear"

    def is_tokenwise(self, shape: Sequence[int]) -> bool:
        return same_for_all_tokens(shape, self.gain, self.bias)

    def weigh(self, x: Tensor) -> Tensor:
        return torch.nn.functional.linear(x, self.weight.to(x.dtype))

    def synapses(self) -> Tensor:
        return self.weight[None]

    def _fields_of(self, x: Tensor, spiking: bool = False) -> Tensor:
        return x.flatten(0, -2)[None]

    def _arranged(self, sums: Tensor, x: Tensor) -> Tensor:
        return sums.reshape(*x.shape[:-1], len(self.weight))

    def _traffic(self, source: Activity) -> tuple[float, float]:
        fan_out = self.weight.count_nonzero(0).cpu()
        return (source.spikes * fan_out).sum().item(), (source.nonzero * fan_out).sum().item()


class Conv(Affine):
    """Synapses of a convolution over one to three axes.

    Attributes:
        padding: ``(before, after)`` for each axis.
        padding_codes: What the padding holds, for each input channel: the code that stands for 0.
    """

    role = "conv"
    stride: list[int]
    padding: list[list[int]]
    dilation: list[int]
    groups: int
    padding_codes: Tensor
    channel_axis = 0

    def __init__(self, *arguments: Any, weight: Tensor, **fields: Any) -> None:
        # With the input channels last in memory, the kernels read the weights where they lie.
        super().__init__(
            *arguments, weight=weight.movedim(1, -1).contiguous().movedim(-1, 1), **fields
        )

    def weigh(self, x: Tensor) -> Tensor:
        convolve = (torch.conv1d, torch.conv2d, torch.conv3d)[x.dim() - 3]
        padded = pad(x, self.padding, self.padding_codes)
        weight = self.weight.to(x.dtype)
        return convolve(padded, weight, None, self.stride, 0, self.dilation, self.groups)

    def synapses(self) -> Tensor:
        return self.weight.movedim(1, -1).flatten(1).unflatten(0, (self.groups, -1))

    def _fields_of(self, x: Tensor, spiking: bool = False) -> Tensor:
        fill = self.coding.times(self.padding_codes) if spiking else self.padding_codes
        padded = pad(x, self.padding, fill)
        fields = windows(padded, self.weight.shape[2:], self.stride, self.dilation)
        # [B, G, C, *places, *taps] -> [G, B, *places, *taps, C]
        fields = fields.unflatten(1, (self.groups, -1)).movedim((1, 2), (0, -1))
        return fields.reshape(
            self.groups, len(x) * math.prod(self.shape[1:]), self.weight[0].numel()
        )

    def _arranged(self, sums: Tensor, x: Tensor) -> Tensor:
        return sums.transpose(0, 1).reshape(len(x), *self.shape[1:], self.shape[0]).movedim(-1, 1)

    def _traffic(self, source: Activity) -> tuple[float, float]:
        # For each input channel and tap, how many weights are not zero.
        fan_out = self.weight.unflatten(0, (self.groups, -1)).count_nonzero(1).flatten(0, 1).cpu()

        def reached(values: Tensor, fill: Tensor) -> float:
            padded = pad(values[None], self.padding, fill)
            fields = windows(padded, self.weight.shape[2:], self.stride, self.dilation)[0]
            return (fields.sum(list(range(1, len(self.shape)))) * fan_out).sum().item()

        # Where silence does not stand for 0, the padding holds the spike that does.
        padding_fires = self.padding_codes.cpu() != self.coding.silent
        return reached(source.spikes, padding_fires), reached(source.nonzero, torch.zeros(()))


class Skip(ByValue, Node):
    """One wide synapse from each neuron to the membrane in its place."""

    weight: Tensor
    bias: Tensor
    pooled: bool

    def on_codes(self, codes: Tensor) -> Tensor:
        return codes * self.weight + (self.bias - self.coding.silent * self.weight)

    def on_spikes(self, neurons: ModuleType, spikes: Tensor) -> Tensor:
        if not self.pooled:
            return neurons.relay(spikes, self.weight, *self.coding) + self.bias
        counts = by_step(spikes, self.window)
        return accumulate(lambda step: counts[step] * self.weight, self.window) + self.bias

    def cost(self, *inputs: Activity) -> Cost:
        heaviest = int(self.weight.abs().max())
        work = charging(self, inputs[0].spikes.sum().item(), heaviest * inputs[0].largest)
        return Cost(work, weight_bits=signed_bits(heaviest))


def by_step(counts: Tensor, window: int) -> Tensor:
    """``[B * window, ...] -> [window, B, ...]``."""
    return counts.unflatten(0, (len(counts) // window, window)).transpose(0, 1)
