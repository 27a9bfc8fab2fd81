"""A tensor's attributes are kept, or are named in an error."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
from monai.data import MetaTensor
from monai.transforms import Flip
from torch import nn

from slimskip.cli import main
from slimskip.storage import ShardLoader, load, save, write_shards
from tests.support.comparing import assert_same


def ours(path):
    return load(path, framework="torch")


def shrunk(obj, path):
    torch.save({**obj, "spare": torch.ones(999)[:1]}, source := path.with_name("source.pt"))
    assert main(["shrink", str(source), str(path)]) == 0


ROUTES = {
    "save, torch.load": (save, ".pt", torch.load),
    ".pt": (save, ".pt", ours),
    ".safetensors": (save, ".safetensors", ours),
    "torch.save, load": (torch.save, ".pt", ours),
    "shrink": (shrunk, ".pt", ours),
    "shrink to .safetensors": (shrunk, ".safetensors", ours),
}


def round_trip(route, obj, folder):
    write, suffix, read = ROUTES[route]
    write(obj, folder / f"a{suffix}")
    return read(folder / f"a{suffix}")


def marked(tensor, **attributes):
    vars(tensor).update(attributes)
    return tensor


class Measured(torch.Tensor):
    pass


class Slotted(torch.Tensor):
    __slots__ = ("unit",)


class Restoring(torch.Tensor):
    def __setstate__(self, state):
        raise AssertionError("no code may run")


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("kind", [nn.Parameter, nn.Buffer, torch.clone])
def test_attributes_keep_their_values_and_their_ties(route, kind, tmp_path):
    scale = marked(torch.arange(900.0)[:3], unit="mm")
    plain = {"rate": 0.1, "spacing": (1, 2.5), "log": [{"cap": float("inf")}], "as": torch.int8}
    weight = marked(kind(torch.ones(2)), scale=scale, **plain)
    other = marked(weight.detach(), rate=0.2)
    obj = {"weight": weight, "tied": weight, "other": other, "scale": scale}
    found = round_trip(route, obj, tmp_path)
    assert type(found["weight"]) is type(weight) and found["tied"] is found["weight"]
    assert vars(found["weight"]) == vars(weight) | {"scale": found["scale"]}
    assert found["scale"].tolist() == [0, 1, 2] and found["scale"].unit == "mm"
    assert found["other"].rate == 0.2 and found["other"].data_ptr() == found["tied"].data_ptr()


@pytest.mark.parametrize("route", list(ROUTES)[:3])
def test_a_meta_tensor_keeps_its_affine_and_can_be_transformed_back(route, tmp_path):
    scan = MetaTensor(torch.rand(1, 4, 5, 6), torch.diag(torch.tensor([2.0, 3, 4, 1])))
    flipped = (flip := Flip(0))(scan)
    found = round_trip(route, {"scan": flipped}, tmp_path)["scan"]
    assert type(found) is MetaTensor and torch.equal(found.affine, flipped.affine)
    back = flip.inverse(found)
    assert torch.equal(back, scan) and torch.equal(back.affine, scan.affine)


@pytest.mark.parametrize("route", list(ROUTES)[1:])
def test_a_subclass_is_read_only_if_torch_has_been_told_that_it_is_safe(route, tmp_path):
    obj = {"x": marked(torch.ones(2).as_subclass(Measured).requires_grad_(), unit=0.5)}
    with torch.serialization.safe_globals([Measured]):
        found = round_trip(route, obj, tmp_path)["x"]
    assert type(found) is Measured and found.unit == 0.5 and found.requires_grad and found.is_leaf
    with pytest.raises(ValueError, match=r"add_safe_globals.*\.Measured' at 'x'"):
        ours(tmp_path / f"a{ROUTES[route][1]}")


def test_no_class_gets_to_restore_its_own_state(tmp_path):
    torch.save(marked(torch.ones(2).as_subclass(Restoring), unit=1), tmp_path / "a.pt")
    with torch.serialization.safe_globals([Restoring]), pytest.raises(ValueError, match="Restor"):
        ours(tmp_path / "a.pt")


def slotted():
    tensor = torch.ones(2).as_subclass(Slotted)
    tensor.unit = "mm"
    return tensor


def holding_itself():
    tensor = torch.ones(2)
    return marked(tensor, parts=[tensor])


class Quantity(np.ndarray):
    pass


UNSTORABLE = {
    "object": (lambda: marked(torch.ones(2), hooks=[print]), r"at 'x\.hooks\.0'"),
    "slot": (slotted, r"Slotted with the attributes \['unit'\] at 'x'"),
    "own state": (lambda: marked(torch.ones(2).as_subclass(Restoring), unit=1), r"\['unit'\]"),
    "cycle": (holding_itself, "hold itself"),
    "array": (lambda: marked(np.ones(2).view(Quantity), unit="mm"), r"Quantity.*\['unit'\]"),
}


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
@pytest.mark.parametrize("name", UNSTORABLE)
def test_an_attribute_that_cannot_be_stored_is_named(name, suffix, tmp_path):
    build, message = UNSTORABLE[name]
    with pytest.raises(ValueError, match=message):
        save({"x": build()}, tmp_path / f"a{suffix}")
    assert not list(tmp_path.iterdir())


def test_a_foreign_attribute_is_named_by_load_and_carried_through_by_shrink(tmp_path, capsys):
    shrunk({"x": marked(torch.ones(2), rows=range(3))}, path := tmp_path / "a.pt")
    assert torch.load(path, weights_only=False)["x"].rows == range(3)
    with pytest.raises(ValueError, match=r"range' at 'x\.rows'"):
        ours(path)
    assert main(["shrink", str(path), str(tmp_path / "a.safetensors")]) == 1
    assert "at 'x.rows'" in capsys.readouterr().err


def test_arrays_lose_attributes_only_when_asked_to(tmp_path):
    save({"x": marked(torch.ones(2), affine=torch.eye(2))}, path := tmp_path / "a.pt")
    with pytest.raises(ValueError, match=r"framework=\"torch\".*\['affine'\] at 'x'"):
        load(path)
    assert_same(load(path, framework="numpy"), {"x": np.ones(2, "float32")}, None)


def test_other_readers_see_a_tensor_by_its_own_name_and_inspect_counts_it(tmp_path, capsys):
    scale, path = torch.ones(3), tmp_path / "a.safetensors"
    save({"x": marked(torch.ones(2), scale=scale, affine=torch.eye(4)), "scale": scale}, path)
    assert set(safetensors.torch.load_file(path)) == {"x", "scale", "x.affine"}
    assert main(["inspect", str(path)]) == 0
    assert "'x.affine': float32 [4, 4]" in capsys.readouterr().out


def test_a_file_whose_attribute_is_its_own_tensor_is_refused(tmp_path):
    save(marked(torch.ones(2), me=1), path := tmp_path / "a.safetensors")
    with safetensors.safe_open(path, "pt") as file:
        described = json.loads(file.metadata()["slimskip"])
    described["tensors"][0]["attributes"]["me"] = {"tensor": 0}
    tensors = {"tensor": torch.ones(2)}
    safetensors.torch.save_file(tensors, path, {"slimskip": json.dumps(described)})
    with pytest.raises(ValueError, match="hold itself"):
        ours(path)


@pytest.mark.parametrize("wrap", [lambda x: {"x": x}, lambda x: [{"x": x}], lambda x: {"x": [x]}])
def test_shards_name_the_attributes_that_they_cannot_hold(wrap, tmp_path):
    with pytest.raises(ValueError, match=r"Field 'x'.*attributes \['_meta'"):
        write_shards(wrap(MetaTensor(torch.ones(4, 2))), tmp_path / "set", 2)


def test_the_shard_command_names_them_too_and_takes_a_buffer(tmp_path, capsys):
    source, folder = tmp_path / "a.pt", str(tmp_path / "set")
    torch.save({"x": marked(torch.ones(4), unit=0.5), "y": nn.Buffer(torch.ones(4))}, source)
    assert main(["shard", str(source), folder, "-n", "2"]) == 1
    assert "['unit']" in capsys.readouterr().err
    assert main(["shard", str(source), folder, "-n", "2", "--fields", "y"]) == 0
    assert next(iter(ShardLoader(folder, batch_size=4)))["y"].tolist() == [1] * 4
