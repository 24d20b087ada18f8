"""A DVS example, against the same network with the host's own neurons and attention.

    python -m benchmarks.studies.host_examples gesture stand-ins --frames 8 --size 32 --epochs 10

The words after the example's name are its own. snntorch has no attention, so it gets Spikformer's.
"""

import argparse

import snntorch
import torch
from spikingjelly.activation_based import layer, neuron
from torch import Tensor, nn

from benchmarks.harness import print_table
from examples import cifar10_dvs_snntorch, dvs_gesture_spikingjelly
from lapis_snn.neurons.snntorch import LapisAttention, Unrolled, firing_report

CHANNELS, HEADS = 64, 2


class OnPictures(layer.SpikingSelfAttention):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.flatten(3)).reshape(x.shape)


class DotProduct(nn.Module):
    """Spikformer's product of spikes ``[T, B, N, C]``, in the place of a `SpikeTimeAttention`."""

    causal, window = False, None

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: None) -> Tensor:
        q, k, v = (x.unflatten(3, (HEADS, -1)).transpose(2, 3) for x in (q, k, v))
        return (q @ k.mT @ v / 8).transpose(2, 3).flatten(3)


def use_the_hosts_layers(net: nn.Module) -> None:
    in_snntorch = isinstance(net.attention, LapisAttention)
    if in_snntorch:
        net.attention = LapisAttention(CHANNELS, HEADS, snntorch.Leaky, layout="TBCHW")
        net.attention.lapis = DotProduct()
    else:
        net.attention = OnPictures(CHANNELS, HEADS)
    net.sustain = nn.Identity()
    for stage in net.stem:
        stage[1] = nn.Identity()
        stage[-1] = (
            Unrolled(snntorch.Leaky(beta=0.5))
            if in_snntorch
            else neuron.LIFNode(detach_reset=True, step_mode="m")
        )


EXAMPLES = {
    "gesture": (dvs_gesture_spikingjelly, dvs_gesture_spikingjelly.GestureNet),
    "cifar10": (cifar10_dvs_snntorch, cifar10_dvs_snntorch.CifarNet),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("example", choices=EXAMPLES)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    own, words = parser.parse_known_args()
    example, make = EXAMPLES[own.example]
    args = example.parse_arguments(words)
    training, test = example.load(args)
    rows = []
    for seed in own.seeds:
        for layers in "first-spike", "the host's":
            torch.manual_seed(seed)
            net = make(args.window)
            if layers == "the host's":
                use_the_hosts_layers(net)
            example.train(net.to(args.device), training, args)
            accuracy = example.score(net, test, args)
            spikes = sum(x.spikes for x in firing_report(net, test).layers.values())
            rows.append([layers, seed, 100 * accuracy, round(spikes)])
    print_table(own.example, ["layers", "seed", "right, %", "spikes a recording"], rows)


if __name__ == "__main__":
    main()
