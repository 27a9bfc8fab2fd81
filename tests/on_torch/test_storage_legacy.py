"""The format that torch wrote before 1.6, and that it still writes on request."""

import os
import pickle
import random
import struct
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

from slimskip import SlimskipWarning
from slimskip.cli import main
from slimskip.storage import checks, load
from slimskip.storage.dtypes import DTYPES


@pytest.fixture
def path(tmp_path):
    torch.manual_seed(0)
    return tmp_path / "old.pth"


def save_legacy(obj, target, protocol=2):
    torch.save(obj, target, pickle_protocol=protocol, _use_new_zipfile_serialization=False)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_views_and_ties_are_kept_by_load_and_by_shrink(path, capsys, protocol):
    data = torch.rand(400, 64)
    views = {"rows": data[3:9], "turned": data[3:9].T, "column": data[100:200, 5]}
    views |= {"wide": data[0].expand(9, 64), "none": data[:0], "one": data[1, 1]}
    views |= {"tied": views["rows"], "learns": nn.Parameter(data[-1]), "odd": torch.ones(3).bool()}
    obj = {"state": nn.BatchNorm1d(3).state_dict(), **views}
    save_legacy(obj, path, protocol)
    assert_same(load(path, framework="torch"), torch.load(path, weights_only=False))
    assert load(path, framework="torch")["column"].stride() == (64,)
    assert main(["inspect", str(path)]) == 0
    assert "'rows': float32 [6, 64] uses 1.5 KiB of 100.0 KiB" in capsys.readouterr().out
    other = path.with_suffix(".safetensors")
    assert main(["shrink", str(path), str(other)]) == main(["shrink", str(path)]) == 0
    assert path.stat().st_size < 6000
    ours = [load(each, framework="torch") for each in (path, other)]
    for found in [*ours, torch.load(path, weights_only=protocol == 2)]:
        assert_same(found, obj)
        assert found["rows"] is found["tied"] and isinstance(found["learns"], nn.Parameter)
        assert found["rows"].data_ptr() == found["turned"].data_ptr()
        assert found["state"]._metadata == obj["state"]._metadata


def test_every_dtype_keeps_its_bits(path):
    bits = {name: torch.randint(2 if name == "bool" else 256, [160]).byte() for name in DTYPES}
    names = [name for name in DTYPES if hasattr(torch, name)]
    save_legacy({name: bits[name].view(getattr(torch, name))[1:4] for name in names}, path)
    for _ in range(2):
        found = load(path, framework="torch")
        for name in names:
            size = found[name].itemsize
            assert found[name].dtype == getattr(torch, name)
            assert_same(found[name].view(torch.uint8), bits[name][size : 4 * size])
        assert main(["shrink", str(path)]) == 0


def test_a_storage_of_a_gpu_loads_on_the_cpu_and_keeps_its_tag(path, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:1")
    save_legacy(torch.arange(1000)[5:7], path)
    assert_same(load(path, framework="torch"), torch.tensor([5, 6]))
    assert main(["shrink", str(path)]) == 0
    tags = []
    found = torch.load(path, map_location=lambda storage, tag: tags.append(tag) or storage)
    assert (found.tolist(), found.untyped_storage().nbytes(), tags) == ([5, 6], 16, ["cuda:1"])


@pytest.mark.filterwarnings("ignore:.*(TypedStorage|quantiz)")
def test_other_objects_are_carried_through_and_never_run(path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(path.with_name("ran")),)

    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)), torch.rand(9999)[:4]
    kinds = torch.qint8, torch.qint32
    quantized = [torch.quantize_per_tensor(torch.arange(5.0), 0.5, 0, kind) for kind in kinds]
    save_legacy({"model": model, "quantized": quantized, "x": x}, path)
    assert main(["shrink", str(path)]) == 0
    found = torch.load(path, weights_only=False)
    assert_same(found["model"](found["x"]), model(x))
    assert all(map(torch.equal, found["quantized"], quantized))
    assert found["x"].untyped_storage().nbytes() == 16
    save_legacy({"x": x, "call": MakesAFolder()}, path)
    assert main(["inspect", str(path)]) == main(["shrink", str(path)]) == 0
    with pytest.raises(ValueError, match=r"run code.*mkdir' at 'call'"):
        load(path)
    with pytest.warns(SlimskipWarning, match="mkdir"):
        assert list(load(path, skip_unknown=True)) == ["x"]
    assert not path.with_name("ran").exists()


def string(text):
    """As Python 2 pickled a `str`."""
    data = text if isinstance(text, bytes) else text.encode()
    return b"U" + bytes([len(data)]) + data


def plain(*values):
    return b"".join(pickle.dumps(value, 2)[2:-1] for value in values)


def early_tensor(offset, length, part=None):
    """As torch 0.3 pickled a tensor of the storage "7", or of a `part` of that storage."""
    sliced = b"(" + string(f"8{part[0]}") + plain(*part) + b"t" if part else b"N"
    storage = string("storage") + b"ctorch\nFloatStorage\n" + string("7") + string("cpu")
    arguments = b"(" + storage + plain(100) + sliced + b"tQ" + plain(offset, (length,), (1,))
    return b"ctorch._utils\n_rebuild_tensor\n(" + arguments + b"tR"


