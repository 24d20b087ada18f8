"""How much attention a host's block gives each token, found by running it as far as q and k."""

import re
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from lapis_snn.hosts.neurons import neurons_of, spikes_of
from lapis_snn.hosts.running import isolated_eval
from lapis_snn.nn.uncert.tokens import Tokens

_ROLE = re.compile(r"(?:^|[._])(qkv|q|k|query|key)(?:[._]|$)")


class _Found(Exception):
    """Ends the block's run."""


@dataclass
class BlockTokens(Tokens):
    """The tokens of ``given``, which is on its way into ``block``."""

    block: nn.Module
    given: Tensor
    layout: str

    def attention(self) -> Tensor:
        """Lapis's affinities, or else the products of the spikes of q and k, over all queries."""
        found: dict[str, list[Tensor]] = {"q": [], "k": []}
        scores: list[Tensor] = []

        def of_lapis(layer: Any, args: tuple[Tensor, ...]) -> None:
            scores.append(layer._received(*args[:2]))
            raise _Found

        def of_neurons(role: str, output: Any) -> None:
            spikes = self._as_tokens(spikes_of(output))
            parts = spikes.chunk(3, 2) if role == "qkv" else [spikes]
            for each, part in zip("qk" if role == "qkv" else role[0], parts, strict=False):
                found[each].append(part)
            if all(sum(map(len, x)) == self.x.shape[:2].numel() for x in found.values()):
                pairs = zip(found["q"], found["k"], strict=True)
                products = [(k.float() @ q.float().sum(1)[..., None])[..., 0] for q, k in pairs]
                each_step = (x.unflatten(0, (-1, self.x.shape[1])).sum(0) for x in products)
                scores.append(sum(each_step))  # type: ignore[arg-type]
                raise _Found

        lapis = [layer for layer in self.block.modules() if hasattr(layer, "_received")]
        with isolated_eval(self.block), ExitStack() as hooks, suppress(_Found):
            for layer in lapis:
                hooks.enter_context(layer.register_forward_pre_hook(of_lapis))
            for name, neurons in {} if lapis else neurons_of(self.block).items():
                if match := _ROLE.search(name):
                    hook = lambda _, __, output, role=match[1]: of_neurons(role, output)  # noqa: E731
                    hooks.enter_context(neurons.register_forward_hook(hook))
            self.block(self.given.clone())
        if not scores:
            raise ValueError(
                f'score="attention" found neither Lapis nor neurons named for q and k, such as '
                f"q_lif and k_lif, in {type(self.block).__name__}; choose another score"
            )
        return scores[0]

    def _as_tokens(self, spikes: Tensor) -> Tensor:
        """``[steps * B, N, C]``, of a window or a step, whose axes are in the block's order."""
        steps, batch, tokens, _ = self.x.shape
        whole = spikes.shape[:2] == (steps, batch) and spikes.dim() > 3
        rows = spikes.flatten(0, 1) if whole else spikes
        if rows.shape[1] == tokens and (self.layout == "TBNC" or rows.shape[-1] != tokens):
            return rows.flatten(2)
        if self.layout == "TBNC" and rows.dim() == 4:
            return rows.transpose(1, 2).flatten(2)
        return rows.reshape(len(rows), -1, tokens).mT
