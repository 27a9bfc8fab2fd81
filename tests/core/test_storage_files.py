"""`save` and `load` with NumPy alone."""

import argparse
import collections
import enum
import itertools
import json
import math
import os
import pickle
import subprocess
import sys
import tracemalloc
import warnings
import zipfile
from pathlib import Path, PureWindowsPath

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from slimskip import SlimskipWarning
from slimskip.storage import load, save, views
from slimskip.storage.dtypes import DTYPES
from slimskip.storage.formats import layout, neighbours
from slimskip.storage.tensors import view_of
from tests.support.comparing import assert_same
from tests.support.storage_views import random_views

SUFFIXES = [".pt", ".safetensors"]
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's process interfaces")


@pytest.fixture(params=SUFFIXES)
def path(request, tmp_path):
    return tmp_path / f"données à l'été{request.param}"


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("scratch")


def round_trip(obj, path):
    save(obj, path)
    return load(path)


def test_plain_values_and_containers_come_back_as_they_were(path):
    ordered = collections.OrderedDict(b=1, a=2)
    ordered._metadata = {"": {"version": 2}}
    obj = {
        "scalars": [None, True, -3, 2**200, -0.0, math.inf, 1 - 2j, "é\n\ud800", b"", b"\x00\xff"],
        7: (ordered, collections.Counter({30: 1}), {1, "a"}, [], (), {}),
        (1, "key"): {None: {"tensor": 0}, 1.5: {"float": "nan"}},
    }
    loaded = round_trip(obj, path)
    assert loaded == obj
    assert repr(loaded["scalars"]) == repr(obj["scalars"])
    assert list(map(type, loaded[7])) == list(map(type, obj[7]))
    assert loaded[7][0]._metadata == ordered._metadata
    assert math.isnan(round_trip(math.nan, path))


def test_namespaces_paths_and_dtypes_are_data(path):
    paths = [Path("données/a b"), PureWindowsPath("C:/runs"), Path()]
    options = argparse.Namespace(
        lr=0.1, paths=paths, dtype=np.dtype(">f2"), inner=argparse.Namespace()
    )
    assert repr(round_trip(options, path)) == repr(options)
    assert_same(round_trip(argparse.Namespace(w=BASE[0]), path).w, BASE[0], None)


def test_subclasses_come_back_as_built_in_types(path):
    Split = enum.Enum("Split", {"TRAIN": "train"}, type=str)
    Pair = collections.namedtuple("Pair", "a b")
    obj = collections.defaultdict(list, a=Pair(np.float32(1.5), np.int64(2)), b=Split.TRAIN)
    assert repr(round_trip(obj, path)) == "{'a': (1.5, 2), 'b': 'train'}"


@pytest.mark.parametrize("name", DTYPES)
def test_every_dtype_keeps_its_bits(path, name):
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    bits = np.random.default_rng(0).integers(
        0, 2 if name == "bool" else 256, (4, 6 * dtype.itemsize)
    )
    array = bits.astype(np.uint8).view(dtype)
    obj = [array[:2], array[2:, ::2], array[3, 1, ...], array[:0]]
    for found, expected in zip(round_trip(obj, path), obj, strict=True):
        assert_same(found, expected, None)


def test_big_endian_and_unaligned_arrays_keep_their_values(path):
    records = np.zeros(5, [("flag", "u1"), ("value", "<f4")])
    records["value"] = np.arange(5)
    obj = [np.arange(6, dtype=">i4")[::2], np.array([1 + 2j], ">c8"), np.array(3, ">f8")]
    obj += [records["value"]]
    for found, expected in zip(round_trip(obj, path), obj, strict=True):
        np.testing.assert_array_equal(found, expected)


BASE = np.arange(1_000_000, dtype=np.float32).reshape(1000, 1000)
windows = np.lib.stride_tricks.sliding_window_view


