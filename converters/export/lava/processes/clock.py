"""What the models share: the step within a window, and the way a code neuron fires."""

from typing import Any

import numpy as np
from lava.magma.core.model.py.model import PyLoihiProcessModel
from lava.magma.core.model.py.ports import PyInPort, PyOutPort
from lava.magma.core.model.py.type import LavaPyType

IN_PORT: Any = LavaPyType(PyInPort.VEC_DENSE, np.int32)
OUT_PORT: Any = LavaPyType(PyOutPort.VEC_DENSE, np.int32)
REGISTERS: Any = LavaPyType(np.ndarray, np.int32)


class WindowedModel(PyLoihiProcessModel):
    """A model whose windows begin in step ``start``, from 0, and every ``period`` after."""

    def __init__(self, proc_params: Any) -> None:
        super().__init__(proc_params)
        self.start_step, self.window = proc_params["start"], proc_params["window"]
        self.period = proc_params["period"]

    @property
    def step(self) -> int:
        return (self.time_step - 1 - self.start_step) % self.period

    @property
    def started(self) -> bool:
        return self.time_step > self.start_step

    @property
    def window_ends(self) -> bool:
        return self.started and self.step == self.window - 1


def fire_once(
    held: np.ndarray, level: np.ndarray, threshold: np.ndarray, armed: np.ndarray, floor: Any = 0
) -> np.ndarray:
    """Fire where a held membrane reaches its level, which falls by a threshold to ``floor``."""
    armed &= level > floor
    spikes = armed & (held >= level)
    level -= threshold * armed
    armed &= ~spikes
    return spikes
