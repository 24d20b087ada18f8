from pathlib import Path

import lapis_snn
from lapis_snn.converters import freeze, to_snn, verify
from lapis_snn.datasets import load_split
from lapis_snn.training import evaluate
from lapis_snn.training.evaluation import batches, take


def test_the_shipped_model_classifies_cifar_as_an_snn(data_root):
    qnn = lapis_snn.load("cifar10-small")
    images = take(load_split("cifar10", data_root, train=False), 300)
    integer_net = freeze(qnn)
    snn = to_snn(integer_net)
    assert qnn.class_names == images.classes
    # Three standard errors of 300 images below its card's figure.
    assert evaluate(snn, images).accuracy > 0.855
    assert verify(integer_net, snn, batches(take(images, 20))).mismatches == 0


def test_the_shipped_model_stays_small():
    (file,) = Path(lapis_snn.models.__file__).parent.glob("*.safetensors")
    assert file.stat().st_size <= 5_000_000
