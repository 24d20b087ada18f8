"""The Python blocks of each page run in order, in a folder whose ``data`` is the real data."""

import re
import runpy

import pytest

from tests.interface import RELEASED
from tests.support import ROOT, need, real_data

LAVA_PAGE = ROOT / "docs" / "how-to" / "lava.md"


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text("utf-8"))


def python_blocks(page):
    return blocks(page, "python")


def run_page(page, folder, monkeypatch):
    source = "\n".join(python_blocks(page))
    if '"data' in source:
        (folder / "data").symlink_to(real_data())
    monkeypatch.chdir(folder)
    exec(compile(source, page.name, "exec"), {"__name__": "__main__"})


PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
# The README's lines build on each other, and tests/readme runs them in a fresh clone.
MANUAL = [page for page in PAGES if page != ROOT / "README.md"]


@pytest.mark.parametrize(
    "page", [p for p in MANUAL if p != LAVA_PAGE and python_blocks(p)], ids=lambda page: page.name
)
def test_the_examples_of_a_page_run(page, tmp_path, monkeypatch):
    run_page(page, tmp_path, monkeypatch)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).replace(" ", "-").lower() for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_of_a_page_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_reference_has_every_public_module():
    listed = re.findall(r"automodule:: (\S+)", (ROOT / "docs/reference/api.rst").read_text("utf-8"))
    # The architecture page shows those that a new layer type needs.
    listed += re.findall(r"from (\S+) import", (ROOT / "docs/architecture.md").read_text("utf-8"))
    assert set(listed) >= {x.partition(":")[0] for x in RELEASED if x.startswith("lapis_snn")}


def test_a_package_index_gets_no_link_that_leads_nowhere():
    need("setuptools")
    for_an_index = runpy.run_path(str(ROOT / "setup.py"))["for_an_index"]
    text = "![a](docs/a.png) [b](docs/b.md#c) [d](https://example.org)"
    assert for_an_index(text, None) == " b [d](https://example.org)"
    assert for_an_index(text, "https://example.org/files/") == (
        "![a](https://example.org/files/docs/a.png) [b](https://example.org/files/docs/b.md#c) "
        "[d](https://example.org)"
    )
