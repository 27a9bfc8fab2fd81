"""`write_shards` and `ShardLoader` with NumPy alone."""

import errno
import gc
import json
import pickle
import shutil
import subprocess
import sys
import threading
import warnings
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import storage as benchmark
from slimskip import SlimskipWarning, files
from slimskip.storage import ShardLoader, load, write_shards
from slimskip.storage.dtypes import DTYPES
from slimskip.storage.shards import index, loader
from slimskip.storage.shards.shared_state import SharedState

VERSION_1 = Path(__file__).parent / "storage_version_1"
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's process interfaces")


def pairs(count, width=3):
    ids = np.arange(count)
    return {"x": (ids[:, None] + np.arange(width) / width).astype(np.float32), "id": ids}


def ids_of(batches):
    return [batch["id"].tolist() for batch in batches]


def everything(folder):
    return next(iter(ShardLoader(folder, 10**6, shuffle=False)))


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "jeu d'été 100%"
    write_shards(pairs(23), folder, 5)
    return folder


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("scratch")


def edit_index(folder, change):
    described = json.loads((folder / "index.json").read_text())
    change(described)
    (folder / "index.json").write_text(json.dumps(described))


def test_shards_are_ordinary_safetensors_with_ordinary_checksums(folder):
    listed = json.loads((folder / "index.json").read_text())["shards"]
    assert [shard["samples"] for shard in listed] == [5, 5, 5, 5, 3]
    for number, shard in enumerate(listed):
        path = folder / shard["file"]
        assert f"{zlib.crc32(path.read_bytes()):08x}" == shard["crc32"]
        for name, found in safetensors.numpy.load_file(path).items():
            np.testing.assert_array_equal(found, pairs(23)[name][5 * number : 5 * number + 5])


def test_version_1_still_opens():
    """These files are never regenerated: they stand for what users have on disk."""
    found = everything(VERSION_1 / "set")
    np.testing.assert_array_equal(found["x"], np.arange(42, dtype=np.float32).reshape(7, 2, 3))
    assert found["id"].tolist() == list(range(7))
    assert found["half"].dtype == ml_dtypes.bfloat16
    assert found["half"].tolist() == [0, 0.5, 1, 1.5, 2, 2.5, 3]
    shuffled = ShardLoader(VERSION_1 / "set", 4, seed=1)
    assert [ids_of(shuffled), ids_of(shuffled)] == [
        [[5, 0, 1, 2], [6, 3, 4]],
        [[1, 4, 3, 5], [2, 0, 6]],
    ]
    for name in ("tree.safetensors", "tree.pt"):
        tree = load(VERSION_1 / name)
        assert tree["weight"] is tree["tied"]
        assert tree["transposed"].tolist() == [[0, 3], [1, 4], [2, 5]]
        assert np.shares_memory(tree["weight"], tree["transposed"])
        assert (tree["expanded"].tolist(), tree["expanded"].strides) == ([[1, 2]] * 3, (0, 8))
        assert [part.tolist() for part in tree["overlapping"]] == [[0, 1, 2], [2, 3, 4]]
        assert tree["complex"].tolist() == [1 + 2j]
        assert tree._metadata == {"": {"version": 1}}
        plain = [None, True, 2**70, 0.5, -np.inf, 1j, "é", b"\xff", (1,), {2}, {(3, 4): 5}, {6: 1}]
        assert tree["plain"] == plain


