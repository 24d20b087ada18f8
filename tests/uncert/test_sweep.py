import io
import json
import statistics

import pytest
import torch

from lapis_snn import apply_uncert, energy, save
from lapis_snn.cli import main
from lapis_snn.converters import freeze, to_snn
from lapis_snn.datasets import load_split
from lapis_snn.uncert import find_handle, plot_kept, sweep
from tests.support import run_example
from tests.uncert.formula import small_qnn


@pytest.fixture
def labelled():
    """A model that is right on every sample until it is pruned."""
    qnn, _ = small_qnn()
    x = torch.rand(40, 1, 8, 6)
    qnn.head.bias -= qnn(x).mean(0)
    return qnn, x, qnn(x).argmax(1)


def hits(model, x, labels, keep, **options):
    with apply_uncert(model, keep, **options):
        return (model(x).argmax(1) == labels).double().tolist()


def test_each_row_is_what_one_call_of_apply_uncert_gives(labelled):
    qnn, x, labels = labelled
    batches = zip(x.split(15), labels.split(15), strict=True)
    found = sweep(qnn.train(), batches, keep=[0.5, 0.25], seeds=2, seed=5)
    assert qnn.training and find_handle(qnn) is None
    assert (found.samples, found.unpruned.accuracy, len(found.rows)) == (40, 1, 6)
    for row in found.rows:
        seeds = (5, 6) if row.score == "random" else (5,)
        runs = [hits(qnn.eval(), x, labels, row.keep, score=row.score, seed=s) for s in seeds]
        by_sample = [statistics.fmean(each) for each in zip(*runs, strict=True)]
        assert row.by_seed == pytest.approx([statistics.fmean(run) for run in runs])
        assert row.accuracy == pytest.approx(statistics.fmean(by_sample))
        assert row.error == pytest.approx(statistics.stdev(by_sample) / 40**0.5)
        assert row.accuracy < 1 and row.seconds > 0
    assert json.loads(json.dumps(found.to_dict())) == found.to_dict()


def test_a_qnn_is_counted_dense_and_an_snn_by_its_spikes(labelled):
    qnn, x, labels = labelled
    snn = to_snn(freeze(qnn))
    dense, spiking = (sweep(m, [(x, labels)], keep=0.5, score="uncert") for m in (qnn, snn))

    def block(tokens):
        return tokens * 8 * 64**2 + 2 * tokens**2 * 64

    scoring = 15 * 12 * 64 * 10
    assert dense.unpruned.operations - dense.rows[0].operations == block(12) - block(6) - scoring
    apply_uncert(snn, 0.5)
    assert spiking.rows[0].operations == sum(energy.estimate(snn, [x]).total.operations.values())
    assert (dense.unit, spiking.unit) == ("dense MACs", "SNN operations")


def test_the_table_and_the_plot_show_every_score_with_its_name_as_text(labelled):
    qnn, x, labels = labelled

    def own(tokens):
        return tokens.sum((0, 3))

    own.__name__ = "_$\\broken{$\n"
    twins = [lambda tokens: own(tokens), lambda tokens: -own(tokens)]
    found = sweep(qnn, [(x, labels)], keep=[0.8, 0.5], score=[own, *twins])
    names = ["_$\\broken{$\\n", "<lambda> 1", "<lambda> 2"]
    line = next(line for line in str(found).splitlines() if line.startswith(names[0]))
    assert line.split()[1:3] == ["0.8", f"{found.rows[0].accuracy:.2%}"]

    figure = found.plot()
    figure.savefig(io.BytesIO(), dpi=30)
    assert [text.get_text() for text in figure.axes[0].get_legend().get_texts()] == names
    expected = [[row.keep, 100 * row.accuracy] for row in found.rows[3::-3]]
    assert figure.axes[0].containers[0][0].get_xydata().tolist() == expected


def test_a_model_with_its_own_calling_convention_is_run_by_predict(labelled):
    qnn, x, labels = labelled
    found = sweep(qnn, [(x, labels)], keep=0.5, score="mean", predict=lambda net, x: -net(x))
    assert found.unpruned.accuracy == 0


@pytest.mark.parametrize(
    ("batches", "options", "message"),
    [
        (lambda x, labels: [x], {}, r"must be \(inputs, labels\)"),
        (lambda x, labels: [], {}, "no sample"),
        (lambda x, labels: [(x, labels + 10)], {}, "pass data that fits"),
        (lambda x, labels: [(x, labels[:, None])], {}, "one class number a sample"),
        (lambda x, labels: [(x, labels)], {"keep": [0.5, 2]}, r"in \(0, 1\]"),
        (lambda x, labels: [(x, labels)], {"score": []}, "nothing to try"),
        (lambda x, labels: [(x, labels)], {"seeds": 0}, "seeds must be"),
        (lambda x, labels: [(x, labels)], {"predict": lambda *_: {}}, "pass predict="),
    ],
)
def test_a_refused_sweep_leaves_the_model_unpruned(labelled, batches, options, message):
    qnn, x, labels = labelled
    with pytest.raises(ValueError, match=message):
        sweep(qnn, batches(x, labels), **options)
    assert find_handle(qnn) is None


def test_the_picture_veils_exactly_the_tokens_that_are_left_out():
    qnn, x = small_qnn()
    handle = apply_uncert(qnn, 0.5)
    veil = plot_kept(handle, x[:2]).axes[-1].images[-1]
    assert (veil.get_array()[:, :, 3] == 0).tolist() == handle.kept(x)["blocks.1"][1].tolist()
    assert list(veil.get_extent()) == [0, 6, 8, 0]
    with pytest.raises(ValueError, match=r"pass image\[None\]"):
        plot_kept(handle, x[0])


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    snn = to_snn(freeze(small_qnn(image_size=(8, 8))[0]))
    save(snn, "snn.safetensors")
    return snn


EVALUATE = ["evaluate", "snn.safetensors", "--data", "digits"]


def test_the_command_compares_a_saved_model_pruned_and_whole(saved, capsys, tmp_path):
    pruning = ["--keep", "0.25", "--blocks", "0", "1", "--plot", "sweep.png", "--json"]
    assert main([*EVALUATE, *pruning]) == 0
    figures = json.loads(capsys.readouterr().out)
    digits = load_split("digits", train=False)
    x = torch.stack([image for image, _ in digits])
    expected = statistics.fmean(hits(saved, x, digits.labels, 0.25, blocks="all"))
    assert figures["accuracy"] == figures["rows"][0]["accuracy"] == pytest.approx(expected)
    assert figures["rows"][0]["operations"] < figures["unpruned"]["operations"]
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")


def test_the_command_refuses_a_wrong_share_and_options_without_one(saved, capsys):
    with pytest.raises(SystemExit):
        main([*EVALUATE, "--keep", "80"])
    assert main([*EVALUATE, "--score", "random"]) == 1
    errors = capsys.readouterr().err
    assert "a share in (0, 1]" in errors and "add --keep" in errors


@pytest.mark.slow
def test_the_example_trains_sweeps_and_draws(tmp_path):
    with torch.enable_grad():
        found = run_example("prune_tokens.py", "--epochs", 1, "--out", tmp_path)["found"]
    assert found.unpruned.accuracy > 0.3 and len(found.rows) == 9
    assert sorted(path.name for path in tmp_path.iterdir()) == ["kept.png", "sweep.png"]
