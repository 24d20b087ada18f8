"""The hooks of a `lapis_vit`'s blocks, whose spike times and attention are known."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lapis_snn.nn.uncert import selection
from lapis_snn.nn.uncert.heads import TokenHead
from lapis_snn.nn.uncert.ranking import Tokens
from lapis_snn.uncert.first_spikes import FirstSpikes, attention_received
from lapis_snn.uncert.hooks import Pruner


@dataclass
class _OfBlock(FirstSpikes):
    layer: nn.Module
    sizes: Tensor | None

    def attention(self) -> Tensor:
        return attention_received(self.layer, self.stream, self.stream, self.sizes)


@dataclass(eq=False)
class LapisPruner(Pruner):
    """It merges by likeness, and tells attention how many tokens each key holds.

    Attributes:
        reach: The blocks that get this one's tokens: itself, and those up to the next pruner.
        is_last: Whether merged tokens must return to their places after those, for the pooling.
    """

    reach: tuple[nn.Module, ...] = ()
    is_last: bool = False

    def attach(self, block: nn.Module) -> list[RemovableHandle]:
        hooks = super().attach(block)
        if self.settings.mode == "merge":
            attentions = (each.get_submodule("attention") for each in self.reach)
            hooks += [
                x.register_forward_pre_hook(self._weigh, with_kwargs=True) for x in attentions
            ]
            if self.is_last:
                hooks.append(self.reach[-1].register_forward_hook(self._spread))
        return hooks

    def _weigh(self, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        return args, kwargs | {"sizes": self.visit.sizes}

    def _spread(self, _: nn.Module, args: Any, stream: Tensor) -> Tensor:
        owners = self.visit.owners
        return stream if owners is None else selection.take(stream[None], owners)[0]

    def _features(self, block: Any, tokens: Tensor) -> Tensor:
        return block.attention.input_codes.codes(tokens[0])

    def _scored(self, block: Any, tokens: Tensor, layout: str, head: Any) -> Tokens:
        if isinstance(head, TokenHead) or self.settings.ranking.score in (
            "attention",
            "difference",
        ):
            attention = block.attention
            return _OfBlock(tokens[0], attention.input_codes, head, attention, self.visit.sizes)
        return super()._scored(block, tokens, layout, head)

    def _groups(
        self, block: Any, tokens: Tensor, scores: Tensor, kept: Tensor, places: Tensor
    ) -> tuple[Tensor, Tensor]:
        visit, groups = self.visit, selection.likest_kept(self._features(block, tokens), kept)
        weights = torch.ones_like(groups) if visit.sizes is None else visit.sizes
        visit.sizes = selection.group_sizes(groups, weights, kept.shape[1])
        visit.owners = groups if visit.owners is None else groups.gather(1, visit.owners)
        return groups, weights