@settings(max_examples=60)
@given(
    chunks=st.lists(st.integers(0, 12), min_size=1, max_size=5).filter(lambda c: sum(c) >= 3),
    samples_per_shard=st.integers(2, 15),
    batch_size=st.integers(1, 20),
    world_size=st.integers(1, 3),
    width=st.sampled_from([3, 5000]),  # rows are read together, or one by one
    seed=st.integers(0, 2**64 - 1),
)
def test_each_sample_comes_once_and_stays_paired(
    scratch, chunks, samples_per_shard, batch_size, world_size, width, seed
):
    total = sum(chunks)
    data, ends = pairs(total, width), np.cumsum(chunks)
    stream = ({k: v[e - n : e] for k, v in data.items()} for n, e in zip(chunks, ends, strict=True))
    write_shards(stream, scratch / "set", samples_per_shard, overwrite=True)
    seen, share = [], total // world_size
    for rank in range(world_size):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            part = ShardLoader(
                scratch / "set", batch_size, seed=seed, rank=rank, world_size=world_size
            )
        assert part.dropped_samples == total % world_size
        assert len(caught) == bool(part.dropped_samples)
        batches = list(part)
        sizes = [min(batch_size, share - start) for start in range(0, share, batch_size)]
        assert [len(batch["id"]) for batch in batches] == sizes
        assert (len(part), part.num_samples) == (len(sizes), share)
        for batch in batches:
            np.testing.assert_array_equal(batch["x"], data["x"][batch["id"]])
            seen += batch["id"].tolist()
    assert len(set(seen)) == len(seen) == share * world_size


def test_every_dtype_and_layout_round_trips(tmp_path):
    values = np.arange(1, 25).reshape(2, 12).T
    data = {name: values.astype(getattr(ml_dtypes, name, name)) for name in DTYPES}
    data |= {"swapped": values.astype(">f4"), "reversed": values[::-1], "hollow": values[:, :0]}
    write_shards({**data, "list": list(range(12))}, tmp_path, 5)
    found = everything(tmp_path)
    assert found.pop("list").tolist() == list(range(12))
    for name, expected in data.items():
        assert (found[name].dtype.name, found[name].tolist()) == (
            expected.dtype.name,
            expected.tolist(),
        )


def test_a_source_may_reuse_its_buffer(tmp_path):
    def source(buffer):
        for value in range(7):
            buffer[:] = value
            yield {"id": buffer}

    write_shards(source(np.empty(1, int)), tmp_path, 3)
    assert everything(tmp_path)["id"].tolist() == list(range(7))


