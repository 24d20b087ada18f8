"""The report of how a network lies within Loihi's ranges, and how much of a chip it takes."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

from lapis_snn.common.text import printable
from lapis_snn.graph.cost import signed_bits
from lapis_snn.loihi.limits import CORES_ON_A_CHIP, INPUT_BITS, SOURCES, STATE_BITS
from lapis_snn.measure.table import aligned


class Peaks(NamedTuple):
    """The largest sizes that a layer's synaptic input and state reached on some data.

    For stock one-spike neurons also how many fired out of turn, and how many for a zero.
    """

    input: float | None = None
    state: float | None = None
    misfires: int = 0
    zeros: int = 0

    @staticmethod
    def largest(parts: "Iterable[Peaks]") -> "Peaks":
        """One layer's peaks over several batches."""
        *sizes, misfires, zeros = zip(*parts, strict=True)
        largest_input, state = (None if None in x else max(x) for x in sizes)
        return Peaks(largest_input, state, sum(misfires), sum(zeros))


@dataclass(frozen=True)
class LayerFit:
    """One layer's demands on the chip.

    Attributes:
        stock: Whether Loihi has it built in. Otherwise it would need custom microcode.
        synapses: Those whose weight is not zero.
        fan_in: The most synapses on one neuron.
        weights: The smallest and the largest.
        thresholds: The smallest and the largest.
        input_bits: Enough for one step's synaptic input, whatever spikes come.
        state_bits: Enough for the state, whatever spikes come; None if nothing bounds it.
        delay: The longest, in steps.
        problems: What forbids the export, each with its way out.
        notes: What does not forbid it, but should be known.
        stored_weights: Those that are not zero; fewer than the synapses where they are shared.
        cores: An estimate for its neurons, with the synapses that reach them.
        seen_input_bits: Enough for the synaptic input on the data that was given, if any.
        seen_state_bits: Likewise for the state.
        misfires: How often on that data a stock one-spike neuron's sum passed its range.
    """

    name: str
    kind: str
    stock: bool
    neurons: int = 0
    synapses: int = 0
    fan_in: int = 0
    weights: tuple[int, int] | None = None
    thresholds: tuple[int, int] | None = None
    input_bits: int | None = None
    state_bits: int | None = None
    delay: int = 0
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    stored_weights: int = 0
    cores: int = 0
    seen_input_bits: int | None = None
    seen_state_bits: int | None = None
    misfires: int = 0


