import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from lapis_snn import load, save
from lapis_snn.converters import freeze, quantize, to_snn
from lapis_snn.datasets import EventPreprocessing
from lapis_snn.models import lapis_vit
from lapis_snn.streaming import Stream, overall_logits
from tests.datasets.writers import random_events

FRAME, START = 10_000, 1_700_000_000_000_123
# Two slices of two frames each, and a memory of three.
FRAMING = EventPreprocessing((4, 6, 8), (24, 12, 2), frame_ms=10, input_ms=40, memory_ms=30)
EVENTS = random_events(900, start=START, span=20 * FRAME, size=(24, 12))
# Equal times, events on the edges of frames, and a pause that empties the stream.
EVENTS["t"] = START + (EVENTS["t"] - EVENTS["t"][0]) // 2500 * 2500
EVENTS["t"][600:] += 9 * FRAME


def by_formula(model, events):
    """The time, logits and number of events of each decision, as the manual defines them."""
    first, last = events["t"][[0, -1]]
    decisions, answers = [], []
    for end in range(first + FRAME, last + FRAME + 1, FRAME):
        seen = events[(end - 4 * FRAME <= events["t"]) & (events["t"] < end)]
        counts = np.zeros((2, 2, 6, 8), np.float32)
        later = (seen["t"] >= end - 2 * FRAME).astype(int)
        np.add.at(counts, (later, seen["p"], seen["y"] // 2, seen["x"] // 3), 1)
        with torch.no_grad():
            answers.append((len(seen), model(torch.tensor(counts).sqrt().view(1, 4, 6, 8))[0]))
        recent = [(ramp * n, x) for ramp, (n, x) in zip((3, 2, 1), answers[::-1], strict=False)]
        total = sum(weight for weight, _ in recent)
        logits = sum(weight * x for weight, x in recent) / total if total else answers[-1][1]
        decisions.append((end, logits, len(seen)))
    return decisions, sum(n * x for n, x in answers) / sum(n for n, _ in answers)


def played(model, pieces, **options):
    stream = Stream(model, **options)
    return [x for piece in pieces for x in stream.feed(piece)] + stream.flush()


def bits(decisions):
    return [(x.time, x.label, x.events, x.logits.numpy().tobytes()) for x in decisions]


def floats():
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 5))
    model.preprocessing = FRAMING
    return model


@pytest.fixture(scope="module")
def forms():
    torch.manual_seed(0)
    qnn = lapis_vit("tiny", image_size=(6, 8), channels=4, classes=5, dim=16, depth=1)
    for _ in range(20):
        qnn(torch.poisson(torch.rand(16, 4, 6, 8) * 2).sqrt())
    qnn.eval().preprocessing = FRAMING
    return {"qnn": qnn, "integer": freeze(qnn), "snn": to_snn(freeze(qnn))}


@pytest.mark.parametrize("form", ["qnn", "integer", "snn"])
def test_a_saved_model_of_any_form_decides_as_the_formula_says(forms, form, tmp_path):
    save(forms[form], tmp_path / "model")
    decisions = played(load(tmp_path / "model"), [EVENTS])
    expected, overall = by_formula(forms[form], EVENTS)
    assert [(x.time, x.events) for x in decisions] == [(t, n) for t, _, n in expected]
    assert min(x.events for x in decisions) == 0 and len(set(bits(decisions))) > 20
    for decision, (_, logits, _) in zip(decisions, expected, strict=True):
        torch.testing.assert_close(decision.logits, logits)
        assert decision.label == logits.argmax()
    torch.testing.assert_close(overall_logits(decisions), overall)


@pytest.mark.parametrize("form", ["qnn", "integer", "snn"])
@settings(max_examples=4)
@given(cuts=st.lists(st.integers(0, len(EVENTS)), min_size=3, max_size=40))
def test_the_cuts_change_no_bit(forms, form, cuts):
    pieces = np.split(EVENTS, sorted(cuts))
    assert bits(played(forms[form], pieces)) == bits(played(forms[form], [EVENTS]))


def test_the_snn_decides_as_its_integer_network_does_on_single_events(forms):
    assert bits(played(forms["snn"], EVENTS)) == bits(played(forms["integer"], [EVENTS]))


def test_a_users_own_network_keeps_its_framing_through_quantize():
    qnn = quantize(floats(), [torch.rand(32, 4, 6, 8) * 3])
    assert to_snn(freeze(qnn)).preprocessing == FRAMING


def renamed(names, types, **changes):
    fields = {name: EVENTS[name] for name in "xytp"} | changes
    return np.rec.fromarrays([fields[x] for x in "ptyx"], list(zip(names, types, strict=True)))


@pytest.mark.parametrize(
    "events",
    [
        renamed("ptyx", ["?", "u8", "u1", "u1"]),
        renamed("ptyx", ["i1", ">i8", ">u2", "f4"], p=2 * EVENTS["p"] - 1),
        renamed("ptyx", ["f8"] * 4),
        renamed(["polarity", "timestamp", "y", "x"], ["i1", "i8", "i2", "i2"]),
        {name: EVENTS[name].tolist() for name in "xytp"},
        {name: torch.tensor(EVENTS[name].copy()) for name in "xytp"},
    ],
)
def test_any_types_order_and_usual_names_of_fields_will_do(events):
    model, before = floats(), pickle.dumps(np.asarray(events["x"]))
    assert bits(played(model, [None, [], np.empty(0), events])) == bits(played(model, [EVENTS]))
    assert pickle.dumps(np.asarray(events["x"])) == before