def test_a_batch_is_whole_shards_shuffled_together(folder):
    batches = ids_of(ShardLoader(folder, 10, seed=3))
    assert [len({i // 5 for i in batch}) for batch in batches] == [2, 2, 1]
    assert len({i // 5 for i in batches[0][:5]}) == 2


def test_batches_smaller_than_a_shard_change_company(folder):
    batches = ShardLoader(folder, 2)
    company = {frozenset(b) for _ in range(20) for b in ids_of(batches) if 0 in b}
    assert len(company) >= 4


def test_no_sample_is_always_the_one_dropped(tmp_path):
    write_shards(pairs(11), tmp_path, 5)
    with pytest.warns(SlimskipWarning, match="leaves out 1"):
        ranks = [ShardLoader(tmp_path, 5, rank=rank, world_size=2) for rank in (0, 1)]
    seen = {i for _ in range(4) for rank in ranks for batch in ids_of(rank) for i in batch}
    assert seen == set(range(11))


def test_the_order_is_set_by_seed_and_epoch(folder):
    first, second = ShardLoader(folder, 4, seed=1), ShardLoader(folder, 4, seed=1, prefetch=0)
    epochs = [ids_of(first), ids_of(first)]
    assert first.epoch == 2
    assert epochs[0] != epochs[1]
    assert epochs[0] != ids_of(ShardLoader(folder, 4, seed=2))
    second.set_epoch(1)
    assert ids_of(pickle.loads(pickle.dumps(second))) == ids_of(second) == epochs[1]


@pytest.mark.parametrize("taken", [0, 2, 6])
def test_a_state_resumes_where_it_was_taken(folder, taken):
    reference, first, second = (ShardLoader(folder, 4) for _ in range(3))
    expected = ids_of(reference) + ids_of(reference)
    batches = iter(first)
    seen = ids_of(next(batches) for _ in range(taken))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    while second.epoch < 2:
        seen += ids_of(second)
    assert seen == expected
    with pytest.raises(ValueError, match="same order"):
        ShardLoader(folder, 5).load_state_dict(first.state_dict())


def test_a_worker_that_starts_late_stays_in_step():
    state = SharedState(shards=1)
    assert state.begin_pass(0, 2) == (0, 0)
    state.set_next_start(7, 3)  # the pass was broken off before worker 1 began it
    state.begin_pass(1, 2)
    assert [state.begin_pass(worker, 2) for worker in (1, 0)] == [(7, 3)] * 2
    assert [state.begin_pass(worker, 3) for worker in (2, 0, 1)] == [(8, 0)] * 3
    assert state.next_start == (9, 0)


def test_a_buffer_is_reused_only_when_nothing_holds_it(folder):
    batches = ShardLoader(folder, 1, shuffle=False)
    held = [batch["x"][0, :1].view(np.int32).data for batch in batches]
    reused = {batch["x"].ctypes.data for _ in range(3) for batch in batches}
    assert [np.frombuffer(view, np.float32)[0] for view in held] == list(range(23))
    assert len(reused) < 12


def test_batches_are_read_ahead_and_threads_end_with_the_pass(folder, monkeypatch):
    reads, original = threading.Semaphore(0), loader.read_samples

    def counted(*arguments):
        reads.release()
        return original(*arguments)

    monkeypatch.setattr(loader, "read_samples", counted)
    before = set(threading.enumerate())
    batches = iter(ShardLoader(folder, 5, prefetch=2))
    next(batches)
    assert all(reads.acquire(timeout=600) for _ in range(3))
    started = set(threading.enumerate()) - before
    del batches
    gc.collect()
    for thread in started:
        thread.join(600)
    assert started
    assert not any(thread.is_alive() for thread in started)
    assert not reads.acquire(blocking=False)


def test_only_numpy_arrays_of_bfloat16_need_ml_dtypes(monkeypatch):
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    assert len(list(ShardLoader(VERSION_1 / "set", 4, fields=["x"]))) == 2
    with pytest.raises(ModuleNotFoundError, match=r"slimskip\[bfloat16\]"):
        ShardLoader(VERSION_1 / "set", 4)


def test_fields_can_be_chosen(folder):
    assert list(next(iter(ShardLoader(folder, 4, fields=["id"])))) == ["id"]


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 0},
        {"seed": -1},
        {"seed": None},
        {"prefetch": -1},
        {"fields": ["z"]},
        {"framework": "jax"},
        {"rank": 1},
        {"rank": 2, "world_size": 2},
        {"rank": 0, "world_size": 24},
    ],
)
def test_bad_loader_arguments_are_refused(folder, options):
    with pytest.raises((ValueError, TypeError), match="Received: "):
        ShardLoader(folder, **{"batch_size": 4, **options})


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"x": np.ones(3), "y": np.ones(4)}, "equal length.*'x': 3, 'y': 4"),
        ([pairs(2), {"x": pairs(2)["x"]}], "fields of the first.*chunk 1"),
        ([pairs(2), pairs(2, width=4)], "fields of the first"),
        ([{"x": np.ones(1)}, {"x": np.ones(1, int)}], "fields of the first"),
        ({"x": np.ones(0)}, "at least one sample"),
        ({"x": np.array(1)}, "first axis"),
        ({"x": ["text"]}, "Field 'x'.*dtype"),
        ({"__metadata__": np.ones(1)}, "name"),
        ([(np.ones(1), np.ones(1))], "batched=True or batched=False"),
        ([{"x": 1}], "pass batched=False"),
        ({"id": [2**63 + 1, -1]}, "No dtype holds.*9223372036854775809"),
        ({"id": [2**63, -1]}, "No dtype holds"),
        ({"id": [np.array(2**53 + 1), np.array(0.5)]}, "No dtype holds"),
        ({"id": [2**53 + 1, 0.5]}, "No dtype holds"),
        ({"id": [2**64]}, "No dtype holds.*18446744073709551616"),
        (np.ones((3, 2)), "must be a dict"),
        ({"x": np.broadcast_to(1.0, (5, 2**30))}, "lower `samples_per_shard`"),
        ({"x": np.broadcast_to(1.0, 10**7)}, "raise `samples_per_shard`"),
    ],
)
def test_bad_data_is_refused_and_leaves_nothing(tmp_path, data, message):
    with pytest.raises((ValueError, TypeError), match=message):
        write_shards(data, tmp_path, 5)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("total", [3, 5])
