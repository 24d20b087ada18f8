"""What `apply_uncert` returns."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from lapis_snn.common.batches import Inputs
from lapis_snn.hosts.running import evaluating, run_window
from lapis_snn.nn.uncert.heads import Head
from lapis_snn.nn.uncert.scores import Score, make_score
from lapis_snn.nn.uncert.selection import check_keep, check_mode

# A plain attribute: copies of a model get their own handle, and the state_dict gets nothing.
_MARK = "_uncert"

Keep = float | Sequence[float]
#: For each block, its kept places ``[B, K]`` and the grid that they lie on.
Kept = dict[str, tuple[Tensor, tuple[int, int]]]


@dataclass(frozen=True)
class Settings:
    """What `apply_uncert` was told.

    Attributes:
        keep: As it was given; after `for_blocks` one share, or a dict of one for each block.
        heads: The user's, by their blocks' names.
    """

    keep: Any
    mode: str
    restore: bool
    score: Score
    lam: float
    seed: int
    heads: Mapping[str, Head] = field(default_factory=dict)

    def __post_init__(self) -> None:
        make_score(self.score, self.lam, self.seed)
        check_mode(self.mode)

    def for_blocks(self, names: Sequence[str], heads: Mapping[str, Head]) -> "Settings":
        """With ``keep`` checked, and a row of shares given to these blocks."""
        if not isinstance(self.keep, list | tuple):
            return replace(self, keep=check_keep(self.keep), heads=heads)
        if len(self.keep) != len(names):
            raise ValueError(
                f"keep lists {len(self.keep)} shares for {len(names)} blocks; pass one, or one for "
                "each block"
            )
        shares = dict(zip(names, map(check_keep, self.keep), strict=True))
        return replace(self, keep=shares, heads=heads)

    def keep_in(self, block: str) -> float:
        return self.keep[block] if isinstance(self.keep, dict) else self.keep

    def score_in(self, block: str) -> dict[str, Any]:
        """The arguments of `make_score`. Each block draws its own random numbers."""
        seed = int(self.seed) + zlib.crc32(block.encode())
        return {"score": self.score, "lam": float(self.lam), "seed": seed}

    @property
    def needs_head(self) -> bool:
        return make_score(self.score, self.lam, self.seed).reads == "logits"


class Handle(ABC):
    """Uncert on one model. As a context manager, it removes itself at the end.

    Attributes:
        blocks: The names of the blocks that get fewer tokens.
        skipped: For each block that could not be pruned, the reason.
    """

    def __init__(
        self, model: nn.Module, blocks: list[str], skipped: dict[str, str], settings: Settings
    ) -> None:
        self.blocks, self.skipped = tuple(blocks), skipped
        self._model, self._settings = model, settings
        self._marked: list[nn.Module] = []

    @property
    def keep(self) -> Any:
        """The share of tokens that go through each block, or a tuple of them. It can be set."""
        keep = self._settings.keep
        return tuple(keep[name] for name in self.blocks) if isinstance(keep, dict) else keep

    @keep.setter
    def keep(self, keep: Keep) -> None:
        self._change(
            replace(self._settings, keep=keep).for_blocks(self.blocks, self._settings.heads)
        )

    def kept(self, inputs: Inputs) -> dict[str, Tensor]:
        """Run the model on a batch, and tell which tokens went through each block.

        The model runs in evaluation mode, and its neurons are reset before and after.

        Returns:
            For each block's name, booleans ``[B, rows, columns]``. Class and register tokens,
            which always stay, are not among them.
        """
        self._check_applied()
        masks = {}
        with evaluating(self._model):
            kept = self._kept(lambda: run_window(self._model, inputs, None))
        for name, (places, grid) in kept.items():
            none = places.new_zeros(len(places), grid[0] * grid[1], dtype=torch.bool)
            masks[name] = none.scatter(1, places, True).unflatten(1, grid)
        return masks

    def remove(self) -> None:
        """Leave the model exactly as it was before."""
        if self._marked:
            self._detach()
        while self._marked:
            del vars(self._marked.pop())[_MARK]

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def __repr__(self) -> str:
        if not self._marked:
            return "Uncert, removed"
        shares = ", ".join(f"{x:.3g}" for x in torch.tensor(self.keep).view(-1).tolist())
        lines = [f"Uncert keeps {shares} in {', '.join(self.blocks)} ({self._settings.mode})"]
        return "\n".join(lines + [f"  left {name}: {why}" for name, why in self.skipped.items()])

    def _change(self, settings: Settings) -> None:
        self._check_applied()
        before, self._settings = self._settings, settings
        try:
            self._update()
        except ValueError:
            self._settings = before
            raise

    def _mark(self, module: nn.Module) -> None:
        vars(module)[_MARK] = self
        self._marked.append(module)

    def _check_applied(self) -> None:
        if not self._marked:
            raise ValueError("this handle has been removed; call apply_uncert for a new one")

    @property
    def _unseen_by_head(self) -> bool:
        """Whether a block is scored by a head which has only ever read a class token."""
        return False

    @abstractmethod
    def _update(self) -> None:
        """Follow a change of the settings."""

    @abstractmethod
    def _detach(self) -> None: ...

    @abstractmethod
    def _watching(self, note: Callable[[str, Tensor], None]) -> AbstractContextManager[None]:
        """Meanwhile ``note`` gets each block's name, and what a fitted head would read there."""

    @abstractmethod
    def _kept(self, run: Callable[[], object]) -> Kept: ...


def find_handle(model: nn.Module) -> Handle | None:
    """The handle of a model that Uncert is on, such as a copy of a pruned one; else None."""
    marks = (vars(module).get(_MARK) for module in model.modules())
    return next(filter(None, marks), None)
