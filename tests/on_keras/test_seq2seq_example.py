import importlib
import itertools

from benchmarks.harness import ROOT


def test_the_example_learns_a_users_pairs(tmp_path, monkeypatch, capsys):
    words = ["".join(word) for size in (2, 3) for word in itertools.product("abcde", repeat=size)]
    lines = ["\ufeffsource\ttarget", "", *(f"{word}\t{' '.join(word.upper())}" for word in words)]
    (tmp_path / "pairs.tsv").write_bytes("\r\n".join(lines).encode())
    monkeypatch.syspath_prepend(ROOT / "examples")
    example = importlib.import_module("seq2seq_keras")
    assert example.main(["--pairs", str(tmp_path / "pairs.tsv"), "--epochs", "25"]) < 0.25
    assert " -> " in capsys.readouterr().out
