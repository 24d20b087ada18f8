"""Four calls on three newer repositories, and our energy figure beside their papers' formulas.

    python -m benchmarks.studies.newer_repositories CLONES PHOTOS

CLONES holds a clone of each repository, whose model files this script imports and runs. They need
timm and spikingjelly 0.0.0.0.14. Weights are random, and batch norm takes its statistics from the
photographs, so the figures compare two ways to count, and are not the papers' own.
"""

import argparse
import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from lapis_snn import apply_uncert, energy
from lapis_snn.datasets import read_image
from lapis_snn.hosts.neurons import reset_neurons

V2 = "Spike-Driven-Transformer-V2/classification"
V3 = "Spike-Driven-Transformer-V3/SDT_V3/Classification/Model_Base"
RESFORMER = "SpikingResformer"
SHARED = {"in_channels": 3, "num_classes": 10, "depths": 8}


def imported(folder: Path, module: str) -> Any:
    """A repository's module, without the packages that it imports and does not use."""
    # All three call their package "models".
    if (earlier := sys.modules.get("models")) and folder not in Path(str(earlier.__file__)).parents:
        del sys.modules["models"]
    unused = "torchinfo", "einops.layers.torch", "torch.utils.tensorboard.writer"
    sys.modules.update(dict.fromkeys(unused, mock.Mock()))
    with mock.patch.object(sys, "path", [str(folder), *sys.path]):
        return importlib.import_module(module)


def build(clones: Path, folder: str, images: Tensor) -> nn.Module:
    torch.manual_seed(0)
    with (
        mock.patch("spikingjelly.clock_driven.neuron.check_backend"),
        mock.patch("spikingjelly.activation_based.base.check_backend_library"),
    ):
        if folder == V2:
            make = imported(clones / V2, "models").Spiking_vit_MetaFormer
            model = make(embed_dim=[32, 64, 128, 160], num_heads=8, mlp_ratios=4, **SHARED)
        elif folder == V3:
            model = imported(clones / V3, "models").Efficient_Spiking_Transformer_s()
        else:
            model = imported(clones / RESFORMER, "models.spikingresformer").spikingresformer_ti()
    for module in model.modules():
        if hasattr(module, "backend"):
            module.backend = "torch"
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.momentum = 1.0
    model(images)
    reset_neurons(model)
    return model.eval()


def by_firing_rates(model: nn.Module, images: Tensor) -> float:
    """E-SpikeFormer's picojoules: 0.9 x steps x firing rate x MACs, and 4.6 x the first MACs."""
    terms: list[float] = []
    rates: dict[nn.Module, float] = {}

    def synapses(layer: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        # Activations are spikes / 4, but for the head's.
        price = 0.9 * inputs[0].mean().item() * (1 if layer is model.head else 4)
        terms.append((price if terms else 4.6) * output[0].numel() * layer.weight[0].numel())

    def attention(layer: Any, inputs: tuple[Tensor], _: Tensor) -> None:
        macs = inputs[0][0].numel() * inputs[0][0, 0].numel()
        rate = rates[layer.k_spike] + layer.lamda_ratio * rates[layer.v_spike]
        terms.append(0.9 * 4 * rate * macs)

    hooks = []
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d):
            hooks.append(module.register_forward_hook(synapses))
        elif hasattr(module, "q_spike"):
            hooks.append(module.register_forward_hook(attention))
        elif hasattr(module, "spike_function"):
            note = lambda x, _, y: rates.update({x: y.mean().item()})  # noqa: E731
            hooks.append(module.register_forward_hook(note))
    model(images)
    for hook in hooks:
        hook.remove()
    return sum(terms)


def by_its_monitor(clones: Path, model: nn.Module, images: Tensor) -> float:
    """SpikingResformer's SOPs, as its own script counts them."""
    monitor = imported(clones / RESFORMER, "utils.utils").SOPMonitor(model)
    model(images)
    monitor.remove_hooks()
    return torch.cat(monitor.records).sum().item() / len(images)


def outcome(call: Callable[[nn.Module], object], model: nn.Module, images: Tensor) -> str:
    try:
        call(model)
    except ValueError as error:
        return f"refused: {error}"
    reset_neurons(model)
    return "works" if model(images).isfinite().all() else "GIVES NaN"


@torch.no_grad()
def main() -> None:
    from lapis_snn.neurons.spikingjelly import replace_attention, replace_neurons

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("clones", type=Path)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--models", nargs="+", default=[V2, V3, RESFORMER])
    args = parser.parse_args()
    paths = sorted(args.photos.glob("*/*"))[:2]
    images = torch.stack([read_image(path, (3, 224, 224)) for path in paths]) * 4 - 2
    for folder in args.models:
        model = build(args.clones, folder, images)
        papers = energy.estimate(model, [images]).papers
        print(f"{folder}\n  estimate: {papers}, {papers.millijoules:.4f} mJ", flush=True)
        if folder == V3:
            print(f"  its formula: {by_firing_rates(model, images) / 1e9:.4f} mJ")
        elif folder == RESFORMER:
            print(f"  its monitor: {by_its_monitor(args.clones, model, images):,.0f} SOPs")
        for call in apply_uncert, replace_attention, replace_neurons:
            print(f"  {call.__name__}: {outcome(call, model, images)}", flush=True)


if __name__ == "__main__":
    main()
