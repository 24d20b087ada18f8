"""How many spikes a neuron's output stands for, found by driving it with currents of all sizes."""

import itertools
import math
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lapis_snn.hosts.neurons import is_neuron, is_synapses, neurons_of, reset_neurons, spikes_of
from lapis_snn.hosts.running import device_of, isolated_eval

MOST_LEVELS = 255
_OCTAVES = 12
_LEAST_CURRENTS = 1024


class Levels(NamedTuple):
    """An output of ``k * height`` is ``|k|`` spikes. ``most`` bounds them, if anything does."""

    height: Tensor
    most: int | None

    def spikes(self, output: Tensor) -> Tensor:
        return (output.float() / self.height).abs().round()


def may_be_staircase(module: nn.Module) -> bool:
    """Whether it could be an activation that rounds: a user's module without synapses."""
    parts = list(module.modules())
    is_stock = type(module).__module__.startswith(("torch.nn.", "lapis_snn."))
    return not is_stock and not any(is_synapses(part) or is_neuron(part) for part in parts)


def find_levels(module: nn.Module, like: Tensor) -> Levels | None:
    """The levels of what ``module`` gives from rest, or None if they are not equally spaced.

    ``like`` is one of its inputs. The module and the random numbers stay as they are.
    """
    if not like.is_floating_point() or not like.numel():
        return None
    with isolated_eval(module), torch.no_grad(), torch.random.fork_rng(devices=[]):
        _spare_buffers(module)
        try:
            tries = math.ceil(_LEAST_CURRENTS / like.numel())
            sizes = torch.cat([_size_of_output(module, _currents(like, n)) for n in range(tries)])
            height = _above_zero(sizes).min()
            if _differs_by_channel(module):
                ramp = [sign * 1.5**n for n in range(-20, 21) for sign in (1, -1)]
                found = (_size_of_output(module, torch.full_like(like, x)) for x in ramp)
                by_place = reduce(torch.minimum, map(_above_zero, found)).amin(0)
                height = torch.where(by_place.isfinite(), by_place, height)
        except Exception:  # A user's module may need more arguments, or object in any way.
            return None
    counts = sizes / height
    most = counts.max().item()
    is_whole = torch.allclose(counts, counts.round(), rtol=torch.finfo(like.dtype).eps, atol=1e-3)
    is_bounded = most < MOST_LEVELS + 0.5
    if not (is_whole and most > 0 and (is_bounded or is_neuron(module))):
        return None
    return Levels(height, round(most) if is_bounded else None)


def gives_binary_spikes(surrogate: Any) -> bool:
    """Whether a neuron's surrogate function gives only 0 and 1, as a step function does."""
    # spikingjelly's can be told to give their smooth form, to check gradients.
    if not getattr(surrogate, "spiking", True):
        return True
    device = device_of(surrogate) if isinstance(surrogate, nn.Module) else "cpu"
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        try:
            spikes = surrogate(torch.linspace(-16, 16, 129, device=device))
            return bool(torch.isclose(spikes * spikes, spikes, 0, 1e-3).all())
        except Exception:  # It may need an input of its layer's shape, or more arguments.
            return True


def check_binary(surrogate: Any, why: str) -> None:
    if not gives_binary_spikes(surrogate):
        raise ValueError(
            f"its surrogate function gives other values than 0 and 1, but {why}; use a binary one"
        )


def rounding_activations(model: nn.Module) -> dict[str, Levels]:
    """The modules outside of neurons that round as neurons do, such as E-SpikeFormer's."""
    inside = {part for neuron in neurons_of(model).values() for part in neuron.modules()}
    like = torch.zeros(1, 2, 4, 128, device=device_of(model))
    return {
        name: levels
        for name, module in model.named_modules()
        if module not in inside and may_be_staircase(module)
        if (levels := find_levels(module, like))
    }


def why_no_timing(model: nn.Module) -> str | None:
    """For a network that has only such activations, why no method on spike trains fits it."""
    if neurons_of(model) or not (found := rounding_activations(model)):
        return None
    name, levels = next(iter(found.items()))
    return (
        f"it has no time steps: activations such as {name} give the whole numbers up to "
        f"{levels.most} at once, so it is a QNN. converters.quantize keeps those levels and makes "
        "each neuron fire once, and energy.estimate counts it as it is"
    )


def _spare_buffers(module: nn.Module) -> None:
    """Within `isolated_eval`: an observer of ranges must not learn from made-up currents."""
    part: Any
    for part in module.modules():
        part._buffers.update({name: x.clone() for name, x in part.named_buffers(recurse=False)})
        if hasattr(part, "disable_observer"):
            part.disable_observer()


def _currents(like: Tensor, seed: int) -> Tensor:
    """Of either sign, and spread evenly over the octaves."""
    generator = torch.Generator().manual_seed(seed)
    octaves, signs = torch.rand(2, *like.shape, generator=generator, device="cpu") * 2 - 1
    return (signs.sign() * 2 ** (_OCTAVES * octaves)).to(like)


def _size_of_output(module: nn.Module, currents: Tensor) -> Tensor:
    reset_neurons(module)
    output = spikes_of(module.forward(currents))
    if not is_neuron(module) and output.shape != currents.shape:
        raise ValueError("an activation keeps its input's shape")
    return torch.atleast_1d(output.float().abs())


def _above_zero(sizes: Tensor) -> Tensor:
    """With infinity for 0, so that a minimum passes over it."""
    return sizes.masked_fill(sizes == 0, math.inf)


def _differs_by_channel(module: nn.Module) -> bool:
    reset_neurons(module)
    tensors = itertools.chain(module.parameters(), module.buffers())
    return any(x.numel() > 1 and x.min() != x.max() for x in tensors)
