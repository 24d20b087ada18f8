"""Uncert on a network that is a list: another list runs, and the network's own stays as it is."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from lapis_snn.graph.runner import FrozenNetwork
from lapis_snn.hosts.running import device_of, evaluating, to_model_device
from lapis_snn.nn.uncert.heads import wrong_width
from lapis_snn.uncert import find_blocks
from lapis_snn.uncert.find_blocks import Blocks
from lapis_snn.uncert.graphs.blocks import Transformer
from lapis_snn.uncert.graphs.detour import Detour
from lapis_snn.uncert.graphs.reduce import Reduction
from lapis_snn.uncert.graphs.score_nodes import patches_of
from lapis_snn.uncert.graphs.scoring import Scoring
from lapis_snn.uncert.graphs.steps import Listed, as_layer
from lapis_snn.uncert.handle import Handle, Settings


class DetourHandle(Handle):
    def __init__(self, network: Listed, settings: Settings, blocks: Blocks) -> None:
        self._network: Any = network
        self._transformer = found = Transformer(network)
        if not found.names:
            raise ValueError("found no transformer blocks in this network, which has no attention")
        names = (
            found.names if blocks is None else find_blocks.name_blocks(network, blocks, found.names)
        )
        if unknown := [name for name in names if name not in found.names]:
            raise ValueError(f"{unknown[0]} is no block; the blocks are {', '.join(found.names)}")
        skipped = {name: found.skipped[name] for name in names if name in found.skipped}
        chosen = find_blocks.prunable(names, skipped, None if blocks is not None else len(names))
        settings = settings.for_blocks(chosen if blocks is None else names)
        super().__init__(network, sorted(chosen, key=found.names.index), skipped, settings)
        self._update()
        self._mark(network)

    @property
    def _follows(self) -> bool:
        return True

    @property
    def _unseen_by_head(self) -> list[str]:
        head = self._transformer.head
        return [x for x in self.blocks if x not in self._settings.heads and head and not head.pools]

    def _update(self) -> None:
        self._check_heads()
        reduction = Reduction(self._transformer, self.blocks, self._settings)
        self._places, steps = reduction.places, list(reduction.detour.steps.values())
        nn.ModuleList(steps).to(device_of(self._network))
        frozen = isinstance(self._network, FrozenNetwork)
        self._layers = steps if frozen else [as_layer(step) for step in steps]
        self._network.rewrite(self._rewritten)

    def _rewritten(self, own: list[Any]) -> list[Any]:
        return self._layers

    def _check_heads(self) -> None:
        for name, head in self._settings.heads.items():
            detour = Detour()
            detour.steps = dict(self._transformer.steps)
            codes = Scoring(self._transformer, detour, self._transformer.blocks[name], None).codes()
            if head.in_features != (channels := detour.steps[codes].shape[1]):
                raise wrong_width(head.in_features, channels, name)

    def _detach(self) -> None:
        self._network.rewrite(None)

    def _trace(self, inputs: Tensor) -> dict[str, tuple[Tensor, tuple[int, int]]]:
        network, inputs = self._network, to_model_device(self._network, inputs)
        found: dict[str | None, list[Tensor]] = {name: [] for name in self._places.values()}
        with evaluating(network):
            for piece in network.pieces(inputs) if isinstance(network, FrozenNetwork) else [inputs]:
                for step, value in network.trace(piece):
                    found.get(step.name, []).append(value)
        kept = {}
        for name, source in self._places.items():
            block = self._transformer.blocks[name]
            if source:
                places = patches_of(torch.cat(found[source]), block.fixed) - block.fixed.before
            else:
                every = torch.arange(math.prod(block.grid), device=inputs.device)
                places = every.expand(len(inputs), -1)
            kept[name] = places, block.grid
        return kept
