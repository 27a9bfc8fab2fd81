"""Checkpoints as `torch.save` really writes them, with other things beside their tensors."""

import argparse
import collections
import datetime
import enum
import os
import pathlib
import random
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

from slimskip.cli import main
from slimskip.storage import load, save

PROTOCOLS = [2, 4, 5]


def everyday():
    return {
        "best": np.mean([1.0, 2.0]),
        "counts": [np.int32(3), np.bool_(True), np.str_("é"), np.str_("")],
        "arrays": [np.arange(6, dtype=">f4").reshape(2, 3).T, np.ones((0, 2)), np.array(2j)],
        "numpy": np.random.RandomState(1).get_state(),
        "generator": np.random.default_rng(1).bit_generator.state,
        "python": random.Random(1).getstate(),
        "args": argparse.Namespace(lr=0.1, out=pathlib.Path("runs/a"), dtype=torch.bfloat16),
        "history": collections.defaultdict(list, loss=[np.float32(0.5)]),
        "dtype": np.dtype("int16"),
    }


def assert_everyday(found):
    np.testing.assert_equal({name: found[name] for name in everyday()}, everyday())
    (resumed := np.random.RandomState()).set_state(found["numpy"])
    assert resumed.rand() == np.random.RandomState(1).rand()


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_everyday_values_are_read_as_data_and_written_again(tmp_path, protocol):
    path, other = tmp_path / "a.pth.tar", tmp_path / "b.safetensors"
    torch.save({**everyday(), "mask": nn.Buffer(torch.ones(9)[:2])}, path, pickle_protocol=protocol)
    assert main(["shrink", str(path), str(other)]) == 0
    for each in (path, other):
        assert_everyday(found := load(each, framework="torch"))
        assert isinstance(found["mask"], nn.Buffer) and isinstance(found["arrays"][0], np.ndarray)
    save(found, path)
    assert repr(load(path, framework="torch")["args"]) == repr(everyday()["args"])
    np.testing.assert_equal(load(path)["numpy"], everyday()["numpy"])
    assert torch.load(path, weights_only=False)["args"] == everyday()["args"]


class Split(enum.Enum):
    TRAIN = 1


class Marked(torch.Tensor):
    pass


class Slotted:
    __slots__ = ("me", "tensor")


def odd_objects(data):
    slotted, loop = Slotted(), ([],)
    slotted.me, slotted.tensor = slotted, data[5]
    loop[0].append(loop)
    model = nn.Sequential(nn.Linear(100, 1), nn.ReLU())
    model[0].weight = nn.Parameter(data[7:8])
    return {
        "model": model,
        "slotted": slotted,
        "loop": loop,
        "subclass": data[9].as_subclass(Marked),
        "queue": collections.deque([data[5]]),
        "alike": {
            "words": ["cpu", "storage", "0", np.array(["cat", "dog"])],
            Split.TRAIN: [frozenset([1]), range(3), datetime.date(2020, 1, 2), 2**3000],
            "conjugate": torch.tensor([1j, 2j]).conj(),
            "sparse": torch.eye(3).to_sparse(),
        },
    }


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_shrink_and_inspect_carry_any_other_object_through(tmp_path, capsys, protocol):
    path, data = tmp_path / "a.ckpt", torch.rand(1000, 100)
    torch.save(everyday() | (before := odd_objects(data)), path, pickle_protocol=protocol)
    assert main(["inspect", str(path)]) == 0
    assert "'model._modules.0._parameters.weight': float32 [1, 100]" in capsys.readouterr().out
    assert main(["shrink", str(path)]) == 0
    assert path.stat().st_size < 20_000
    assert_everyday(after := torch.load(path, weights_only=False))
    assert repr(after["alike"]) == repr(before["alike"])
    assert after["slotted"].me is after["slotted"] and after["loop"][0][0] is after["loop"]
    assert torch.equal(after["model"](data), before["model"](data))
    assert type(after["subclass"]) is Marked and torch.equal(after["subclass"], data[9])
    assert after["queue"][0].data_ptr() == after["slotted"].tensor.data_ptr()
    assert torch.equal(after["queue"][0], data[5])
    torch.save({"model": before["model"]}, path)
    assert main(["shrink", str(path), str(tmp_path / "b.safetensors")]) == 1
    assert "torch.nn.modules.container.Sequential' at 'model'" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:.*(TypedStorage|quantiz)")
def test_a_storage_that_something_else_uses_stays_whole(tmp_path):
    path, data = tmp_path / "a.pt", torch.arange(100, dtype=torch.uint8)
    quantized = torch.quantize_per_tensor(torch.arange(4.0), 0.5, 0, torch.qint8)
    torch.save([torch.ones(9999)[:1], data[3:5], data.untyped_storage(), quantized], path)
    assert main(["shrink", str(path)]) == 0
    one, part, whole, found = torch.load(path, weights_only=True)
    assert (one.untyped_storage().nbytes(), whole.tolist()) == (4, data.tolist())
    assert part.data_ptr() == whole.data_ptr() + 3 and torch.equal(found, quantized)


def test_no_command_runs_code_from_a_file(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path = tmp_path / "a.pt"
    torch.save({"x": torch.ones(99)[:4], "call": MakesAFolder()}, path)
    commands = ["inspect"], ["shrink"], ["shard", "--fields", "x", "-n2"]
    for command in commands:
        assert main([*command, str(path), *[str(tmp_path / "set")] * ("shard" in command)]) == 0
    with pytest.raises(ValueError, match=r"run code.*mkdir' at 'call'"):
        load(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.filterwarnings("ignore:invalid escape")
def test_a_randomly_damaged_pickle_gives_a_result_or_a_named_error(tmp_path, capsys):
    path, choose = tmp_path / "a.pt", random.Random(0)
    small = {name: value for name, value in everyday().items() if name not in ("numpy", "python")}
    torch.save(small | {"w": nn.Buffer(torch.ones(99)[:2]), "odd": Split.TRAIN}, path)
    with zipfile.ZipFile(path) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    whole, refused = records["a/data.pkl"], 0
    for _ in range(400):
        damaged = bytearray(whole)
        damaged[choose.randrange(len(whole))] = choose.choice(whole)
        with zipfile.ZipFile(path, "w") as archive:
            for name, data in (records | {"a/data.pkl": damaged}).items():
                archive.writestr(name, bytes(data))
        refused += main(["inspect", str(path)])
        if main(["shrink", str(path)]):
            assert str(path) in capsys.readouterr().err
    assert 50 < refused < 400
