"""Activation checkpointing: keep only each block's input, and run it again for its gradient."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from lapis_snn.common.batches import Inputs
from lapis_snn.models import LapisViT
from lapis_snn.nn.network import Layer


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """The members with weights of the outermost ``Sequential`` and ``ModuleList`` containers."""
    if isinstance(model, nn.Sequential | nn.ModuleList):
        lists = [x for x in model.children() if isinstance(x, nn.ModuleList)]
        own = [x for x in model.children() if x not in lists and any(True for _ in x.parameters())]
        return own + [block for inner in lists for block in blocks_of(inner)]
    return list(dict.fromkeys(block for child in model.children() for block in blocks_of(child)))


@contextmanager
def recomputing(model: nn.Module) -> Iterator[None]:
    """Meanwhile the model's blocks keep no activations. Gradients and statistics are the same."""
    if not (blocks := blocks_of(model)):
        raise ValueError(
            f"activation_checkpointing finds no blocks in {type(model).__name__}; "
            "put them in a Sequential or a ModuleList, or use micro_batch_size"
        )
    with ExitStack() as undo:
        for block in blocks:
            undo.enter_context(patch.object(block, "forward", _forgetful(block)))
        # Token reduction and distillation run a lapis_vit's layers, and never call its blocks.
        for vit in (x for x in model.modules() if isinstance(x, LapisViT)):
            undo.enter_context(patch.object(vit, "trace", _trace_by_blocks(vit)))
        yield


class ListedBlock(nn.Module):
    """Layers in a row. It takes the earlier values that they read, and gives all of their own."""

    def __init__(self, layers: tuple[Layer, ...], hook: Callable[[Layer, Tensor], Tensor]) -> None:
        super().__init__()
        self.layers, self.hook = layers, hook
        self.steps = nn.ModuleList(layer.module for layer in layers)
        own = {layer.name for layer in layers}
        self.reads = [source for layer in layers for source in layer.inputs if source not in own]

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        values = dict(zip(self.reads, inputs, strict=True))
        for layer in self.layers:
            output = layer.module(*(values[source] for source in layer.inputs))
            values[layer.name] = self.hook(layer, output)
        return tuple(values[layer.name] for layer in self.layers)


def _trace_by_blocks(vit: LapisViT) -> Callable[[Inputs], Iterator[tuple[Layer, Tensor]]]:
    """A `Network.trace` in which the layers of each block, such as ``blocks.3``, run as one."""
    whole_trace = vit.trace

    @cache
    def block_of(layers: tuple[Layer, ...]) -> tuple[ListedBlock, Callable[..., Any]]:
        block = ListedBlock(layers, vit.through_hooks)
        return block, _forgetful(block)

    def trace(x: Inputs) -> Iterator[tuple[Layer, Tensor]]:
        entry, codes = next(whole_trace(x))
        yield entry, codes
        values, others = {entry.name: codes}, vit.layers[1:]
        groups = itertools.groupby(others, lambda layer: layer.name.split(".")[:2])
        blocks = [block_of(tuple(layers)) for _, layers in groups]
        kept = {source for block, _ in blocks for source in block.reads}
        for block, forgetful in blocks:
            outputs = forgetful(*(values[source] for source in block.reads))
            for layer, output in zip(block.layers, outputs, strict=True):
                if layer.name in kept:
                    values[layer.name] = output
                yield layer, output

    return trace


def _forgetful(block: nn.Module) -> Callable[..., Any]:
    forward, proven = block.forward, False

    def forgetful(*args: Any, **kwargs: Any) -> Any:
        outputs: list[Tensor] = []

        def run(*args: Any) -> Any:
            nonlocal proven
            output = forward(*args, **kwargs)
            last = output[-1] if isinstance(block, ListedBlock) else output
            if not proven and isinstance(last, Tensor) and last.is_floating_point():
                outputs.append(last.detach().clone())
                if len(outputs) == 2:
                    _check_repeats(block, *outputs)
                    proven = True
            return output

        with set_checkpoint_early_stop(proven):
            contexts = nullcontext(), _spare_buffers(block)
            return checkpoint(run, *args, use_reentrant=False, context_fn=lambda: contexts)

    return forgetful


@contextmanager
def _spare_buffers(block: nn.Module) -> Iterator[None]:
    """Batch norm must not count a batch twice, so the second pass changes copies."""
    originals = [(x, *named) for x in block.modules() for named in x.named_buffers(recurse=False)]
    for module, name, buffer in originals:
        setattr(module, name, buffer.clone())
    try:
        yield
    finally:
        for module, name, buffer in originals:
            setattr(module, name, buffer)


def _check_repeats(block: nn.Module, first: Tensor, second: Tensor) -> None:
    if (first - second).norm() > 1e-3 * first.norm():
        raise ValueError(
            f"a {type(block).__name__} gives another result when it is run again, as neurons with "
            "a state or injected faults do, so activation_checkpointing would spoil its "
            "gradient; use micro_batch_size instead"
        )
