"""A model as the list of float layers that `quantize` works on, and that `compare` names."""

from typing import Any

import torch
from torch import Tensor, nn

from lapis_snn.common.batches import (
    Inputs,
    call_with,
    count_samples,
    map_tensors,
    real_tokens,
    take_samples,
    tensors_of,
)
from lapis_snn.converters.frontend.prepare import uses_brevitas
from lapis_snn.converters.frontend.staircases import held_still
from lapis_snn.converters.frontend.trace import trace
from lapis_snn.converters.passes.fold_norms import fold_norms
from lapis_snn.converters.passes.fold_synapses import fold_synapses
from lapis_snn.converters.passes.match_attention import match_attention
from lapis_snn.converters.passes.padding import with_exact_padding
from lapis_snn.converters.rules import own_layers
from lapis_snn.converters.rules.rule import Shape
from lapis_snn.nn import Quantizer
from lapis_snn.nn.network import Network, QuantizedNetwork, is_listed
from lapis_snn.nn.signature import tensors_in
from lapis_snn.nn.staircase import Staircase

# The trace is made on three samples and checked on two, so a batch size that it kept shows.
_TRACED_SAMPLES, _CHECKED_SAMPLES = 3, 2
# The share of a result's size by which sums in another order may differ.
_NOISE = 1e-3


def float_layers(model: nn.Module, batch: Inputs) -> QuantizedNetwork:
    """Trace ``model``, which is in evaluation mode, and check that the layers do what it does."""
    if uses_brevitas(model):
        raise ValueError(
            f"{type(model).__name__} is quantised already, by Brevitas; "
            "from_brevitas(model, example) keeps its integers"
        )
    checked, device = _repeated(batch, _CHECKED_SAMPLES), tensors_of(batch)[0].device
    model = held_still(model)
    expected = _run(model, checked)
    network = trace(model, _repeated(batch, _TRACED_SAMPLES), own_layers()).to(device)
    rounds = any(isinstance(x, Staircase) for x in network.steps)
    network = fold_norms(fold_synapses(network) if rounds else network)
    network = match_attention(network, shapes_of(network, batch)).to(device).eval()
    # In a network of few levels, one code that tips moves many more. A nudge shows how many.
    results = tensors_in(network(checked))
    nudged = tensors_in(network(map_tensors(_nudged, checked))) if rounds else results
    # Tracing cannot see randomness, state between calls, or writes through a view.
    for wanted, found, near in zip(expected, results, nudged, strict=True):
        # Loose enough for a rounding that tips inside one of our own layers.
        slack = (0.01 * wanted, 3 * (near - found))
        tolerance = max(x.nan_to_num(0, 0, 0).abs().max().item() for x in slack)
        if wanted.shape != found.shape or not found.allclose(wanted, 0, tolerance, equal_nan=True):
            raise unlike_its_trace(model)
    return with_exact_padding(model, network, checked)


def departs(network: nn.Module, batch: Inputs, traced: list[Tensor], real: list[Tensor]) -> bool:
    """Whether a trace's results differ from its model's by more than the rounding of floats."""
    # In our own layers a rounding may tip, which has no bound.
    if any(isinstance(module, Quantizer) for module in network.modules()):
        return False
    for found, wanted in zip(traced, real, strict=True):
        if found.shape != wanted.shape:
            return True
        finite, counted = wanted.nan_to_num(0, 0, 0), real_tokens(batch, wanted)
        noise = max(_NOISE, 8 * torch.finfo(wanted.dtype).eps) * finite.abs().max()
        wrong = (found - wanted).abs() > 0.02 * (finite.amax(0) - finite.amin(0)) + noise
        if (wrong if counted is None else wrong & counted.to(wrong.device)).any():
            return True
    return False


def unlike_its_trace(model: nn.Module) -> ValueError:
    return ValueError(
        f"{type(model).__name__} does not compute what its trace does; look for randomness, "
        "state kept between calls, use of the batch size, or in-place writes to a view"
    )


def as_layers(model: nn.Module, batch: Inputs) -> Network[Any]:
    """Any form of a network as named layers. A float model is traced."""
    return model if is_listed(model) else float_layers(model, batch)


def shapes_of(network: Network[Any], batch: Inputs) -> dict[str, Shape]:
    """The shape of one sample at each layer."""
    return {layer.name: tuple(x.shape[1:]) for layer, x in network.trace(_repeated(batch, 1))}


def _nudged(x: torch.Tensor) -> torch.Tensor:
    return x * 1.001 if x.is_floating_point() else x


def _repeated(batch: Inputs, samples: int) -> Inputs:
    return take_samples(batch, torch.arange(samples) % count_samples(batch))


def _run(model: nn.Module, batch: Inputs) -> list[Tensor]:
    try:
        return tensors_in(call_with(model, map_tensors(torch.clone, batch)))
    except (RuntimeError, TypeError, ValueError, AssertionError, IndexError) as error:
        shapes = ", ".join(str(list(x.shape)) for x in tensors_of(batch))
        raise ValueError(
            f"{type(model).__name__} fails on a batch shaped {shapes} ({error}); it must take one "
            "tensor, or a dict's tensors by keyword, with any number of samples on the first axis"
        ) from error
