"""From a picture to a result, a conversion is no farther off than `compare` says."""

import random

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from lapis_snn.converters import compare, freeze, quantize
from lapis_snn.converters.frontend.processors import matching_preprocessing
from tests.quantize.random_networks import random_network
from tests.quantize.support import Apply
from tests.support import need

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:quantize lost much")


def random_processor(pick):
    """One of torchvision's pipelines, and the channels that it takes."""
    steps, channels = need("torchvision.transforms"), pick([1, 3, 3])
    size = pick([(24, 24), (20, 28), (32, 20)])
    zoom = pick([1, 1.5, 0.5])
    scaled = [round(zoom * side) for side in size]
    stretched = size[0] != size[1] or pick([False, True])
    order, top = pick([1, -1]), pick([1, 255])
    mean, std = ([pick([0.2, 0.5]) * top for _ in range(channels)] for _ in range(2))
    pipeline = [
        steps.Resize(scaled if stretched else scaled[0]),
        steps.CenterCrop(size),
        steps.ToTensor(),
        lambda x: top * x[list(range(channels))[::order]],
        steps.Normalize(mean, std),
    ]
    return steps.Compose(pipeline), channels


def pictures(count, channels, rng):
    for _ in range(count):
        coarse = Image.fromarray(rng.integers(256, size=(3, 3, 3), dtype=np.uint8))
        size = [(96, 96), (144, 96), (96, 192)][rng.integers(3)]
        yield coarse.resize(size, Image.Resampling.BICUBIC).convert("L" if channels == 1 else "RGB")


def hides_a_write(y):
    y = y + 0
    y[:, :2].clamp_(max=0)
    return y


ENDS = [
    lambda y: y,
    lambda y: y + 20,
    lambda y: y[:, 0] - 300,
    lambda y: y * torch.tensor([1e3, 1, 1, 1e-2, 1]),
    lambda y: {"large": 1e3 * y[:, :4], "small": y[:, 4:] + 5},
    lambda y: y.log_softmax(1),
    hides_a_write,
]


def true_error(found, expected, together):
    """Of the worst output, as a share of how it varies. One that is constant does not count."""
    found, expected = (
        (torch.cat([*x.values()], 1) if isinstance(x, dict) else x).reshape(24, -1).double()
        for x in (found, expected)
    )
    off, varied = (found - expected).norm(dim=0), (expected - expected.mean(0)).norm(dim=0)
    counts = varied > 1e-5 * expected.norm(dim=0)
    return (off.norm() / varied.norm() if together else off / varied).where(counts, 0).max()


@pytest.mark.parametrize("seed", range(21))
@torch.no_grad()
def test_compare_understates_no_error(seed):
    pick, end = random.Random(seed).choice, ENDS[seed % len(ENDS)]
    process, channels = random_processor(pick)
    images = list(pictures(48, channels, np.random.default_rng(seed)))
    theirs = torch.stack([process(image) for image in images])
    preprocessing = matching_preprocessing(process, channels, "bilinear")
    ours = torch.stack([preprocessing.of_image(image) for image in images])
    assert (ours - theirs).norm() < 0.06 * (theirs - theirs.mean(0)).norm()

    body, _ = random_network(seed, theirs[:24])
    # Batch norm of a nearly constant channel would amplify any rounding a hundredfold.
    for module in body.modules():
        module.eps = 0.1
    model = nn.Sequential(body, Apply(end))
    # Where the write is refused, a network that lacks it must not pass for the model.
    converted = body if end is hides_a_write else model
    qnn = quantize(converted, [ours[:24]], pick([3, 15, 127]), pick([3, 8]))
    try:
        network = freeze(qnn)
    except ValueError as refusal:
        # Some networks have weights of 1e-30 beside ordinary ones.
        if "far out of scale" not in str(refusal):
            raise
        network = qnn
    unseen = ours[24:]
    # The scores of classes share a unit, and are measured together.
    true = true_error(network(unseen), model(unseen.clone()), bool(network.signature.softmax))
    assert compare(model, network, unseen.split(pick([1, 5, 24]))).error >= 0.99 * true