def test_a_stream_of_another_length_than_promised_gives_no_set(tmp_path, total):
    with pytest.raises(ValueError, match=f"promised {total}"):
        write_shards([pairs(2), pairs(2)], tmp_path, 2, total=total)
    with pytest.raises(FileNotFoundError, match="unfinished"):
        ShardLoader(tmp_path, 2)


def test_progress_is_shown(tmp_path, capsys):
    write_shards(pairs(23), tmp_path, 5, progress=True)
    assert "23/23" in capsys.readouterr().err


def test_a_set_is_replaced_only_when_told_to(folder):
    (folder / "notes.txt").write_text("mine")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(FileExistsError, match="overwrite=True"):
        write_shards(pairs(4), folder, 5)
    with pytest.raises(ValueError, match="at least one sample"):
        write_shards([], folder, 5, overwrite=True)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    write_shards(ShardLoader(folder, 4, shuffle=False), folder, 20, overwrite=True)  # from itself
    assert everything(folder)["id"].tolist() == list(range(23))
    assert len(list(folder.iterdir())) == 4
    assert (folder / "notes.txt").read_text() == "mine"
    (folder / "index.json").unlink()
    with pytest.raises(FileExistsError, match="overwrite=True"):
        write_shards(pairs(4), folder, 5)


@pytest.mark.parametrize("unfinished", [False, True])
def test_a_set_without_an_index_can_be_rebuilt_from_its_own_shards(folder, unfinished):
    (folder / "index.json").unlink()
    if unfinished:
        (folder / "unfinished").touch()
    old = {path: path.read_bytes() for path in sorted(folder.glob("shard*"))}

    def interrupted():
        yield from map(load, list(old)[:3])
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_shards(interrupted(), folder, 2, overwrite=True)
    assert {path: path.read_bytes() for path in old} == old
    write_shards(map(load, old), folder, 2, overwrite=True)
    assert everything(folder)["id"].tolist() == list(range(23))
    assert len(list(folder.iterdir())) == 13


@pytest.mark.parametrize(
    "ids",
    [
        [2**63 + 1, 2**63 + 2, 5],
        [[2**64 - 1], [0]],
        [np.uint64(2**63 + 1), np.int64(1)],
        [np.array(2**63 + 1, "uint64"), np.array(1)],
        [np.uint64(2**60 + 1), np.int64(-1)],
        [2.0**70, 1, 0.5],
    ],
)
def test_lists_of_large_numbers_keep_every_digit(tmp_path, ids):
    write_shards({"id": ids}, tmp_path, 5)
    assert everything(tmp_path)["id"].tolist() == [np.asarray(x).tolist() for x in ids]


