"""A one-spike network's file in Lava's simulator. Importing this imports Lava."""

import math
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lava.proc.conv.process import Conv
from lava.proc.io import sink
from lava.proc.lif.process import LIF, LIFReset
from lava.proc.sparse.process import Sparse
from lava.utils.weightutils import SignMode
from scipy.sparse import csr_matrix
from torch import Tensor

from lapis_snn.common.batches import Inputs, count_samples, refuse_nan, split_samples
from lapis_snn.converters.export.lava.circuit import Circuit, Output
from lapis_snn.converters.export.lava.processes.attention import Affinities, AttendingNeurons
from lapis_snn.converters.export.lava.processes.neurons import CodeNeurons, FirstSpike, Relay
from lapis_snn.converters.export.lava.processes.quick_conv import QuickConvModel
from lapis_snn.converters.export.lava.processes.spike_log import SpikeLog
from lapis_snn.converters.export.lava.runtime import (
    INPUTS_IN_A_RUN,
    LavaNetwork,
    feed_of,
    record,
    run,
)
from lapis_snn.converters.export.lines import times_by_line
from lapis_snn.graph import Encode
from lapis_snn.nn.quantizers import check_batch


class _FlatConv:
    """Lava's ``Conv`` between the flat ports of the other processes."""

    def __init__(self, *, channels_first: bool, input_shape: Any, **parameters: Any) -> None:
        self._shape, self._channels_first = tuple(input_shape.tolist()), channels_first
        self._process = Conv(input_shape=self._shape, **parameters)

    def take(self, port: Any) -> None:
        *sides, channels = self._shape
        if self._channels_first:
            port.reshape((channels, *sides)).transpose((1, 2, 0)).connect(self._process.s_in)
        else:
            port.reshape(self._shape).connect(self._process.s_in)

    @property
    def a_out(self) -> Any:
        port = self._process.a_out
        return (port.transpose((2, 0, 1)) if self._channels_first else port).flatten()


_PROCESSES: dict[str, Any] = {
    "Conv": _FlatConv,
    "LIF": lambda shape, **settings: LIF(shape=tuple(shape.tolist()), **settings),
    "LIFReset": lambda shape, **settings: LIFReset(shape=tuple(shape.tolist()), **settings),
    # Left to guess the mode, Lava would clip -256 where no weight is positive.
    "Sparse": lambda **settings: Sparse(sign_mode=SignMode.MIXED, **settings),
} | {kind.__name__: kind for kind in (Affinities, AttendingNeurons, CodeNeurons, FirstSpike, Relay)}


def _encoder(settings: dict[str, Any]) -> Encode:
    if settings.get("dead_zone") is not None:
        settings = settings | {"dead_zone": torch.tensor(settings["dead_zone"], dtype=torch.uint8)}
    return Encode(**settings)


