"""Networks for video: three-dimensional layers, and a CNN that is run on each frame."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lapis_snn import energy, graph, load, save
from lapis_snn.converters import export_nir, freeze, loihi_fit, nir_spikes, quantize, to_snn, verify
from lapis_snn.converters.export.lines import input_times
from lapis_snn.converters.export.stock.map_nodes import to_stock_circuit
from lapis_snn.converters.export.stock.simulate import simulate
from tests.export.test_vectors import replayed
from tests.quantize.support import Apply, assert_converts, relative_error
from tests.support import need

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:quantize lost much")


def settled(model, x):
    """With batch norms that are far from the identity."""
    for norm in model.modules():
        if isinstance(norm, nn.modules.batchnorm._BatchNorm | nn.GroupNorm):
            nn.init.uniform_(norm.weight, 0.5, 1.5), nn.init.normal_(norm.bias, 0, 0.3)
            norm.momentum = 1.0
    model(x)
    return model.eval()


VOLUMES = {
    "strided": lambda: nn.Conv3d(4, 3, (2, 3, 3), (1, 2, 3), (1, 0, 2)),
    "grouped": lambda: nn.Conv3d(4, 6, 3, padding=2, dilation=(2, 1, 2), groups=2),
    "same": lambda: nn.Conv3d(4, 4, (2, 1, 4), padding="same", groups=4, bias=False),
    "replicated": lambda: nn.Conv3d(4, 2, 3, padding=1, padding_mode="replicate"),
    "transposed": lambda: nn.ConvTranspose3d(4, 2, 3, (1, 2, 2), 1),
    "max": lambda: nn.MaxPool3d((2, 3, 3), 2, (0, 1, 1), ceil_mode=True),
    "average": lambda: nn.AvgPool3d(3, 2, 1, count_include_pad=False),
    "adaptive max": lambda: nn.AdaptiveMaxPool3d((None, 2, 1)),
    "adaptive average": lambda: nn.AdaptiveAvgPool3d((3, None, 2)),
    "functions": lambda: Apply(lambda x: F.max_pool3d(F.avg_pool3d(x.relu(), 2), (2, 1, 1))),
    "batch norm": lambda: nn.Sequential(nn.BatchNorm3d(4), nn.Dropout3d()),
    "instance norm": lambda: nn.InstanceNorm3d(4, affine=True),
    "group norm": lambda: nn.GroupNorm(2, 4),
    "trilinear": lambda: nn.Upsample(scale_factor=(2, 1.5, 1), mode="trilinear"),
}


@pytest.mark.parametrize("name", VOLUMES)
def test_a_three_dimensional_layer_converts(name):
    x = torch.randn(8, 4, 4, 6, 7)
    assert_converts(settled(VOLUMES[name](), x), x)


def gated(m, x):
    return x * m.gate(F.adaptive_avg_pool2d(x, 1)).sigmoid() + torch.arange(4.0).view(4, 1, 1)


FRAMES = {
    "grouped": lambda: nn.Conv2d(4, 6, (3, 2), 2, (1, 2), (1, 2), groups=2),
    "reflected": lambda: nn.Conv2d(4, 2, 3, padding="same", padding_mode="reflect"),
    "one axis": lambda: nn.Sequential(nn.Flatten(2), nn.Conv1d(4, 3, 3), nn.BatchNorm1d(3)),
    "transposed": lambda: nn.ConvTranspose2d(4, 2, 3, 2, 1),
    "max": lambda: nn.Sequential(nn.MaxPool2d(3, 2, 1), nn.AdaptiveMaxPool2d((None, 1))),
    "average": lambda: nn.Sequential(nn.AvgPool2d(3), nn.AvgPool2d(3, 1, 1), nn.Dropout2d()),
    "group norm": lambda: nn.Sequential(nn.GroupNorm(2, 4), nn.PReLU(4)),
    "upsampled": lambda: nn.Sequential(nn.Upsample((5, 9), mode="bicubic"), nn.PixelShuffle(2)),
    "gated": lambda: Apply(gated, gate=nn.Conv2d(4, 4, 1)),
    "joined": lambda: Apply(lambda x: (lambda y: torch.cat([y, y[:, 1:]], 1))(F.max_pool2d(x, 2))),
}


@pytest.mark.parametrize("name", FRAMES)
def test_a_layer_that_is_run_on_each_frame_converts(name):
    def forward(m, x):
        return m.layer(m.stem(x.flatten(0, 1))).unflatten(0, x.shape[:2])

    x = torch.randn(8, 3, 2, 6, 7)
    model = Apply(forward, stem=nn.Conv2d(2, 4, 1), layer=FRAMES[name]())
    assert_converts(settled(model, x), x)


def small_cnn():
    block = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4))
    return nn.Sequential(
        *(nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)),
        Apply(lambda m, x: F.relu(x + m.block(x)), block=block),
        *(nn.AdaptiveAvgPool2d((1, 2)), nn.Flatten()),
    )


def by_view(m, x):
    batch, frames, *frame = x.shape
    return m.head(m.cnn(x.view(batch * frames, *frame)).view(batch, frames, -1)).mean(1)


def time_first(m, x):
    features = m.cnn(x.transpose(0, 1).reshape(-1, *x.shape[2:]))
    return m.head(features.reshape(x.shape[1], len(x), -1).amax(0))


def head_on_each_frame(m, x):
    return m.head(m.cnn(x.flatten(0, 1))).unflatten(0, (len(x), -1)).max(1).values


def in_a_loop(m, x):
    return m.head(torch.stack([m.cnn(frame) for frame in x.unbind(1)]).mean(0))


def with_attention(m, x):
    tokens = m.cnn(x.flatten(0, 1)).unflatten(0, x.shape[:2])
    return m.head((tokens + m.attention(tokens, tokens, tokens)[0]).mean(1))


def video_net(forward, x):
    attention = nn.MultiheadAttention(8, 2, batch_first=True)
    return settled(Apply(forward, cnn=small_cnn(), head=nn.Linear(8, 3), attention=attention), x)


@pytest.mark.parametrize(
    "forward", [by_view, time_first, head_on_each_frame, in_a_loop, with_attention]
)
def test_frames_may_be_folded_and_joined_in_any_usual_way(forward):
    x = torch.rand(16, 3, 2, 6, 8)
    assert_converts(video_net(forward, x), x, attention="dot")


def test_a_cnn_on_frames_costs_what_it_costs_on_images():
    x = torch.rand(16, 3, 2, 6, 8)
    model = video_net(by_view, x)
    video = freeze(quantize(model, [x]))
    image = freeze(quantize(nn.Sequential(model.cnn, model.head), [x.flatten(0, 1)]))
    for kind in graph.Conv, graph.Fire, graph.Sum:
        assert sum(isinstance(n, kind) for n in video) == sum(isinstance(n, kind) for n in image)
    each, whole = energy.estimate(image, [x.flatten(0, 1)]), energy.estimate(video, [x])
    assert whole.layers["cnn.4.block.0"].operations["synaptic"] == pytest.approx(
        3 * each.layers["0.4.block.0"].operations["synaptic"], rel=0.05
    )


def test_a_qnn_on_frames_freezes_for_more_of_them():
    x, longer = torch.rand(16, 3, 2, 6, 8), torch.rand(4, 5, 2, 6, 8)
    model = video_net(by_view, x)
    network = freeze(quantize(model, [x], 255), input_shape=longer.shape[1:])
    assert relative_error(network(longer), model(longer)) < 0.04


def small_c3d(x):
    model = nn.Sequential(
        *(nn.Conv3d(3, 4, 2, padding="same"), nn.BatchNorm3d(4), nn.ReLU(), nn.Dropout3d(0.1)),
        *(nn.MaxPool3d((1, 2, 3), ceil_mode=True), nn.Conv3d(4, 4, 2, groups=2), nn.ReLU()),
        *(nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(4, 3)),
    )
    return settled(model, x)


@pytest.fixture(params=[small_c3d, lambda x: video_net(by_view, x)], ids=["3-D", "frames"])
def video_qnn(request):
    x = torch.rand(16, 3, 2, 6, 8)
    return quantize(request.param(x), [x], 15, 6, input_window=15, sparsity=0.3), x[:2]


def test_it_is_saved_fine_tuned_replayed_and_run_in_the_hosts(video_qnn, tmp_path):
    qnn, x = video_qnn
    save(qnn, tmp_path / "qnn")
    integer_net = freeze(load(tmp_path / "qnn"))
    save(to_snn(integer_net), tmp_path / "snn")
    snn = load(tmp_path / "snn")
    assert verify(freeze(qnn), snn, [x])
    replayed(snn, x, tmp_path / "vectors.npz")
    for host in "spikingjelly", "snntorch":
        net = need(f"lapis_snn.neurons.{host}").ConvertedNetwork(snn)
        assert torch.equal([net(x) for _ in range(net.steps)][-1], snn(x))
    qnn.train()(x).square().sum().backward()
    assert all(weight.grad.any() for weight in qnn.parameters() if weight.dim() == 5)


def test_stock_neurons_take_its_kernels_unrolled(video_qnn, tmp_path):
    qnn, x = video_qnn
    snn = to_snn(freeze(qnn, target="loihi"))
    circuit = to_stock_circuit(snn, lag=1)
    *_, readout = simulate(circuit, input_times(snn, x))
    assert torch.equal((readout.voltage * torch.tensor(circuit.units["logits"])).float(), snn(x))
    assert loihi_fit(freeze(qnn), [x]).fits
    nir, exchange = need("nir"), need("spikingjelly.activation_based.nir_exchange")
    export_nir(snn, tmp_path / "net.nir")
    imported = exchange.import_from_nir(nir.read(tmp_path / "net.nir"), step_mode="m")
    logits = imported(nir_spikes(snn, x))[0].cumsum(0).sum(0)
    torch.testing.assert_close(logits, snn(x), rtol=0, atol=1e-5)


def test_clips_in_the_batch_of_a_three_dimensional_layer_are_refused_by_name():
    model = Apply(lambda m, x: m.conv(x.flatten(0, 1)).view(len(x), -1), conv=nn.Conv3d(1, 1, 1))
    with pytest.raises(ValueError, match=r"conv \(Conv3d\): it has more than three axes"):
        quantize(model, [torch.rand(4, 2, 1, 2, 2, 2)])
