"""The slayer blocks of a network, in the order in which it runs them."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from lapis_snn.hosts.neurons import check_not_spiking
from lapis_snn.loihi.cuba import (
    CubaLayer,
    is_block,
    read_block,
    read_checkpoint,
    split_checkpoint,
)
from lapis_snn.loihi.lava_import import require_lava
from lapis_snn.loihi.shapes import connect

Named = tuple[str, Any]
_PROBE_STEPS = 16


def read_chain(model: Any, input_shape: Sequence[int] | None = None) -> list[CubaLayer]:
    """The connected layers of a network, of a list of blocks, or of a ``state_dict``."""
    if isinstance(model, Mapping):
        return connect(read_checkpoint(model), input_shape)
    blocks = _blocks(model, input_shape)
    return connect([read_block(name, block) for name, block in blocks], input_shape)


@torch.no_grad()
def run_chain(model: Any, layers: list[CubaLayer], x: Tensor) -> Tensor:
    """What slayer's own blocks give for ``x``, from rest and in evaluation mode."""
    if isinstance(model, Mapping):
        require_lava("lava.lib.dl.slayer")
        from lapis_snn.neurons.lava.blocks import restore

        blocks = list(map(restore, split_checkpoint(model).values()))
    else:
        blocks = [block for _, block in _blocks(model, x.shape[1:-1])]
    for block, layer in zip(blocks, layers, strict=True):
        x = _run_from_rest(block, x.reshape(len(x), *_shape_taken(block, layer), x.shape[-1]))
    return x.reshape(len(x), *layers[-1].shape, -1).cpu()


def _shape_taken(block: Any, layer: CubaLayer) -> Sequence[int]:
    """slayer's neurons insist on the axes that they first saw, which a ``Flatten`` decides."""
    seen = getattr(getattr(block, "neuron", None), "shape", None) or ()
    if layer.kind == "input":
        return seen or layer.shape
    synapse = getattr(block, "synapse", None)
    if layer.geometry:
        return layer.input_shape
    if isinstance(synapse, nn.Conv3d) and (len(seen) == 3 or max(synapse.kernel_size) > 1):
        return synapse.weight.shape[1:4]
    return [-1]


def _run_from_rest(block: Any, x: Tensor) -> Tensor:
    with ExitStack() as undo:

        def set_for_now(owner: Any, key: str, value: Any) -> None:
            undo.callback(setattr, owner, key, getattr(owner, key))
            setattr(owner, key, value)

        x = x.float()
        if (neuron := getattr(block, "neuron", None)) is not None:
            x = x.to(neuron.current_state)
            set_for_now(neuron, "drop", None)
            set_for_now(neuron, "shape", neuron.shape)
            # A recurrent block calls its neurons once a step.
            set_for_now(neuron, "persistent_state", hasattr(block, "recurrent_synapse"))
            for key in ("current_state", "voltage_state"):
                set_for_now(neuron, key, x.new_zeros(1))
        if hasattr(block, "input_shape"):
            set_for_now(block, "input_shape", block.input_shape)
        # Under count_log, slayer's own blocks fail.
        set_for_now(block, "count_log", False)
        return block(x)


def _blocks(model: Any, shape: Sequence[int] | None) -> list[Named]:
    if isinstance(model, list | tuple):
        model = nn.ModuleList(model)
    if not isinstance(model, nn.Module):
        raise ValueError(f"export takes a network or a state_dict, got {type(model).__name__}")
    if not any(map(is_block, model.modules())):
        check_not_spiking(model, "export")
        raise ValueError(
            f"{type(model).__name__} is neither an SNN nor made of slayer blocks; for a QNN, "
            "export to_snn(freeze(qnn)), and for a float model, quantize it first"
        )
    return [(name, part) for name, part in _parts(model, "", shape) if not _changes_nothing(part)]


def _parts(module: nn.Module, name: str, shape: Sequence[int] | None) -> Iterator[Named]:
    if is_block(module) or not any(map(is_block, module.modules())):
        yield name or "block", module
    elif type(module) in (nn.Sequential, nn.ModuleList):
        # Unlike named_children, this lists a module that runs twice both times.
        for key, child in module._modules.items():
            if child is not None:
                yield from _parts(child, f"{name}.{key}" if name else key, shape)
    else:
        yield from _observed_order(module, name, None if name else shape)


def _changes_nothing(part: nn.Module) -> bool:
    return isinstance(part, nn.Identity) or (is_block(part) and type(part).__name__ == "Flatten")


def _observed_order(model: nn.Module, prefix: str, shape: Sequence[int] | None) -> list[Named]:
    """Run ``forward`` with stand-ins for the blocks, and see that each feeds the next unchanged."""
    blocks: list[Named] = [x for x in model.named_modules(prefix=prefix) if is_block(x[1])]
    layers = {name: read_block(name, x) for name, x in blocks if not _changes_nothing(x)}
    generator, order = torch.Generator().manual_seed(0), []
    device = next(model.parameters(), torch.zeros(())).device

    def noise(shape: Sequence[int]) -> Tensor:
        return torch.randn(2, *shape, _PROBE_STEPS, generator=generator).to(device)

    takes = (
        x.weight.shape[1:] if x.kind in ("dense", "recurrent") else x.shape for x in layers.values()
    )
    latest = noise(shape or next(takes, ()) or [1])

    def check(x: Any, place: str) -> None:
        if not isinstance(x, Tensor) or not torch.equal(x.flatten(), latest.flatten()):
            raise ValueError(f"it does something other than run its blocks in turn, {place}")

    def stand_in(name: str, block: Any, x: Tensor) -> Any:
        nonlocal latest
        check(x, f"before {name}")
        order.append((name, block))
        if name in layers:
            latest = noise(layers[name].shape or latest.shape[1:-1])
        return (latest.clone(), latest.mean()) if block.count_log else latest.clone()

    for name, block in blocks:
        block.forward = functools.partial(stand_in, name, block)
    try:
        with torch.no_grad():
            output = model(latest.clone())
        check(output[0] if isinstance(output, tuple | list) else output, "at its end")
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        raise ValueError(
            f"cannot export {type(model).__name__}: {error}; to export the blocks alone, pass "
            "them in running order, as a list or a ModuleList"
        ) from error
    finally:
        for _, block in blocks:
            del block.forward
    return order
