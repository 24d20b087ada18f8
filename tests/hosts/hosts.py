"""One face for both hosts, so that a behaviour is tested once."""

import torch

from tests.support import need

snntorch = need("snntorch")
snntorch_utils = need("snntorch.utils")
functional = need("spikingjelly.activation_based.functional")
jelly_neurons = need("spikingjelly.activation_based.neuron")
for_snntorch = need("lapis_snn.neurons.snntorch")
for_spikingjelly = need("lapis_snn.neurons.spikingjelly")


class Spikingjelly:
    name = "spikingjelly"
    ours = for_spikingjelly
    reset = staticmethod(functional.reset_net)

    @staticmethod
    def neuron(multi_step=True, learn=False, **options):
        return for_spikingjelly.TTFSLIFNode(
            tau=5.0,
            decay_input=False,
            step_mode="m" if multi_step else "s",
            learn_tau=learn,
            learn_threshold=learn,
            **options,
        )

    @staticmethod
    def attention(*args, multi_step=True, **options):
        mode = "m" if multi_step else "s"
        return for_spikingjelly.LapisAttention(*args, step_mode=mode, **options)

    @staticmethod
    def membrane(neuron):
        return neuron.v


class Snntorch:
    name = "snntorch"
    ours = for_snntorch
    attention = for_snntorch.LapisAttention

    reset = staticmethod(snntorch_utils.reset)

    @staticmethod
    def neuron(multi_step=True, learn=False, **options):
        return for_snntorch.TTFSLeaky(
            0.8,
            init_hidden=True,
            multi_step=multi_step,
            learn_beta=learn,
            learn_threshold=learn,
            **options,
        )

    @staticmethod
    def membrane(neuron):
        return neuron.mem


def currents(*shape):
    """Input under which some neurons fire early, some late and some never."""
    return 0.6 * torch.randn(shape) + 0.15


def random_spikes(*shape):
    return (torch.rand(shape) < 0.3).float()


def until_first_spike(spikes):
    return spikes.cumsum(0) - spikes == 0
