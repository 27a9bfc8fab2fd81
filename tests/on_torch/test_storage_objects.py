"""Checkpoints as `torch.save` really writes them, with other things beside their tensors."""

import argparse
import collections
import datetime
import enum
import os
import pathlib
import random
import types
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from slimskip import SlimskipWarning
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


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_stored_objects_still_open(suffix):
    folder = pathlib.Path(__file__).parents[1] / "core" / "storage_version_1"
    assert_everyday(found := load(folder / f"objects{suffix}", framework="torch"))
    assert found["texts"].tolist() == ["é", "b"]
    python, numpy, legacy = found["generators"]
    assert python.random() == random.Random(2).random()
    assert numpy.random() == np.random.default_rng(2).random()
    assert legacy.rand() == np.random.RandomState(2).rand()
    assert torch.equal(found["torch"].get_state(), torch.Generator().manual_seed(2).get_state())
    assert found["device"] == torch.device("cuda:1")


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


@pytest.mark.parametrize("write", [torch.save, save])
def test_a_runs_settings_come_back_as_plain_values(tmp_path, write):
    write(types.SimpleNamespace(torch=torch.__version__, dtype=np.float32), tmp_path / "a.pt")
    expected = argparse.Namespace(torch=str(torch.__version__), dtype=np.dtype("float32"))
    assert repr(load(tmp_path / "a.pt")) == repr(expected)


@pytest.mark.parametrize("shape", [(20,), (3,), (4, 2)])
def test_a_block_that_another_program_has_resized_is_read_as_it_is_now(tmp_path, shape):
    path, x = tmp_path / "a.safetensors", torch.arange(8.0)
    save([x[:6], x[2:]], path)
    with safetensors.safe_open(path, "pt") as file:
        (name,), metadata = file.keys(), file.metadata()
    safetensors.torch.save_file({name: torch.ones(shape)}, path, metadata)
    with pytest.warns(SlimskipWarning, match="Another program"):
        assert load(path)[name].shape == shape


@pytest.mark.filterwarnings("ignore:.*separate copies")
def test_a_block_of_no_whole_number_of_elements_is_not_taken_for_a_changed_one(tmp_path):
    data = np.arange(10, dtype="uint8")
    save(views := [data[:8].view("int32"), data[2:].view("int32")], tmp_path / "a.safetensors")
    np.testing.assert_equal(load(tmp_path / "a.safetensors"), views)


def generators():
    spawned = np.random.default_rng([1, 2]).spawn(2)[1]
    names = ("MT19937", "PCG64DXSM", "Philox", "SFC64")
    found = [np.random.RandomState(1), np.random.RandomState(np.random.PCG64(1)), spawned]
    found += [np.random.Generator(getattr(np.random, name)(1)) for name in names]
    found += [np.random.Philox(1), np.random.SeedSequence(np.arange(3)), random.Random(1)]
    found.append(torch.Generator().manual_seed(1))
    list(map(draw, found))  # a normal draw leaves a spare one in the state
    return found


def draw(source):
    match source:
        case random.Random():
            return source.gauss()
        case torch.Generator():
            return torch.randn(3, generator=source).tolist(), source.initial_seed()
        case np.random.RandomState():
            return source.randn(3).tolist()
        case np.random.SeedSequence():
            return source.spawn(1)[0].generate_state(2).tolist()
    source = np.random.default_rng(source)
    return source.random(3, np.float32).tolist(), source.spawn(1)[0].random()


def texts():
    names = np.array([["cat", "猫", ""], ["a", "bb", "ccc"]])
    mixed = np.array([["a", None], [1.5, b"b"]], object)
    return [names, names.T, names[:0], names.astype(">U4"), np.array(b"x"), mixed, mixed.T]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_generators_resume_and_arrays_of_text_come_back(tmp_path, protocol):
    def assert_same(found):
        assert list(map(type, found[0])) == list(map(type, generators()))
        assert list(map(draw, found[0])) == list(map(draw, generators()))
        for array, text in zip(found[1], texts(), strict=True):
            assert array.dtype.kind == text.dtype.kind and array.shape == text.shape
            assert array.tolist() == text.tolist()

    path, other = tmp_path / "a.pt", tmp_path / "b.safetensors"
    torch.save([generators(), texts(), torch.ones(9999)[:1]], path, pickle_protocol=protocol)
    assert main(["shrink", str(path)]) == main(["shrink", str(path), str(other)]) == 0
    save(load(other, framework="torch"), tmp_path / "c.pt")
    for each in (path, other, tmp_path / "c.pt"):
        assert_same(load(each, framework="torch"))
        assert load(each)[0][-1].tolist() == generators()[-1].get_state().tolist()
    assert_same(torch.load(tmp_path / "c.pt", weights_only=False))