@pytest.mark.parametrize("samples_per_shard", [1, 2, 9])
@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize(
    ("ids", "dtype"),
    [
        ([5, 2**63 + 1], "uint64"),
        ([2**64 - 1, 5, 2**63 - 1], "uint64"),
        ([[1, 2], [3, 2**63 - 1], [5, 6], [7, 2**63 + 1], [0, 0]], "uint64"),
        ([np.int64(1), np.uint64(2**63 + 1)], "uint64"),
        ([-1, 2**63 - 1], "int64"),
        ([1, 2, 2**63, 0.5, -3], "float64"),
    ],
)
def test_numbers_that_come_one_by_one_get_the_dtype_that_holds_them_all(
    tmp_path, ids, dtype, batched, samples_per_shard
):
    wrap = (lambda x: [x]) if batched else (lambda x: x)
    stream = ({"x": wrap(np.float32(n)), "id": wrap(x)} for n, x in enumerate(ids))
    write_shards(stream, tmp_path, samples_per_shard, batched=batched)
    found = everything(tmp_path)
    assert found["id"].dtype == dtype and found["id"].tolist() == ids
    assert found["x"].tolist() == list(range(len(ids)))
    assert len(list(tmp_path.iterdir())) == 1 + -(-len(ids) // samples_per_shard)


@pytest.mark.parametrize("samples_per_shard", [1, 9])
@pytest.mark.parametrize("ids", [[-1, 2**63 + 1], [2**63 + 1, -1], [2**63 - 1, 0.5], [1, 2**64]])
def test_numbers_that_no_dtype_holds_leave_the_old_set(tmp_path, ids, samples_per_shard):
    write_shards({"id": [7]}, tmp_path, 1)
    with pytest.raises(ValueError, match="Field 'id': No dtype holds"):
        write_shards([(x,) for x in ids], tmp_path, samples_per_shard, names="id", overwrite=True)
    assert everything(tmp_path)["id"].tolist() == [7]


class Squares:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return np.full(2, index), index**2


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (Squares(), {}),
        ([Squares()[index] for index in range(4)], {}),
        ((np.arange(4).repeat(2).reshape(4, 2), [0, 1, 4, 9]), {}),
        ([([[0, 0]], [0]), ([[1, 1], [2, 2], [3, 3]], [1, 4, 9])], {"batched": True}),
        ([{"a": [n, n], "b": n**2} for n in range(4)], {"batched": False}),
    ],
)
def test_datasets_and_tuples_are_written_sample_by_sample(tmp_path, data, options):
    write_shards(data, tmp_path, 3, names=("x", "y"), **options)
    found = {name: array.tolist() for name, array in everything(tmp_path).items()}
    assert found == {"x": [[0, 0], [1, 1], [2, 2], [3, 3]], "y": [0, 1, 4, 9]}
    with pytest.raises(ValueError, match="one distinct name for each of the 2"):
        write_shards(data, tmp_path / "other", 3, names=("x", "x"), **options)


@pytest.mark.parametrize("ranks", [1, 2])
def test_drop_last_leaves_only_full_batches_and_drops_other_samples_each_epoch(folder, ranks):
    loaders = [
        ShardLoader(folder, 4, rank=n, world_size=ranks, drop_last=True) for n in range(ranks)
    ]
    epochs = [[ids for each in loaders for ids in ids_of(each)] for _ in range(12)]
    for epoch in epochs:
        assert np.shape(epoch) == (len(loaders[0]) * ranks, 4)
        assert len(np.unique(epoch)) == 23 - loaders[0].dropped_samples == 23 - 23 % (4 * ranks)
    assert len(np.unique(epochs)) == 23
    with pytest.raises(ValueError, match="same order"):
        ShardLoader(folder, 4).load_state_dict(loaders[0].state_dict())
    with pytest.raises(ValueError, match="fill no batch"):
        ShardLoader(folder, 24, drop_last=True)


def test_a_state_without_drop_last_is_one_that_drops_nothing(folder):
    state = ShardLoader(folder, 4).state_dict() | {"epoch": 3}
    del state["drop_last"]
    (resumed := ShardLoader(folder, 4)).load_state_dict(state)
    assert resumed.epoch == 3


@linux_only
def test_two_writers_cannot_mix_their_shards(tmp_path):
    def source():
        yield pairs(5)
        with pytest.raises(FileExistsError, match="Another process"):
            write_shards(pairs(7), tmp_path, 5)

    write_shards(source(), tmp_path, 5)
    assert everything(tmp_path)["id"].tolist() == list(range(5))


def test_resuming_keeps_just_the_shards_that_are_right(tmp_path):
    def interrupted():
        yield pairs(17)
        raise KeyboardInterrupt

    folder = tmp_path / "set"
    with pytest.raises(KeyboardInterrupt):
        write_shards(interrupted(), folder, 5)
    written = sorted(folder.glob("shard*"))
    for path in written:
        (tmp_path / path.name).hardlink_to(path)
    changed = pairs(23)
    changed["id"][7] = -1
    write_shards(changed, folder, 5)
    kept = [path.exists() and path.samefile(tmp_path / path.name) for path in written]
    assert kept == [True, False, True] and len(list(folder.glob("shard*"))) == 5
    assert everything(folder)["id"].tolist() == changed["id"].tolist()


