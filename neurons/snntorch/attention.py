"""Lapis attention as an snntorch layer."""

from collections.abc import Callable
from typing import Any

import torch
from snntorch import Leaky
from torch import Tensor, nn

from lapis_snn.neurons.attention import AttentionLayer
from lapis_snn.neurons.snntorch.neuron import TTFSLeaky
from lapis_snn.neurons.snntorch.resetting import Resettable, delist
from lapis_snn.neurons.snntorch.stepping import through
from lapis_snn.neurons.snntorch.surrogates import opened


class LapisAttention(Resettable, AttentionLayer):
    """Spiking self-attention by first-spike times: spikes in, spikes out, with no residual.

    Like ``snntorch.LeakyParallel`` it takes a whole window, and needs no reset.

    Args:
        dim: Number of channels.
        num_heads: Number of heads; it divides ``dim``.
        spiking_neuron: The class of the layer's three neurons, such as ``TTFSLeaky``.
        beta: The neurons' decay.
        layout: ``"TBNC"``, ``"TBCN"`` or ``"TBCHW"``. By default it is told from where ``dim``
            lies in the input's shape. A single step lacks the T.
        tau: The first value of tau. By default it follows the window and the head's width.
        gain: The first value of the factor on the mixed spikes.
        normalize: ``"pow2"`` or ``"exact"``.
        causal: Let step t see only the spikes up to t.
        window: Start from rest every so many steps, as if the layer were reset. The causal form
            takes the steps in pieces of any length, and the other whole windows.
        multi_step: False takes one step a call, and keeps its state as a neuron with
            ``init_hidden=True`` does. That needs ``causal=True``.
        **neuron_kwargs: Further arguments of ``spiking_neuron``.

    >>> LapisAttention(32, num_heads=2)(torch.rand(4, 8, 25, 32).round()).shape
    torch.Size([4, 8, 25, 32])
    """

    _membrane: Tensor | None = None
    _through = staticmethod(through)

    def __init__(
        self,
        dim: int,
        num_heads: int = 8,
        spiking_neuron: Callable[..., Leaky] = Leaky,
        *,
        beta: float = 0.5,
        layout: str | None = None,
        tau: float | None = None,
        gain: float = 4.0,
        normalize: str = "pow2",
        causal: bool = False,
        window: int | None = None,
        multi_step: bool = True,
        **neuron_kwargs: Any,
    ) -> None:
        super().__init__()
        if not multi_step and not causal:
            raise ValueError(
                "one step carries no timing; pass causal=True with multi_step=False, "
                "or keep multi_step=True and stack the steps into a window"
            )

        def make_neuron() -> nn.Module:
            neuron = spiking_neuron(beta=beta, **neuron_kwargs)
            neuron.spike_grad = opened(neuron.spike_grad)
            if isinstance(neuron, TTFSLeaky):
                neuron.multi_step = True
            delist(neuron)
            return neuron

        self._build(
            dim,
            num_heads,
            layout,
            make_neuron,
            tau=tau,
            gain=gain,
            normalize=normalize,
            causal=causal,
            window=window,
        )
        self.multi_step = multi_step
        self.mem = torch.zeros(0)

    def extra_repr(self) -> str:
        return f"dim={self.dim}, layout={self.layout}, multi_step={self.multi_step}"

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """``mask`` holds booleans that broadcast to ``[B, heads, N, N]``; True attends."""
        if self.multi_step and not (self.lapis.causal and self.lapis.window):
            try:
                return self._attend(x, mask, None, goes_on=False)[0]
            finally:
                self.reset_mem()
        history = None if self._neurons_were_reset() else self.mem
        steps = x if self.multi_step else x[None]
        spikes, self.mem = self._attend(steps, mask, history, goes_on=True)
        self._membrane = self.qkv_lif.mem
        if len(self.mem) == self.lapis.window:
            self.reset_mem()
        return spikes if self.multi_step else spikes[0]

    def _neurons_were_reset(self) -> bool:
        """A reset may visit the neurons alone. Zeros that they computed themselves are no reset."""
        return self.qkv_lif.mem is not self._membrane and not self.qkv_lif.mem.any()

    def reset_mem(self) -> None:
        """Start a new window."""
        self.mem, self._membrane = torch.zeros(0), None
        for neuron in self.qkv_lif, self.attn_lif, self.proj_lif:
            neuron.reset_mem()
            # DistributedDataParallel shares this buffer, so its shape must not follow the batch.
            neuron.mem = neuron.mem.new_zeros(0)
