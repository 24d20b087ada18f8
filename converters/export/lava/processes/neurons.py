"""Code neurons, the earliest spike of a pool, and the wiring between processes."""

import math
from collections import deque
from typing import Any

import numpy as np
from lava.magma.core.decorator import implements, requires, tag
from lava.magma.core.model.py.model import PyLoihiProcessModel
from lava.magma.core.process.ports.ports import InPort, OutPort
from lava.magma.core.process.process import AbstractProcess
from lava.magma.core.process.variable import Var
from lava.magma.core.resources import CPU
from lava.magma.core.sync.protocols.loihi_protocol import LoihiProtocol
from scipy.sparse import csr_matrix, identity

from lapis_snn.converters.export.lava.processes.clock import (
    IN_PORT,
    OUT_PORT,
    REGISTERS,
    WindowedModel,
    fire_once,
)


class CodeNeurons(AbstractProcess):
    """Charge for one window, then fire in the next, while the next sample charges.

    In step ``start`` the membrane is ``gain * voltage + bias + m_in``, shifted right with rounding
    and, under ``rectify``, cleared if negative. It leaves by ``m_out`` as a graded spike. With a
    threshold, their own window begins in that step, or in the next if they are ``late``, and they
    rest in its last ``dead_zone`` steps. If ``signed``, ``s_out`` has ON and then OFF lines.
    """

    def __init__(
        self,
        *,
        gain: np.ndarray,
        bias: np.ndarray,
        shifts: np.ndarray | int,
        start: int,
        window: int,
        period: int,
        threshold: np.ndarray | None = None,
        head_start: np.ndarray | int = 0,
        rectify: bool = False,
        late: bool = False,
        signed: bool = False,
        dead_zone: np.ndarray | int = 0,
        name: str | None = None,
    ) -> None:
        options = {"fires": threshold is not None, "rectify": rectify, "late": late}
        super().__init__(start=start, window=window, period=period, name=name, **options)
        shape, lines = bias.shape, (1 + signed, len(bias))
        self.a_in, self.m_in = InPort(shape), InPort(shape)
        self.s_out, self.m_out = OutPort((math.prod(lines),)), OutPort(shape)
        self.gain, self.bias, self.shifts = Var(shape, gain), Var(shape, bias), Var(shape, shifts)
        self.threshold = Var(shape, 0 if threshold is None else threshold)
        self.head_start, self.dead_zone = Var(shape, head_start), Var(shape, dead_zone)
        self.current, self.voltage = Var(shape, 0), Var(shape, 0)
        self.held, self.level, self.armed = Var(lines, 0), Var(lines, 0), Var(lines, 0)


@implements(proc=CodeNeurons, protocol=LoihiProtocol)
@requires(CPU)
@tag("fixed_pt")
class CodeNeuronsModel(WindowedModel):
    a_in = m_in = IN_PORT
    s_out = m_out = OUT_PORT
    gain = bias = shifts = threshold = head_start = dead_zone = REGISTERS
    current = voltage = held = level = armed = REGISTERS

    def run_spk(self) -> None:
        if self.proc_params["late"]:
            self._fire()
        self.current += self.a_in.recv()
        self.voltage += self.current
        membrane = self.m_in.recv()
        if self.started and self.step == 0:
            membrane = membrane + self.gain * self.voltage + self.bias
            membrane = (membrane + (1 << self.shifts >> 1)) >> self.shifts
            if self.proc_params["rectify"]:
                membrane = membrane.clip(min=0)
            self.held[:] = membrane + self.head_start
            if len(self.held) == 2:
                self.held[0] -= self.window * self.threshold
                self.held[1] = self.threshold - 1 - self.held[0]
            self.level[:] = self.window * self.threshold
            self.armed[:] = self.proc_params["fires"]
            self.current[:] = self.voltage[:] = 0
        self.m_out.send(membrane)
        if not self.proc_params["late"]:
            self._fire()

    def _fire(self) -> None:
        floor = self.dead_zone * self.threshold
        self.s_out.send(fire_once(self.held, self.level, self.threshold, self.armed, floor).ravel())


class FirstSpike(AbstractProcess):
    """In each window, fire when ``awaited`` spikes have come from a row of ``pools``."""

    def __init__(
        self,
        *,
        size: int,
        start: int,
        window: int,
        period: int,
        pools: csr_matrix | None = None,
        awaited: np.ndarray | int = 1,
        name: str | None = None,
    ) -> None:
        pools = identity(size, np.int32, "csr") if pools is None else pools
        super().__init__(start=start, window=window, period=period, pools=pools, name=name)
        self.a_in, self.s_out = InPort(pools.shape[1:]), OutPort((size,))
        self.awaited, self.come = Var((size,), awaited), Var((size,), 0)


@implements(proc=FirstSpike, protocol=LoihiProtocol)
@requires(CPU)
@tag("fixed_pt")
class FirstSpikeModel(WindowedModel):
    a_in = IN_PORT
    s_out = OUT_PORT
    awaited = come = REGISTERS

    def run_spk(self) -> None:
        come = self.come + self.proc_params["pools"] @ self.a_in.recv()
        self.s_out.send((self.come < self.awaited) & (come >= self.awaited))
        self.come[:] = 0 if self.window_ends else come


class Relay(AbstractProcess):
    """Send ``weights`` times the input, ``delay`` steps later: a skip, a pool or a wait."""

    def __init__(self, *, weights: csr_matrix, delay: int, name: str | None = None) -> None:
        super().__init__(weights=weights, delay=delay, name=name)
        self.a_in, self.a_out = InPort(weights.shape[1:]), OutPort(weights.shape[:1])


@implements(proc=Relay, protocol=LoihiProtocol)
@requires(CPU)
@tag("fixed_pt")
class RelayModel(PyLoihiProcessModel):
    a_in = IN_PORT
    a_out = OUT_PORT

    def __init__(self, proc_params: Any) -> None:
        super().__init__(proc_params)
        self.weights = proc_params["weights"]
        self.waiting = deque([np.zeros(self.weights.shape[0], np.int32)] * proc_params["delay"])

    def run_spk(self) -> None:
        self.waiting.append(self.weights @ self.a_in.recv())
        self.a_out.send(self.waiting.popleft())