@pytest.mark.parametrize(
    ("obj", "elements"),
    [
        ([BASE[:25]], 25_000),
        ([BASE[:, 3]], 1000),
        ([BASE[:5], BASE[-5:]], 10_000),
        ([BASE[:10], BASE[5:20].T], 20_000),
        ([BASE[:, 0], BASE[:, 1], BASE[::2, 500:510]], 7000),
        ([BASE[:, :8], BASE[:, :8].T, BASE[:, 2], BASE[7, :8], BASE[::3, 1:7:2]], 8000),
        ([np.broadcast_to(BASE[:, 3], (10**6, 1000))], 1000),
        ([windows(BASE[0], 100)], 1000),
        ([windows(BASE[:, 0], 100)], 1000),
        ([BASE[9::-1]], 10_000),
    ],
)
def test_only_the_elements_in_use_are_stored(path, obj, elements):
    loaded = round_trip(obj, path)
    assert 0 < path.stat().st_size - 4 * elements < 1600
    for found, expected in zip(loaded, obj, strict=True):
        assert found.shape == expected.shape
        np.testing.assert_array_equal(found[:2000], expected[:2000])
    for found, expected in zip(loaded[1:], obj[1:], strict=True):
        assert np.shares_memory(found, loaded[0]) == np.shares_memory(expected, obj[0])


def test_a_tie_comes_back_as_one_object(path):
    loaded = round_trip({"a": BASE[0], "b": [BASE[0]]}, path)
    assert loaded["a"] is loaded["b"][0]


def test_views_of_different_types_share_memory(path):
    floats = np.arange(8, dtype=np.float64)
    bytes_, part = round_trip([floats.view(np.uint8)[3:20], floats[1:5]], path)
    part[0] = 0
    assert part.flags.aligned
    assert not bytes_[5:13].any()


def test_a_partly_overlapping_sparse_view_is_copied_with_a_warning(path):
    with pytest.warns(SlimskipWarning, match="'column' and 'rows' overlap") as caught:
        loaded = round_trip({"rows": BASE[:2], "column": BASE[:, 0]}, path)
    assert caught[0].filename == __file__
    assert_same(loaded["column"], BASE[:, 0], None)
    assert path.stat().st_size < 4 * 3000 + 1600


def crops_of(image, count, side):
    corners = np.random.default_rng(0).integers(image.shape[1] - side, size=(count, 2))
    return [image[:, i : i + side, j : j + side] for i, j in corners]


@pytest.mark.parametrize("count", [300, 3000])
def test_overlapping_crops_take_no_more_than_their_image_and_go_on_sharing_it(path, count):
    image = BASE.reshape(-1)[: 3 * 128 * 128].reshape(3, 128, 128)
    crops = crops_of(image, count, 16)
    loaded = round_trip(crops, path)
    assert path.stat().st_size < image.nbytes + 140 * count
    np.testing.assert_array_equal(np.stack(loaded), np.stack(crops))
    assert len({x.ctypes.data - y.ctypes.data for x, y in zip(loaded, crops, strict=True)}) == 1


@pytest.fixture
def tries(monkeypatch):
    made, locate = [], layout._locate
    monkeypatch.setattr(layout, "_locate", lambda *given: made.append(1) or locate(*given))
    return made


@pytest.mark.parametrize("count", [500, 1000, 2000, 4000])
def test_comparisons_grow_in_step_with_the_number_of_overlapping_crops(tries, count):
    image = BASE.reshape(4, 500, 500)
    assert layout.lay_out(map(view_of, crops_of(image, count, 32))).nbytes <= image.nbytes
    assert len(tries) < 5 * count


def test_sparse_crops_and_many_columns_stay_compact_with_few_comparisons(tries):
    wide = np.zeros((3, 50_000), np.uint8)
    for obj in (crops_of(BASE.reshape(4, 500, 500), 2000, 2), list(wide.T[::25])):
        with warnings.catch_warnings(action="ignore"):
            assert layout.lay_out(map(view_of, obj)).nbytes <= sum(x.nbytes for x in obj)
    assert len(tries) < 3 * 4000


