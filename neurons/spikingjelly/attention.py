"""Lapis attention as a spikingjelly layer."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

from spikingjelly.activation_based import base, neuron
from torch import Tensor, nn

from lapis_snn.neurons.attention import AttentionLayer
from lapis_snn.neurons.spikingjelly.stepping import through


class LapisAttention(base.MemoryModule, AttentionLayer):
    """Spiking self-attention by first-spike times. Like the host's, it leaves the residual out.

    Args:
        dim: Number of channels.
        num_heads: Number of heads; it divides ``dim``.
        spiking_neuron: The class of the layer's three neurons, by default ``LIFNode``.
        layout: ``"TBNC"``, ``"TBCN"`` or ``"TBCHW"``. By default it is told from where ``dim``
            lies in the input's shape. A single step lacks the T.
        tau: The first value of the attention's tau, which is not the neurons'. By default it
            follows the window and the head's width.
        gain: The first value of the factor on the mixed spikes.
        normalize: ``"pow2"`` or ``"exact"``.
        causal: Let step t see only the spikes up to t.
        window: Start from rest every so many steps, as if the layer were reset. The causal form
            takes the steps in pieces of any length, and the other whole windows.
        step_mode: ``"m"`` takes a whole window. ``"s"`` takes a step, and needs ``causal=True``.
        **neuron_kwargs: Arguments of ``spiking_neuron``.

    >>> import torch
    >>> LapisAttention(32, num_heads=2)(torch.rand(4, 8, 32, 5, 5).round()).shape
    torch.Size([4, 8, 32, 5, 5])
    """

    history: Tensor | None
    register_memory: Callable[[str, Any], None]
    _through = staticmethod(through)

    def __init__(
        self,
        dim: int,
        num_heads: int = 8,
        spiking_neuron: Callable[..., nn.Module] | None = None,
        *,
        layout: str | None = None,
        tau: float | None = None,
        gain: float = 4.0,
        normalize: str = "pow2",
        causal: bool = False,
        window: int | None = None,
        step_mode: str = "m",
        **neuron_kwargs: Any,
    ) -> None:
        super().__init__()
        if spiking_neuron is None:
            neuron_kwargs = {"detach_reset": True, **neuron_kwargs}

        def make_neuron() -> nn.Module:
            kind = spiking_neuron or neuron.LIFNode
            # clock_driven has a class for each step mode, and no such argument.
            is_old = getattr(kind, "__module__", "").startswith("spikingjelly.clock_driven")
            return kind(**({} if is_old else {"step_mode": step_mode}), **deepcopy(neuron_kwargs))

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
        if "v_threshold" not in neuron_kwargs and isinstance(
            getattr(self.attn_lif, "v_threshold", None), float
        ):
            self.attn_lif.v_threshold = 0.5  # as in Spikformer
            if "v_threshold" in getattr(self.attn_lif, "_memories", ()):
                # clock_driven would restore the old one at each reset.
                self.attn_lif.set_reset_value("v_threshold", 0.5)
        self.step_mode = step_mode
        self.register_memory("history", None)

    def extra_repr(self) -> str:
        return f"dim={self.dim}, layout={self.layout}, step_mode={self.step_mode}"

    def multi_step_forward(self, x_seq: Tensor, mask: Tensor | None = None) -> Tensor:
        if not (self.lapis.causal and self.lapis.window):
            return self._attend(x_seq, mask, None, goes_on=False)[0]
        spikes, self.history = self._attend(x_seq, mask, self.history, goes_on=True)
        return spikes

    def single_step_forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        if not self.lapis.causal:
            raise ValueError(
                'one step carries no timing; pass the whole window with step_mode="m", '
                "or build the layer with causal=True"
            )
        spikes, self.history = self._attend(x[None], mask, self.history, goes_on=True)
        return spikes[0]
