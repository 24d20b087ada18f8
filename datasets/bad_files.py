"""Reading many files, so that one message names all the bad ones."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tqdm.auto import tqdm

Item = TypeVar("Item")
Content = TypeVar("Content")

MOST_NAMED = 100


def read_each(
    items: Sequence[Item], read: Callable[[Item], Content], title: str, threads: int = 1
) -> Iterator[Content]:
    """Yield what ``read`` gives for each item, and at the end raise all its errors as one."""

    def attempt(item: Item) -> Content | ValueError | OSError:
        try:
            return read(item)
        except (ValueError, OSError) as error:
            return error

    errors: dict[str, Exception] = {}
    with ThreadPoolExecutor(threads) as pool:
        results = pool.map(attempt, items) if threads > 1 else map(attempt, items)
        for result in tqdm(results, title, len(items), leave=False, disable=None):
            if isinstance(result, Exception):
                errors[str(result)] = result
            elif not errors:
                yield result
    if len(errors) == 1:
        raise errors.popitem()[1]
    if errors:
        lines, more = list(errors)[:MOST_NAMED], len(errors) - MOST_NAMED
        lines += [f"and {more:,} more"] * (more > 0)
        raise ValueError("\n  ".join([f"{len(errors):,} files cannot be used:", *lines]))