class Reduced:
    def __init__(self, *parts):
        self.parts = parts

    def __reduce__(self):
        return self.parts


def test_generators_of_numpy_1_are_read_and_shared_ones_stay_shared(tmp_path):
    generator, shared = np.random.default_rng(1), torch.Generator()
    old = Reduced(generator.__reduce__()[0], ("PCG64",), generator.bit_generator.state)
    torch.save([old, old, shared, shared], tmp_path / "a.pt")
    found = load(tmp_path / "a.pt", framework="torch")
    assert found[0].random() == generator.random()
    assert found[0] is found[1] and found[2] is found[3]


@pytest.mark.parametrize(
    "change", [{"bit_generator": "seed"}, {"state": {"key": [1] * 624, "pos": -9}}, {"state": 1}]
)
def test_a_generator_with_an_impossible_state_is_refused(tmp_path, change):
    function, _, state = np.random.RandomState(1).__reduce__()
    torch.save({"rng": Reduced(function, ("MT19937",), state | change)}, tmp_path / "a.pt")
    with pytest.raises(ValueError, match="randomstate_ctor' at 'rng'"):
        load(tmp_path / "a.pt")


def test_shard_does_not_drop_an_array_of_text_silently(tmp_path, capsys):
    torch.save({"x": torch.ones(2), "names": np.array(["a", "b"])}, tmp_path / "a.pt")
    assert main(["shard", str(tmp_path / "a.pt"), str(tmp_path / "set"), "-n2"]) == 1
    assert "'names' cannot be a field" in capsys.readouterr().err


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


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("is_zip", [True, False])
def test_unknown_objects_are_left_out_on_request_and_named(tmp_path, protocol, is_zip):
    path, day, weight = tmp_path / "a.pt", datetime.date(2020, 1, 2), torch.rand(3)
    weight.made, weight.unit = day, "m"
    state = nn.BatchNorm1d(2).state_dict()
    checkpoint = {
        "state": state,
        "model": nn.Linear(1, 1),
        "weights": (weight, [day, 2, nn.ReLU, bytearray(b"a")], weight),
        "config": argparse.Namespace(lr=0.1, split=Split.TRAIN),
        "sizes": {Split.TRAIN: 9, (1, 2): {3, day}},
    }
    options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": is_zip}
    torch.save(everyday() | checkpoint, path, **options)
    with pytest.raises(ValueError, match="skip_unknown=True"):
        load(path)
    with pytest.warns(SlimskipWarning, match="left out") as caught:
        found = load(path, framework="torch", skip_unknown=True)
    (warning,) = caught
    places = ["'weights.0.made'", *(f"'weights.1.{index}'" for index in (0, 2, 3))]
    places += ["'model' ('torch.nn.modules.linear.Linear')", "'config.split'"]
    places += ["an entry of 'sizes'", "a member of 'sizes.(1, 2)'"]
    assert [place for place in places if place not in str(warning.message)] == []
    assert warning.filename == __file__
    assert_everyday(found)
    torch.testing.assert_close(found["state"], state, rtol=0, atol=0)
    assert found["state"]._metadata == state._metadata and "model" not in found
    first, items, again = found["weights"]
    assert torch.equal(first, weight) and first is again and vars(first) == {"unit": "m"}
    assert items == [None, 2, None, None]
    assert found["config"] == argparse.Namespace(lr=0.1) and found["sizes"] == {(1, 2): {3}}


@pytest.mark.filterwarnings("error")
def test_skipping_is_silent_if_nothing_is_unknown_and_refuses_if_everything_is(tmp_path):
    torch.save(everyday(), path := tmp_path / "a.pt")
    assert_everyday(load(path, framework="torch", skip_unknown=True))
    torch.save(nn.Linear(1, 1), path)
    with pytest.raises(ValueError, match=r"wrote it\. Received: .*Linear'$"):
        load(path, skip_unknown=True)
    torch.save({Split.TRAIN: 1}, path)
    with pytest.raises(ValueError, match=r"skip_unknown=True.*Split"):
        load(path)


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
    small |= {"rng": np.random.default_rng(1), "texts": texts()[-3:]}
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