@dataclass(frozen=True)
class FitReport:
    """How a network fits Loihi. It prints as a table.

    Attributes:
        layers: In running order.
        verified_samples: On how many samples Lava's simulator was found to equal the model.
        latency_steps: From the first input to the first output, in Lava.
        steps_per_sample: How often a new sample can enter. None for slayer blocks, which take
            as many steps as a sample has.
        seen_samples: On how many samples the widths were observed.
        clock_synapses: Of a one-spike network on stock neurons, those that its clock feeds.
        spikes: Of such a network in one sample, with its inputs' and without its clock's.
        zero_spikes: How many of them stood for 0 in the samples seen. The SNN saves those.
    """

    layers: list[LayerFit]
    verified_samples: int = 0
    latency_steps: int = 0
    steps_per_sample: int | None = None
    seen_samples: int = 0
    clock_synapses: int = 0
    spikes: int | None = None
    zero_spikes: float | None = None

    @property
    def neurons(self) -> int:
        """In all layers."""
        return sum(layer.neurons for layer in self.layers)

    @property
    def synapses(self) -> int:
        """In all layers, without those whose weight is zero."""
        return sum(layer.synapses for layer in self.layers)

    @property
    def stored_weights(self) -> int:
        """In all layers, with each shared weight counted once."""
        return sum(layer.stored_weights for layer in self.layers)

    @property
    def cores(self) -> int:
        """An estimate from Loihi 2's memory and neurons a core, without routing tables."""
        return sum(layer.cores for layer in self.layers)

    @property
    def chips(self) -> int:
        """Enough for the cores."""
        return math.ceil(self.cores / CORES_ON_A_CHIP)

    @property
    def overflows(self) -> list[str]:
        """Where the data passed the chip's widths, so that a chip would give other results."""
        return [
            f"{layer.name}: on this data {text}"
            for layer in self.layers
            for text in too_wide(layer.seen_input_bits, layer.seen_state_bits)
            + [f"{layer.misfires:,} sums pass the range of its threshold"] * bool(layer.misfires)
        ]

    @property
    def problems(self) -> list[str]:
        """All that forbids the export, each led by its layer's name."""
        return [f"{layer.name}: {text}" for layer in self.layers for text in layer.problems]

    @property
    def fits(self) -> bool:
        """Whether the network can be exported."""
        return not self.problems

    def with_peaks(self, peaks: list[Peaks], samples: int) -> "FitReport":
        """The same report, with what each layer reached on ``samples`` samples."""
        layers = []
        for layer, peak in zip(self.layers, peaks, strict=True):
            inputs, state = (None if size is None else signed_bits(size) for size in peak[:2])
            seen = replace(layer, seen_input_bits=inputs, seen_state_bits=state)
            layers.append(replace(seen, misfires=peak.misfires))
        zeros = sum(peak.zeros for peak in peaks) / samples if self.spikes else None
        return replace(self, layers=layers, seen_samples=samples, zero_spikes=zeros)

    def to_dict(self) -> dict[str, Any]:
        """The report in plain types, for JSON."""
        names = ("fits", "neurons", "synapses", "stored_weights", "cores", "chips", "overflows")
        return {name: getattr(self, name) for name in names} | asdict(self) | {"limits": SOURCES}

    def __str__(self) -> str:
        lines = aligned(_HEADER, [*map(_row, self.layers)], left=3).split("\n")
        lines += self._totals()
        lines += [f"note: {layer.name}: {text}" for layer in self.layers for text in layer.notes]
        lines += [f"overflow: {overflow}" for overflow in self.overflows]
        lines += [f"does not fit: {problem}" for problem in self.problems]
        if self.verified_samples:
            lines.append(f"Lava's simulator equals the model on {self.verified_samples:,} samples")
        return "\n".join(map(printable, lines))

    def _totals(self) -> list[str]:
        pace = f", and a sample every {self.steps_per_sample}" if self.steps_per_sample else ""
        lines = [
            f"{self.neurons:,} neurons, and {self.synapses:,} synapses from "
            f"{self.stored_weights:,} weights",
            f"Loihi 2 cores: about {self.cores:,}, without routing tables; chips: {self.chips:,}",
            f"latency {self.latency_steps:,} steps{pace}",
        ]
        if self.spikes:
            zeros = (
                "zeros too" if self.zero_spikes is None else f"{self.zero_spikes:,.0f} for zeros"
            )
            lines.append(
                f"{self.clock_synapses:,} synapses are the clock's; "
                f"{self.spikes:,} spikes a sample, {zeros}"
            )
        if self.seen_samples:
            lines.append(f"widths in brackets were seen on {self.seen_samples:,} samples")
        for source in dict.fromkeys(SOURCES.values()):
            limits = [limit for limit in SOURCES if SOURCES[limit] == source]
            lines.append(f"from {source}: {', '.join(limits)}")
        return lines


def refuse(problems: list[str], verb: str = "export") -> None:
    """Raise if there is any problem."""
    if problems:
        raise ValueError(f"cannot {verb} " + "\n  nor ".join(problems))


def overflow_notes(input_bits: int | None, state_bits: int | None) -> list[str]:
    """Worst cases need every synapse of one sign to spike, so they are told and not refused."""
    return [f"at worst {text}" for text in too_wide(input_bits, state_bits)]


def too_wide(input_bits: int | None, state_bits: int | None) -> list[str]:
    return [
        f"its {what} takes {bits} bits, and the chip has {limit}"
        for what, bits, limit in (
            ("synaptic input", input_bits, INPUT_BITS),
            ("state", state_bits, STATE_BITS),
        )
        if bits is not None and bits > limit
    ]


_HEADER = (
    *("layer", "kind", "on Loihi", "neurons", "synapses", "fan-in", "weights", "thresholds"),
    *("input bits", "state bits", "delay", "cores"),
)


def _row(layer: LayerFit) -> tuple[str, ...]:
    def cell(value: int | tuple[int, int] | None) -> str:
        if isinstance(value, tuple):
            return "..".join(map(str, dict.fromkeys(value)))
        return f"{value:,}" if value else "-"

    def bits(worst: int | None, seen: int | None) -> str:
        return cell(worst) + (f" ({seen})" if seen else "")

    return (
        layer.name,
        layer.kind,
        "stock" if layer.stock else "microcode",
        *map(cell, (layer.neurons, layer.synapses, layer.fan_in, layer.weights, layer.thresholds)),
        bits(layer.input_bits, layer.seen_input_bits),
        bits(layer.state_bits, layer.seen_state_bits),
        *map(cell, (layer.delay, layer.cores)),
    )
