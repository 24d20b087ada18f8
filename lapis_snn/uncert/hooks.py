"""Uncert on a torch model: one hook takes tokens out before a block, and one puts them back."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lapis_snn.hosts.neurons import is_synapses, spikes_of
from lapis_snn.hosts.running import evaluating, to_model_device
from lapis_snn.nn.layouts import from_tokens, to_tokens
from lapis_snn.nn.uncert import selection
from lapis_snn.nn.uncert.difference import Sites
from lapis_snn.nn.uncert.heads import Head, head_width, wrong_width
from lapis_snn.nn.uncert.ranking import Tokens
from lapis_snn.nn.uncert.selector import as_column, window_layout
from lapis_snn.nn.uncert.spike_trains import SpikeTrains
from lapis_snn.uncert.find_blocks import CODES, Family
from lapis_snn.uncert.first_spikes import FirstSpikes
from lapis_snn.uncert.handle import Handle, Settings
from lapis_snn.uncert.host_attention import BlockTokens


class _Visit(threading.local):
    """One thread's latest call of a block.

    Attributes:
        places: Where on the ``grid`` the kept tokens lie.
        sizes: If attention counts merged tokens, how many each holds.
        owners: Then also, which of them holds each of the first tokens.
        finish: While the block runs, what turns its output into the hook's.
    """

    places: Tensor | None = None
    grid = (1, 1)
    sizes: Tensor | None = None
    owners: Tensor | None = None
    finish: Callable[[Tensor], Tensor] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Visit, ()


@dataclass(eq=False)
class Pruner:
    """The two hooks of one block.

    Attributes:
        find_head: Called on each pass, so that a head which has been replaced is not used.
        earlier: The pruner before this one, if its dropped tokens never arrive here.
    """

    name: str
    find_head: Callable[[], Head]
    layout: str | None
    grid: tuple[int, int] | None
    settings: Settings
    earlier: "Pruner | None" = None
    visit: _Visit = field(default_factory=_Visit)

    def attach(self, block: nn.Module) -> list[RemovableHandle]:
        # Innermost, so that the user's own hooks on the block still see every token come out.
        hooks = [
            block.register_forward_pre_hook(self.before, with_kwargs=True),
            block.register_forward_hook(self.after, prepend=True),
        ]
        if self.layout in (None, "TBCHW"):
            hooks += [
                part.register_forward_hook(_keep_the_column, prepend=True)
                for part in block.modules()
                if any(map(is_synapses, list(part.modules())[1:]))
            ]
        return hooks

    def before(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args or not kwargs:
            return (self._reduce(block, args[0] if args else None), *args[1:]), kwargs
        first = next(iter(kwargs))
        return args, kwargs | {first: self._reduce(block, kwargs[first])}

    def after(self, block: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        finish, self.visit.finish = self.visit.finish, None
        if finish is None:
            return None
        if type(output) in (tuple, list):
            return type(output)([finish(output[0]), *output[1:]])
        return finish(output)

    def _reduce(self, block: nn.Module, x: Any) -> Tensor:
        head, settings = self.find_head(), self.settings
        layout = self._layout_of(x, head)
        tokens = _as_tokens(x, layout)
        places, grid = self._places(x, tokens)
        self.visit.places, self.visit.grid, self.visit.finish = places, grid, None
        earlier = self.earlier.visit if self.earlier else _Visit()
        self.visit.sizes, self.visit.owners = earlier.sizes, earlier.owners
        if settings.watch:
            settings.watch(self.name, self._features(block, tokens))
        count = selection.kept_count(settings.keep_in(self.name), tokens.shape[2])
        if count == tokens.shape[2]:
            return x

        scored = self._scored(block, tokens, layout, head)
        if isinstance(scored, SpikeTrains):
            scored = BlockTokens(tokens, head, block, x, layout)
        scores = settings.ranking_for(self.name)(scored, Sites(places, grid))
        indices = selection.top_tokens(scores, count)
        self.visit.places = places.gather(1, indices)
        if settings.mode == "merge":
            groups, weights = self._groups(block, tokens, scores, indices, places)
            kept = selection.merge(tokens, weights, groups, count)
            # The block may work in place.
            given = kept.clone()
        else:
            given = selection.take(tokens, indices)
        given = given[0] if layout == CODES else as_column(given, layout)

        def finish(output: Tensor) -> Tensor:
            self._check_output(output, given)
            if not settings.restore:
                return output
            if settings.mode == "merge":
                whole = tokens + selection.take(_as_tokens(output, layout) - kept, groups)
            else:
                whole = selection.put(tokens, indices, _as_tokens(output, layout))
            return whole[0] if layout == CODES else from_tokens(whole, layout, x.shape).contiguous()

        self.visit.finish = finish
        return given

    def _features(self, block: nn.Module, tokens: Tensor) -> Tensor:
        """What a head is fitted to, ``[B, N, C]``."""
        if self.layout == CODES:
            raise ValueError(
                "heads are fitted to a whole lapis_vit or a result of quantize; leave layout out"
            )
        return tokens.float().mean(0)

    def _scored(self, block: nn.Module, tokens: Tensor, layout: str, head: Any) -> Tokens:
        if layout != CODES:
            return SpikeTrains(tokens, head)
        return FirstSpikes(tokens[0], head[0], head[1] if len(head) == 2 else head[1:])

    def _groups(
        self, block: nn.Module, tokens: Tensor, scores: Tensor, kept: Tensor, places: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Which kept token each token joins, and its weight in their mean."""
        return selection.nearest_kept(places, kept, self.visit.grid[1]), scores

    def _layout_of(self, x: Any, head: Head) -> str:
        width = head_width(head) if self.settings.ranking.needs_head or not self.layout else None
        try:
            if self.layout != CODES:
                return window_layout(x, self.layout, width)
            if not isinstance(x, Tensor) or x.dim() != 3:
                raise ValueError("its input is not shaped [B, N, C]; pass the layout that it has")
            if width not in (None, x.shape[2]):
                raise wrong_width(width, x.shape[2])
        except ValueError as error:
            raise ValueError(f"cannot prune {self.name}: {error}") from None
        return CODES

    def _places(self, x: Tensor, tokens: Tensor) -> tuple[Tensor, tuple[int, int]]:
        """Where the arriving tokens lie, and on what grid."""
        earlier = self.earlier.visit if self.earlier else _Visit()
        if earlier.places is not None and earlier.places.shape == tokens.shape[1:3]:
            return earlier.places, earlier.grid
        count = tokens.shape[2]
        grid = selection.find_grid(count, (x.shape[3], x.shape[4]) if x.dim() == 5 else self.grid)
        return torch.arange(count, device=x.device).expand(tokens.shape[1], -1), grid

    def _check_output(self, output: object, given: Tensor) -> None:
        if not isinstance(output, Tensor) or output.shape != given.shape:
            got = list(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise ValueError(
                f"{self.name} turned the kept tokens {list(given.shape)} into {got}, but a pruned "
                "block must keep their shape; if it swaps H and W, correct its reshape, and "
                "otherwise leave it out of blocks"
            )


def _keep_the_column(_: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
    """Undo a reshape to (W, H), which would make a column of tokens broadcast to a square."""
    x: Any = args[0] if args else None
    y = spikes_of(output)
    is_a_column = isinstance(x, Tensor) and x.dim() == 5 and x.shape[4] == 1
    if not (is_a_column and isinstance(y, Tensor) and y.shape == x.mT.shape):
        return None
    return y.mT if y is output else type(output)([y.mT, *output[1:]])


def _as_tokens(x: Tensor, layout: str) -> Tensor:
    return x[None] if layout == CODES else to_tokens(x, layout)


class HookHandle(Handle):
    def __init__(self, model: nn.Module, pruners: list[Pruner], skipped: dict[str, str]) -> None:
        super().__init__(model, [pruner.name for pruner in pruners], skipped, pruners[0].settings)
        self._pruners = pruners
        self._hooks: list[RemovableHandle] = []
        for pruner in pruners:
            block = model.get_submodule(pruner.name)
            self._hooks += pruner.attach(block)
            self._mark(block)

    @property
    def _follows(self) -> bool:
        return all(
            x.name in self._settings.heads
            or isinstance(getattr(x.find_head, "__self__", None), Family)
            for x in self._pruners
        )

    def _update(self) -> None:
        for pruner in self._pruners:
            pruner.settings = self._settings

    def _detach(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _trace(self, inputs: Tensor) -> dict[str, tuple[Tensor, tuple[int, int]]]:
        for pruner in self._pruners:
            pruner.visit.places = None
        with evaluating(self._model):
            self._model(to_model_device(self._model, inputs))
        visits = {pruner.name: pruner.visit for pruner in self._pruners}
        return {name: (x.places, x.grid) for name, x in visits.items() if x.places is not None}
