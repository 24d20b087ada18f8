"""Users' text, such as the name of a class, a layer or a file, on its way to a screen or a plot."""

import unicodedata

# Controls, line breaks, halves of surrogate pairs, and what is no character at all.
_NEVER_SHOWN = {"Cc", "Zl", "Zp", "Cs", "Cn"}
# These would reverse or move the text around the name.
_REORDERING = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}


def printable(name: object) -> str:
    r"""Spell out line breaks, terminal codes and stray bytes; every script's letters stay.

    In a plot, also pass ``parse_math=False``.

    >>> print(printable("犬\x1b[2J\n\udcff"))
    犬\x1b[2J\n\udcff
    """
    return "".join(ascii(letter)[1:-1] if _acts(letter) else letter for letter in str(name))


def _acts(letter: str) -> bool:
    return (
        unicodedata.category(letter) in _NEVER_SHOWN
        or unicodedata.bidirectional(letter) in _REORDERING
    )
