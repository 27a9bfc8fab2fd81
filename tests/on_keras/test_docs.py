import pytest

from tests.support.doc_blocks import pages_for, run_page
from tests.support.on_keras.dense_tools import ON_TENSORFLOW

FRAMEWORKS = ("keras", "tensorflow") if ON_TENSORFLOW else ("keras",)

# Where one process has both, a page's torch blocks run too, as they would for its reader.
WITH_OTHERS = FRAMEWORKS if ON_TENSORFLOW else ("numpy", "torch", *FRAMEWORKS)


@pytest.mark.parametrize("page", pages_for(*FRAMEWORKS), ids=lambda page: page.name)
def test_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(page, *WITH_OTHERS)
