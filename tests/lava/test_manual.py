"""The examples that need Lava: those of the manual's page, and those in docstrings."""

import doctest

from lapis_snn.neurons.lava import blocks
from tests.test_docs import LAVA_PAGE, run_page


def test_the_examples_of_the_page_run(tmp_path, monkeypatch):
    run_page(LAVA_PAGE, tmp_path, monkeypatch)
    assert {path.name for path in tmp_path.iterdir()} >= {"blocks.net", "cnn.h5", "cnn.nir"}


def test_the_examples_in_the_docstrings_of_the_blocks_run():
    failed, attempted = doctest.testmod(blocks)
    assert attempted > 0
    assert failed == 0
