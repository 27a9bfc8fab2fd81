"""`slimskip shard` and `slimskip inspect`. `shrink` needs bloated files, and so torch's tests."""

import io
import sys

import numpy as np
import pytest

from slimskip.cli import main
from slimskip.storage import ShardLoader, save

X, Y = np.arange(30, dtype=np.float32).reshape(10, 3), np.arange(10)


@pytest.fixture(autouse=True)
def sources(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save({"x": X[:3], "y": Y[:3], "note": "first"}, "été 1.pt")
    save({"y": Y[3:], "x": X[3:]}, "été 2.safetensors")
    save({"x": X, "y": Y[:9], "mean": np.array(1.0)}, "uneven.pt")
    save((X, Y), "pair.pt")
    for name, array in {"x1": X[:4], "x2": X[4:], "y": Y, "fold=1": X}.items():
        np.save(name, array)
    np.savez("stored.npz", x=np.asfortranarray(X), y=Y.astype(">i8"))
    np.savez_compressed("packed.npz", x=X, y=Y, words=np.array(["a"] * 10))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["été 1.pt", "été 2.safetensors"], {"x": X, "y": Y}),
        (["x=x1.npy", "y=y.npy", "x=x2.npy"], {"x": X, "y": Y}),
        (["x1.npy", "x2.npy"], {"data": X}),
        (["fold=1.npy"], {"data": X}),
        (["stored.npz"], {"x": X, "y": Y}),
        (["--fields", "x", "y", "--quiet", "packed.npz"], {"x": X, "y": Y}),
        (["pair.pt"], {"0": X, "1": Y}),
        (["--fields", "x", "--quiet", "uneven.pt"], {"x": X}),
    ],
)
def test_shard_joins_and_pairs_its_sources(capsys, arguments, expected):
    assert main(["shard", *arguments, "mon jeu", "--samples-per-shard", "4"]) == 0
    assert "10 samples in 3 shards" in capsys.readouterr().out
    (batch,) = ShardLoader("mon jeu", 10, shuffle=False)
    assert {k: v.tolist() for k, v in batch.items()} == {k: v.tolist() for k, v in expected.items()}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["x1.npy", "y.npy", "set"], "Say which field"),
        (["x=x1.npy", "y=y.npy", "set"], "'x' has 4 samples in x1.npy; 'y' has 10"),
        (["x=x1.npy", "x=y.npy", "set"], "y.npy: Samples of 'x' must be float32 [3]"),
        (["uneven.pt", "set"], "choose them with --fields"),
        (["uneven.pt", "set", "--fields", "x", "y"], "uneven.pt: Fields must be of equal length"),
        (["uneven.pt", "set", "--fields", "x", "z"], "--fields z"),
        (["packed.npz", "set"], "'words' cannot be a field; choose the others with --fields"),
        (["absent.pt", "set"], "absent.pt"),
        (["x1.npy", "x2.npy"], "must be a folder"),
    ],
)
def test_shard_explains_bad_sources(tmp_path, capsys, arguments, message):
    assert main(["shard", "-n", "4", *arguments]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "set").exists()


def test_shard_refuses_truncated_and_pickled_npy_files(tmp_path, capsys):
    (tmp_path / "cut.npy").write_bytes((tmp_path / "y.npy").read_bytes()[:-1])
    np.save("objects.npy", np.array([{}]))
    for name, cause in {"cut.npy": "is truncated", "objects.npy": "must hold numbers"}.items():
        assert main(["shard", name, "set", "-n4"]) == 1
        assert f"{name}: The file {cause}" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["stored.npz", "packed.npz"])
def test_shard_refuses_a_damaged_npz_file(tmp_path, capsys, name):
    whole = bytearray((tmp_path / name).read_bytes())
    whole[whole.index(b"PK\x03\x04", 1) - 9] ^= 1
    (tmp_path / name).write_bytes(whole)
    assert main(["shard", name, "set", "-n4", "--fields", "x"]) == 1
    assert f"{name}: 'x.npy': The file" in capsys.readouterr().err
    assert not (tmp_path / "set").exists()


def test_shard_refuses_a_damaged_source(tmp_path, capsys):
    path = tmp_path / "pair.pt"
    path.write_bytes(path.read_bytes().replace(X.tobytes(), (X + 1).tobytes()))
    assert main(["shard", "pair.pt", "set", "-n4"]) == 1
    assert "pair.pt: The file was altered" in capsys.readouterr().err
    assert not (tmp_path / "set").exists()


def test_shard_replaces_a_set_only_when_told_to():
    assert main(["shard", "x1.npy", "set", "-n4"]) == 0
    assert main(["shard", "x2.npy", "set", "-n4"]) == 1
    assert ShardLoader("set", 1).num_samples == 4
    assert main(["shard", "x2.npy", "set", "-n4", "--overwrite"]) == 0
    assert ShardLoader("set", 1).num_samples == 6


def test_inspect_lists_every_fault_of_a_set(tmp_path, capsys):
    main(["shard", "pair.pt", "set", "-n4"])
    assert main(["inspect", "set/index.json"]) == 0
    assert "checksums match" in capsys.readouterr().out
    first, second, _ = sorted((tmp_path / "set").glob("shard*"))
    first.write_bytes(first.read_bytes()[:-1] + b"!")
    assert main(["inspect", "set", "--quick", "--quiet"]) == 0
    second.unlink()
    assert main(["inspect", "set"]) == 1
    printed = capsys.readouterr()
    assert "2 of 3 shards" in printed.out
    altered, missing = printed.err.splitlines()
    assert first.name in altered and "altered" in altered
    assert second.name in missing and "missing" in missing


def test_inspect_prints_names_as_text(capsys):
    save({"\x1b[2J": X}, "odd.safetensors")
    assert main(["inspect", "odd.safetensors"]) == 0
    printed = capsys.readouterr().out
    assert "120 B used" in printed
    assert "\x1b" not in printed


def test_inspect_copes_with_a_console_that_lacks_a_names_letters(monkeypatch):
    save({"重み": X}, "模型.pt")
    monkeypatch.setattr(sys, "stdout", console := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert main(["inspect", "模型.pt"]) == 0
    console.flush()
    assert b"'\\u91cd\\u307f': float32" in console.buffer.getvalue()