def test_seconds_are_refused_until_their_unit_is_named():
    model, events = floats(), {name: EVENTS[name] for name in "xytp"}
    events["t"] = events["t"] - START
    in_seconds = events | {"t": events["t"] / 1e6}
    with pytest.raises(ValueError, match="time_unit"):
        played(model, [in_seconds])
    assert bits(played(model, [in_seconds], time_unit="s")) == bits(played(model, [events]))


@pytest.mark.parametrize(
    ("field", "at", "value", "message"),
    [
        ("x", 200, 24, "x = 24, outside the sensor of 24 x 12"),
        ("y", 200, -1, "y = -1"),
        ("x", 200, 2**16 + 1, "outside the sensor"),
        ("p", 200, 2, "polarity"),
        ("t", 200, START, "event 200 of this piece"),
        ("t", 0, START, "stream has reached"),
    ],
)
def test_a_refused_piece_leaves_the_stream_as_it_was(field, at, value, message):
    stream, bad = Stream(model := floats()), EVENTS[300:].copy()
    bad[field][at] = value
    decisions = stream.feed(EVENTS[:300])
    with pytest.raises(ValueError, match=message):
        stream.feed(bad)
    decisions += stream.feed(EVENTS[300:]) + stream.flush()
    assert bits(decisions) == bits(played(model, [EVENTS]))


def test_an_interrupt_leaves_the_stream_as_it_was():
    stream, calls = Stream(model := floats()), iter(range(-9, 99))

    def interrupt_the_tenth(*_):
        if next(calls) == 0:
            raise KeyboardInterrupt

    model.register_forward_hook(interrupt_the_tenth)
    with pytest.raises(KeyboardInterrupt):
        stream.feed(EVENTS)
    assert bits(stream.feed(EVENTS) + stream.flush()) == bits(played(model, [EVENTS]))


def test_the_cameras_clock_ends_frames_in_a_still_scene():
    stream, decisions = Stream(model := floats()), []
    assert stream.feed(until=START - 5) == stream.flush() == []
    for now in range(START, EVENTS["t"][-1] + 3333, 3333):
        piece = EVENTS[(now - 3333 < EVENTS["t"]) & (EVENTS["t"] <= now)]
        decisions += stream.feed(piece, until=now)
        assert len(decisions) == (now - START) // FRAME
    assert bits(decisions + stream.flush()) == bits(played(model, [EVENTS]))


def test_a_stream_goes_on_from_the_end_of_a_flushed_frame():
    stream = Stream(floats())
    assert stream.feed(EVENTS[0]) == []
    assert [x.time for x in stream.flush() + stream.flush()] == [START + FRAME]
    with pytest.raises(ValueError, match=f"has reached {START + FRAME} us"):
        stream.feed(EVENTS[1])
    assert stream.feed(EVENTS[-1])[0].time == START + 2 * FRAME


def test_after_a_jump_of_the_clock_the_stream_is_as_new():
    stream, later = Stream(model := floats()), EVENTS.copy()
    later["t"] += 10**12 * FRAME
    decisions, fresh = stream.feed(EVENTS) + stream.feed(later), Stream(model).feed(later)
    assert bits(decisions[-len(fresh) :]) == bits(fresh)
    assert len(decisions) == 2 * len(fresh) + 1 + 10_000


def test_what_a_stream_keeps_does_not_grow():
    stream, sizes = Stream(floats()), []
    for turn in range(12):
        piece = EVENTS.copy()
        piece["t"] += turn * 30 * FRAME
        stream.feed(piece)
        sizes.append(len(pickle.dumps(stream)))
    assert sizes[-1] == sizes[1]


def test_a_model_in_training_mode_is_run_as_in_evaluation_and_left_as_it_was(forms):
    qnn, expected = forms["qnn"], bits(played(forms["qnn"], [EVENTS[:200]]))
    try:
        assert bits(played(qnn.train(), [EVENTS[:200]])) == expected and qnn.training
    finally:
        qnn.eval()


def test_the_shortest_memory_gives_each_frames_own_logits():
    for decision in played(floats(), [EVENTS], memory_ms=1):
        torch.testing.assert_close(decision.logits, decision.frame_logits)


def test_a_model_of_whole_recordings_is_refused():
    model = floats()
    model.preprocessing = EventPreprocessing((4, 6, 8), (24, 12, 2))
    with pytest.raises(ValueError, match="train --frame-ms"):
        Stream(model)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"frame_ms": 0}, "frame_ms must be milliseconds"),
        ({"frame_ms": float("nan")}, "frame_ms must be milliseconds"),
        ({"memory_ms": "3"}, "memory_ms must be milliseconds"),
        ({"frame_ms": None}, "give frame_ms"),
        ({"input_ms": 1e8}, "too many"),
        ({"cut_out": True}, "whole sensor"),
    ],
)
def test_a_framing_that_no_stream_could_follow_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        replace(FRAMING, **changes)