@linux_only
def test_a_kill_or_a_full_disk_never_leaves_a_set_that_only_looks_whole(tmp_path):
    command = [sys.executable, "-m", "tests.core.storage_interruptions", "shards", tmp_path]
    outcomes = {
        name: set(found) for name, found in json.loads(subprocess.check_output(command)).items()
    }
    assert outcomes == {
        "kill fresh": {"none", "new"},
        "full fresh": {"none"},
        "kill replacing": {"old", "new"},
        "full replacing": {"old"},
    }


@pytest.mark.parametrize("nameless", [True, False])
def test_a_disk_that_fills_at_the_index_leaves_the_old_set(folder, monkeypatch, nameless):
    def sync(file):
        if not str(file.name).endswith(".safetensors"):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(files, "sync", sync)
    if not nameless:
        monkeypatch.setattr(files, "_open_nameless", lambda folder: None)
    with pytest.raises(OSError, match=r"No space.*index\.json"):
        write_shards(pairs(4), folder, 5, overwrite=True)
    assert everything(folder)["id"].tolist() == list(range(23))
    assert not list(folder.glob("*.tmp"))


def flip_last_bit(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


DAMAGE = {
    "missing": (Path.unlink, "missing"),
    "truncated": (lambda p: p.write_bytes(p.read_bytes()[:-1]), "truncated"),
    "longer": (lambda p: p.write_bytes(p.read_bytes() + b" "), "altered"),
    "one bit": (flip_last_bit, "altered.*checksum"),
    "header": (lambda p: p.write_bytes(p.read_bytes().replace(b"F32", b"I32")), "altered"),
    "swapped": (lambda p: shutil.copy(p.with_stem("shard-0-000000"), p), "altered.*checksum"),
}


@pytest.mark.parametrize("kind", DAMAGE)
@pytest.mark.parametrize("batch_size", [2, 5])
def test_a_damaged_shard_is_named_even_after_it_was_verified(folder, kind, batch_size):
    opened = ShardLoader(folder, batch_size)
    list(opened)
    damage, cause = DAMAGE[kind]
    damage(folder / "shard-0-000002.safetensors")
    for read in (lambda: list(opened), lambda: list(ShardLoader(folder, batch_size))):
        with pytest.raises((ValueError, FileNotFoundError), match=cause) as caught:
            read()
        assert "shard-0-000002.safetensors" in str(caught.value)


def test_large_shards_are_verified_unless_told_not_to(tmp_path):
    write_shards(pairs(4, width=250_001), tmp_path, 4)
    list(ShardLoader(tmp_path, 4))
    flip_last_bit(tmp_path / "shard-0-000000.safetensors")
    list(ShardLoader(tmp_path, 4, verify=False))
    for options in ({}, {"fields": ["id"]}):
        with pytest.raises(ValueError, match="checksum"):
            list(ShardLoader(tmp_path, 4, **options))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda i: i.update(version=2, shards="elsewhere"), "upgrade slimskip.*version 2"),
        (lambda i: i.update(format="other"), "must say"),
        (lambda i: i["shards"].pop(), "add up to 20"),
        (lambda i: i["shards"].append(i["shards"][0]), "twice"),
        (lambda i: i["fields"]["x"].update(shape=[10**9]), "cannot fit"),
        *[
            (
                lambda i, name=name: i["shards"][0].update(file=name + ".safetensors"),
                "point outside",
            )
            for name in ("../a", "/a", "b/../../a", "..\\a", "C:a", "a\0")
        ],
    ],
)
def test_a_bad_index_is_refused_on_opening(folder, change, message):
    edit_index(folder, change)
    with pytest.raises(ValueError, match=rf"index\.json.*{message}"):
        ShardLoader(folder, 4)


