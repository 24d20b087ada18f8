"""What both hosts' fire-once neurons must survive."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tests.hosts.hosts import currents
from tests.support import run_example


def run(neuron, x, multi_step=True):
    return neuron(x) if multi_step else torch.stack([neuron(step) for step in x])


def pickled(module):
    file = io.BytesIO()
    torch.save(module, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("multi_step", [False, True])
def test_it_fires_once_until_the_host_resets_it(host, multi_step):
    neuron, x = host.neuron(multi_step), torch.full((6, 2, 3), 5.0)
    for _ in range(2):
        assert run(neuron, x, multi_step).sum((1, 2)).tolist() == [6, 0, 0, 0, 0, 0]
        assert not run(neuron, x, multi_step).any()
        host.reset(neuron)


def test_a_window_equals_its_steps_and_its_halves_in_spikes_and_gradients(host):
    x, weights = currents(10, 4, 50).requires_grad_(), torch.randn(10, 4, 50)
    whole, stepped, halved = (host.neuron(multi, learn=True) for multi in (True, False, True))
    outputs = whole(x), run(stepped, x, False), torch.cat([halved(x[:5]), halved(x[5:])])
    results = [
        (spikes, *torch.autograd.grad((spikes * weights).sum(), [x, *neuron.parameters()]))
        for spikes, neuron in zip(outputs, (whole, stepped, halved), strict=True)
    ]
    assert len(results[0]) == 4
    assert all(result.any() for result in results[0])
    for other in results[1:]:
        torch.testing.assert_close(other, results[0], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("multi_step", [False, True])
def test_another_batch_size_starts_afresh(host, multi_step):
    neuron = host.neuron(multi_step)
    for batch in 2, 1, 0, 3:
        spikes = run(neuron, torch.full((3, batch, 4), 5.0), multi_step)
        assert torch.equal(spikes.sum(0), torch.ones(batch, 4))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_made_within_a_window_goes_on_alike_and_can_be_reset(host, duplicate):
    neuron, x = host.neuron(learn=True), currents(8, 4, 30)
    start = neuron(x[:4])
    twin = duplicate(neuron)
    assert torch.equal(twin(x[4:]), neuron(x[4:]))
    host.reset(twin)
    assert torch.equal(twin(x[:4]), start)


def test_a_state_dict_holds_what_was_learned_and_no_state(host):
    trained, fresh, x = host.neuron(learn=True), host.neuron(learn=True), currents(8, 4, 30)
    untrained = host.neuron()(x)
    with torch.no_grad():
        for parameter in trained.parameters():
            parameter.mul_(0.7)
    expected = trained(x)
    fresh.load_state_dict(trained.state_dict())
    assert torch.equal(fresh(x), expected)
    assert not torch.equal(untrained, expected)


def test_it_moves_to_another_precision_or_device_within_a_window(host):
    neuron, x = host.neuron(learn=True), currents(8, 4, 30)
    spikes = torch.cat([neuron(x[:4]).double(), neuron.double()(x[4:].double())])
    assert torch.equal(spikes, host.neuron()(x).double())
    assert host.membrane(neuron).dtype == torch.float64
    assert neuron.to("meta")(x.to("meta")).is_meta


@pytest.mark.parametrize("multi_step", [False, True])
def test_under_autocast_the_membrane_stays_precise(host, multi_step):
    linear, neuron = nn.Linear(5, 30), host.neuron(multi_step)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        x = linear(torch.randn(8, 4, 5))
        spikes = run(neuron, x, multi_step)
    assert (spikes.dtype, host.membrane(neuron).dtype) == (torch.bfloat16, torch.float32)
    assert torch.equal(spikes.float(), host.neuron()(x.float()))
    spikes.sum().backward()
    assert linear.weight.grad.any()


def test_training_goes_on_after_inference_mode(host):
    neuron, x = host.neuron(learn=True), currents(8, 4, 30)
    with torch.inference_mode():
        expected = neuron(x)
    host.reset(neuron)
    spikes = neuron(x)
    spikes.sum().backward()
    assert torch.equal(spikes, expected)


def test_strided_and_whole_number_input_reads_like_plain_input(host):
    x = torch.randint(-1, 3, (30, 4, 6)).permute(2, 1, 0)
    assert torch.equal(host.neuron()(x), host.neuron()(x.float().contiguous()))


@pytest.mark.parametrize("multi_step", [False, True])
def test_it_compiles_to_one_graph_and_is_still_reset(host, multi_step):
    torch.compiler.reset()
    neuron, x = host.neuron(multi_step, learn=True), currents(3, 4, 30).requires_grad_()
    expected = run(neuron, x, multi_step)
    expected_grad = torch.autograd.grad(expected.sum(), x)
    # Older compilers cannot trace the hosts' own ways of keeping state.
    compiled = torch.compile(neuron, backend="aot_eager", fullgraph=torch.__version__ >= "2.14")
    for _ in range(2):
        host.reset(neuron)
        spikes = run(compiled, x, multi_step)
        assert torch.equal(spikes, expected)
        torch.testing.assert_close(torch.autograd.grad(spikes.sum(), x), expected_grad)


def test_it_trains_under_ddp_which_finds_no_state_to_share(host, tmp_path):
    net = nn.Sequential(nn.Linear(5, 8), host.neuron(False, learn=True))
    twin, x = copy.deepcopy(net), torch.randn(4, 3, 5)
    buffers = {name: buffer.clone() for name, buffer in net.named_buffers()}
    run(twin, x, False).sum().backward()
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        parallel = DistributedDataParallel(net)
        for _ in range(2):
            host.reset(net)
            net.zero_grad()
            run(parallel, x, False).sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    # DDP overwrites every buffer with the first process's, at each call.
    torch.testing.assert_close(dict(net.named_buffers()), buffers)
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in (net, twin)))


def test_a_window_without_steps_is_refused(host):
    with pytest.raises(ValueError, match="at least one step"):
        host.neuron()(torch.zeros(0, 3))


@pytest.mark.slow
def test_the_example_learns_the_digits(host):
    assert run_example(f"digits_{host.name}.py", "--epochs", 5)["accuracy"] >= 0.9