@settings(max_examples=200)
@given(random_views())
def test_no_overlapping_pair_is_sieved_out(obj):
    if obj := [view for view in obj if view.size]:
        found = neighbours.earlier_neighbours(list(map(view_of, obj)))
        for first, second in itertools.combinations(range(len(obj)), 2):
            assert first in found.get(second, ()) or not np.shares_memory(obj[first], obj[second])


def addresses(array):
    steps = zip(np.indices(array.shape), array.strides, strict=True)
    return array.ctypes.data + sum(index * stride for index, stride in steps)


@settings(max_examples=300)
@given(random_views(), st.sampled_from(SUFFIXES))
def test_random_views_keep_their_values_and_their_sharing(scratch, obj, suffix):
    path = scratch / f"views{suffix}"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loaded = round_trip(obj, path)
    for found, expected in zip(loaded, obj, strict=True):
        assert_same(found, expected, None)
    used = [set(view.ravel().tolist()) for view in obj]
    forwards = all(stride >= 0 for view in obj for stride in view.strides)
    gapless = all(max(u) - min(u) + 1 == len(u) for u in used if u)
    disjoint = sum(map(len, used)) == len(set().union(*used))
    if caught:
        assert not (disjoint or (forwards and gapless))
    else:  # one address for each element
        stored = {int(address) for view in loaded for address in addresses(view).ravel()}
        assert len(stored) == len(set().union(*used))
    if suffix == ".safetensors":  # what other readers see under a tensor's name is that tensor
        for name, found in safetensors.numpy.load_file(path).items():
            if name.isdigit():
                assert_same(found, obj[int(name)], None)


def test_large_strided_views_stream_without_a_second_copy(path):
    base = np.arange(8 << 20, dtype=np.float32).reshape(2, 2048, 2048)
    obj = [base[0, :, ::2], base[1].T]
    tracemalloc.start()
    save(obj, path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * views.PIECE_BYTES
    for found, expected in zip(load(path), obj, strict=True):
        np.testing.assert_array_equal(found, expected)


def test_the_safetensors_library_reads_ours_and_we_read_its(tmp_path):
    path, weight = tmp_path / "model.safetensors", BASE[:3, :4].copy()
    obj = {"a": {"b": weight.T}, "a.b": np.arange(3), "tied": weight.T, "__metadata__": np.ones(1)}
    save(obj, path)
    theirs = safetensors.numpy.load_file(path)
    assert_same(theirs["a.b"], weight.T, None)
    assert len(theirs) == 3
    assert_same(load(path)["a.b"], obj["a.b"], None)
    safetensors.numpy.save_file({"w": weight, "none": weight[:0]}, path, {"note": "theirs"})
    assert_same(load(path)["w"], weight, None)


@pytest.mark.parametrize(
    "edit",
    [
        lambda found: found | {"a.w": found["a.w"].astype("f4")},
        lambda found: found | {"a.w": found["a.w"].view("i2")},
        lambda found: found | {"a.w": found["a.w"].reshape(3, 2)},
        lambda found: found | {"a.w": np.tile(found["a.w"], (2, 1))},
        lambda found: found | {"new": np.ones(1)},
        lambda found: {"renamed": found["a.w"], "b": found["b"]},
        lambda found: {"b": found["b"]},
    ],
)
def test_the_header_wins_over_metadata_that_another_program_kept(tmp_path, edit):
    path, weight = tmp_path / "a.safetensors", np.arange(6, dtype="f2").reshape(2, 3)
    save({"a": {"w": weight}, "tied": weight.T, "b": np.ones(2), "step": 7}, path)
    with safetensors.safe_open(path, "np") as file:
        metadata, found = file.metadata(), safetensors.numpy.load_file(path)
    assert metadata["format"] == "pt"
    safetensors.numpy.save_file(found | {"a.w": weight + 1}, path, metadata)
    assert_same(load(path)["tied"], weight.T + 1, None)  # new values alone leave it true
    safetensors.numpy.save_file(edited := edit(found), path, metadata)
    with pytest.warns(SlimskipWarning, match="flat dict") as caught:
        loaded = load(path)
    assert loaded.keys() == edited.keys() and caught[0].filename == __file__
    for name in edited:
        assert_same(loaded[name], edited[name], None)


def nested(depth):
    obj = 0
    for _ in range(depth):
        obj = [obj]
    return obj


def doubling(depth):
    obj = []
    for _ in range(depth):
        obj = [obj, obj]
    return obj


def cycle():
    obj = []
    obj.append(obj)
    return obj


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: {"a": [object()]}, "Received: a object at 'a.0'"),
        (lambda: {"a": np.array([1], "m8[s]")}, "dtype must be one of.* at 'a'"),
        (lambda: {"a": np.array([{}])}, "Received: a ndarray at 'a'"),
        (lambda: np.ma.array([1], mask=[True]), "mask"),
        (lambda: {frozenset(): 1}, "key"),
        (lambda: np.datetime64(1, "ns"), "datetime64"),
        (lambda: 2**3000, "at most 2039 bits"),
        (lambda: nested(65), "at most 64 deep"),
        (cycle, "hold itself"),
        (lambda: doubling(60), "at most 2,000,000 values"),
    ],
)
def test_what_cannot_be_stored_is_refused_and_the_old_file_stays(path, make, message):
    save("old", path)
    with pytest.raises(ValueError, match=f"données.*{message}"):
        save(make(), path)
    assert load(path) == "old"


