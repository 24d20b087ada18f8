"""Short digests, by which a sample is recognised under another name or in another folder."""

import hashlib
from collections.abc import Iterable
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

BLOCK_BYTES = 2**20


def text_digest(text: str) -> int:
    """Of a name, which may hold stray bytes."""
    return _digest([text.encode(errors="surrogatepass")])


def values_digest(values: ArrayLike) -> int:
    """Of an array's bytes."""
    return _digest([np.ascontiguousarray(values).tobytes()])


def file_digest(path: Path) -> int:
    """Of a file's bytes."""
    status = path.stat()
    return _file_digest(path.absolute(), status.st_size, status.st_mtime_ns, status.st_ino)


@lru_cache(2**18)
def _file_digest(path: Path, *state: int) -> int:
    with path.open("rb") as file:
        return _digest(iter(partial(file.read, BLOCK_BYTES), b""))


def _digest(blocks: Iterable[bytes]) -> int:
    """The first 8 bytes of the SHA-256. Saved files hold these, so they may never change."""
    total = hashlib.sha256()
    for block in blocks:
        total.update(block)
    return int.from_bytes(total.digest()[:8], "big", signed=True)
