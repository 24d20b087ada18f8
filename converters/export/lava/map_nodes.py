"""How each node of a frozen network becomes Lava processes."""

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_matrix
from torch import Tensor

from lapis_snn import graph
from lapis_snn.converters.export import matrices
from lapis_snn.converters.export.lava.builder import REGISTERS, Builder, cores_of
from lapis_snn.converters.export.lava.circuit import Circuit, Outlet, Output
from lapis_snn.converters.export.lava.flows import Charge, Flow, Kernel, Tap
from lapis_snn.converters.export.lines import by_line, encoders_of
from lapis_snn.converters.export.matrices import flat
from lapis_snn.graph.cost import signed_bits
from lapis_snn.graph.nodes.attention import GUARD_BITS, LARGEST_AFFINITY, MANTISSA_BITS
from lapis_snn.graph.nodes.linear import Affine
from lapis_snn.graph.nodes.tokens import TOKEN_NODES
from lapis_snn.graph.runner import FrozenNetwork
from lapis_snn.loihi.convolution import Convolution, Geometry
from lapis_snn.loihi.fit import LayerFit, refuse
from lapis_snn.loihi.limits import cores_for

Shapes = list[matrices.Shape]


def to_circuit(network: FrozenNetwork) -> Builder:
    """Map a network onto processes that all run at once, each on a different sample."""
    check_nodes(network, has_process)
    refuse(
        [
            f"{node.name}: all its weights are zero; train it further, or remove it"
            for node in network
            if isinstance(node, Affine) and not node.weight.any()
        ]
    )
    period = max(node.window for node in network if node.fires)
    builder = Builder(Circuit(encoders_of(network), network.signature, period))
    readers = Counter(name for node in network for name in node.inputs)
    flows: dict[str, Flow] = {}
    for node in network:
        shapes = [network[name].shape for name in node.inputs]
        flow = _RULES[type(node)](builder, node, shapes, *(flows[name] for name in node.inputs))
        shared = node.kind == "membrane" and readers[node.name] > 1
        flows[node.name] = builder.settle(node.name, flow) if shared else flow
    return builder


def has_process(node: graph.Node) -> bool:
    return type(node) in _RULES


def check_nodes(network: FrozenNetwork, is_known: Callable[[graph.Node], bool]) -> None:
    strangers = {type(x): x for x in reversed(list(network)) if not is_known(x)}
    refuse(
        [
            f"{node.name}: there is no Lava process for {kind.__name__}; "
            "export_vectors serves a chip of your own"
            for kind, node in strangers.items()
        ]
    )


def _encode(builder: Builder, node: graph.Encode, shapes: Shapes) -> Flow:
    number = [encoder["name"] for encoder in builder.circuit.encoders].index(node.name)
    return builder.spikes(-1 - number, 0, node)


def _charges(
    builder: Builder, node: Any, x: Flow, weights: csr_matrix | Kernel, gain: Tensor, shapes: Shapes
) -> Flow:
    charges = []
    for tap in x.taps:
        kernel = _reached(weights, tap.matrix) if isinstance(weights, Kernel) else None
        if kernel and not kernel.convolution.weight.any():
            continue
        if kernel and node.signed:
            kernel, tap = _on_both_lines(kernel, tap)
        if node.pooled or kernel:
            outlet = builder.relay(node.inputs[0], tap, tap.start, spikes=True)
            (tap,) = Flow.of(outlet, tap.start, tap.matrix @ tap.reach).taps
        if kernel or (tap := tap.through(weights)).matrix.nnz:
            charges.append(
                Charge(node.name, tap, node.window, flat(gain, node), node.pooled, kernel)
            )
    # Silence shows the bias, and with it all that a convolution's padding contributes.
    silence = node.bias.new_full((1, *shapes[0]), node.coding.silent, dtype=torch.uint8)
    return Flow([], charges, flat(node.on_codes(silence)[0], node))


def _on_both_lines(kernel: Kernel, tap: Tap) -> tuple[Kernel, Tap]:
    """In each group, channels of OFF lines with opposite weights follow those of the ON lines."""
    shared = kernel.convolution
    channels, *sides = shared.input_shape
    block = tap.matrix.shape[0] // shared.geometry.groups if kernel.channels_first else channels
    weight = torch.cat([shared.weight, -shared.weight], 1)
    both = replace(shared, weight=weight, input_shape=(2 * channels, *sides))
    return kernel._replace(convolution=both), replace(tap, matrix=by_line(tap.matrix, True, block))


def _lines(x: Flow, signed: bool, block: int | None = None) -> Flow:
    return replace(x, taps=[replace(t, matrix=by_line(t.matrix, signed, block)) for t in x.taps])


