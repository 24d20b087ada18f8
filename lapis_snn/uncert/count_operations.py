"""The operations that a whole model spends on one sample, scoring included."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Size, Tensor, nn

from lapis_snn import energy
from lapis_snn.common.batches import take_samples
from lapis_snn.graph import IntegerNetwork, SpikingNetwork

_SAMPLES_COUNTED = 64


def unit_of(model: nn.Module) -> str:
    return "SNN operations" if isinstance(model, IntegerNetwork | SpikingNetwork) else "dense MACs"


def count_operations(
    model: nn.Module, run: Callable[[Tensor], object], inputs: Tensor, samples: int
) -> float:
    """The count for a sample, in `unit_of`, from a batch of ``samples``."""
    if isinstance(model, IntegerNetwork | SpikingNetwork):
        return sum(
            energy.estimate(
                model, [take_samples(inputs, slice(_SAMPLES_COUNTED))]
            ).total.operations.values()
        )

    from torch.utils.flop_counter import FlopCounterMode

    # Every sample costs the same. One is enough, where it is plain which axis is the batch.
    axes = [axis for axis, size in enumerate(inputs.shape[:2]) if size == samples]
    if len(axes) == 1:
        inputs, samples = inputs.narrow(axes[0], 0, 1), 1
    rules = {torch.ops.lapis_snn.attention: _fused_attention, torch.ops.aten.abs: _distances}
    with FlopCounterMode(display=False, custom_mapping=rules) as counter:
        run(inputs)
    return counter.get_total_flops() / 2 / samples


def _fused_attention(q: Size, k: Size, v: Size, *_: Any, **__: Any) -> int:
    """A channel of a distance counts as one multiply-accumulate, as that of a dot product would."""
    return 2 * math.prod(q[:3]) * k[2] * (q[3] + v[3])


def _distances(differences: Size, **_: Any) -> int:
    """When counted, Lapis in a host takes ``|q - k|`` of ``[B, heads, N, N, channels]``."""
    is_pairwise = len(differences) == 5 and differences[2] == differences[3]
    return 2 * math.prod(differences) * is_pairwise