def test_the_deepest_nesting_allowed_round_trips(path):
    obj = collections.OrderedDict({(1, 2): 0})
    for _ in range(63):
        obj = collections.OrderedDict(a=obj)
    assert round_trip(obj, path) == obj


@pytest.mark.parametrize("name", ["model_best.pth.tar", "CHECKPOINT.TAR"])
def test_a_checkpoint_may_be_named_like_an_archive(tmp_path, name):
    assert round_trip({"epoch": 3}, tmp_path / name) == {"epoch": 3}


def test_bad_paths_and_frameworks_are_refused(tmp_path):
    with pytest.raises(ValueError, match="must end in"):
        save(1, tmp_path / "model.h5")
    with pytest.raises(FileNotFoundError, match="create it first"):
        save(1, tmp_path / "absent" / "model.pt")
    with pytest.raises(ValueError, match="not a regular file"):
        load(tmp_path)
    with pytest.raises(ValueError, match="framework='jax'"):
        load(tmp_path / "model.pt", framework="jax")


@linux_only
def test_saving_through_a_link_keeps_the_link_and_the_permissions(path):
    save("old", path)
    path.chmod(0o600)
    link = path.with_stem("latest")
    link.symlink_to(path)
    save("new", link)
    assert (load(path), link.is_symlink(), path.stat().st_mode & 0o777) == ("new", True, 0o600)


def write_pt(path, pickled):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", pickled)
    return path


