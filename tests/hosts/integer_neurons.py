"""A host's neuron that gives whatever its surrogate function gives, such as whole numbers."""

from tests.hosts.hosts import jelly_neurons


class AnySpikes(jelly_neurons.IFNode):
    # In evaluation mode, spikingjelly 0.0.0.0.14 uses a step function in the surrogate's place.
    training = property(lambda self: True, lambda self, mode: None)

    def __init__(self, surrogate, step_mode="m"):
        super().__init__(v_reset=None, surrogate_function=surrogate, step_mode=step_mode)
