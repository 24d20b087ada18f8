"""Lapis attention between trains of spikes, for any host."""

import math
from itertools import accumulate, count
from typing import Any

import torch
from torch import Tensor, nn

from lapis_snn import functional as F
from lapis_snn.common.counts import check_count
from lapis_snn.energy.host_watcher import CountedByFormula
from lapis_snn.functional.attention import check_normalize
from lapis_snn.graph.cost import Cost, Work, signed_bits
from lapis_snn.neurons.dynamics import operations_are_counted
from lapis_snn.neurons.windows import checked_window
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
        window: Measure first-spike times anew every so many steps. By default the whole input
            is one window. Only the causal form takes a last window that is not full.

    >>> early_and_late = torch.eye(2).view(2, 1, 2, 1)
    >>> attention = SpikeTimeAttention(heads=1, tau=0.01, gain=1.0)
    >>> attention(early_and_late, 1 - early_and_late, early_and_late).round().view(2, 2).tolist()
    [[0.0, 1.0], [1.0, 0.0]]
    """

    tau_follows_input: Tensor | None
    window: int | None = None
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
        window: int | None = None,
    ) -> None:
        super().__init__()
        check_heads(heads, heads)
        check_layout(layout or "")
        check_normalize(normalize)
        if window == 1:
            raise ValueError("a window of 1 step carries no timing; pass window=2 or more")
        if tau is not None and not 0 < tau < math.inf:
            raise ValueError(f"tau must be positive and finite, got {tau}")
        self.heads, self.layout, self.normalize, self.causal = heads, layout, normalize, causal
        self.window = checked_window(window)
        self.log_tau = nn.Parameter(torch.full((heads,), math.log(tau or 2.0)))
        self.gain = nn.Parameter(torch.full((heads,), float(gain)))
        # A key of the state_dict only where it holds, so that one without it means a plain tau.
        self.register_buffer("tau_follows_input", torch.tensor(True) if tau is None else None)

    def extra_repr(self) -> str:
        return (
            f"heads={self.heads}, layout={self.layout}, normalize={self.normalize}, "
            f"causal={self.causal}, window={self.window}"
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
                result only the newest. Only the causal form takes several.
        """
        self._check(q, k, v, latest)
        shape = q.shape
        q, k, v = (self._split_heads(spikes) for spikes in (q, k, v))
        moments = self._moments(q, k)[-self._matrices(len(v)) :]
        parts = [
            self._mix(q_latencies, k_latencies, values, seen, mask)
            for (q_latencies, k_latencies, seen), values in zip(
                moments, v.chunk(len(moments)), strict=True
            )
        ]
        mixed = torch.cat(parts) if len(parts) > 1 else parts[0]
        currents = (mixed * self.gain.view(-1, 1, 1)).transpose(2, 3).flatten(3)
        if v.is_floating_point():
            currents = currents.to(v.dtype)
        return from_tokens(currents, self.layout, shape)

    def _moments(self, q: Tensor, k: Tensor) -> list[tuple[Tensor, Tensor, int]]:
        """For each matrix of affinities: the latencies of q and k, and the steps that they span."""
        moments = []
        for pair in zip(*(x.split(self.window or len(q)) for x in (q, k)), strict=True):
            each_step = list(zip(*map(_running_latencies, pair), count(1), strict=False))
            moments += each_step if self.causal else each_step[-1:]
        return moments

    def _matrices(self, steps: int) -> int:
        """How many matrices of affinities serve this many steps of v."""
        return steps if self.causal else math.ceil(steps / (self.window or steps))

    def _received(self, q: Tensor, k: Tensor) -> Tensor:
        """The weight ``[B, M]`` that each key gets, over all matrices, heads and queries."""
        moments = self._moments(self._split_heads(q), self._split_heads(k))
        keys = one_hot(moments[0][1][:, 0], self.heads)[None]
        weights = torch.cat([self._mix(q, k, keys, seen, None) for q, k, seen in moments])
        return (weights / weights.sum(4, keepdim=True)).sum((0, 2, 3))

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
        steps = min(steps, self.window or steps)
        pairs = self._matrices(len(v)) * samples * heads * queries * keys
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
        newest = range(1, len(q) + 1) if self.causal else [1]
        if len(k) != len(q) or len(v) not in (newest if latest else [len(q)]):
            raise ValueError(f"q, k and v must cover the same steps, got shapes {shapes}")
        if self.window and len(q) % self.window and not (latest or self.causal):
            raise ValueError(
                f"{len(q)} steps do not fill windows of {self.window}; pass a multiple of "
                f"{self.window}, or use causal=True"
            )
        if len(q) < 2 and not (latest or self._may_get_one_step):
            raise ValueError(
                f"a window of {len(q)} step carries no timing; pass at least 2 steps along the "
                "first axis, or use causal=True in single-step mode"
            )


def check_heads(channels: int, heads: int) -> None:
    check_count("heads", heads)
    if channels < 1 or channels % heads:
        divisors = [str(n) for n in range(1, channels + 1) if channels % n == 0]
        raise ValueError(
            f"{channels} channels do not divide into {heads} heads; "
            f"pass one of {', '.join(divisors)} as the number of heads"
        )


def _running_latencies(spikes: Tensor) -> list[Tensor]:
    """``first_spike_time`` of the first step, of the first two steps, and so on."""
    no_spike = 1 - spikes.to(torch.promote_types(spikes.dtype, torch.float32))
    return list(accumulate(accumulate(no_spike.unbind(), torch.mul)))
