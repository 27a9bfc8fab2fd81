import pytest

from tests.support.seq2seq_case import error_rate_on_a_users_pairs


@pytest.mark.slow
def test_the_example_learns_a_users_pairs(tmp_path, monkeypatch, capsys):
    assert error_rate_on_a_users_pairs("seq2seq_torch", tmp_path) < 0.25
    assert " -> " in capsys.readouterr().out
