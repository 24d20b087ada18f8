"""A transposed convolution becomes an ordinary one, with a channel for each phase of the stride."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional as F

from lapis_snn.converters.axes import per_axis
from lapis_snn.converters.frontend.translate import (
    Call,
    Traced,
    constant,
    layer_axis,
    sample_shape,
    translates,
)
from lapis_snn.converters.rules.linear import convolution
from lapis_snn.converters.rules.shape import interleaving
from lapis_snn.nn import wiring


@translates("conv_transpose1d conv_transpose2d conv_transpose3d")
def _transposed(
    node: Node,
    input: Node,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Traced:
    """``y[q s + r] = sum over t of x[q - t] w[t s + r]``, of which the padding is then cut off.

    No zeros are put between the inputs, where they would cost spikes.
    """
    axes = constant(weight).dim() - 2
    strides, before, extra, gaps = (
        per_axis(x, axes) for x in (stride, padding, output_padding, dilation)
    )
    # [inputs, outputs of a group, ...] -> [outputs, inputs of a group, ...]
    weight = weight.detach().unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    taps, after = [], []
    for at, (hop, gap) in enumerate(zip(strides, gaps, strict=True)):
        weight = weight.movedim(at - axes, -1)
        span = (weight.shape[-1] - 1) * gap + 1
        taps.append(math.ceil((span + max(0, extra[at] - before[at])) / hop))
        after.append(taps[-1] * hop - span - extra[at] + before[at])
        spread = torch.stack([weight, *[torch.zeros_like(weight)] * (gap - 1)], -1).flatten(-2)
        phases = F.pad(spread[..., :span], [0, taps[-1] * hop - span]).unflatten(-1, (-1, hop))
        weight = phases.flip(-2).movedim(-1, 1).flatten(0, 1).movedim(-1, at - axes)
    bias = None if bias is None else constant(bias).repeat_interleave(math.prod(strides))
    x: Traced = convolution(node, input, weight, bias, 1, [t - 1 for t in taps], 1, groups)
    sides = [size + t - 1 for size, t in zip(input.meta["shape"][2:], taps, strict=True)]
    x = interleaving(x, sample_shape(node)[:-axes], strides, sides)
    for at in range(axes):
        if before[at] or after[at]:
            x = Call(wiring.Slice(layer_axis(node, at + 2), before[at], -after[at] or None), [x])
    return x
