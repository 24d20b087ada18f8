"""Uncert on a host's model: one hook takes tokens out before a block, and one puts them back."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lapis_snn.hosts.neurons import is_synapses, spikes_of
from lapis_snn.hosts.running import first_input
from lapis_snn.nn.layouts import from_tokens, to_tokens
from lapis_snn.nn.uncert import selection
from lapis_snn.nn.uncert.first_spikes import FirstSpikes
from lapis_snn.nn.uncert.heads import Head, head_width
from lapis_snn.nn.uncert.scores import make_score
from lapis_snn.nn.uncert.selector import as_column, window_layout
from lapis_snn.nn.uncert.tokens import Tokens
from lapis_snn.uncert.handle import Handle, Kept, Settings
from lapis_snn.uncert.hosts.attention import BlockTokens
from lapis_snn.uncert.hosts.find_blocks import Family

#: The stream of a user's own QNN has no axis of steps: its codes stand for them.
CODES = "BNC"


class _Visit(threading.local):
    """One thread's latest call of a block.

    Attributes:
        places: Where on the ``grid`` the kept tokens lie.
        finish: While the block runs, what turns its output into the hook's.
    """

    places: Tensor | None = None
    grid = (1, 1)
    finish: Callable[[Tensor], Tensor] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Visit, ()


@dataclass(eq=False)
class Pruner:
    """The two hooks of one block.

    Attributes:
        earlier: The pruner before this one, if its dropped tokens never arrive here.
    """

    name: str
    given_head: Head | None
    family: Family
    layout: str | None
    grid: tuple[int, int] | None
    settings: Settings
    earlier: "Pruner | None" = None
    visit: _Visit = field(default_factory=_Visit)

    @property
    def head(self) -> Any:
        """The model's own is looked up on each pass, in case it has been replaced."""
        is_own = self.given_head is None and self.family.head_layers
        return self.family.head() if is_own else self.given_head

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
        head, settings = self.head, self.settings
        layout = self.layout_of(x, head)
        tokens = _as_tokens(x, layout)
        places, grid = self._places(x, tokens)
        self.visit.places, self.visit.grid, self.visit.finish = places, grid, None
        count = selection.kept_count(settings.keep_in(self.name), tokens.shape[2])
        if count == tokens.shape[2]:
            return x

        scored: Tokens = BlockTokens(tokens, head, places, grid, block, x, layout)
        if layout == CODES:
            codes, classifier = head[0], head[1] if len(head) == 2 else head[1:]
            worth = codes.coding, codes.grid[0], codes.centre
            scored = FirstSpikes(codes.codes(x), classifier, places, grid, *worth)
        scores = make_score(**settings.score_in(self.name))(scored)
        indices = selection.top_tokens(scores, count)
        self.visit.places = places.gather(1, indices)
        if settings.mode == "merge":
            groups = selection.nearest_on_grid(places, indices, grid[1])
            kept = selection.merge(tokens, scores, groups, count)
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

    def layout_of(self, x: Any, head: Head | None) -> str:
        width = head_width(head) if self.settings.needs_head or not self.layout else None
        try:
            return window_layout(x, self.layout, width)
        except ValueError as error:
            raise ValueError(f"cannot prune {self.name}: {error}") from None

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
    def __init__(
        self, model: nn.Module, pruners: list[Pruner], skipped: dict[str, str], settings: Settings
    ) -> None:
        super().__init__(model, [pruner.name for pruner in pruners], skipped, settings)
        self._pruners = pruners
        self._hooks: list[RemovableHandle] = []
        for pruner in pruners:
            block = model.get_submodule(pruner.name)
            self._hooks += pruner.attach(block)
            self._mark(block)
        self._update()

    def _update(self) -> None:
        for pruner in self._pruners:
            pruner.settings = self._settings

    def _detach(self) -> None:
        for hook in self._hooks:
            hook.remove()

    @contextmanager
    def _watching(self, note: Callable[[str, Tensor], None]) -> Iterator[None]:
        def hook(pruner: Pruner, _: nn.Module, args: Any, kwargs: Any) -> None:
            if pruner.layout == CODES:
                raise ValueError("heads are fitted to a whole lapis_vit or a result of quantize")
            x = first_input(args, kwargs)
            note(pruner.name, to_tokens(x, pruner.layout_of(x, pruner.head)).float().mean(0))

        with ExitStack() as hooks:
            for pruner in self._pruners:
                register = self._model.get_submodule(pruner.name).register_forward_pre_hook
                hooks.enter_context(register(partial(hook, pruner), with_kwargs=True))
            yield

    def _kept(self, run: Callable[[], object]) -> Kept:
        for pruner in self._pruners:
            pruner.visit.places = None
        run()
        visits = {pruner.name: pruner.visit for pruner in self._pruners}
        return {name: (x.places, x.grid) for name, x in visits.items() if x.places is not None}
