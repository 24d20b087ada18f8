"""Test vectors: all that a network holds and computes on some inputs, for a test bench."""

import json
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lapis_snn.common.batches import Inputs, count_samples, refuse_nan, to_device
from lapis_snn.common.files import PathLike, as_path, check_writable, replacing
from lapis_snn.converters.export.hex_files import check_folder, write_hex_files
from lapis_snn.graph import NODE_TYPES, SpikingNetwork
from lapis_snn.graph.nodes.linear import by_step
from lapis_snn.graph.runner import FrozenNetwork
from lapis_snn.ops.spiking.stand_in import StandIn

FORMAT_VERSION = 2
# The vectors of all samples are held in memory.
_MOST_VALUES = 2**28


def export_vectors(
    snn: FrozenNetwork, x: Inputs, path: PathLike, *, hex_folder: PathLike | None = None
) -> None:
    """Write each node's integers, and its spike times and membranes for ``x``, as a ``.npz`` file.

    The manual's page on test vectors gives the format, and a script with each node's arithmetic.

    Args:
        snn: From `to_snn`. An integer network stands for the SNN that it would give.
        x: One batch, as the network takes it.
        path: The file to write, under exactly this name.
        hex_folder: Also write each array into this folder, as a file for Verilog's ``$readmemh``.

    >>> import tempfile
    >>> from lapis_snn.converters import freeze, quantize
    >>> x = torch.rand(4, 6)
    >>> network = freeze(quantize(torch.nn.Sequential(torch.nn.Linear(6, 2)), [x]))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     export_vectors(network, x, f"{folder}/vectors.npz")
    ...     with np.load(f"{folder}/vectors.npz") as file:
    ...         file["0/weight"].dtype, file["0/output"].shape
    (dtype('int8'), (4, 2))
    """
    check_writable(path)
    folder = None if hex_folder is None else check_folder(hex_folder)
    if folder and folder.resolve() == as_path(path).resolve():
        raise ValueError(f"{folder} cannot be both the file and the folder of hex files")
    network = SpikingNetwork.of(snn)
    _check(network, x)
    nodes = [{"type": type(node).__name__} | node.settings() for node in network]
    graph = {"format": FORMAT_VERSION, "nodes": nodes} | asdict(network.signature)
    arrays: dict[str, Any] = {}
    for node in network:
        arrays |= {f"{node.name}/{key}": _array(x) for key, x in node.named_buffers()}
    pieces = [_run(network, to_device(piece, network.device)) for piece in network.pieces(x)]
    for key in list(pieces[0]):
        arrays[key] = np.concatenate([piece.pop(key) for piece in pieces])
    with replacing(path) as temporary, temporary.open("wb") as file:
        np.savez_compressed(file, graph=np.array(json.dumps(graph)), **arrays)
    if folder:
        write_hex_files(folder, arrays, graph)


def _check(snn: SpikingNetwork, x: Inputs) -> None:
    for node in snn:
        if type(node) not in NODE_TYPES or any(map(callable, node.settings().values())):
            raise ValueError(
                f"cannot export {node.name}: the vectors hold no code, such as a function that "
                "scores tokens; give it a name, as a subclass of TokenScore"
            )
    snn.checked_inputs(x)
    most = max(1, _MOST_VALUES // sum(node.neurons for node in snn))
    if not 0 < count_samples(x) <= most:
        raise ValueError(
            f"a file of this network takes 1 to {most:,} samples, got {count_samples(x):,}; "
            "write several files"
        )
    refuse_nan(x)


def _run(network: SpikingNetwork, x: Inputs) -> dict[str, np.ndarray]:
    arrays = {
        f"{name}/input": _array(batch.float() if batch.is_floating_point() else batch)
        for name, batch in network.checked_inputs(x).items()
    }
    values: dict[str, Tensor] = {}
    for node, value in network.trace(x):
        values[node.name] = value
        if node.kind == "counts":
            value = by_step(value, node.window).transpose(0, 1)
        arrays[f"{node.name}/output"] = _array(value)
        if node.fires and node.inputs:
            neurons = _Watched()
            node.on_spikes(neurons, *(values[name] for name in node.inputs))
            arrays |= {f"{node.name}/{key}": _array(x) for key, x in neurons.seen.items()}
    return arrays


class _Watched(StandIn):
    """The reference's operations, which note what the neurons hold when their window opens."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: dict[str, Tensor] = {}

    def fire(
        self,
        membrane: Tensor,
        threshold: Tensor,
        window: int,
        signed: bool = False,
        head_start: Tensor | int = 0,
    ) -> Tensor:
        held = membrane.long() + head_start
        self.seen = {"held": held, "fall": threshold.long().expand_as(held)}
        return torch.zeros_like(held, dtype=torch.uint8)

    def fire_on_ladders(
        self, membrane: Tensor, upper: Tensor, lower: Tensor, *signed: bool
    ) -> Tensor:
        self.seen = {"held": membrane.long()}
        return torch.zeros_like(membrane, dtype=torch.uint8)


def _array(values: Tensor) -> np.ndarray:
    return values.detach().cpu().numpy()