def _reached(kernel: Kernel, wiring: csr_matrix) -> Kernel:
    """Without the weights of channels that another branch of a concatenation fills."""
    convolution, inputs = kernel.convolution, torch.from_numpy(wiring.getnnz(1) > 0)
    channels, groups = convolution.input_shape[0], convolution.geometry.groups
    by_channel = inputs.view(channels, -1) if kernel.channels_first else inputs.view(-1, channels).T
    reached = by_channel.any(1).view(groups, 1, -1, 1, 1)
    weight = (convolution.weight.unflatten(0, (groups, -1)) * reached).flatten(0, 1)
    return kernel._replace(convolution=replace(convolution, weight=weight))


def _linear(builder: Builder, node: graph.Linear, shapes: Shapes, x: Flow) -> Flow:
    tokens, weight = math.prod(node.shape[:-1]), node.weight.cpu()
    if tokens == 1:
        return _charges(builder, node, x, csr_matrix(weight.long().numpy()), node.gain, shapes)
    shared = Convolution(weight[..., None, None], Geometry(), (weight.shape[1], tokens, 1))
    return _charges(builder, node, x, Kernel(shared, channels_first=False), node.gain, shapes)


def _convolution(builder: Builder, node: graph.Conv, shapes: Shapes, x: Flow) -> Flow:
    shared = matrices.convolution_of(node, node.weight, shapes[0])
    if not shared.fits_lava:
        return _charges(builder, node, x, matrices.unrolled(shared), node.gain, shapes)
    return _charges(builder, node, x, Kernel(shared, channels_first=True), node.gain, shapes)


def _skip(builder: Builder, node: graph.Skip, shapes: Shapes, x: Flow) -> Flow:
    return _charges(builder, node, x, matrices.identity(len(x.bias)), node.weight, shapes)


def _sum(builder: Builder, node: graph.Sum, shapes: Shapes, *parts: Flow) -> Flow:
    total = Flow([], [], flat(node.bias, node))
    for part, gain in zip(parts, node.gains, strict=True):
        total += part.scaled(flat(gain, node))
    return total


def _narrow(builder: Builder, node: graph.Narrow, shapes: Shapes, x: Flow) -> Flow:
    return builder.neurons(node.name, x, flat(node.shifts, node))


def _rectify(builder: Builder, node: graph.Rectify, shapes: Shapes, x: Flow) -> Flow:
    return builder.neurons(node.name, x, rectify=True)


def _move(builder: Builder, node: graph.Node, shapes: Shapes, *parts: Flow) -> Flow:
    moved = []
    for name, part, matrix in zip(node.inputs, parts, matrices.moves(node, shapes), strict=True):
        if not matrices.is_identity(matrix):
            # A kernel's sums come in one order only.
            shared = any(charge.kernel for charge in part.charges)
            part = (builder.settle(name, part) if shared else part).moved(matrix)
        moved.append(part)
    return functools.reduce(operator.add, moved)


def _sum_pool(builder: Builder, node: graph.SumPool, shapes: Shapes, x: Flow) -> Flow:
    if x.charges:
        x = builder.settle(node.inputs[0], x)
    return x.moved(matrices.along_axis(node.members, node.axis - 1, shapes[0]))


def _max_pool(builder: Builder, node: graph.MaxPool, shapes: Shapes, x: Flow) -> Flow:
    channels, *sides = shapes[0]
    pools = matrices.unrolled(matrices.pool_of(node, (node.coding.lines * channels, *sides)))
    size = pools.shape[0]
    fit = LayerFit(
        node.name,
        "FirstSpike",
        stock=False,
        neurons=size,
        synapses=pools.nnz,
        fan_in=int(pools.getnnz(1).max()),
        state_bits=int(pools.getnnz(1).max()).bit_length() if node.signed else 1,
        cores=cores_of(pools, registers=1),
    )
    sources = {"a_in": builder.gather(node.name, _lines(x, node.signed), x.start, spikes=True)}
    timing = {"start": x.start, "window": node.window}
    # The largest value has the earliest spike among ON lines, and the latest among OFF lines.
    awaited = np.where(np.arange(size) < node.neurons, 1, pools.getnnz(1))
    stage = builder.add(fit, sources, size=size, pools=pools, awaited=awaited, **timing)
    return builder.spikes(stage, x.start, node)


def _fire(builder: Builder, node: graph.Fire, shapes: Shapes, x: Flow) -> Flow:
    threshold, head_start = flat(node.threshold, node), flat(node.head_start, node)
    return builder.fire(node, x, threshold, head_start)


