"""Writing files so that a failure never leaves half of one, and two writers never share one."""

import errno
import os
import socket
import stat
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

PathLike = str | os.PathLike[str]

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_PART = ".lapis-snn-part-"
# Some shared file systems keep each machine's locks to itself, so a part names its machine.
_OUR_PART = f"{_PART}{zlib.crc32(os.fsencode(socket.gethostname())):08x}"
_SECONDS_A_DAY = 86_400
# A larger folder, such as a cache, is searched for leftovers only once in a process.
_QUICK_TO_LIST = 1000
_large_folders: set[Path] = set()


def as_path(path: PathLike) -> Path:
    """Expand ``~`` as a shell does, which leaves a name such as ``~draft.png`` alone."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def check_writable(path: PathLike) -> Path:
    """Refuse a path that could not be written, before any long work depends on it."""
    target = as_path(path)
    if target.is_dir():
        raise ValueError(f"{target} is a folder; name a file inside it")
    if target.exists() and not target.is_file():
        raise ValueError(f"{target} is not an ordinary file; choose another path")
    # A rename would replace it all the same.
    if target.exists() and not os.access(target, os.W_OK):
        raise ValueError(f"{target} is read-only; choose another path, or delete it")
    if not target.parent.is_dir():
        raise FileNotFoundError(
            f"cannot write {target}: there is no folder {target.parent}; create it first"
        )
    try:
        with _part_beside(target.resolve()) as probe:
            probe.touch()
    except OSError as error:
        raise ValueError(f"cannot write {target}: {error.strerror}; choose another path") from error
    return target


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, and rename it to ``path`` on success.

    An older file's permissions stay. Parts that killed writers left in the folder are removed.
    HDF5 crashes when a write fails, so give it a ``BytesIO``, and write that here.
    """
    target = check_writable(path).resolve()
    _remove_leftovers(target.parent)
    older = target.stat() if target.exists() else None
    with _part_beside(target) as temporary:
        if older:
            temporary.touch(0o600)
        try:
            yield temporary
        except OSError as error:
            if error.errno not in _NO_ROOM:
                raise
            advice = f"cannot write {target}: {os.strerror(error.errno)}; make room for it"
            raise OSError(error.errno, advice) from error
        if older:
            _take_permissions(temporary, older)
        temporary.replace(target)


@contextmanager
def claiming(path: PathLike) -> Iterator[None]:
    """Keep other runs from writing ``path`` meanwhile. A claim ends with its process."""
    target = check_writable(path).resolve()
    marker = target.with_name(f".lapis-snn-{zlib.crc32(os.fsencode(target.name)):08x}.lock")
    with _locking(marker, patience=0) as ours:
        if not ours:
            raise ValueError(f"another run is writing {path}; wait for it, or choose another name")
        yield


@contextmanager
def _part_beside(target: Path) -> Iterator[Path]:
    name = f"{_OUR_PART}{uuid.uuid4().hex}"
    part = target.with_name(f"{name}.part{target.suffix}")
    # Not on the part itself, which HDF5 would then refuse to open.
    with _locking(target.with_name(f"{name}.lock"), patience=10):
        try:
            yield part
        finally:
            part.unlink(missing_ok=True)


@contextmanager
def _locking(marker: Path, patience: float) -> Iterator[bool]:
    """Yield False if another holds the lock."""
    from filelock import FileLock, Timeout

    def remove_marker() -> None:
        with suppress(OSError):
            marker.unlink()

    with ExitStack() as stack:
        ours = True
        try:
            stack.enter_context(FileLock(marker, timeout=patience))
        except Timeout:
            ours = False
        except (NotImplementedError, OSError):
            # A file system without locks must still be written to.
            remove_marker()
        if ours:
            stack.callback(remove_marker)
        yield ours


def _remove_leftovers(folder: Path) -> None:
    if folder in _large_folders:
        return
    # Another user's leftovers are not ours to remove, and must not stop the write.
    with suppress(OSError):
        paths = list(folder.iterdir())
        if len(paths) > _QUICK_TO_LIST:
            _large_folders.add(folder)
        for marker in (x for x in paths if x.name.startswith(_PART) and x.suffix == ".lock"):
            with suppress(OSError):
                old = time.time() - marker.stat().st_mtime > _SECONDS_A_DAY
                if old or marker.name.startswith(_OUR_PART):
                    _remove_if_abandoned(marker)


def _remove_if_abandoned(marker: Path) -> None:
    from filelock import FileLock

    # Unlike a writer, this gives up where there are no locks. Timeout is an OSError.
    with suppress(NotImplementedError), FileLock(marker, timeout=0):
        for part in marker.parent.glob(f"{marker.stem}.part*"):
            part.unlink()
        marker.unlink()


def _take_permissions(path: Path, older: os.stat_result) -> None:
    # Only root may give a file away, and some file systems keep no permissions at all.
    if hasattr(os, "chown"):
        with suppress(OSError):
            os.chown(path, older.st_uid if os.geteuid() == 0 else -1, older.st_gid)
    with suppress(OSError):
        path.chmod(stat.S_IMODE(older.st_mode))
