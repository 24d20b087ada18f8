"""A probe that appends spikes to a file. Lava's own hands its buffer over one number at a time."""

from pathlib import Path
from typing import Any

import numpy as np
from lava.magma.core.decorator import implements, requires, tag
from lava.magma.core.model.py.model import PyLoihiProcessModel
from lava.magma.core.process.ports.ports import InPort
from lava.magma.core.process.process import AbstractProcess
from lava.magma.core.resources import CPU
from lava.magma.core.sync.protocols.loihi_protocol import LoihiProtocol

from lapis_snn.converters.export.lava.processes.clock import IN_PORT


class SpikeLog(AbstractProcess):
    """For each spike, write its step, from 0, and its neuron, both as int64."""

    def __init__(self, *, shape: tuple[int, ...], path: Path) -> None:
        super().__init__(path=path)
        path.touch()
        self.s_in = InPort(shape)


@implements(proc=SpikeLog, protocol=LoihiProtocol)
@requires(CPU)
@tag("fixed_pt")
class SpikeLogModel(PyLoihiProcessModel):
    s_in: Any = IN_PORT

    def run_spk(self) -> None:
        if len(neurons := np.flatnonzero(self.s_in.recv())):
            rows = np.stack([np.full_like(neurons, self.time_step - 1), neurons], 1)
            with self.proc_params["path"].open("ab") as file:
                rows.astype(np.int64).tofile(file)
