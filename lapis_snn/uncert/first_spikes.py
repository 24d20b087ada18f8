"""A QNN's tokens as a score sees them: first-spike codes that arrive step by step."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _get_current_dispatch_mode

from lapis_snn.functional.uncert import uncertainty
from lapis_snn.hosts.running import isolated_eval
from lapis_snn.nn.laplex import LaplexLinear
from lapis_snn.nn.quantizers import Quantizer
from lapis_snn.nn.synapses import QuantizedLinear
from lapis_snn.nn.uncert.heads import Head, TokenHead, read_head
from lapis_snn.nn.uncert.ranking import Tokens


@dataclass
class FirstSpikes(Tokens):
    """A QNN's stream ``[B, N, C]``, as the head would get it from ``quantizer``, step by step."""

    stream: Tensor
    quantizer: Quantizer
    head: Head

    def values(self) -> Tensor:
        return arrived(self.quantizer.codes(self.stream), self.quantizer.window)

    def states(self) -> Tensor:
        return self.quantizer.codes(self.stream).nan_to_num(0).to(torch.uint8)[None]

    def logits(self) -> Tensor:
        scale, zero_point = self._worth()
        return read_head(self.head, ((self.values() - zero_point) * scale).to(self.stream.dtype))

    def spike_counts(self) -> Tensor:
        return self.quantizer.codes(self.stream).sign_().sum(2, dtype=torch.float32)

    def changes(self) -> Tensor:
        return self.spike_counts().nan_to_num(0).long()

    def uncertainty(self) -> Tensor:
        if not _kernel_can_run(self.stream) or (weight := _weight(self.head)) is None:
            return super().uncertainty()
        from lapis_snn.uncert.evidence_kernels import running_evidence

        (scale, zero_point), window = self._worth(), self.quantizer.window
        weight = weight * scale
        bias = -(weight * zero_point).sum(1)
        if (own_bias := self.head.bias) is not None:  # type: ignore[attr-defined]
            bias = bias + own_bias
        found = running_evidence(window - self.states().flatten(0, 2), weight.T, bias, window)
        return uncertainty(found, len(weight)).unflatten(1, self.stream.shape[:2])

    def _worth(self) -> tuple[Tensor | int, Tensor | int]:
        """The scale and the zero point by which the head reads a code."""
        return (1, 0) if isinstance(self.head, TokenHead) else self.quantizer.grid


@torch.no_grad()
def attention_received(layer: Any, queries: Tensor, keys: Tensor, sizes: Tensor | None) -> Tensor:
    """The weight ``[B, M]`` that a QNN's attention gives each key, over all heads and queries."""
    # Without its hooks, and without moving the statistics of a batch norm.
    with isolated_eval(layer):
        weights = layer.weights(queries, keys)
    weights = weights if sizes is None else weights * sizes[:, None, None]
    return (weights / weights.sum(3, keepdim=True)).sum((1, 2))


def arrived(codes: Tensor, window: int) -> Tensor:
    """The part of each code that has arrived after each step, ``[window, ...]``.

    >>> arrived(torch.tensor([3.0, 1.0, 0.0]), window=3).T.tolist()
    [[1.0, 2.0, 3.0], [0.0, 0.0, 1.0], [0.0, 0.0, 0.0]]
    """
    steps_left = torch.arange(window - 1, -1, -1).to(codes)
    return (codes - steps_left.view(-1, *[1] * codes.dim())).relu_()


def _weight(head: Head) -> Tensor | None:
    """The matrix of a head that is one linear map."""
    if type(head) is QuantizedLinear:
        return head.rounded_weight()
    if type(head) is LaplexLinear:
        return head.to_dense()
    return head.weight if type(head) in (nn.Linear, TokenHead) else None  # type: ignore[attr-defined]


def _kernel_can_run(stream: Tensor) -> bool:
    """Compilers, tracers and operation counters must see torch's own operators."""
    return (
        not torch.compiler.is_compiling()
        and not torch.jit.is_tracing()
        and not torch._C._are_functorch_transforms_active()
        and _get_current_dispatch_mode() is None
        and stream.device.type == "cpu"
        and stream.dtype == torch.float32
    )
