"""The README as a package index needs it, where a relative link leads nowhere.

LAPIS_SNN_FILES is the address under which the repository's files are served. Without it, such
links become plain text, and pictures are left out.
"""

import os
import re
from pathlib import Path

from setuptools import setup


def for_an_index(readme: str, files: str | None) -> str:
    def rewritten(link: re.Match[str]) -> str:
        picture, text, path = link.groups()
        if files:
            return f"{picture}[{text}]({files.rstrip('/')}/{path})"
        return "" if picture else text

    return re.sub(r"(!?)\[([^]]*)\]\((?!https?:)([^)]*)\)", rewritten, readme)


if __name__ == "__main__":
    readme = Path("README.md").read_text("utf-8")
    setup(long_description=for_an_index(readme, os.environ.get("LAPIS_SNN_FILES")))
