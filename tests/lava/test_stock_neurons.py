"""Networks that were frozen for Loihi, in the bit-accurate models of Lava's own processes."""

import h5py
import pytest
import torch
from lava.proc.conv.models import PyConvModelFixed

from lapis_snn.converters import export_lava, freeze, load_lava, quantize, to_snn
from lapis_snn.converters.export.lines import input_times
from lapis_snn.converters.export.stock.map_nodes import to_stock_circuit
from lapis_snn.converters.export.stock.simulate import simulate
from tests.export.networks import STOCK_MODELS, TwoWays, digits, for_loihi, three_inputs

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@pytest.mark.parametrize("make", STOCK_MODELS, ids=lambda make: make.__name__)
def test_every_spike_and_logit_of_samples_in_a_pipeline_is_the_snns(make, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "lapis_snn.converters.export.lava.run_circuit.QuickConvModel", PyConvModelFixed
    )
    snn, (images, _) = for_loihi(make), digits(4)
    assert len(snn(images).unique(dim=0)) > 2
    report = export_lava(snn, tmp_path / "net.h5", verify_on=[images])
    assert (report.verified_samples, report.overflows) == (4, [])
    with h5py.File(tmp_path / "net.h5") as file:
        kinds = {process.attrs["kind"] for process in file["process"].values()}
    assert kinds <= {"LIF", "LIFReset", "Conv", "Sparse"}


def test_several_inputs_and_outputs_in_several_runs(tmp_path, monkeypatch):
    x = three_inputs()
    snn = to_snn(freeze(quantize(TwoWays(), [x], window=3, input_window=7), target="loihi"))
    monkeypatch.setattr("lapis_snn.converters.export.lava.run_circuit.INPUTS_IN_A_RUN", 5000)
    x = {key: batch[:5] for key, batch in x.items()}
    assert export_lava(snn, tmp_path / "net.h5", verify_on=[x]).verified_samples == 5


def test_verification_notices_a_wrong_spike_that_no_logit_shows(tmp_path):
    x, layers = torch.rand(64, 4000), [torch.nn.Linear(4000, 2), torch.nn.ReLU()]
    model = torch.nn.Sequential(*layers, torch.nn.Linear(2, 2))
    snn = to_snn(freeze(quantize(model, [x], 15, input_window=15), target="loihi"))
    snn["2"].weight[:, 0] = 0
    with pytest.raises(ValueError, match=r"the spikes of 1 differ.*pass the range"):
        export_lava(snn, tmp_path / "net.h5", verify_on=[(model[0].weight[:1] > 0).float()])
    assert list(tmp_path.iterdir()) == []


def test_our_arithmetic_is_lavas_also_with_the_smallest_decay(tmp_path):
    snn, (images, _) = for_loihi(STOCK_MODELS[-1]), digits(4)
    export_lava(snn, tmp_path / "net.h5")
    with h5py.File(tmp_path / "net.h5", "r+") as file:
        for process in file["process"].values():
            if "du" in process and process["du"][()] == -1:
                process["du"][()] = 0
    circuit = to_stock_circuit(snn, lag=1)
    *_, readout = simulate(circuit, input_times(snn, images), current_decay=1)
    logits = (readout.voltage * torch.tensor(circuit.units["logits"])).float()
    assert torch.equal(load_lava(tmp_path / "net.h5")(images), logits)
    assert not torch.equal(snn(images), logits)
