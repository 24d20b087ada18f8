"""Making the neurons of an existing model fire once."""

from typing import Any

from lapis_snn.neurons.choosing import Model, Names, choose_neurons
from lapis_snn.neurons.snntorch.neuron import TTFSLeaky
from lapis_snn.neurons.windows import checked_window


def replace_neurons(model: Model, names: Names = None, *, window: int | None = None) -> Model:
    """Make ``Leaky`` neurons fire once, in place.

    Each becomes a `TTFSLeaky` with the same settings, parameters and hooks, so checkpoints and
    optimisers still fit. The logger ``lapis_snn`` warns of neurons of other kinds, which are left.

    Args:
        model: Any module.
        names: Of neurons, or of modules that hold them; ``*`` stands for any text. By default all.
        window: They start from rest every so many steps. By default only a reset does that.

    Returns:
        ``model``.

    Raises:
        ValueError: A name fits no neuron that can be replaced. The model is unchanged.

    >>> from snntorch import Leaky
    >>> from torch import nn
    >>> replace_neurons(nn.Sequential(nn.Linear(3, 5), Leaky(beta=0.9)))[1]
    TTFSLeaky()
    """
    window = checked_window(window)
    neuron: Any
    for neuron in choose_neurons(model, names, "snntorch", ("Leaky",)):
        del neuron.mem
        neuron.__class__ = TTFSLeaky
        neuron._init_mem()
        neuron._fire_once(multi_step=False, window=window)
    return model
