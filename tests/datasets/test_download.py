import hashlib
import shutil
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from lapis_snn import datasets
from lapis_snn.datasets.events.download import Archive
from tests.datasets.writers import (
    assert_same_events,
    cifar_events,
    gesture_trials,
    write_cifar,
    write_gesture,
)
from tests.support import need

tonic_sets = need("lapis_snn.datasets.events.tonic_sets")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        status, body, length = self.server.answer(self.server.files[self.path])
        self.send_response(status)
        self.send_header("Content-Length", str(length))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def honest(body):
    return 200, body, len(body)


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves small copies of both sets from the loopback address, in place of their hosts."""
    monkeypatch.setenv("no_proxy", "*")
    server = HTTPServer(("127.0.0.1", 0), Handler)
    server.files, server.requests, server.answer = {}, [], honest

    def publish(folder, form):
        path = Path(shutil.make_archive(folder, form, folder.parent, folder.name))
        server.files[f"/{path.name}"] = content = path.read_bytes()
        url = f"http://127.0.0.1:{server.server_port}/{path.name}"
        return Archive(path.name, url, hashlib.md5(content).hexdigest())

    write_gesture(tmp_path / "host", "tonic", gesture_trials())
    write_cifar(tmp_path / "host", "published", numbers=range(2))
    zips = tuple(publish(path, "zip") for path in sorted(tmp_path.glob("host/CIFAR10-DVS/*")))
    test, train = (publish(path, "gztar") for path in sorted(tmp_path.glob("host/DVSGesture/*")))
    for name, archives in (
        ("DVS_GESTURE", {True: (train,), False: (test,)}),
        ("CIFAR10_DVS", {True: zips, False: zips}),
    ):
        monkeypatch.setattr(tonic_sets, name, replace(getattr(tonic_sets, name), archives=archives))
    thread = threading.Thread(target=server.serve_forever, args=(0.01,))
    thread.start()
    yield server
    server.shutdown()
    server.server_close()
    thread.join()


def test_only_the_part_that_is_asked_for_and_missing_is_downloaded(server, tmp_path, capsys):
    with pytest.raises(FileNotFoundError):
        datasets.DVSGesture(tmp_path / "data")
    assert server.requests == []
    for _ in range(2):
        assert len(datasets.DVSGesture(tmp_path / "data", download=True)) == 22
    assert server.requests == ["/ibmGestureTrain.tar.gz"]
    assert "ibmGestureTrain.tar.gz: 100%" in capsys.readouterr().err
    assert len(datasets.DVSGesture(tmp_path / "data", train=False, download=True)) == 11


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (lambda body: (202, b"", 0), r"empty answer \(HTTP 202\)"),
        (lambda body: (404, b"", 0), "404"),
        (lambda body: (200, body[:100], len(body)), "100 bytes read"),
        (lambda body: honest(body[::-1]), "checksum"),
    ],
)
def test_a_failed_download_says_why_and_leaves_no_file(server, tmp_path, answer, cause):
    server.answer = answer
    with pytest.raises(OSError, match=f"{cause}.*save it as .*ibmGestureTrain.tar.gz"):
        datasets.DVSGesture(tmp_path / "data", download=True)
    assert list((tmp_path / "data/DVSGesture").iterdir()) == []


def test_a_second_try_keeps_the_archives_that_arrived_intact(server, tmp_path):
    server.answer = lambda body: honest(body if len(server.requests) < 4 else b"")
    with pytest.raises(OSError, match=r"cat\.zip"):
        datasets.CIFAR10DVS(tmp_path / "data", download=True)
    with pytest.raises(FileNotFoundError, match="found no CIFAR10-DVS"):
        datasets.CIFAR10DVS(tmp_path / "data")
    (tmp_path / "data/CIFAR10DVS/bird.zip").write_bytes(b"")
    (tmp_path / "data/CIFAR10DVS/truck").mkdir()
    server.answer, server.requests = honest, []
    test = datasets.CIFAR10DVS(tmp_path / "data", train=False, download=True)
    assert (server.requests[0], len(server.requests)) == ("/bird.zip", 8)
    assert_same_events(test[9][0], cifar_events(9, 1), from_zero=True)
