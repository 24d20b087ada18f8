"""Lapis attention between trains of spikes, for any host."""

import math
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from lapis_snn import functional as F
from lapis_snn.common.counts import check_count
from lapis_snn.energy.host_watcher import CountedByFormula
from lapis_snn.functional.attention import check_normalize
from lapis_snn.graph.cost import Cost, Work, signed_bits
from lapis_snn.neurons.dynamics import operations_are_counted
from lapis_snn.nn.converted_attention import one_hot
from lapis_snn.nn.layouts import check_layout, from_tokens, to_tokens


class SpikeTimeAttention(CountedByFormula):
    """Mix the spikes of v by how close the first-spike times of q and k are.

    This is the part of an attention layer between its q, k and v neurons and the neuron that
    follows. It holds no state, and no weights but ``log_tau`` and ``gain``, one of each a head.

    Args:
        heads: Number of heads, which share the channels equally.
        layout: ``"TBNC"``, ``"TBCN"`` or ``"TBCHW"``.
        tau: The first value of tau, in steps of summed distance. By default it follows the
            input: it is ``exp(log_tau)``, at first 2, times ``steps / 4 * sqrt(width / 32)``
            for heads of that width. A loaded ``state_dict`` brings its own choice.
        gain: The first value of the factor on the output. A mean of sparse spikes alone would
            stay below the next neuron's threshold.
        normalize: ``"pow2"`` or ``"exact"``.
        causal: Let step t see only the spikes up to t, by clipping latencies to t + 1.
            Otherwise one matrix of affinities, made from the whole window, serves every step.

    >>> early_and_late = torch.eye(2).view(2, 1, 2, 1)
    >>> attention = SpikeTimeAttention(heads=1, tau=0.01, gain=1.0)
    >>> attention(early_and_late, 1 - early_and_late, early_and_late).round().view(2, 2).tolist()
    [[0.0, 1.0], [1.0, 0.0]]
    """

    tau_follows_input: Tensor | None
    # A single step is usually a step of the caller's loop, passed by mistake. `replace_attention`
    # knows that a layer takes whole windows, and in a window of one the distance is Hamming's.
    _may_get_one_step = False

    def __init__(
        self,
        heads: int,
        *,
        layout: str = "TBNC",
        tau: float | None = None,
        gain: float = 4.0,
        normalize: str = "pow2",
        causal: bool = False,
    ) -> None:
        super().__init__()
        check_heads(heads, heads)
        check_layout(layout or "")
        check_normalize(normalize)
        if tau is not None and not 0 < tau < math.inf:
            raise ValueError(f"tau must be positive and finite, got {tau}")
        self.heads, self.layout, self.normalize, self.causal = heads, layout, normalize, causal
        self.log_tau = nn.Parameter(torch.full((heads,), math.log(tau or 2.0)))
        self.gain = nn.Parameter(torch.full((heads,), float(gain)))
        # A key of the state_dict only where it holds, so that one without it means a plain tau.
        self.register_buffer("tau_follows_input", torch.tensor(True) if tau is None else None)

    def extra_repr(self) -> str:
        return (
            f"heads={self.heads}, layout={self.layout}, normalize={self.normalize}, "
            f"causal={self.causal}"
        )

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, *, latest: bool = False
    ) -> Tensor:
        """Return the next neuron's input currents: q's tokens, v's channels, the same layout.

        Args:
            q: A window of spikes.
            k: Spikes with q's channels. Their number of tokens may differ.
            v: Spikes with k's tokens.
            mask: Booleans that broadcast to ``[B, heads, queries, keys]``; True attends.
            latest: The window is still going on: q and k hold its steps so far, and v and the
                result only the newest.
        """
        self._check(q, k, v, latest)
        shape = q.shape
        q, k, v = (self._split_heads(spikes) for spikes in (q, k, v))
        q_latencies, k_latencies = _running_latencies(q), _running_latencies(k)
        if self.causal and not latest:
            steps = zip(q_latencies, k_latencies, v.split(1), strict=True)
            mixed = torch.cat([self._mix(*x, seen, mask) for seen, x in enumerate(steps, 1)])
        else:
            mixed = self._mix(q_latencies[-1], k_latencies[-1], v, len(q), mask)
        currents = (mixed * self.gain.view(-1, 1, 1)).transpose(2, 3).flatten(3)
        if v.is_floating_point():
            currents = currents.to(v.dtype)
        return from_tokens(currents, self.layout, shape)

    def _received(self, q: Tensor, k: Tensor) -> Tensor:
        """The weight ``[B, M]`` that each key gets in a window, over all heads and queries."""
        steps, (q, k) = len(q), (_running_latencies(self._split_heads(x))[-1] for x in (q, k))
        weights = self._mix(q, k, one_hot(k[:, 0], self.heads)[None], steps, None)[0]
        return (weights / weights.sum(3, keepdim=True)).sum((1, 2))

    def _split_heads(self, spikes: Tensor) -> Tensor:
        """View spikes as ``[T, B, heads, N, channels]``."""
        tokens = to_tokens(spikes, self.layout)
        check_heads(tokens.shape[3], self.heads)
        return tokens.unflatten(3, (self.heads, -1)).transpose(2, 3)

    def _mix(self, q: Tensor, k: Tensor, v: Tensor, steps: int, mask: Tensor | None) -> Tensor:
        """Apply the affinities of latencies ``[B, heads, N, channels]`` to each step of v."""
        # As channels of one value, the steps share the work of finding the affinities.
        values = v.movedim(0, 3).flatten(3)
        backend = "reference" if operations_are_counted() else "auto"
        tau = self.log_tau.exp()
        if self.tau_follows_input is not None:
            # Distances grow with the steps, and their spread with the root of the channels.
            tau = tau * (steps / 4 * math.sqrt(q.shape[3] / 32))
        mixed = F.lapis_attention(
            q, k, values, tau, normalize=self.normalize, mask=mask, backend=backend
        )
        return mixed.unflatten(3, (len(v), -1)).movedim(3, 0)

    def cost(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, *, latest: bool = False
    ) -> Cost:
        """What `energy.estimate` counts for a call, beside dot-product attention at each step."""
        steps, samples, heads, queries, width = self._split_heads(q).shape
        keys = self._split_heads(k).shape[3]
        matrices = len(v) if self.causal else 1
        pairs = matrices * samples * heads * queries * keys
        channels, spikes = pairs * width, queries * int(v.count_nonzero())
        work = [
            Work("distance", 2 * channels, signed_bits(steps)),
            Work("distance", channels, (steps * width).bit_length()),
            Work("table", pairs, 16, "read"),
            Work("membrane", pairs, 32),
            Work("shift", pairs, 32)
            if self.normalize == "pow2"
            else Work("multiplication", pairs, 32, "multiply"),
            Work("synaptic", spikes, 32),
        ]
        k_now = k[-len(v) :]
        macs = queries * (k_now.numel() + v.numel())
        return Cost(work, macs, queries * int(k_now.count_nonzero()) + spikes)

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        if f"{prefix}log_tau" in state_dict:
            follows = self.log_tau.new_ones((), dtype=torch.bool)
            is_saved = f"{prefix}tau_follows_input" in state_dict
            self.register_buffer("tau_follows_input", follows if is_saved else None)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _check(self, q: Tensor, k: Tensor, v: Tensor, latest: bool) -> None:
        shapes = f"{list(q.shape)}, {list(k.shape)} and {list(v.shape)}"
        if not q.dim() == k.dim() == v.dim() == len(self.layout):
            raise ValueError(
                f"q, k and v must be shaped [{', '.join(self.layout)}], got {shapes}; "
                "pass whole windows, and name their layout"
            )
        if len(k) != len(q) or len(v) != (1 if latest else len(q)):
            raise ValueError(f"q, k and v must cover the same steps, got shapes {shapes}")
        if len(q) < 2 and not (latest or self._may_get_one_step):
            raise ValueError(
                f"a window of {len(q)} step carries no timing; pass at least 2 steps along the "
                "first axis, or use causal=True in single-step mode"
            )


def check_heads(channels: int, heads: int) -> None:
    check_count("heads", heads)
    if channels < 1 or channels % heads:
        divisors = [str(count) for count in range(1, channels + 1) if channels % count == 0]
        raise ValueError(
            f"{channels} channels do not divide into {heads} heads; "
            f"pass one of {', '.join(divisors)} as the number of heads"
        )


def _running_latencies(spikes: Tensor) -> list[Tensor]:
    """``first_spike_time`` of the first step, of the first two steps, and so on."""
    no_spike = 1 - spikes.to(torch.promote_types(spikes.dtype, torch.float32))
    return list(accumulate(accumulate(no_spike.unbind(), torch.mul)))