def write_as_python_2(path, entries):
    pairs = b"".join(b"](" + string(key) + value + b"e" for key, value in entries.items())
    head = [torch.serialization.MAGIC_NUMBER, torch.serialization.PROTOCOL_VERSION, {}]
    parts = [*map(plain, head), b"ccollections\nOrderedDict\n](" + pairs + b"e\x85R"]
    pickles = b"".join(b"\x80\x02" + part + b"." for part in [*parts, b"]" + string("7") + b"a"])
    path.write_bytes(pickles + struct.pack("<q", 100) + np.arange(100, dtype="<f4").tobytes())


@pytest.mark.filterwarnings("ignore:.*TypedStorage")
def test_what_python_2_and_early_torch_wrote(path):
    learns = b"ctorch.nn.parameter\nParameter\n" + early_tensor(50, 2) + b"\x88\x86R"
    entries = {"é": early_tensor(10, 4), "part": early_tensor(1, 2, (10, 5)), "learns": learns}
    write_as_python_2(path, entries | {"steps": b"I5000000000\n"})
    expected = torch.load(path, weights_only=False)
    assert expected["part"].tolist() == [11, 12]
    before = load(path, framework="torch")
    assert main(["shrink", str(path)]) == 0
    for found in (before, load(path, framework="torch"), torch.load(path, weights_only=False)):
        assert_same(found, expected)
        assert found["part"].data_ptr() == found["é"].data_ptr() + 4
        assert isinstance(found["learns"], nn.Parameter)
    assert found["é"].untyped_storage().nbytes() == 16
    for beyond in (early_tensor(4, 2, (10, 5)), early_tensor(0, 1, (98, 5))):
        write_as_python_2(path, {"x": beyond})
        with pytest.raises(ValueError, match=r"must lie within|does not hold"):
            load(path)


@pytest.mark.parametrize("value", [2.0, 0.1])  # the bytes of the first are valid UTF-8
def test_numpy_values_from_python_2(path, value):
    dtype = b"cnumpy\ndtype\n" + string("f8") + b"K\x00K\x01\x87R(K\x03" + string("<")
    dtype += plain(None, None, None, -1, -1, 0) + b"tb"
    data = string(struct.pack("<d", value))
    array = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85" + string("b")
    array += b"\x87R(K\x01K\x01\x85" + dtype + b"\x89" + data + b"tb"
    scalar = b"cnumpy.core.multiarray\nscalar\n" + dtype + data + b"\x86R"
    write_as_python_2(path, {"x": early_tensor(0, 1), "array": array, "scalar": scalar})
    found = load(path)
    assert found["array"].tolist() == [value] and found["scalar"] == value


def test_a_file_of_any_other_length_is_refused(path):
    save_legacy([torch.ones(3), torch.arange(2)], path)
    whole = path.read_bytes()
    for data in [*(whole[:length] for length in range(len(whole))), whole + b"\0", whole * 2]:
        path.write_bytes(data)
        with pytest.raises(ValueError, match=r"old\.pth: .*(truncated|damaged)"):
            load(path)
    assert main(["shrink", str(path)]) == 1 and path.read_bytes() == whole * 2


def test_wrong_counts_versions_and_sizes_are_refused(path, monkeypatch):
    save_legacy(torch.ones(3), path)
    whole = path.read_bytes()
    for old, new, message in [
        (struct.pack("<q", 3), struct.pack("<q", 2), "damaged at the storage"),
        (plain(1001), plain(1002), "upgrade slimskip"),
        (b"FloatStorage", b"OtherStorage", "known type"),
        (b"X\x03\x00\x00\x00cpu", b"\x8e" + struct.pack("<q", 2**60), "truncated or damaged"),
        (whole, pickle.dumps({"a": 1}), "torch.save did not write"),
    ]:
        path.write_bytes(whole.replace(old, new))
        with pytest.raises(ValueError, match=message):
            load(path)
    save_legacy("long" * 1000, path)
    monkeypatch.setattr(checks, "MAX_HEADER_BYTES", 1000)
    with pytest.raises(ValueError, match="at most 1,000 bytes"):
        load(path)


@pytest.mark.filterwarnings("ignore:invalid escape")
def test_a_randomly_damaged_file_gives_a_result_or_a_named_error(path, capsys):
    data, choose = torch.ones(20), random.Random(0)
    save_legacy({"a": data[:2], "b": nn.Parameter(data[1:3]), "c": np.arange(2)}, path)
    whole, refused = path.read_bytes(), 0
    for _ in range(150):
        damaged = bytearray(whole)
        damaged[choose.randrange(len(whole))] = choose.choice(whole)
        path.write_bytes(damaged)
        if main(["shrink", str(path)]):
            refused += 1
            assert str(path) in capsys.readouterr().err
    assert 30 < refused < 150


def test_it_is_read_and_shrunk_without_torch(path):
    save_legacy({"x": torch.arange(999.0)[2:4]}, path)
    program = (
        "import sys; sys.modules['torch'] = None; import slimskip.cli; path = sys.argv[1];"
        "assert slimskip.cli.main(['shrink', path]) == 0;"
        "assert slimskip.load(path)['x'].tolist() == [2, 3]"
    )
    subprocess.run([sys.executable, "-c", program, path], check=True)
