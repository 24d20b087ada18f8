import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from lapis_snn import load
from lapis_snn.datasets import load_split


def launch(folder, machines, arguments):
    """Start a torchrun for each machine, on loopback, and give what they print together."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={machines}"]
    torchrun += [f"--nproc-per-node={2 // machines}", "--master-addr=127.0.0.1"]
    torchrun += [f"--master-port={port}", Path(__file__).with_name("two_processes.py")]
    env = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
    }

    def run(machine):
        return subprocess.check_output(
            [*torchrun, *arguments.split()],
            cwd=folder,
            env=env | {"PET_NODE_RANK": str(machine)},
            timeout=300,
        )

    with ThreadPoolExecutor(machines) as pool:
        return b"".join(pool.map(run, range(machines)))


@pytest.mark.parametrize("machines", [1, 2])
@pytest.mark.slow
def test_two_processes_train_one_model_and_score_each_sample_once(machines, tmp_path):
    arguments = "train --data digits --limit 101 --epochs 2 --averaging 0.9 --out qnn --json"
    # The processes get 51 and 50 samples, and so three micro-batches and two.
    arguments += " --micro-batch-size 25 --activation-checkpointing" * (machines == 2)
    output = launch(tmp_path, machines, arguments)

    first, second = (torch.load(tmp_path / f"notes-{rank}.pt") for rank in (0, 1))
    for weights in (second["weights"], load(tmp_path / "qnn").state_dict()):
        torch.testing.assert_close(weights, first["weights"], rtol=0, atol=0)
    assert (first["checkpoints"], second["checkpoints"]) == (2, 0)

    assert json.loads(output)["samples"] == 101
    test = load_split("digits", train=False)
    scored = torch.cat(first["scored"] + second["scored"]).flatten(1).tolist()
    assert sorted(scored) == sorted(test[index][0].flatten().tolist() for index in range(101))
