"""The attention layer that both hosts share. Each supplies its neurons, and steps them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lapis_snn.hosts.neurons import reset_neurons
from lapis_snn.neurons.mixing import SpikeTimeAttention, check_heads
from lapis_snn.neurons.windows import cut_at_windows, taken_after
from lapis_snn.nn.layouts import check_layout, find_layout, from_tokens, to_tokens


class AttentionLayer(nn.Module):
    """Projections and neurons around a ``SpikeTimeAttention``: spikes in, spikes out."""

    # The host's way to run one of its modules through ``[T, ...]``.
    _through: Callable[[nn.Module, Tensor], Tensor]

    def _build(
        self,
        dim: int,
        heads: int,
        layout: str | None,
        make_neuron: Callable[[], Any],
        **mixing: Any,
    ) -> None:
        check_heads(dim, heads)
        check_layout(layout)
        self.dim, self.num_heads, self.layout = dim, heads, layout
        self.qkv = _Projection(dim, 3 * dim)
        self.qkv_lif = make_neuron()
        self.lapis = SpikeTimeAttention(heads, **mixing)
        self.attn_lif = make_neuron()
        self.proj = _Projection(dim, dim)
        self.proj_lif = make_neuron()

    def _attend(
        self, x: Tensor, mask: Tensor | None, history: Tensor | None, goes_on: bool
    ) -> tuple[Tensor, Tensor]:
        """The spikes for the steps ``x``, and the spikes of q and k in the current window.

        Args:
            history: Those of q and k before this call.
            goes_on: Whether a window may span several calls, which needs the causal form.
        """
        layout, window = find_layout(x.shape, self.dim, self.layout), self.lapis.window
        currents = self.qkv(to_tokens(x, layout))
        if history is not None and history.shape[1:-1] != currents.shape[1:-1]:
            history = None
        # With no history a window starts, as it does after a full one.
        taken = window or 0 if history is None else len(history)

        def fire(neuron: nn.Module, currents: Tensor) -> Tensor:
            parts = []
            for piece, is_new in cut_at_windows(currents, taken, window):
                if is_new:
                    reset_neurons(neuron)
                parts.append(self._through(neuron, piece))
            # snntorch's spikes are float32, whatever the precision of the layers around them.
            return (torch.cat(parts) if len(parts) > 1 else parts[0]).to(currents.dtype)

        qk, v = fire(self.qkv_lif, currents).split([2 * self.dim, self.dim], -1)
        if history is not None and taken != window:
            qk = torch.cat([history.to(qk), qk])
        q, k = qk.chunk(2, -1)
        mixed = self.lapis(q, k, v, mask, latest=True) if goes_on else self.lapis(q, k, v, mask)
        spikes = fire(self.proj_lif, self.proj(fire(self.attn_lif, mixed)))
        history = qk[-taken_after(len(x), taken, window) :] if window else qk
        return from_tokens(spikes, layout, x.shape), history


class _Projection(nn.Module):
    """A linear map and a batch norm, on the last axis."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.linear = nn.Linear(in_channels, out_channels, bias=False)
        self.norm = nn.BatchNorm1d(out_channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.linear(x.flatten(0, -2))).unflatten(0, x.shape[:-1])
