"""How slayer blocks fit the chip, and all that netx would load wrongly."""

import math

import torch
from torch import Tensor

from lapis_snn.graph.cost import signed_bits
from lapis_snn.loihi.convolution import LARGEST_SETTING
from lapis_snn.loihi.cuba import STATE_SCALE, CubaLayer
from lapis_snn.loihi.fit import FitReport, LayerFit, overflow_notes
from lapis_snn.loihi.limits import FULL_DECAY, LARGEST_THRESHOLD, WEIGHTS, cores_for, weight_bytes

# The current and the voltage.
_REGISTERS = 2
_NOTES = {
    "input": "netx leaves its inp unconnected; load_lava sends its currents to neuron.a_in",
    "recurrent": "lava-dl 0.6.0 loads it, but can simulate it only through load_lava",
}


def fit_of_chain(layers: list[CubaLayer]) -> FitReport:
    """The report of connected layers. Each layer of synapses answers one step late."""
    fits = [fit_of(layer) for layer in layers if layer.has_neurons]
    return FitReport(fits, latency_steps=sum(layer.kind != "input" for layer in layers))


def fit_of(layer: CubaLayer) -> LayerFit:
    settings, neurons = layer.settings, math.prod(layer.shape)
    parts = [x.flatten(1) for x in (layer.weight, layer.feedback) if x is not None]
    weight = torch.cat(parts, 1)
    heaviest = torch.maximum(weight.clamp(min=0).sum(1), -weight.clamp(max=0).sum(1))
    stored = int(weight.count_nonzero())
    fan_ins = layer.convolution.fan_ins if layer.convolution else weight.count_nonzero(1)
    if layer.kind == "input":
        heaviest = layer.input_currents(torch.tensor([-math.inf, math.inf])).abs()
        stored, fan_ins = 0, torch.zeros(1)
    # A steady input x settles at x / decay in the current, and again in the voltage.
    decays = layer.current_decay * layer.voltage_decay
    gains = STATE_SCALE * FULL_DECAY**2 / decays
    settled = (gains * (heaviest if len(heaviest) == len(gains) else heaviest.max())).max().item()
    input_bits = signed_bits(heaviest.max().item())
    state_bits = signed_bits(settled) if decays.all() else None
    notes = overflow_notes(input_bits, state_bits)
    if state_bits is None:
        notes.append("a decay is 0, so its state can outgrow any register on a long input")
    if layer.clipped:
        notes.append(f"{layer.clipped:,} weights are cut to the chip's range, as in training")
    problems = [text for part in parts for text in _weight_problems(part, _is_dense(layer))]
    return LayerFit(
        layer.name,
        ("CUBA LIF" if settings.spiking else "CUBA readout")
        + ("" if layer.kind == "dense" else f", {layer.kind}"),
        stock=True,
        neurons=neurons,
        synapses=int(fan_ins.sum()),
        fan_in=int(fan_ins.max()),
        weights=(round(weight.min().item()), round(weight.max().item())),
        thresholds=(settings.threshold, settings.threshold) if settings.spiking else None,
        input_bits=input_bits,
        state_bits=state_bits,
        delay=layer.longest_delay,
        problems=problems[:1] + _neuron_problems(layer) + _netx_problems(layer),
        notes=notes + ([_NOTES[layer.kind]] if layer.kind in _NOTES else []),
        stored_weights=stored,
        cores=cores_for(neurons, _REGISTERS, weight_bytes(weight.numel(), stored), len(weight)),
    )


def _is_dense(layer: CubaLayer) -> bool:
    return layer.kind in ("dense", "recurrent", "average")


def _netx_problems(layer: CubaLayer) -> list[str]:
    problems = []
    if layer.longest_delay and layer.kind != "dense":
        fault = "also delay its feedback" if layer.kind == "recurrent" else "leave its delays out"
        problems.append(f"netx would {fault}; train it with delay=False")
    if len(layer.current_decay) > 1 and layer.shape != layer.current_decay.shape:
        problems.append(
            "slayer applies its decays along another axis on the CPU than on a GPU; "
            "train it with shared_param=True"
        )
    if layer.convolution and not layer.convolution.fits_lava:
        problems.append(f"Lava's kernels, strides and padding end at {LARGEST_SETTING}; use less")
    return problems


def _weight_problems(weight: Tensor, dense: bool) -> list[str]:
    lowest, highest = WEIGHTS
    low, high = weight.min().item(), weight.max().item()
    if low < lowest or high > highest:
        return [
            f"its weights span {low:.0f}..{high:.0f}, and the chip holds {lowest}..{highest}; "
            "train with the default rounding, which keeps them in range, or with a lower scale"
        ]
    if (weight % 2).any():
        return [
            "it runs on unrounded weights, so the chip would give other spikes; set "
            "block.scan = False (or keep the default pre_hook_fx), and check or fine-tune it"
        ]
    if not weight.any():
        return ["all its weights round to zero; raise weight_scale, or train it further"]
    if dense and high <= 0 and int(-low).bit_count() == 1:
        return [
            f"none of its weights is positive, and netx would then load {low:.0f} as another "
            "value; train it further"
        ]
    return []


def _neuron_problems(layer: CubaLayer) -> list[str]:
    settings, problems = layer.settings, []
    if settings.spiking and not 0 <= settings.threshold <= LARGEST_THRESHOLD:
        problems.append(
            f"its threshold is {settings.threshold:,} in the chip's units, which hold "
            f"0..{LARGEST_THRESHOLD:,}; keep it from 0 to {LARGEST_THRESHOLD // settings.scale}"
        )
    if settings.scale.bit_count() != 1 and layer.kind != "average":
        problems.append(
            f"slayer rounds unlike the chip at a scale of {settings.scale}; use a power of two"
        )
    if settings.graded:
        problems.append("netx would make its graded spikes binary; set graded_spike=False")
    return problems
