import runpy

import torch
from sklearn.datasets import load_digits

from tests.support import ROOT, run_example


def test_every_density_model_beats_eight_bits_a_pixel(data_root):
    options = ("--images", 200, "--rank", 16, "--steps", 25)
    bits = run_example("laplex_density.py", "--root", data_root, *options)["results"]
    assert len(bits) == 5
    assert all(5 < value < 8 for value in bits.values())


def test_a_cold_kernel_projects_about_as_well_as_a_gaussian_matrix(data_root):
    options = ("--images", 1000, "--sizes", 25, "--draws", 2)
    scores = run_example("laplex_projection.py", "--root", data_root, *options)["results"]
    assert len(scores) == 6
    assert scores["Gaussian", 25] > 20
    assert abs(scores["LAPLEX at 0.01", 25] - scores["Gaussian", 25]) < 4


def test_every_head_learns_the_digits_and_the_papers_has_its_number_of_parameters():
    example = runpy.run_path(str(ROOT / "examples" / "laplex_head.py"))
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    data, test = (x[:1400].float(), y[:1400]), (x[1400:].float(), y[1400:])
    accuracies = example["compare"](data, test, ranks=[4], rates=[0.02], steps=150)
    assert len(accuracies) == 4
    assert min(accuracies.values()) > 60
    # The authors' figure for Swin-T's head on ImageNet.
    assert sum(x.numel() for x in example["PaperHead"](768, 1000, 4).parameters()) == 8077
