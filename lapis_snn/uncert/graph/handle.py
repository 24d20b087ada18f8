"""The handle that puts the token pass on one of our own networks."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from lapis_snn.graph.network import FrozenNetwork
from lapis_snn.hosts.running import device_of
from lapis_snn.nn.network import Network
from lapis_snn.nn.uncert.heads import TokenHead, head_width, wrong_width
from lapis_snn.nn.uncert.selection import without_fixed
from lapis_snn.uncert.arguments import Blocks, Heads, heads_by_block, name_blocks, prunable
from lapis_snn.uncert.graph.blocks import Transformer
from lapis_snn.uncert.graph.builder import Builder
from lapis_snn.uncert.graph.layer_nodes import as_layer, as_nodes
from lapis_snn.uncert.graph.reduce import Reduction
from lapis_snn.uncert.graph.scoring import FrozenScoring, QnnScoring
from lapis_snn.uncert.handle import Handle, Kept, Settings


class PassHandle(Handle):
    """``path`` leads from ``model`` to the network, which a user's module may wrap."""

    def __init__(
        self, model: nn.Module, settings: Settings, blocks: Blocks, head: Heads, path: str = ""
    ) -> None:
        self._network: Network[Any] = model.get_submodule(path)  # type: ignore[assignment]
        self._prefix, self._frozen = path and f"{path}.", isinstance(self._network, FrozenNetwork)
        self._scoring = FrozenScoring if self._frozen else QnnScoring
        self._read(self._network.own_layers)
        known, reasons = self._transformer.names, self._transformer.skipped
        if not known:
            raise ValueError("found no transformer blocks in this network, which has no attention")
        names = name_blocks(model, blocks, known)
        if unknown := [name for name in names if name not in known]:
            raise ValueError(f"{unknown[0]} is no block; the blocks are {', '.join(known)}")
        skipped = {name: reasons[name] for name in names if name in reasons}
        chosen = prunable(names, skipped, blocks)
        heads = heads_by_block(model, names, head)
        settings = settings.for_blocks(chosen if blocks is None else names, heads)
        super().__init__(model, sorted(chosen, key=known.index), skipped, settings)
        for name in settings.heads.keys() & chosen:
            self._check_head(name, settings.heads[name])
        self._update()
        self._mark(self._network)

    def _read(self, layers: list[Any]) -> None:
        signature = self._network.signature
        nodes = layers if self._frozen else as_nodes(layers, signature)
        self._own, self._transformer = layers, Transformer(nodes, signature.outputs, self._prefix)

    def _reduce(self, layers: list[Any]) -> list[Any]:
        if layers != self._own:
            self._read(layers)
        reduction = Reduction(self._transformer, self.blocks, self._settings, self._scoring)
        self._places, nodes = reduction.places, list(reduction.nodes.values())
        nn.ModuleList(nodes).to(device_of(self._network))
        return nodes if self._frozen else list(map(as_layer, nodes))

    def _update(self) -> None:
        self._network.rewrite(self._reduce)

    def _detach(self) -> None:
        self._network.rewrite(None)

    def _keys_of(self, name: str) -> tuple[str, Any]:
        return self._scoring(self._transformer, Builder(), self._transformer.blocks[name]).keys()

    def _check_head(self, name: str, head: Any) -> None:
        if self._frozen and not isinstance(head, TokenHead):
            raise ValueError(
                "a frozen network has its own head; leave it out, or pass "
                "head=fit_heads(model, batches)"
            )
        channels = self._transformer.nodes[self._keys_of(name)[0]].shape[1]
        if (width := head_width(head)) not in (None, channels):
            raise wrong_width(width, channels, name)

    @property
    def _unseen_by_head(self) -> bool:
        head = self._transformer.head
        return bool(head and not head.pools and set(self.blocks) - self._settings.heads.keys())

    def _watching(self, note: Callable[[str, Tensor], None]) -> AbstractContextManager[None]:
        keys = {name: self._keys_of(name) for name in self.blocks}

        def hook(layer: Any, output: Tensor) -> Tensor:
            for name, (source, quantizer) in keys.items():
                if layer.name == source:
                    codes = (
                        quantizer.codes(output)
                        if quantizer
                        else self._network.decoded(layer, output)
                    )
                    patches = without_fixed(codes, self._transformer.blocks[name].fixed)
                    note(name, patches.float() - (quantizer or layer).coding.silent)
            return output

        return self._network.hooked(hook)

    def _kept(self, run: Callable[[], object]) -> Kept:
        seen, blocks = defaultdict(list), self._transformer.blocks

        def hook(layer: Any, output: Tensor) -> Tensor:
            for name, source in self._places.items():
                if layer.name == (source or blocks[name].fork):
                    every = torch.arange(output.shape[1], device=output.device)
                    places = output if source else every.expand(len(output), -1)
                    seen[name].append(without_fixed(places, blocks[name].fixed))
            return output

        with self._network.hooked(hook):
            run()
        return {x: (torch.cat(seen[x]) - blocks[x].fixed[0], blocks[x].grid) for x in seen}
