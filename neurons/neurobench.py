"""NeuroBench's model wrappers and its count of synaptic operations, aware of Lapis.

Import these in place of NeuroBench's classes of the same names.
"""

# ruff: noqa: E402

from typing import Any

from torch import Tensor, nn

from lapis_snn.common.extras import require
from lapis_snn.hosts.neurons import neurons_of
from lapis_snn.neurons.mixing import SpikeTimeAttention

require("neurobench", "neurobench")

from neurobench import models
from neurobench.metrics import workload
from neurobench.metrics.workload.neuron_operations import neuron_ops_reset_operations

__all__ = ["SNNTorchModel", "SynapticOperations", "TorchModel"]

# NeuroBench looks a neuron's cost up by the name of its class.
neuron_ops_reset_operations.setdefault("TTFSLeaky", neuron_ops_reset_operations["Leaky"])


class _AttentionHook:
    """Tallies the accumulates of one attention layer: those it needs, and a dense count."""

    def __init__(self, attention: SpikeTimeAttention) -> None:
        self.handle = attention.register_forward_pre_hook(self._count, with_kwargs=True)
        self.reset()

    def reset(self) -> None:
        self.effective = self.dense = 0

    def _count(self, attention: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        inputs = dict(zip("qkv", args, strict=False)) | kwargs
        q, k, v = (inputs[name] for name in "qkv")
        channels = q.shape[attention.layout.index("C")]
        queries = q[0, :1].numel() // channels
        matrices = attention._matrices(len(v))
        # For each pair of tokens and each channel, one subtraction and one addition.
        distances = 2 * matrices * queries * k[0].numel()
        self.effective += distances + queries * int(v.count_nonzero())
        self.dense += distances + queries * v.numel()


class _Watching(models.NeuroBenchModel):
    def __init__(self, net: nn.Module, *args: Any, **kwargs: Any) -> None:
        super().__init__(net, *args, **kwargs)
        self.attention_hooks: list[_AttentionHook] = []
        for kind in {type(neuron) for neuron in neurons_of(net).values()}:
            if not issubclass(kind, tuple(self.activation_modules)):
                self.add_activation_module(kind)

    def register_hooks(self) -> None:
        super().register_hooks()
        self.attention_hooks += [
            _AttentionHook(module)
            for module in self.__net__().modules()
            if isinstance(module, SpikeTimeAttention)
        ]

    def reset_hooks(self) -> None:
        super().reset_hooks()
        for hook in self.attention_hooks:
            hook.reset()

    def close_hooks(self) -> None:
        super().close_hooks()
        for hook in self.attention_hooks:
            hook.handle.remove()

    def cleanup_hooks(self) -> None:
        self.close_hooks()
        super().cleanup_hooks()
        self.attention_hooks.clear()


class TorchModel(_Watching, models.TorchModel):
    """NeuroBench's ``TorchModel``, which also sees any host's neurons and Lapis attention."""


class SNNTorchModel(_Watching, models.SNNTorchModel):
    """NeuroBench's ``SNNTorchModel``, which also sees Lapis attention."""


class SynapticOperations(workload.SynapticOperations):
    """NeuroBench's metric, plus the accumulates of Lapis attention.

    Distances cost two accumulates for each pair of tokens and channel, and each spike of v costs
    one for each query. Masked pairs count too. Exponentials and normalisation do not.
    """

    def __call__(self, model: Any, preds: Tensor, data: tuple[Tensor, Tensor]) -> dict[str, float]:
        if not isinstance(model, _Watching):
            raise ValueError(
                "attention is only counted through TorchModel or SNNTorchModel from "
                f"lapis_snn.neurons.neurobench; wrap the network in one, not in {type(model)}"
            )
        self.AC += sum(hook.effective for hook in model.attention_hooks)
        self.total_synops += sum(hook.dense for hook in model.attention_hooks)
        return super().__call__(model, preds, data)
