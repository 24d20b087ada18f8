"""Adding processes to a circuit: when each one runs, and what it asks of the chip."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.sparse import csr_matrix

from lapis_snn.converters.export.lava.circuit import Circuit, Outlet, Stage
from lapis_snn.converters.export.lava.flows import Charge, Flow, Kernel, Tap
from lapis_snn.converters.export.lines import dead_zones, wiring_of
from lapis_snn.converters.export.matrices import is_identity
from lapis_snn.graph import Node
from lapis_snn.graph.cost import signed_bits
from lapis_snn.loihi.fit import LayerFit, overflow_notes
from lapis_snn.loihi.limits import LONGEST_DELAY, STATE_BITS, cores_for, weight_bytes

_SIMULATED_BITS = 32
_GRADED_BITS = 16
# Current, voltage, held membrane, level and bias.
REGISTERS = 5
_WAY_OUT = "use a shorter window, or look for a weight, bias or step far out of scale with the rest"


class Builder:
    """A growing circuit, and a `LayerFit` for each of its stages.

    Attributes:
        kernels: The shared weights of each ``Conv`` stage, by its index.
    """

    def __init__(self, circuit: Circuit) -> None:
        self.circuit = circuit
        self.fits: list[LayerFit] = []
        self.kernels: dict[int, Kernel] = {}

    def add(self, fit: LayerFit, sources: dict[str, list[Outlet]], **parameters: Any) -> int:
        if "window" in parameters:
            parameters["period"] = self.circuit.period
        self.circuit.stages.append(Stage(fit.name, fit.kind, sources, parameters))
        self.fits.append(fit)
        return len(self.fits) - 1

    def report(self) -> list[LayerFit]:
        """The fits, each with its verdict on the widths of its registers."""
        judged = []
        for fit, stage in zip(self.fits, self.circuit.stages, strict=True):
            problems = list(fit.problems)
            for key in ("threshold", "bias", "gain"):
                largest = np.abs(stage.parameters.get(key, 0)).max()
                if signed_bits(largest) > STATE_BITS:
                    problems.append(
                        f"its {key} reaches {largest:,}, past the chip's {STATE_BITS} bits; "
                        + _WAY_OUT
                    )
            widest = max(fit.state_bits or 0, fit.input_bits or 0)
            if widest > _SIMULATED_BITS and not problems:
                problems.append(
                    f"its sums can take {widest} bits, and the process has {_SIMULATED_BITS}; "
                    + _WAY_OUT
                )
            notes = fit.notes + overflow_notes(fit.input_bits, fit.state_bits)
            judged.append(replace(fit, problems=problems, notes=notes))
        return judged

    def spikes(self, stage: int, start: int, node: Node) -> Flow:
        """The node's codes less the silent one, from the stage that sends its lines."""
        lines = np.full(node.coding.lines * node.neurons, node.window)
        return Flow.of(Outlet(stage, "s_out"), start, lines).moved(wiring_of(node))

    def synapses(self, charge: Charge) -> Outlet:
        """Stock synapses, which answer one step late."""
        peak = charge.tap.reach.max() / charge.window if charge.graded else 1
        if charge.kernel:
            convolution = charge.kernel.convolution
            weights, fan_ins = convolution.weight.numpy(), convolution.fan_ins.numpy()
            stored, parameters = np.count_nonzero(weights), charge.kernel.parameters()
            self.kernels[len(self.fits)] = charge.kernel
        else:
            weights = charge.tap.matrix
            fan_ins, stored = weights.getnnz(1), weights.nnz
            # Loihi's signed weights are even, so they are stored doubled, with an exponent of -1.
            parameters = {"weights": 2 * weights, "weight_exp": -1}
        fit = LayerFit(
            charge.name,
            "Conv" if charge.kernel else "Sparse",
            stock=True,
            synapses=int(fan_ins.sum()),
            fan_in=int(fan_ins.max()),
            weights=(int(weights.min()), int(weights.max())),
            input_bits=signed_bits(charge.heaviest.max() * peak),
            stored_weights=int(stored),
        )
        parameters["num_message_bits"] = _GRADED_BITS if charge.graded else 0
        return Outlet(self.add(fit, {"s_in": [charge.tap.outlet]}, **parameters), "a_out")

    def relay(self, name: str, tap: Tap, start: int, *, spikes: bool) -> Outlet:
        """An outlet that sends the tap's value, beginning at ``start``."""
        delay = start - tap.start
        if delay == 0 and is_identity(tap.matrix):
            return tap.outlet
        reach = (abs(tap.matrix) @ tap.reach.astype(float)).max()
        fit = LayerFit(
            name,
            "Relay",
            stock=False,
            neurons=tap.matrix.shape[0],
            synapses=tap.matrix.nnz,
            fan_in=int(tap.matrix.getnnz(1).max()),
            weights=(int(tap.matrix.data.min(initial=1)), int(tap.matrix.data.max(initial=1))),
            state_bits=signed_bits(reach),
            delay=delay,
            stored_weights=tap.matrix.nnz,
            # Each sample that is under way waits in a register.
            cores=cores_of(tap.matrix, max(1, math.ceil(delay / self.circuit.period))),
        )
        # A membrane comes once a window and waits in a register; spikes need a delay line.
        if spikes and delay > LONGEST_DELAY:
            fit.problems.append(
                f"its spikes must wait {delay} steps for another branch, and the chip's delays "
                f"end at {LONGEST_DELAY}; use a shorter window"
            )
        stage = self.add(fit, {"a_in": [tap.outlet]}, weights=tap.matrix, delay=delay)
        return Outlet(stage, "a_out")

    def gather(self, name: str, flow: Flow, start: int, *, spikes: bool) -> list[Outlet]:
        """Outlets that add up to a flow of taps, beginning at ``start``."""
        return [self.relay(name, tap, start, spikes=spikes) for tap in flow.taps]

    def settle(self, name: str, flow: Flow) -> Flow:
        """Give a membrane code neurons of its own, unless it has them."""
        plain = not flow.charges and len(flow.taps) == 1 and not flow.bias.any()
        return flow if plain and is_identity(flow.taps[0].matrix) else self.neurons(name, flow)

    def neurons(
        self, name: str, flow: Flow, shifts: np.ndarray | int = 0, *, rectify: bool = False
    ) -> Flow:
        """New code neurons, whose membrane is the flow shifted right, with rounding."""
        taps, charges = list(flow.taps), sorted(flow.charges, key=lambda charge: charge.end)
        ready = max([*(charge.end for charge in charges), *(tap.start for tap in taps)], default=0)
        # The neurons have one current, so only a charge that ends last can be their own.
        own = charges.pop() if charges and charges[-1].end == ready else None
        for charge in charges:
            taps += self.settle(charge.name, Flow([], [charge], 0 * flow.bias)).taps
        reach = np.abs(flow.bias) + sum(abs(x.matrix) @ x.reach.astype(float) for x in taps)
        sources = {"m_in": [self.relay(name, tap, ready, spikes=False) for tap in taps]}
        gain, cores = np.zeros_like(flow.bias), cores_for(len(reach), REGISTERS)
        if own:
            gain, sources["a_in"] = own.gain, [self.synapses(own)]
            reach = reach + np.abs(gain).clip(1) * own.heaviest * own.tap.reach.max()
            if own.kernel:
                shared = own.kernel.convolution
                cores = cores_for(len(reach), REGISTERS, shared.bytes, len(shared.weight))
            else:
                cores = cores_of(own.tap.matrix, REGISTERS)
        reach = reach + (1 << shifts >> 1)
        bits = signed_bits(reach.max())
        fit = LayerFit(name, "CodeNeurons", False, len(reach), state_bits=bits, cores=cores)
        parameters = {"gain": gain, "bias": flow.bias, "shifts": shifts, "rectify": rectify}
        stage = self.add(fit, sources, start=ready, window=0, **parameters)
        return Flow.of(Outlet(stage, "m_out"), ready, reach / 2**shifts)

    def fire(self, node: Node, flow: Flow, threshold: np.ndarray, head_start: np.ndarray) -> Flow:
        """Give a membrane's neurons a threshold, or hand it to new ones if they have one."""
        name, (window, signed), lines = node.name, node.coding, node.coding.lines
        held = self.settle(name, flow)
        if "threshold" in self.circuit.stages[held.taps[0].outlet.stage].parameters:
            held = self.neurons(name, held)
        (tap,) = held.taps
        at = tap.outlet.stage
        stage = self.circuit.stages[at]
        stage.name = name
        stage.parameters.update(threshold=threshold, head_start=head_start, window=window)
        stage.parameters.update(signed=signed, dead_zone=dead_zones(node).flatten().numpy())
        held_most = (tap.reach + np.abs(head_start) + signed * (window + 1) * threshold).max()
        largest = max(held_most, threshold.max() * window)
        self.fits[at] = replace(
            self.fits[at],
            name=name,
            neurons=lines * len(threshold),
            cores=max(self.fits[at].cores, cores_for(lines * len(threshold), REGISTERS)),
            thresholds=(int(threshold.min()), int(threshold.max())),
            state_bits=max(signed_bits(largest), self.fits[at].state_bits or 0),
        )
        return self.spikes(at, tap.start, node)


def cores_of(weights: csr_matrix, registers: int) -> int:
    """For neurons that each have a row of ``weights``."""
    memory = weight_bytes(math.prod(weights.shape), weights.nnz)
    return cores_for(weights.shape[0], registers, memory)
