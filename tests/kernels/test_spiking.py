"""The event-driven kernels at the edges of their tiles, spans and number types."""

import pytest
import torch

from lapis_snn.ops.spiking import cpu, cpu_sources, reference


@pytest.fixture(params=["sorted", "tables"])
def either_way(request, monkeypatch):
    monkeypatch.setattr(cpu_sources, "_tables_pay", lambda *_: request.param == "tables")


def spike_steps(codes, window):
    return (window - codes).to(torch.uint8)


@pytest.mark.parametrize("outputs", [1, 33, 64, 100, 128, 129, 300])
@pytest.mark.parametrize(("taps", "window"), [(17, 1), (300, 255), (1601, 63)])
@pytest.mark.parametrize("dtype", [torch.int8, torch.int16])
def test_spikes_charge_membranes_by_their_codes(outputs, taps, window, dtype, either_way):
    codes = torch.randint(window + 1, (2, 5, taps)) * (torch.rand(2, 5, taps) < 0.7)
    limits = torch.iinfo(dtype)
    weights = torch.randint(limits.min, limits.max + 1, (2, outputs, taps)).mT
    found = cpu.integrate(spike_steps(codes, window), weights.to(dtype), window)
    assert torch.equal(found, codes @ weights)


@pytest.mark.parametrize("outputs", [4, 132])
@pytest.mark.parametrize("taps", [255, 256, 257, 258, 259, 512, 1536, 3073])
@pytest.mark.parametrize("dtype", [torch.int8, torch.int16])
def test_the_heaviest_weights_do_not_spill_into_their_neighbours(outputs, taps, dtype, either_way):
    limits = torch.iinfo(dtype)
    times = torch.zeros(1, 1, taps, dtype=torch.uint8)
    for pattern in ([limits.max] * 4, [limits.min] * 4, [limits.min, limits.max, limits.max, 0]):
        weights = torch.tensor(pattern * (outputs // 4)).expand(1, taps, -1)
        found = cpu.integrate(times, weights.to(dtype), 255)
        assert torch.equal(found, weights[:, :1] * taps * 255)


@pytest.mark.parametrize("outputs", [8, 200])
def test_threads_share_many_rows(outputs, monkeypatch, either_way):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    codes, weights = torch.randint(16, (2, 1001, 9)), torch.randint(-128, 128, (2, 9, outputs))
    found = cpu.integrate(spike_steps(codes, 15), weights.to(torch.int8), 15)
    assert torch.equal(found, codes @ weights)


def test_a_weight_changed_in_place_counts_at_once(either_way):
    times, weights = torch.zeros(1, 1, 40, dtype=torch.uint8), torch.ones(1, 200, 40).char()
    assert cpu.integrate(times, weights.mT, 3)[0, 0, 7] == 120
    weights.numpy()[0, 7, 0] = 11  # This goes past torch's count of versions.
    assert cpu.integrate(times, weights.mT, 3)[0, 0, 7] == 150


@pytest.mark.parametrize("shape", [(), (1,), (5, 1, 1), (37,), (2, 1, 3, 1), (2, 5, 3, 37)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("scale", "window"), [(9, 255), (2**23, 255), (2**23, 20), (2**40, 64)])
def test_thresholds_broadcast_in_any_layout(shape, layout, scale, window):
    threshold = torch.randint(scale // 2, scale, shape)
    membrane = torch.randint(-50 * scale, 300 * scale, (2, 5, 3, 37))
    membrane = membrane.contiguous(memory_format=layout)
    found = cpu.fire(membrane, threshold, window)
    assert torch.equal(found, reference.fire(membrane, threshold, window))


@pytest.mark.parametrize(("keys", "channels"), [(1, 1), (32, 8), (71, 130), (3, 1100)])
def test_distances_count_the_steps_between_spikes(keys, channels):
    q, k = torch.randint(256, (2, 3, channels)), torch.randint(256, (2, keys, channels))
    found = cpu.distances(spike_steps(q, 255), spike_steps(k, 255), 255)
    assert torch.equal(found, (q[:, :, None] - k[:, None]).abs().sum(3))


def test_an_empty_batch_gives_empty_results():
    none = torch.zeros(0, 3, 5, dtype=torch.uint8)
    assert cpu.integrate(none, torch.ones(0, 5, 2).char(), 15).shape == (0, 3, 2)
    assert cpu.fire(none.long(), torch.ones(5).long(), 15).shape == (0, 3, 5)
    assert cpu.distances(none, none, 15).shape == (0, 3, 3)


@pytest.mark.parametrize("shape", [(), (3, 1), (3, 4)])
def test_one_synapse_charges_its_weight_times_the_code(shape):
    codes, weights = torch.randint(21, (2, 3, 4)), torch.randint(-(2**40), 2**40, shape)
    for neurons in (cpu, reference):
        assert torch.equal(neurons.relay(spike_steps(codes, 20), weights, 20), codes * weights)


@pytest.mark.parametrize("outputs", [1, 64, 129, 300])
@pytest.mark.parametrize(("taps", "window"), [(17, 1), (300, 127), (1601, 31)])
@pytest.mark.parametrize("dtype", [torch.int8, torch.int16])
def test_an_off_spike_takes_away_what_an_on_spike_adds(outputs, taps, window, dtype, either_way):
    z = torch.randint(-window, window + 1, (2, 5, taps)) * (torch.rand(2, 5, taps) < 0.7)
    limits = torch.iinfo(dtype)
    weights = torch.randint(limits.min, limits.max + 1, (2, outputs, taps)).mT
    found = cpu.integrate(spike_steps(z, window), weights.to(dtype), window, True)
    assert torch.equal(found, z @ weights)


@pytest.mark.parametrize("outputs", [4, 132])
@pytest.mark.parametrize("taps", [255, 256, 257, 400, 512, 3073])
@pytest.mark.parametrize("dtype", [torch.int8, torch.int16])
@pytest.mark.parametrize("sign", [1, -1])
def test_signs_that_follow_the_weights_do_not_overflow_a_current(
    outputs, taps, dtype, sign, either_way
):
    limits = torch.iinfo(dtype)
    alternating = torch.tensor([limits.max, limits.min]).repeat(taps)[:taps]
    for column in (alternating, torch.full((taps,), limits.min)):
        weights, z = column.expand(1, outputs, -1).mT, sign * 127 * column.sign().view(1, 1, -1)
        found = cpu.integrate(spike_steps(z, 127), weights.to(dtype), 127, True)
        assert torch.equal(found, z @ weights)


@pytest.mark.parametrize("neurons", [cpu, reference])
def test_signed_spikes_relay_and_lie_apart_by_their_values(neurons):
    q, k = torch.randint(-127, 128, (2, 3, 9)), torch.randint(-127, 128, (2, 4, 9))
    apart = neurons.distances(spike_steps(q, 127), spike_steps(k, 127), 127, True)
    assert torch.equal(apart, (q[:, :, None] - k[:, None]).abs().sum(3))
    weights = torch.randint(-999, 999, (9,))
    assert torch.equal(neurons.relay(spike_steps(q, 127), weights, 127, True), q * weights)


@pytest.mark.parametrize("shape", [(), (70,), (1, 70)])
@pytest.mark.parametrize(("centre", "spared"), [(0, 0), (31, 2), (255, 1)])
def test_a_dead_zone_reaches_equally_far_on_both_sides(shape, centre, spared):
    times, sizes = torch.randint(256, (3, 5, 70)), torch.randint(200, shape)
    expected = times.where((times - centre).abs() > sizes, centre)
    expected[:, :spared] = times[:, :spared]
    for neurons in (cpu, reference):
        found = neurons.stop_early(times.byte(), centre, sizes.byte(), spared)
        assert torch.equal(found, expected.byte())
