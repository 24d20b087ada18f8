"""The pass that sends fewer tokens through some of a network's blocks."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lapis_snn import graph
from lapis_snn.graph.node import Node
from lapis_snn.nn import wiring
from lapis_snn.nn.uncert.selection import kept_count
from lapis_snn.uncert.graphs import steps as view
from lapis_snn.uncert.graphs.blocks import Block, Transformer
from lapis_snn.uncert.graphs.detour import Detour, Fewer
from lapis_snn.uncert.graphs.nodes import Group, Scatter, Select, Sizes, Stretch, Weigh
from lapis_snn.uncert.graphs.scoring import Scoring
from lapis_snn.uncert.graphs.steps import Layered, altered, narrowed, operation
from lapis_snn.uncert.handle import Settings


class Reduction:
    """Builds the detour in one walk over the steps.

    Attributes:
        places: For each block, the step that says which tokens go through it; None for all.
    """

    def __init__(self, model: Transformer, blocks: Iterable[str], settings: Settings) -> None:
        self.detour = Detour()
        self.places: dict[str, str | None] = {}
        self._model, self._settings = model, settings
        self._fewer: dict[str, Fewer] = {}
        # For a step of a reduced block, what it reads in the place of each of its inputs.
        self._rewired: dict[str, Any] = {}
        self._unstretched: dict[str, Fewer] = {}
        firsts = {model.blocks[name].branches[0]: name for name in blocks}
        for step in model.steps.values():
            if step.name in firsts:
                self.detour.block = firsts[step.name]
                self._enter(model.blocks[self.detour.block])
            rewire = self._rewired.get(step.name, str)
            self._add(step, [rewire(source) for source in step.inputs])

    def _enter(self, block: Block) -> None:
        detour, settings, before = self.detour, self._settings, self._fewer.get(block.fork)
        scoring = Scoring(self._model, detour, block, before)
        if settings.watch:
            scoring.show(partial(settings.watch, detour.block))
        tokens, fixed = scoring.tokens, block.fixed
        count = sum(fixed) + kept_count(settings.keep_in(detour.block), tokens - sum(fixed))
        self.places[detour.block] = before.places if before else None
        if count == tokens:
            return

        whole = before.whole if before else tokens
        scores = scoring.scores(settings)
        kept = detour.numbers(Select, "select", [scores], count, bound=whole, fixed=fixed)
        places = detour.gather("places", before.places, kept) if before else kept
        fewer, self.places[detour.block] = Fewer(count, whole, fixed, places), places
        if settings.mode == "prune":
            shrink: Any = partial(detour.gather, "kept", places=kept)
            grow: Any = partial(self._scatter, kept, tokens)
        else:
            inputs = [scoring.codes(), kept]
            groups = detour.numbers(Group, "groups", inputs, tokens, bound=whole, fixed=fixed)
            earlier = before.sizes if before else None
            sizes = detour.numbers(Sizes, "sizes", [groups, earlier], count)
            owners = detour.gather("owners", groups, before.owners) if before else groups  # type: ignore[arg-type]
            fewer = replace(fewer, sizes=sizes, owners=owners)
            shrink = partial(detour.merge, groups=groups, sizes=earlier, count=count)
            grow = partial(detour.gather, "shared", places=groups)
        self._rewire(block, fewer, shrink, grow)

    def _rewire(self, block: Block, fewer: Fewer, shrink: Any, grow: Any) -> None:
        """With ``restore``, the stream keeps every token, and only the branches get fewer."""
        shrunk: dict[str, str] = {}
        entries = (block.fork, *block.path) if self._settings.restore else (block.fork,)

        def into_block(source: str) -> str:
            if source in entries and source not in shrunk:
                shrunk[source] = shrink(source)
                self._fewer[shrunk[source]] = fewer
            return shrunk.get(source, source)

        def into_stream(source: str) -> str:
            return grow(source) if source in block.branches else source

        on_path = into_stream if self._settings.restore else into_block
        self._rewired |= dict.fromkeys(block.branches, into_block)
        self._rewired |= dict.fromkeys(block.path, on_path)

    def _scatter(self, places: str, tokens: int, source: str) -> str:
        shape = (tokens, *self.detour.steps[source].shape[1:])
        return self.detour.add(Scatter, "placed", [source, places], shape=shape)

    def _add(self, step: Node, inputs: list[str]) -> None:
        states = {self._fewer.get(source) for source in inputs}
        fewer = next(filter(None, states), None)
        if any(source in self._unstretched for source in inputs):
            self._after_pool(step, inputs)
        elif fewer is None:
            self.detour.put(altered(step, inputs=tuple(inputs)))
        elif len(states) == 1 and self._can_follow(step, fewer):
            self._fewer[step.name] = fewer
            self.detour.put(self._with_fewer(step, inputs, fewer))
        elif (places := self._among_fewer(step, fewer)) is not None:
            self._pick(step, inputs, fewer, places)
        elif fewer.owners:
            spread = [self._spread(source) for source in inputs]
            self.detour.put(altered(step, inputs=tuple(spread)))
        elif view.is_mean_of_tokens(step):
            self._pool(step, inputs, fewer)
        else:
            raise self._needs_all(step)

    def _can_follow(self, step: Node, fewer: Fewer) -> bool:
        """A result gets its merged tokens back in their places."""
        is_result = step.name in self._model.outputs
        return self._model.is_tokenwise(step.name) and not (is_result and fewer.owners)

    def _with_fewer(self, step: Node, inputs: list[str], fewer: Fewer) -> Node:
        if not (fewer.sizes and view.does(step, view.ATTENTION)):
            return narrowed(step, fewer.count, inputs)
        if isinstance(step, Layered):
            step = view.with_layer(step, _Weighing(operation(step)))
            return narrowed(step, fewer.count, [*inputs, fewer.sizes])
        weighed = self.detour.add(Weigh, "weighed", [inputs[0], fewer.sizes])
        return narrowed(step, fewer.count, [weighed, inputs[1]])

    def _spread(self, source: str) -> str:
        owners = self._fewer[source].owners if source in self._fewer else None
        return self.detour.gather("spread", source, owners) if owners else source

    def _among_fewer(self, step: Node, fewer: Fewer) -> list[int] | None:
        """Where the tokens now lie that a step takes, if they are fixed ones or all the others."""
        places = view.picked(step, fewer.whole)
        if places is None:
            return None
        first, end, gone = (
            fewer.fixed.before,
            fewer.whole - fewer.fixed.after,
            fewer.whole - fewer.count,
        )
        if not any(first <= place < end for place in places):
            return [place if place < first else place - gone for place in places]
        in_a_row = places == list(range(places[0], places[-1] + 1))
        if in_a_row and places[0] <= first and places[-1] >= end - 1 and not fewer.owners:
            return places[:-gone]
        return None

    def _pick(self, step: Node, inputs: list[str], fewer: Fewer, places: list[int]) -> None:
        shape, indices = (len(places), *step.shape[1:]), torch.tensor(places, device="cpu")
        arguments = step.name, inputs, step.kind, shape, step.window, step.bound, step.grid
        self.detour.put(graph.Take(*arguments, axis=1, indices=indices))
        if len(places) < step.shape[0]:
            self._fewer[step.name] = replace(fewer, count=len(places), whole=step.shape[0])

    def _pool(self, step: Node, inputs: list[str], fewer: Fewer) -> None:
        """A frozen mean is a sum, whose divisor went into a later unit."""
        if isinstance(operation(step), wiring.Mean):
            self.detour.put(altered(step, inputs=tuple(inputs)))
            return
        members = operation(step).members[:, : fewer.count]
        settings: Any = step.settings() | {"inputs": inputs, "members": members}
        pool = graph.SumPool(**settings)
        if step.kind == "counts":
            self._unstretched[self.detour.put(pool)] = fewer
        else:
            self._stretch(pool, fewer, None)

    def _after_pool(self, step: Node, inputs: list[str]) -> None:
        """Counts of spikes stay whole, so they are stretched once they have charged a membrane."""
        if isinstance(step, graph.Linear | graph.Skip):
            self._stretch(step, self._unstretched[inputs[0]], step)
        elif isinstance(step, graph.Reshape):
            self._unstretched[self.detour.put(step)] = self._unstretched[inputs[0]]
        else:
            raise self._needs_all(step)

    def _stretch(self, step: Node, fewer: Fewer, source: Node | None) -> None:
        summed = self.detour.put(altered(step, name=self.detour.name(step.name)))
        arguments = step.name, [summed], step.kind, step.shape, step.window, step.bound
        self.detour.put(Stretch(*arguments, tokens=fewer.whole, kept=fewer.count, source=source))

    def _needs_all(self, step: Node) -> ValueError:
        return ValueError(
            f"restore=False drops tokens at {self.detour.block}, but {step.name} needs each in its "
            'place; leave restore=True, or pass mode="merge"'
        )


class _Weighing(torch.nn.Module):
    """A QNN's attention, whose last input is the sizes of its keys."""

    def __init__(self, attention: torch.nn.Module) -> None:
        super().__init__()
        self.attention = attention

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.attention(*inputs[:-1], sizes=inputs[-1])