def _affinity(builder: Builder, node: graph.Affinity, shapes: Shapes, q: Flow, k: Flow) -> Flow:
    # The distance of two values is the sum of their lines' distances.
    q, k = (_lines(x, node.signed, block=1) for x in (q, k))
    start, size, width = max(q.start, k.start), node.neurons, node.coding.lines * shapes[0][1]
    heads, queries, keys = node.shape
    # Octaves matter only by their differences, and only until a shift leaves nothing.
    rises = node.octaves.diff(prepend=node.octaves[:, :1]).clamp(max=MANTISSA_BITS + GUARD_BITS)
    fan_in = 2 * width // heads
    stage = builder.add(
        LayerFit(
            node.name,
            "Affinities",
            stock=False,
            neurons=size,
            synapses=size * fan_in,
            fan_in=fan_in,
            state_bits=signed_bits(max(LARGEST_AFFINITY, rises.sum(1).max().item())),
            cores=cores_for(size, registers=1),
        ),
        {
            "q_in": builder.gather(node.inputs[0], q, start, spikes=True),
            "k_in": builder.gather(node.inputs[1], k, start, spikes=True),
        },
        mantissas=node.mantissas.cpu().int().numpy() << GUARD_BITS,
        octaves=rises.cumsum(1).cpu().numpy(),
        queries=queries,
        keys=keys,
        width=width,
        start=start,
        window=node.window,
    )
    reach = np.full(size, LARGEST_AFFINITY)
    return Flow.of(Outlet(stage, "m_out"), start + node.window - 1, reach)


def _attend(builder: Builder, node: graph.Attend, shapes: Shapes, weights: Flow, v: Flow) -> Flow:
    start, size = max(weights.start + 1, v.start), math.prod(node.shape)
    heads, queries, keys = shapes[0]
    # A row holds one affinity of at least half the largest, and at most all of the largest.
    rows = torch.tensor([[(LARGEST_AFFINITY + 1) // 2], [keys * LARGEST_AFFINITY]])
    low, high = node.threshold(rows[None, None]).flatten().tolist()
    largest = max(keys * LARGEST_AFFINITY, high) * node.window + high // 2
    stage = builder.add(
        LayerFit(
            node.name,
            "AttendingNeurons",
            stock=False,
            neurons=size,
            synapses=size * keys,
            fan_in=keys,
            weights=(0, LARGEST_AFFINITY),
            thresholds=(low, high),
            state_bits=signed_bits(largest),
            # The channels of a head's query share its row of two-byte affinities.
            cores=cores_for(size, REGISTERS, 2 * heads * queries * keys, heads * queries),
        ),
        {
            "m_in": builder.gather(node.inputs[0], weights, start - 1, spikes=False),
            "v_in": builder.gather(node.inputs[1], v, start, spikes=True),
        },
        heads=heads,
        queries=queries,
        keys=keys,
        width=node.shape[1],
        pow2=node.normalize == "pow2",
        start=start,
        window=node.window,
    )
    return builder.spikes(stage, start + node.window, node)


def _on_tokens(builder: Builder, node: graph.Node, shapes: Shapes, *parts: Flow) -> Flow:
    """A stage without a process, so that the report can still size all the others."""
    sources = zip(node.inputs, parts, strict=True)
    start = max((builder.settle(name, x) if x.charges else x).start for name, x in sources)
    start += node.window if isinstance(node, graph.Score | graph.Group) else 0
    kind = type(node).__name__
    problem = f"there is no Lava process for {kind}; export_vectors serves a chip of your own"
    stage = builder.add(LayerFit(node.name, kind, False, problems=[problem]), {})
    if node.kind == "spikes":
        return builder.spikes(stage, start, node)
    return Flow.of(Outlet(stage, "m_out"), start, np.full(node.neurons, node.bound))


def _readout(builder: Builder, node: graph.Readout, shapes: Shapes, x: Flow) -> Flow:
    (tap,) = builder.settle(node.name, x).taps
    unit = np.broadcast_to(np.array(node.unit, np.float64), node.shape)
    builder.circuit.outputs.append(Output(node.name, tap.outlet, tap.start, unit))
    return x


_RULES: dict[type[graph.Node], Callable[..., Flow]] = {
    graph.Affinity: _affinity,
    graph.Attend: _attend,
    graph.Concat: _move,
    graph.Conv: _convolution,
    graph.Encode: _encode,
    graph.Fire: _fire,
    graph.Linear: _linear,
    graph.MaxPool: _max_pool,
    graph.Narrow: _narrow,
    graph.Permute: _move,
    graph.Readout: _readout,
    graph.Rectify: _rectify,
    graph.Reshape: _move,
    graph.Skip: _skip,
    graph.Sum: _sum,
    graph.SumPool: _sum_pool,
    **dict.fromkeys([*TOKEN_NODES, graph.Score], _on_tokens),
}
