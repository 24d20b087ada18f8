"""Downloading and unpacking archives, so that a failure leaves no half file."""

import shutil
import tarfile
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from lapis_snn.common.extras import require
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
        if _md5(folder / archive.name) != archive.md5:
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
    pooch = require("pooch", "tonic")

    def check_answer(response: Any, **_: object) -> None:
        if response.status_code < 300 and response.headers.get("content-length") == "0":
            raise OSError(f"the server sent an empty answer (HTTP {response.status_code})")

    with (
        replacing(path) as temporary,
        tqdm(desc=archive.name, total=1, unit="B", unit_scale=True) as bar,
    ):
        try:
            options = {"timeout": PATIENCE_SECONDS, "hooks": {"response": check_answer}}
            pooch.HTTPDownloader(bar, BLOCK_BYTES, **options)(archive.url, temporary, None)
            if (md5 := _md5(temporary)) != archive.md5:
                raise OSError(f"its MD5 checksum is {md5}, not {archive.md5}")
        except OSError as error:
            raise OSError(
                f"could not download {archive.url}: {error}; try again, or fetch it in a browser "
                f"and save it as {path}"
            ) from error


def _md5(path: Path) -> str | None:
    return require("pooch", "tonic").file_hash(str(path), "md5") if path.is_file() else None


def _unpack(path: Path, folder: str) -> None:
    if path.suffix != ".zip" and hasattr(tarfile, "data_filter"):
        shutil.unpack_archive(path, folder, filter="data")
    else:
        shutil.unpack_archive(path, folder)
