"""The operations that a whole model spends on one sample, scoring included."""

import math
from typing import Any

import torch
from torch import Size, nn

from lapis_snn import energy
from lapis_snn.common.batches import Inputs, map_tensors, take_samples
from lapis_snn.graph.network import FrozenNetwork
from lapis_snn.hosts.running import Predict, batch_sizes, run_window


def count_operations(
    model: nn.Module, inputs: Inputs, samples: int, predict: Predict | None, most: int = 64
) -> tuple[float, str]:
    """The count for one of a batch's ``samples``, and its unit. Spikes are counted on ``most``."""
    if isinstance(model, FrozenNetwork):
        total = energy.estimate(model, [take_samples(inputs, slice(most))]).total
        return sum(total.operations.values()), "SNN operations"

    from torch.utils.flop_counter import FlopCounterMode

    # Every sample costs the same. One is enough, where it is plain which axis is the batch.
    axes = [axis for axis, size in enumerate(batch_sizes(inputs)) if size == samples]
    if len(axes) == 1:
        inputs, samples = map_tensors(lambda x: x.narrow(axes[0], 0, 1), inputs), 1
    rules = {torch.ops.lapis_snn.attention: _fused_attention, torch.ops.aten.abs: _distances}
    with FlopCounterMode(display=False, custom_mapping=rules) as counter:
        run_window(model, inputs, predict)
    return counter.get_total_flops() / 2 / samples, "dense MACs"


def _fused_attention(q: Size, k: Size, v: Size, *_: Any, **__: Any) -> int:
    """A channel of a distance counts as one multiply-accumulate, as that of a dot product would."""
    return 2 * math.prod(q[:3]) * k[2] * (q[3] + v[3])


def _distances(differences: Size, **_: Any) -> int:
    """When counted, Lapis in a host takes ``|q - k|`` of ``[B, heads, N, N, channels]``."""
    is_pairwise = len(differences) == 5 and differences[2] == differences[3]
    return 2 * math.prod(differences) * is_pairwise