def write_safetensors(path, header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def test_loading_runs_no_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for protocol in (2, 4):
        path = write_pt(tmp_path / "a.pt", pickle.dumps({"a": MakesAFolder()}, protocol))
        with pytest.raises(ValueError, match=r"a\.pt.*run code.*mkdir"):
            load(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("pickled", "message"),
    [
        (b"\x80\x02N" + b"\x85" * 20_000 + b".", "64 deep"),
        (b"\x80\x02}N" + b"\x85" * 20_000 + b"Ns.", "key"),
        (pickle.dumps(cycle(), 2), "hold itself"),
        (pickle.dumps(doubling(60), 2), "2,000,000 values"),
        (b"\x80\x02ctorch\nFloatStorage\n.", "the class torch.FloatStorage"),
        (
            b"\x80\x02c_codecs\nencode\nq\x00X\x00\x01\x00\x00"
            + b"a" * 256
            + b"\x8c\x06latin1\x86q\x01"
            + b"h\x00h\x01R" * 9
            + b".",
            "expands",
        ),
    ],
    ids=["deep", "deep key", "cycle", "doubling", "class", "repeated"],
)
def test_pickles_beyond_the_limits_are_refused(tmp_path, pickled, message):
    with pytest.raises(ValueError, match=rf"a\.pt.*{message}"):
        load(write_pt(tmp_path / "a.pt", pickled))


def test_safetensors_beyond_the_limits_are_refused(tmp_path):
    path, block = tmp_path / "a.safetensors", "slimskip.block.0"
    inside = {"entry": block, "dtype": "uint8", "shape": [3], "strides": [1], "offset": 0}

    def with_metadata(**described):
        entry = {"dtype": "U8", "shape": [4], "data_offsets": [0, 4]}
        described = {"version": 1, "tensors": [inside], "tree": None, **described}
        header = {"__metadata__": {"slimskip": json.dumps(described)}, block: entry}
        return write_safetensors(path, header, bytes(4))

    with pytest.raises(ValueError, match=r"a\.safetensors.*upgrade slimskip.*version 2"):
        load(with_metadata(version=2))
    with pytest.raises(ValueError, match="within its 4 stored bytes"):
        load(with_metadata(tensors=[inside | {"strides": [2]}]))
    tree = 0
    for _ in range(65):
        tree = {"list": [tree]}
    with pytest.raises(ValueError, match="64 deep"):
        load(with_metadata(tree=tree))
    with pytest.raises(ValueError, match="nested too deeply"):
        load(write_safetensors(path, b'{"a":' + b"[" * 100_000))
    path.write_bytes((10**12).to_bytes(8, "little") + b"{}")
    with pytest.raises(ValueError, match="header may have at most 100,000,000 bytes"):
        load(path)


SMALL = collections.OrderedDict(w=BASE[0, :6], t=BASE[0, 2:8], plain=[1.5, b"b", {2}, (1j, None)])
SMALL["others"] = argparse.Namespace(path=Path("a"), dtype=np.dtype("f4"))


def test_every_truncation_is_refused(path):
    save(SMALL, path)
    whole = path.read_bytes()
    for size in range(0, len(whole), 7):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match=r"données.*truncated"):
            load(path)


def test_altered_data_in_a_pt_file_is_refused(tmp_path):
    path = tmp_path / "a.pt"
    save(np.frombuffer(b"some bytes", np.uint8), path)
    path.write_bytes(path.read_bytes().replace(b"some", b"same"))
    with pytest.raises(ValueError, match="fails its checksum"):
        load(path)


@pytest.mark.filterwarnings("ignore:.*Another program has changed")
@pytest.mark.parametrize("part", [*SUFFIXES, "pickle"])
def test_random_damage_gives_a_value_or_a_named_error(tmp_path, part):
    path = tmp_path / ("a.pt" if part == "pickle" else f"a{part}")
    save(SMALL, path)
    whole = path.read_bytes()
    if part == "pickle":  # behind a valid checksum
        with zipfile.ZipFile(path) as archive:
            whole, data = archive.read("archive/data.pkl"), archive.read("archive/data/0")
    random, refused = np.random.default_rng(0), 0
    for _ in range(400):
        damaged = bytearray(whole)
        for _ in range(random.integers(1, 3)):
            damaged[random.integers(len(whole))] = random.choice([*random.bytes(1), *whole[::9]])
        if part == "pickle":
            with zipfile.ZipFile(write_pt(path, damaged), "a") as archive:
                archive.writestr("archive/data/0", data)
        else:
            path.write_bytes(damaged)
        try:
            load(path)
        except ValueError as error:
            assert str(path) in str(error)
            refused += 1
    assert refused > 80


@linux_only
def test_a_kill_or_a_full_disk_leaves_the_old_file_or_the_new(tmp_path):
    command = [sys.executable, "-m", "tests.core.storage_interruptions", "save", tmp_path]
    outcomes = json.loads(subprocess.check_output(command))
    for suffix in SUFFIXES:
        assert set(outcomes[f"kill {suffix}"]) == {"old", "new"}
        assert set(outcomes[f"full {suffix}"]) == {"old"}
