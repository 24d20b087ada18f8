"""Faults on the spike trains of a host's neurons, which may fire in any step."""

import torch
from torch import Tensor, nn

from lapis_snn.faults.draws import LOST, Faults
from lapis_snn.hosts.neurons import takes_windows
from lapis_snn.hosts.running import isolated_eval


class Trains:
    """The faults of one layer. Where a spike is moved onto another, the two become one."""

    def __init__(self, neuron: nn.Module, faults: Faults) -> None:
        self._neuron, self._faults = neuron, faults
        self._takes_windows: bool | None = None
        self._late: Tensor | None = None

    @staticmethod
    def is_slayers(module: nn.Module) -> bool:
        kinds = type(module).__mro__
        return any(kind.__module__ == "lava.lib.dl.slayer.neuron.base" for kind in kinds)

    def struck(self, spikes: Tensor) -> Tensor:
        """What is sent of the spikes that one call of the neurons gave."""
        if self.is_slayers(self._neuron):
            if spikes.shape[-1] == 1:
                return self._one_step(spikes)
            return self._window(spikes.movedim(-1, 0)).movedim(0, -1).contiguous()
        if self._takes_windows is None:
            with isolated_eval(self._neuron):
                self._takes_windows = takes_windows(self._neuron, spikes.detach())
        return self._window(spikes) if self._takes_windows else self._one_step(spikes)

    def _window(self, spikes: Tensor) -> Tensor:
        changes = self._changes(spikes)
        # Nothing comes before the first step.
        changes[0] *= changes[0] != 1
        early, late = spikes * (changes == 1), spikes * (changes == -1)
        silence = torch.zeros_like(spikes[:1])
        sent = _joined(spikes * (changes == 0), torch.cat([early[1:], silence]))
        return _joined(sent, torch.cat([silence, late[:-1]]))

    def _one_step(self, spikes: Tensor) -> Tensor:
        """Earlier steps are past, so every moved spike comes late, in the next call."""
        changes, late = self._changes(spikes), self._late
        self._late = spikes.detach() * ((changes != 0) & (changes != LOST))
        sent = spikes * (changes == 0)
        return sent if late is None or late.shape != sent.shape else _joined(sent, late.to(sent))

    def _changes(self, spikes: Tensor) -> Tensor:
        places, changes = self._faults.next(spikes)
        return changes.new_zeros(spikes.shape).put_(places, changes) * (spikes != 0)


def _joined(spikes: Tensor, arriving: Tensor) -> Tensor:
    return spikes + arriving * (spikes == 0)
