"""The Python blocks of each page run in order, in a folder whose ``data`` is the real data."""

import inspect
import re

import pytest

from tests.support import ROOT, need, real_data

LAVA_PAGE = ROOT / "docs" / "lava.md"


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def run_page(page, folder, monkeypatch):
    source = "\n".join(python_blocks(page))
    if '"data' in source:
        (folder / "data").symlink_to(real_data())
    monkeypatch.chdir(folder)
    exec(compile(source, page.name, "exec"), {"__name__": "__main__"})


PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if p != LAVA_PAGE and python_blocks(p)], ids=lambda page: page.name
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


def documented_names():
    names = {}
    for line in (ROOT / "docs" / "api.md").read_text("utf-8").splitlines():
        if line.startswith("| `lapis_snn"):
            module, *found = re.findall(r"`([\w.]+)`", line.partition(":")[0])
            names.setdefault(module, set()).update(found)
    # The Lava environment has its own tests of these.
    del names["lapis_snn.neurons.lava"]
    return names


@pytest.mark.parametrize(("module", "names"), documented_names().items(), ids=documented_names())
def test_the_reference_lists_what_a_module_exports(module, names):
    imported = need(module)
    exported = {name for name in imported.__all__ if not inspect.ismodule(getattr(imported, name))}
    assert exported - {"__version__"} == names
