import pytest

from tests.support.doc_blocks import pages_for, run_page


@pytest.mark.parametrize("page", pages_for("numpy", "torch"), ids=lambda page: page.name)
def test_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(page, "numpy", "torch")
