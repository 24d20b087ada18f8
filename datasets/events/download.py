"""Downloading and unpacking archives, so that a failure leaves no half file."""

import hashlib
import shutil
import tarfile
import tempfile
import urllib.request
from collections.abc import Sequence
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import BinaryIO

from tqdm.auto import tqdm

from lapis_snn.common.files import replacing

FIGSHARE = "https://ndownloader.figshare.com/files"
PATIENCE_SECONDS = 60
BLOCK_BYTES = 2**20


@dataclass(frozen=True)
class Archive:
    """A published zip or tar file."""

    name: str
    url: str
    md5: str


def download_and_unpack(archives: Sequence[Archive], folder: Path) -> None:
    """Fetch each archive that ``folder`` does not hold intact, and unpack all of them there."""
    folder.mkdir(parents=True, exist_ok=True)
    for archive in archives:
        if not _is_intact(folder / archive.name, archive.md5):
            _download(archive, folder / archive.name)
    # The search for a copy passes over hidden folders, so it never meets half a set.
    with tempfile.TemporaryDirectory(prefix=".unpacking-", dir=folder) as staging:
        for archive in tqdm(archives, "Unpacking", unit="archive"):
            _unpack(folder / archive.name, staging)
        for unpacked in list(Path(staging).iterdir()):
            target = folder / unpacked.name
            if target.is_dir():
                shutil.copytree(unpacked, target, copy_function=shutil.move, dirs_exist_ok=True)
            else:
                unpacked.replace(target)


def _download(archive: Archive, path: Path) -> None:
    with replacing(path) as temporary, temporary.open("wb") as file:
        try:
            _receive(archive, file)
        except (OSError, HTTPException) as error:
            raise OSError(
                f"could not download {archive.url}: {error}; try again, or fetch it in a browser "
                f"and save it as {path}"
            ) from error


def _receive(archive: Archive, file: BinaryIO) -> None:
    digest = hashlib.md5(usedforsecurity=False)
    with urllib.request.urlopen(archive.url, timeout=PATIENCE_SECONDS) as response:
        size = response.length
        with tqdm(desc=archive.name, total=size, unit="B", unit_scale=True) as progress:
            while block := response.read(BLOCK_BYTES):
                file.write(block)
                digest.update(block)
                progress.update(len(block))
    if file.tell() == 0:
        raise OSError(f"the server sent an empty answer (HTTP {response.status})")
    if size and file.tell() < size:
        raise OSError(f"the connection closed after {file.tell():,} of {size:,} bytes")
    if digest.hexdigest() != archive.md5:
        raise OSError(f"its MD5 checksum is {digest.hexdigest()}, not {archive.md5}")


def _is_intact(path: Path, md5: str) -> bool:
    if not path.is_file():
        return False
    digest = hashlib.md5(usedforsecurity=False)
    with path.open("rb") as file:
        while block := file.read(BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest() == md5


def _unpack(path: Path, folder: str) -> None:
    if path.suffix != ".zip" and hasattr(tarfile, "data_filter"):
        shutil.unpack_archive(path, folder, filter="data")
    else:
        shutil.unpack_archive(path, folder)