def test_an_index_beyond_the_limits_is_refused(folder):
    path = folder / "index.json"
    path.write_text('{"a":' + "[" * 100_000)
    with pytest.raises(ValueError, match=r"index\.json.*nested too deeply"):
        ShardLoader(folder, 4)
    with path.open("wb") as file:
        file.truncate(index.MAX_INDEX_BYTES + 1)
    with pytest.raises(ValueError, match=r"index\.json.*at most 134,217,728 bytes"):
        ShardLoader(folder, 4)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_that_an_editor_saved_again_still_opens(folder, encoding):
    edit_index(folder, lambda described: described.update(comment="é"))
    path = folder / "index.json"
    text = json.dumps(json.loads(path.read_text()), indent=1, sort_keys=True, ensure_ascii=False)
    path.write_text(text, encoding, newline="\r\n")
    assert everything(folder)["id"].tolist() == list(range(23))


json_values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.integers(0, 9)
    | st.floats()
    | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
    max_leaves=3,
)


@settings(max_examples=300)
@given(st.data())
def test_a_randomly_damaged_index_gives_the_right_data_or_a_named_error(scratch, data):
    folder = scratch / "damaged"
    if not folder.exists():
        shutil.copytree(VERSION_1 / "set", folder)
    text = (VERSION_1 / "set" / "index.json").read_bytes()
    if data.draw(st.booleans()):
        at = data.draw(st.integers(0, len(text)))
        text = (
            text[:at]
            + data.draw(st.binary(max_size=2))
            + text[at + data.draw(st.integers(0, 60)) :]
        )
    else:
        described = node = json.loads(text)
        while True:
            key = data.draw(
                st.sampled_from(list(node) if isinstance(node, dict) else range(len(node)))
            )
            if not (
                node[key] and isinstance(node[key], dict | list) and data.draw(st.integers(0, 3))
            ):
                break
            node = node[key]
        if data.draw(st.booleans()):
            node[key] = data.draw(json_values)
        else:
            del node[key]
        text = json.dumps(described).encode()
    (folder / "index.json").write_bytes(text)
    try:
        found = everything(folder)
    except (ValueError, FileNotFoundError) as error:
        assert str(folder) in str(error)
    else:
        expected = everything(VERSION_1 / "set")
        assert {k: v.tolist() for k, v in found.items()} == {
            k: v.tolist() for k, v in expected.items()
        }


def test_changes_to_a_private_memory_map_survive_sharding(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros((8, 50_000)))
    mapped = np.load(tmp_path / "a.npy", mmap_mode="c")
    mapped += 1
    write_shards({"x": mapped}, tmp_path / "set", 2)
    assert mapped.min() == everything(tmp_path / "set")["x"].min() == 1


@linux_only
@pytest.mark.parametrize("fortran_order", [False, True])
def test_memory_does_not_grow_with_the_data(tmp_path, fortran_order):
    source, folder = tmp_path / "data.npy", tmp_path / "set"
    shape = (200, 250_000)  # 191 MiB, in shards of 24 MiB
    np.lib.format.open_memmap(source, "w+", np.float32, shape, fortran_order)[-1, -1] = 1
    assert benchmark.added_mib("command", "shard", source, folder, "-n25") < 80
    if not fortran_order:
        assert benchmark.added_mib("epoch", folder, 10) < 70
    assert load(folder / "shard-0-000007.safetensors")["data"][-1, -2:].tolist() == [0, 1]
    shutil.rmtree(tmp_path)


def test_a_pickled_loader_of_the_first_release_goes_on_with_its_epoch(monkeypatch):
    monkeypatch.chdir(VERSION_1)  # it names its folder as "set"
    stored = pickle.loads((VERSION_1 / "loader.pickle").read_bytes())
    fresh = ShardLoader("set", 2, seed=3)
    fresh.set_epoch(1)
    assert ids_of(stored) == ids_of(fresh)