class CircuitNetwork(LavaNetwork):
    """A one-spike network. It is called as the SNN is, with several inputs or outputs too.

    Attributes:
        period: A new sample enters after this many steps.
        latency: The step, from 0, in which the first sample's integer logits are sent or,
            on stock neurons, are the voltage of the last ones, times 64.
        latencies: The same for each of several outputs, packed as they are.
    """

    def __init__(self, circuit: Circuit) -> None:
        self._circuit, self._signature = circuit, circuit.signature
        self._encoders = list(map(_encoder, circuit.encoders))
        self._kinds = [_PROCESSES[stage.kind] for stage in circuit.stages]
        self.period, self.latency = circuit.period, circuit.latency
        latencies: dict[str, Any] = {output.name: output.latency for output in circuit.outputs}
        self.latencies = self._signature.result(latencies)

    def __call__(self, x: Any = None, *others: Tensor, **named: Tensor) -> Any:
        pieces = self._pieces(self._signature.gather(x, others, named))
        return self._results([self._run(piece) for piece in pieces])

    def connect(self, spikes: Any) -> Any:
        """With several inputs, pass a dict of ports; several outputs' come packed as they are.

        A network of stock neurons returns no port, but the ``Var`` of its last voltage.
        """
        port = self._build(self._signature.by_layer(spikes))
        return self._signature.result({x.name: port(*x.outlet) for x in self._circuit.outputs})

    def watch(self, x: Inputs, stages: list[int]) -> tuple[Any, dict[int, np.ndarray]]:
        """The result, and for each of ``stages`` every spike that it sent meanwhile.

        Those are rows of a step and a neuron, as if all samples had come in one run.
        """
        runs, done = [], 0
        spikes = {stage: [np.zeros((0, 2), np.int64)] for stage in stages}
        for piece in self._pieces(x):
            with tempfile.TemporaryDirectory() as folder:
                logs = {stage: Path(folder, str(stage)) for stage in stages}
                runs.append(self._run(piece, logs))
                for stage, path in logs.items():
                    rows = np.fromfile(path, np.int64).reshape(-1, 2)
                    # The blank samples that follow are left out.
                    end = self._last_step(stage) + (count_samples(piece) - 1) * self.period
                    spikes[stage].append(rows[rows[:, 0] <= end] + (done * self.period, 0))
            done += count_samples(piece)
        return self._results(runs), {key: np.concatenate(x) for key, x in spikes.items()}

    def _last_step(self, stage: int) -> int:
        return int(self._circuit.stages[stage].parameters["reset_offset"]) - 2

    def _pieces(self, x: Inputs) -> Iterator[Any]:
        batches = self._signature.by_layer(x)
        for encoder in self._encoders:
            check_batch(batches[encoder.name], encoder.shape)
        refuse_nan(batches)
        per_sample = sum(x.coding.lines * x.neurons for x in self._encoders) * self.period
        return filter(count_samples, split_samples(batches, max(1, INPUTS_IN_A_RUN // per_sample)))

    def _results(self, runs: list[list[Tensor]]) -> Any:
        results = {}
        for at, (name, _, _, unit) in enumerate(self._circuit.outputs):
            integers = torch.cat([torch.zeros(0, unit.size), *(each[at] for each in runs)])
            results[name] = (integers.reshape(-1, *unit.shape) * torch.from_numpy(unit)).float()
        return self._signature.result(results)

    def _build(self, sources: Mapping[str, Any]) -> Callable[[int, str], Any]:
        """Make the processes, and give a function from an outlet to its port."""
        processes: list[Any] = []

        def port(stage: int, name: str) -> Any:
            if stage < 0:
                return sources[self._encoders[-1 - stage].name]
            return getattr(processes[stage], name)

        for stage, kind in zip(self._circuit.stages, self._kinds, strict=True):
            processes.append(process := kind(name=stage.name, **stage.parameters))
            for name, outlets in stage.sources.items():
                for outlet in outlets:
                    if kind is _FlatConv:
                        process.take(port(*outlet))
                    else:
                        port(*outlet).connect(getattr(process, name))
        return port

    def _run(
        self, batches: Mapping[str, Tensor], logs: Mapping[int, Path] | None = None
    ) -> list[Tensor]:
        """The integers ``[B, values]`` of each output."""
        samples, outputs = count_samples(batches), self._circuit.outputs
        steps = self.latency + (samples - 1) * self.period + 1
        feeds = {x.name: self._feed(x, batches[x.name], steps) for x in self._encoders}
        port = self._build({name: feed.s_out for name, feed in feeds.items()})
        recorders = [self._recorder(x, port(*x.outlet), steps) for x in outputs]
        for stage, path in (logs or {}).items():
            spikes = port(stage, "s_out")
            spikes.connect(SpikeLog(shape=spikes.shape, path=path).s_in)
        # Lava runs only what is connected, and branches need not meet, so all feed one idle sink.
        if len(feeds) > 1:
            idle = sink.RingBuffer(shape=(1,), buffer=1)
            for feed in feeds.values():
                tap = Sparse(weights=csr_matrix((1, *feed.s_out.shape), dtype=int))
                feed.s_out.connect(tap.s_in)
                tap.a_out.connect(idle.a_in)
        messages = run(next(iter(feeds.values())), recorders, steps, {Conv: QuickConvModel})
        # A voltage is read once a period, and a port in every step.
        every = 1 if self._circuit.stock else self.period
        return [
            each[:, x.latency * every // self.period :: every].T[:samples]
            for each, x in zip(messages, outputs, strict=True)
        ]

    def _feed(self, encoder: Encode, batch: Tensor, steps: int) -> Any:
        """The samples' spikes, and blank samples until the last has passed."""
        times = times_by_line(encoder, encoder.on_codes(batch.detach().cpu()))
        blank = math.ceil(steps / self.period) - len(times)
        times = torch.nn.functional.pad(times, (0, 0, 0, blank), value=encoder.window).T[..., None]
        spikes = times == torch.arange(self.period)
        if not self._circuit.stock:
            spikes &= times < encoder.window
        return feed_of(spikes.flatten(1), steps)

    def _recorder(self, output: Output, source: Any, steps: int) -> Any:
        if not self._circuit.stock:
            return record(source, steps)
        reader = sink.Read(
            buffer=steps // self.period + 1, interval=self.period, offset=output.latency
        )
        reader.connect_var(source)
        return reader
