"""The Lapis form of an attention class that has been matched, and not written by hand."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from lapis_snn.hosts.running import first_input
from lapis_snn.neurons.spikingjelly.swap.matching import Match
from lapis_snn.neurons.spikingjelly.swap.products import Products, UnmatchedError

#: Of the q, k and v that a matched layer gives to its ``lapis``.
LAYOUT = "TBCN"


class Rerouted(nn.Module):
    """Runs the original class's ``forward``, and sends its q, k and v through ``lapis``."""

    lapis: nn.Module
    _match: Match

    @torch.compiler.disable
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        match = self._match
        window = first_input(args, kwargs).shape[:2]
        try:
            with _held_back(self, match.neuron if match.spike_driven else None) as neuron:
                products = Products(partial(self._attend, window, neuron), match.spike_driven)
                with products.watching(self):
                    output = super().forward(*args, **kwargs)
            if not products.results:
                raise UnmatchedError("it made no product of q, k and v")
        except UnmatchedError as error:
            raise ValueError(
                f"Lapis cannot stand in for this call of {type(self).__name__}, since {error}; "
                "write its Lapis form with register_attention"
            ) from None
        return output

    def _attend(self, window: torch.Size, neuron: nn.Module, *factors: Tensor) -> Tensor:
        match = self._match
        first, middle, last = (
            x / x.detach().amax().clamp(min=torch.finfo(x.dtype).tiny) if scaled else x
            for x, scaled in zip(factors, match.scaled, strict=True)
        )
        if match.spike_driven:
            q, k, v = first, middle, last
        else:
            # The transpose of q k' v is v' k q'.
            q, k, v = (last, middle.mT, first) if match.channels_first else (first, middle.mT, last)
        if not match.channels_first:
            q, k, v = q.mT, k.mT, v.mT
        spikes = (x.reshape(*window, match.heads * x.shape[-2], x.shape[-1]) for x in (q, k, v))
        mixed = self.lapis(*spikes).reshape(*v.shape[:-1], q.shape[-1])
        return neuron((mixed if match.channels_first else mixed.mT).contiguous())

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A class that is made at run time cannot be pickled by its name."""
        return _blank, (type(self).__bases__[1],), self.__getstate__()


@cache
def rerouted(original: Any) -> type[Rerouted]:
    # The name stays, since some repositories file their recordings under it.
    return type(original.__name__, (Rerouted, original), {})


def _blank(original: type[nn.Module]) -> Rerouted:
    return object.__new__(rerouted(original))  # type: ignore[arg-type]


@contextmanager
def _held_back(layer: nn.Module, name: str | None) -> Iterator[nn.Module]:
    """Take out the neurons that fire between the two products, so that they can follow Lapis."""
    if name is None:
        yield nn.Identity()
        return
    path, _, own = name.rpartition(".")
    siblings: Any = layer.get_submodule(path)._modules
    neuron, siblings[own] = siblings[own], nn.Identity()
    try:
        yield neuron
    finally:
        siblings[own] = neuron
