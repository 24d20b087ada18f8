"""A one-spike network's file in Lava's simulator. Importing this imports Lava."""

from collections.abc import Mapping
from typing import Any

import torch
from lava.proc.conv.process import Conv
from lava.proc.io import sink
from lava.proc.sparse.process import Sparse
from scipy.sparse import csr_matrix
from torch import Tensor

from lapis_snn.common.batches import count_samples, refuse_nan, split_samples
from lapis_snn.converters.export.lava.circuit import Circuit
from lapis_snn.converters.export.lava.processes.attention import Affinities, AttendingNeurons
from lapis_snn.converters.export.lava.processes.neurons import CodeNeurons, FirstSpike, Relay
from lapis_snn.converters.export.lava.processes.quick_conv import QuickConvModel
from lapis_snn.converters.export.lava.runtime import (
    INPUTS_IN_A_RUN,
    LavaNetwork,
    feed_of,
    record,
    run,
)
from lapis_snn.functional import encode_ttfs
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


_PROCESSES: dict[str, Any] = {"Conv": _FlatConv} | {
    kind.__name__: kind
    for kind in (Affinities, AttendingNeurons, CodeNeurons, FirstSpike, Relay, Sparse)
}


class CircuitNetwork(LavaNetwork):
    """A one-spike network. It is called as the SNN is, with several inputs or outputs too.

    Attributes:
        period: A new sample enters after this many steps.
        latency: The step, from 0, in which the first sample's integer logits are sent.
        latencies: The same for each of several outputs, packed as they are.
    """

    def __init__(self, circuit: Circuit) -> None:
        self._circuit, self._signature = circuit, circuit.signature
        self._encoders = [Encode(**settings) for settings in circuit.encoders]
        self._kinds = [_PROCESSES[stage.kind] for stage in circuit.stages]
        self.period, self.latency = circuit.period, circuit.latency
        latencies: dict[str, Any] = {output.name: output.latency for output in circuit.outputs}
        self.latencies = self._signature.result(latencies)

    def __call__(self, x: Any = None, *others: Tensor, **named: Tensor) -> Any:
        batches = self._signature.by_layer(self._signature.gather(x, others, named))
        for encoder in self._encoders:
            check_batch(batches[encoder.name], encoder.shape)
        refuse_nan(batches)
        per_sample = sum(encoder.neurons for encoder in self._encoders) * self.period
        pieces = split_samples(batches, max(1, INPUTS_IN_A_RUN // per_sample))
        runs = [self._integers(piece) for piece in pieces if count_samples(piece)]
        results = {}
        for at, (name, _, _, unit) in enumerate(self._circuit.outputs):
            integers = torch.cat([torch.zeros(0, unit.size), *(each[at] for each in runs)])
            results[name] = (integers.reshape(-1, *unit.shape) * torch.from_numpy(unit)).float()
        return self._signature.result(results)

    def connect(self, spikes: Any) -> Any:
        """With several inputs, pass a dict of ports; several outputs' come packed as they are."""
        return self._signature.result(self._build(self._signature.by_layer(spikes)))

    def _build(self, sources: Mapping[str, Any]) -> dict[str, Any]:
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
        return {output.name: port(*output.outlet) for output in self._circuit.outputs}

    def _integers(self, batches: Mapping[str, Tensor]) -> list[Tensor]:
        samples, feeds = count_samples(batches), {}
        steps = self.latency + (samples - 1) * self.period + 1
        for encoder in self._encoders:
            codes = encoder.on_codes(batches[encoder.name].detach().cpu()).reshape(samples, -1)
            spikes = encode_ttfs(codes, encoder.window).permute(2, 1, 0)
            spaced = torch.nn.functional.pad(spikes, (0, self.period - encoder.window))
            feeds[encoder.name] = feed_of(spaced.flatten(1), steps)
        ports = self._build({name: feed.s_out for name, feed in feeds.items()})
        recorders = [record(port, steps) for port in ports.values()]
        # Lava runs only what is connected, and branches need not meet, so all feed one idle sink.
        if len(feeds) > 1:
            idle = sink.RingBuffer(shape=(1,), buffer=1)
            for feed in feeds.values():
                tap = Relay(weights=csr_matrix((1, *feed.s_out.shape), dtype=int), delay=0)
                feed.s_out.connect(tap.a_in)
                tap.a_out.connect(idle.a_in)
        messages = run(next(iter(feeds.values())), recorders, steps, {Conv: QuickConvModel})
        return [
            each[:, output.latency :: self.period].T[:samples]
            for each, output in zip(messages, self._circuit.outputs, strict=True)
        ]
