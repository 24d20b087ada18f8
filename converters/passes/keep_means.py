"""Holding the mean output of each layer of synapses while its inputs fall silent."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from lapis_snn.hosts.neurons import is_synapses


class Means:
    """Corrects biases for the shift that silence causes, which no later sum averages out."""

    def __init__(self, qnn: nn.Module) -> None:
        uses = Counter(x for _, x in qnn.named_modules(remove_duplicate=False))
        self._layers = [x for x in uses if is_synapses(x) and x.bias is not None and uses[x] == 1]
        self._places: dict[nn.Module, Tensor] = {}

    @contextmanager
    def weighing_places(self) -> Iterator[None]:
        """From now on, each token or pixel counts by the squared gradients taken meanwhile."""

        def watch(layer: nn.Module, inputs: Any, output: Tensor) -> None:
            def add(gradient: Tensor) -> None:
                squares = _by_place(layer, gradient).square().sum((0, 2))
                self._places[layer] = squares + self._places.get(layer, 0)

            if output.requires_grad:
                output.register_hook(add)

        with self._hooked(watch):
            yield

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Meanwhile each run moves the biases, in order, to give the first run's means."""
        first: dict[nn.Module, Tensor] = {}

        def keep(layer: Any, inputs: Any, output: Tensor) -> None:
            if (places := self._places.get(layer)) is not None and places.any():
                mean = places / places.sum() @ _by_place(layer, output).mean(0)
                shift = first.setdefault(layer, mean) - mean
                layer.bias.add_(shift)
                _channels_last(layer, output).add_(shift)

        with self._hooked(keep):
            yield

    @contextmanager
    def _hooked(self, hook: Callable[..., None]) -> Iterator[None]:
        with ExitStack() as hooks:
            for layer in self._layers:
                hooks.enter_context(layer.register_forward_hook(hook))
            yield


def _channels_last(layer: nn.Module, output: Tensor) -> Tensor:
    return output if hasattr(layer, "in_features") else output.movedim(1, -1)


def _by_place(layer: nn.Module, output: Tensor) -> Tensor:
    """``[samples, places, channels]``."""
    moved = _channels_last(layer, output)
    return moved.reshape(len(moved), -1, moved.shape[-1])
