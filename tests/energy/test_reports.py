import io
import json
from collections import OrderedDict

import pytest
import torch
from PIL import Image
from torch import nn

from lapis_snn import energy, save
from lapis_snn.cli import main
from lapis_snn.converters import freeze, quantize
from lapis_snn.datasets import load_split
from lapis_snn.models import lapis_vit


@pytest.fixture(scope="module")
def qnn():
    torch.manual_seed(0)
    return lapis_vit("tiny", image_size=8, channels=1, classes=10)


@pytest.fixture(scope="module")
def report(qnn):
    return energy.estimate(freeze(qnn), [torch.rand(4, 1, 8, 8)])


def test_json_holds_layers_that_add_up_to_the_total(report):
    found = json.loads(report.to_json())
    assert found == report.to_dict()
    total = found["total"]
    assert sum(x["picojoules"] for x in found["layers"].values()) == pytest.approx(
        total["picojoules"]
    )
    assert total["ratios"]["int8"] == total["dense_picojoules"]["int8"] / total["picojoules"]
    assert "memory traffic" in found["scope"]


def test_the_table_shows_layers_baselines_attention_and_its_limits(report):
    for part in ("blocks.1.mlp", "int8 skipping zeros", "dot product", "225 steps", "memory"):
        assert part in report.table()


def test_the_printed_report_is_short_and_leads_with_a_papers_row(qnn, report):
    header, _, row, *rest = str(report).splitlines()
    assert header.split() == ["parameters", "time", "steps", "SOPs", "MACs", "energy"]
    assert row.split()[2] == "15" and len(rest) < 15
    assert "int8 skipping zeros" in str(report) and "blocks.1.mlp" not in str(report)
    assert report.papers.parameters == pytest.approx(
        sum(x.numel() for x in qnn.parameters()), rel=0.05
    )


def test_a_converted_networks_sops_are_its_synapses_and_distances(report):
    work = report.total.operations
    assert (report.papers.sops, report.papers.macs) == (work["synaptic"] + work["distance"], 0)
    assert report.to_dict()["papers"]["millijoules"] == pytest.approx(0.9e-9 * report.papers.sops)


def test_a_qnn_stands_for_its_snn(qnn):
    batches = [torch.rand(2, 1, 8, 8)]
    assert energy.estimate(qnn, batches) == energy.estimate(freeze(qnn), batches)


def test_the_bars_of_the_chart_add_up_to_the_total(report):
    above, below = report.plot().axes
    snn, float32, *_ = (bar.get_width() for bar in above.patches)
    assert float32 / snn == pytest.approx(report.total.ratios["float32"])
    sizes = {"pJ": 1, "nJ": 1e3, "uJ": 1e6}
    size, traffic = sizes[below.get_xlabel()], above.patches[5]
    assert (snn + traffic.get_width()) * sizes[above.get_xlabel()] == pytest.approx(
        report.total.full_picojoules
    )
    assert sum(bar.get_width() for bar in below.patches) * size == pytest.approx(
        report.total.picojoules
    )


def test_a_users_names_stay_text():
    model, batch = nn.Sequential(OrderedDict({"$\\cost$\n\x1b": nn.Linear(2, 2)})), torch.rand(4, 2)
    prices = energy.Prices(name="$\\mine$")
    report = energy.estimate(freeze(quantize(model, [batch])), [batch], prices=prices)
    assert report.attention is None
    assert "$\\cost$\\n\\x1b " in report.table()
    report.plot().savefig(io.BytesIO())


@pytest.fixture
def command(qnn, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(qnn, "qnn.safetensors")
    return lambda options: main(f"evaluate qnn.safetensors --data digits {options}".split())


def test_the_command_counts_on_the_test_set_and_draws(qnn, command, capsys):
    assert command("--energy --json --plot energy.png") == 0
    found = json.loads(capsys.readouterr().out)
    images = torch.stack([image for image, _ in load_split("digits", train=False)])
    assert found["energy"] == energy.estimate(freeze(qnn), [images]).to_dict()
    assert found["samples"] == found["energy"]["samples"]
    with Image.open("energy.png") as picture:
        assert picture.format == "PNG"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_command_reads_the_users_prices(command, capsys, tmp_path, encoding):
    (tmp_path / "chip.json").write_text('{"float_mac": 2}', encoding)
    assert command("--limit 4 --energy --prices chip.json --json") == 0
    found = json.loads(capsys.readouterr().out)["energy"]
    assert found["prices"]["name"] == "chip"
    assert found["total"]["dense_picojoules"]["float32"] == 2 * found["total"]["dense_macs"]


@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ("--energy --prices 7nm", "", "there is no file"),
        ("--energy --prices chip.json", '{"add": 1}', "'add'"),
        ("--energy --prices chip.json", "[1]", "must hold picojoules"),
        ("--energy --prices chip.json", "{", "must hold picojoules"),
        ("--prices 45nm", "", "add --energy"),
        ("--energy --keep 0.5", "", "one at a time"),
    ],
)
def test_the_command_explains_a_bad_option(command, capsys, tmp_path, options, text, reason):
    (tmp_path / "chip.json").write_text(text)
    assert command(options) == 1
    assert reason in capsys.readouterr().err
