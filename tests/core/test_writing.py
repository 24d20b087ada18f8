"""What a write does to its folder when it fails, is killed, or meets another."""

import os
import resource
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from lapis_snn import load, save
from lapis_snn.common import files
from lapis_snn.common.files import claiming, replacing
from tests.core.networks import small_vit


def write(path, text):
    with replacing(path) as temporary:
        temporary.write_text(text)


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_replaced_file_keeps_its_permissions_and_is_private_meanwhile(tmp_path, mode):
    write(tmp_path / "model", "old")
    (tmp_path / "model").chmod(mode)
    with replacing(tmp_path / "model") as temporary:
        temporary.write_text("new")
        assert stat.S_IMODE(temporary.stat().st_mode) == 0o600
    assert stat.S_IMODE((tmp_path / "model").stat().st_mode) == mode


def test_the_next_write_removes_a_killed_writers_part_but_not_a_living_ones(tmp_path):
    # By its path, which spares the child the import of torch.
    script = f"""if True:
        import runpy, sys
        files = runpy.run_path({files.__file__!r})
        with files["claiming"]("model"), files["replacing"]("model") as part:
            part.write_text("half")
            print(part, flush=True)
            sys.stdin.read()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, **pipes) as child:
        part = Path(child.stdout.readline().strip())
        write(tmp_path / "other", "other")
        assert part.read_text() == "half"
        with pytest.raises(ValueError, match="another run is"), claiming(tmp_path / "model"):
            pass
        child.send_signal(signal.SIGKILL)
    with claiming(tmp_path / "model"):
        write(tmp_path / "model", "whole")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "other"]


def test_two_writes_of_one_process_do_not_meet(tmp_path):
    with replacing(tmp_path / "model") as first:
        first.write_text("first")
        write(tmp_path / "model", "second")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["first"]


def test_a_file_system_without_locks_is_still_written_to(tmp_path, monkeypatch):
    def unsupported(*_, **__):
        raise NotImplementedError

    monkeypatch.setattr("filelock.FileLock.acquire", unsupported)
    with claiming(tmp_path / "model"):
        write(tmp_path / "model", "whole")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["whole"]


def assert_a_full_disk_loses_nothing(writer, path):
    """``writer(path)`` under a limit on the size of files, as ``ulimit -f`` sets."""
    path.write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        with pytest.raises(OSError, match=f"cannot write .*{path.name}: File too large"):
            writer(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [file.read_text() for file in path.parent.iterdir()] == ["old"]


def test_a_model_that_finds_no_room_leaves_the_older_file(tmp_path):
    assert_a_full_disk_loses_nothing(lambda path: save(small_vit(), path), tmp_path / "model")


def test_an_unreadable_file_is_not_called_missing(tmp_path, monkeypatch):
    save(small_vit(), tmp_path / "model")
    (tmp_path / "model").chmod(0)
    tmp_path.chmod(0o755)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("lapis_snn.storage.networks._SHIPPED", Path())
    # Permissions do not bind root.
    user = os.geteuid()
    os.seteuid(user or 65_534)
    try:
        with pytest.raises(PermissionError, match="model"):
            load("model")
    finally:
        os.seteuid(user)


def test_a_pipe_is_refused_and_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="not an ordinary file"):
        load(tmp_path / "pipe")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no such names")
def test_a_file_whose_name_is_not_utf_8_opens(tmp_path):
    save(small_vit(), tmp_path / os.fsdecode(b"caf\xe9"))
    assert load(tmp_path / os.fsdecode(b"caf\xe9")).architecture.classes == 4
