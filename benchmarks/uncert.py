"""Uncert at keep 0.5: the pruned blocks and the whole model, beside the same model unpruned.

    python -m benchmarks.uncert

Scoring, selection and putting the tokens back are timed with the blocks. The weights are random,
which matters only to the event-driven SNN, through how many of its neurons fire.
"""

import copy
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from spikingjelly.activation_based import functional
from spikingjelly.activation_based.model.spikformer import Spikformer, spikformer_cifar10
from torch import Tensor, nn

from benchmarks.harness import print_table
from benchmarks.studies import spikformer
from lapis_snn import apply_uncert
from lapis_snn.converters import freeze, to_snn, verify
from lapis_snn.graph.network import FrozenNetwork
from lapis_snn.models import lapis_vit
from lapis_snn.nn.network import Network

KEEP = 0.5
ROUNDS = 7

Clock = Callable[[], float]


def time_hooked(model: nn.Module, blocks: tuple[str, ...], x: Tensor, clock: Clock) -> float:
    """One pass of a host's model; the seconds spent in ``blocks``, with their hooks."""
    marks: list[float] = []
    hooks = []
    for block in map(model.get_submodule, blocks):
        hooks.append(
            block.register_forward_pre_hook(lambda *_: marks.append(-clock()), prepend=True)
        )
        hooks.append(block.register_forward_hook(lambda *_: marks.append(clock())))
    if isinstance(model, Spikformer):
        functional.reset_net(model)
    model(x)
    for hook in hooks:
        hook.remove()
    return sum(marks)


def time_listed(network: Network[Any], blocks: tuple[str, ...], x: Tensor, clock: Clock) -> float:
    """One pass of one of our networks; the seconds spent in the layers of ``blocks``."""
    paths, spent, start = tuple(f"{name}." for name in blocks), 0.0, clock()
    for piece in network.pieces(x) if isinstance(network, FrozenNetwork) else [x]:
        for layer, _ in network.trace(piece):
            spent += (clock() - start) * layer.name.startswith(paths)
            start = clock()
    return spent


def compare(name: str, model: nn.Module, x: Tensor, clock: Clock) -> list[object]:
    pruned = copy.deepcopy(model)
    blocks = apply_uncert(pruned, KEEP).blocks
    run = time_listed if isinstance(model, Network) else time_hooked
    rounds = []
    for _ in range(1 + ROUNDS):
        times = []
        for contender in (model, pruned):
            start = clock()
            times += [run(contender, blocks, x, clock), clock() - start]
        rounds.append(times)
    before, whole_before, after, whole_after = map(statistics.median, zip(*rounds[1:], strict=True))
    return [name, len(x), 1000 * before, 1000 * after, before / after, whole_before / whole_after]


def settled(model: nn.Module, x: Tensor) -> nn.Module:
    """With the batch statistics of ``x``, so that the neurons of an untrained model fire."""
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            layer.momentum = 1.0
    model.train()(x)
    if isinstance(model, Spikformer):
        functional.reset_net(model)
    return model.eval()


@torch.no_grad()
def main(clock: Clock = time.perf_counter) -> None:
    torch.manual_seed(0)
    images = torch.rand(256, 3, 32, 32)
    models = {
        "Spikformer, 2 blocks of 32": (spikformer.build("own"), 64),
        "the same with Lapis": (spikformer.build("lapis"), 64),
        "Spikformer, 4 blocks of 384": (spikformer_cifar10(), 2),
    }
    rows = [
        compare(name, settled(model, images[:batch]), images[:batch], clock)
        for name, (model, batch) in models.items()
    ]
    for size, qnn_batches, batch in (("tiny", (64, 256), 128), ("small", (64, 256), 64)):
        x = images[:batch]
        qnn = settled(lapis_vit(size, image_size=32, channels=3, classes=10), x)
        rows += [compare(f"Lapis {size}, QNN", qnn, images[:n], clock) for n in qnn_batches]
        integer_net = freeze(qnn)
        rows.append(compare(f"Lapis {size}, integer network", integer_net, x, clock))
        rows.append(compare(f"Lapis {size}, SNN", to_snn(integer_net), x, clock))
        apply_uncert(integer_net, KEEP)
        if not (found := verify(integer_net, to_snn(integer_net), [x])):
            raise AssertionError(f"the pruned SNN differs from its integer network: {found}")
    header = ["model", "batch", "blocks, ms", "pruned, ms", "blocks' speed", "whole model's speed"]
    print_table(f"Uncert at keep {KEEP} in the default blocks, scoring included", header, rows)


if __name__ == "__main__":
    main()
