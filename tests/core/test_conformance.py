"""Every node type against its oracle: on codes, on spikes, saved and loaded, and costed."""

import numpy as np
import pytest
import torch

from lapis_snn import energy, graph, load, save
from lapis_snn.converters import to_snn, verify
from lapis_snn.graph.nodes.shape import Move
from lapis_snn.nn.signature import Signature
from tests.core import signed_oracles  # noqa: F401
from tests.core.oracles import CASES, WINDOW, affinity, exact, ints
from tests.core.token_oracles import TOKEN_ORACLES

each_case = pytest.mark.parametrize("make", CASES, ids=lambda make: make.__name__)


def around(case):
    """An integer network that ends in the case's node, and a batch for it."""
    nodes = []

    def add(node_type, inputs, kind, shape, bound=WINDOW, window=WINDOW, **fields):
        nodes.append(node_type(f"n{len(nodes)}", inputs, kind, shape, window, bound, **fields))
        return nodes[-1].name

    def source(kind, shape):
        if kind == "spikes":
            return add(graph.Encode, [], kind, shape, step=0.125, zero_point=3)
        if kind == "signed":
            return add(graph.Encode, [], "spikes", shape, 14, signed=True, step=0.125, zero_point=7)
        if kind == "tokens":
            return add(graph.Tokens, [], "integers", shape, pads=False)
        if kind == "counts":
            fields = {"axis": 1, "members": ints(0, 1, shape[0], 3), "of_spikes": True}
            return add(
                graph.SumPool, [source("spikes", (3, *shape[1:]))], kind, shape, 21, **fields
            )
        if kind == "affinities":
            made = affinity()
            inputs = [source(*x) for x in made.inputs]
            return add(graph.Affinity, inputs, made.kind, made.shape, 2**15 - 1, **made.fields)
        largest = 2**36 if kind == "wide" else 60
        fields = {name: ints(-largest, largest, *shape) for name in ("weight", "bias")}
        spikes = source("spikes", shape)
        return add(graph.Skip, [spikes], "membrane", shape, 8 * largest, pooled=False, **fields)

    inputs = [source(*x) for x in case.inputs]
    bound = case.window if case.kind == "spikes" else 2**20
    last = add(case.node_type, inputs, case.kind, case.shape, bound, case.window, **case.fields)
    entries = {node.name: node for node in nodes if not node.inputs}
    network = graph.IntegerNetwork(nodes, signature=Signature({x: x for x in entries}, last))
    batch = {
        name: ints(0, 4, 12, *x.shape) if x.kind == "integers" else torch.randn(12, *x.shape) / 2
        for name, x in entries.items()
    }
    return network, batch, last


def check(case, tmp_path):
    integer_net, x, name = around(case)
    values = {node.name: value for node, value in integer_net.trace(x)}
    inputs = [values[source] for source in integer_net[name].inputs] or [x[name]]
    expected = [
        np.array(case.oracle(*map(exact, sample))).tolist() for sample in zip(*inputs, strict=True)
    ]
    assert len(np.unique(expected)) > 3
    assert values[name].tolist() == expected

    save(to_snn(integer_net), tmp_path / "snn")
    snn = load(tmp_path / "snn")
    for snn.event_driven in (True, False):
        spiked = {node.name: snn.decoded(node, value) for node, value in snn.trace(x)}
        assert spiked[name].tolist() == expected


def test_every_node_type_has_an_oracle():
    ours = {x for x in graph.NODE_TYPES if x.__module__.startswith("lapis_snn.")}
    assert {make().node_type for make in CASES} | set(TOKEN_ORACLES) == ours


@each_case
def test_a_node_gives_what_its_oracle_gives(make, tmp_path):
    check(make(), tmp_path)


@each_case
def test_a_node_counts_its_operations(make):
    case = make()
    network, x, name = around(case)
    tally = energy.estimate(network, [x]).layers.get(name)
    if issubclass(case.node_type, Move) or case.kind == "counts":
        assert tally is None
    else:
        assert tally.picojoules > 0
        assert {kind: tally.operations[kind] for kind in case.operations} == case.operations


@pytest.mark.parametrize(
    ("node_type", "field", "fault"),
    [
        (graph.Linear, "bias", torch.zeros_like),
        (graph.Conv, "bias", torch.zeros_like),
        (graph.Sum, "bias", torch.zeros_like),
        (graph.Sum, "gains", lambda gains: gains * torch.tensor([[1], [0]])),
        (graph.Fire, "zero_point", torch.zeros_like),
        (graph.Norm, "offset", torch.zeros_like),
    ],
)
def test_a_fault_that_both_runners_share_escapes_verify_but_not_the_oracle(
    node_type, field, fault, tmp_path
):
    case = next(case for make in CASES if (case := make()).node_type is node_type)
    right = case.fields
    case.fields = right | {field: fault(right[field])}
    network, x, _ = around(case)
    assert verify(network, to_snn(network), [x])
    with pytest.raises(AssertionError):
        check(case, tmp_path)


def test_a_file_without_a_field_that_has_a_default_still_builds():
    class Later(graph.Rectify, saved=False):
        ceiling: int = 9

    assert Later("a", ["b"], "membrane", (1,), 3, 5).ceiling == 9
    with pytest.raises(ValueError, match="needs the fields"):
        Later("a", ["b"], "membrane", (1,), 3, 5, unknown=1)
