"""More cases for `oracles.CASES`: nodes with ON and OFF lines, or with a dead zone."""

from fractions import Fraction

import numpy as np
import torch

from lapis_snn import graph
from tests.core.oracles import (
    WINDOW,
    Case,
    case,
    each,
    exact,
    fire,
    ints,
    ladder,
    linear,
    max_pool,
    skip,
    to_codes,
)


def with_dead_zone(codes, centre, sizes, spared):
    dead = abs(codes - centre) <= exact(sizes)
    dead[:spared] = False
    return np.where(dead, centre, codes)


@case
def signed_fire_with_a_dead_zone():
    threshold, sizes = ints(20, 50, 4), torch.tensor([[0, 1, 2, 4]], dtype=torch.uint8)

    def oracle(v):
        codes = to_codes(each(Fraction, v, exact(threshold)) + Fraction(1, 2) + 5, 10)
        return with_dead_zone(codes, 5, sizes, 1)

    fields = {"threshold": threshold, "zero_point": 5, "signed": True}
    fields |= {"dead_zone": sizes, "spared_tokens": 1}
    operations = {"comparison": 2 * 16 * 5}
    return Case(graph.Fire, [("membrane", (3, 4))], "spikes", (3, 4), fields, oracle, operations, 5)


@case
def unsigned_fire_with_a_dead_zone():
    made, sizes = fire(), torch.tensor([0, 1, 2, 1], dtype=torch.uint8)
    plain = made.oracle
    made.fields["dead_zone"] = sizes
    made.oracle = lambda v: with_dead_zone(plain(v), 0, sizes, 0)
    return made


@case
def signed_ladder():
    """Its OFF line fires where the membrane lies between the two ladders."""
    made = ladder()
    upper = ints(-60, 300, 3, 1, 2 * WINDOW).sort().values.int()
    lower = ints(-300, -80, 3, 1, WINDOW + 2).sort(descending=True).values.int()
    made.fields, made.operations = {"upper": upper, "lower": lower, "signed": True}, {}
    made.oracle = lambda v: np.maximum(
        (v[..., None] >= exact(upper)).sum(-1), (v[..., None] <= exact(lower)).sum(-1)
    )
    return made


def of_signed_spikes(made):
    """The synapses of ``made`` weigh z, which is the code less the window."""
    plain, made.inputs = made.oracle, [("signed", made.inputs[0][1])]
    made.fields["signed"], made.oracle = True, lambda codes: plain(codes - WINDOW)
    return made


@case
def linear_of_signed_spikes():
    made = of_signed_spikes(linear())
    made.fields["silent_charge"] = made.fields["gain"] * WINDOW * made.fields["weight"].sum(1)
    return made


@case
def skip_of_signed_spikes():
    return of_signed_spikes(skip())


@case
def max_pool_of_signed_spikes():
    made = max_pool()
    made.inputs, made.fields["signed"] = [("signed", (2, 6))], True
    return made
