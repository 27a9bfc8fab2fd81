"""Storage against torch's own reader, writer and DataLoader."""

import copy
import shutil
import sys
import warnings

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from torch.utils.data import DataLoader, TensorDataset
from torchvision.datasets import FakeData

from benchmarks import storage as benchmark
from slimskip.cli import main
from slimskip.storage import ShardLoader, load, save, tensors, write_shards
from slimskip.storage.dtypes import DTYPES
from tests.support.storage_views import random_views

READERS = {
    "torch.load": (".pt", lambda path: torch.load(path, weights_only=True)),
    "torch.load, mapped": (".pt", lambda path: torch.load(path, weights_only=True, mmap=True)),
    "load .pt": (".pt", lambda path: load(path, framework="torch")),
    "load .safetensors": (".safetensors", lambda path: load(path, framework="torch")),
}


@pytest.fixture(params=READERS)
def round_trip(request, tmp_path):
    suffix, read = READERS[request.param]

    def run(obj):
        save(obj, tmp_path / f"mon modèle{suffix}")
        return read(tmp_path / f"mon modèle{suffix}")

    return run


def bits(tensor):
    flat = tensor.detach().clone(memory_format=torch.contiguous_format).flatten()
    return tensor.dtype, tensor.shape, flat.view(torch.uint8).tolist()


def tied_model():
    layers = [torch.nn.Embedding(9, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 9)]
    layers[2].weight = layers[0].weight
    return torch.nn.Sequential(*layers)


def training_state():
    model = tied_model()
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3])
    model(torch.arange(5)).square().sum().backward()
    optimizer.step()
    parts = {"model": model, "optimizer": optimizer, "schedule": schedule}
    return {name: part.state_dict() for name, part in parts.items()}


def test_a_training_checkpoint_keeps_its_values_ties_and_versions(round_trip):
    state = training_state()
    loaded = round_trip(state)
    torch.testing.assert_close(loaded["model"], state["model"], rtol=0, atol=0)
    torch.testing.assert_close(
        loaded["optimizer"]["state"], state["optimizer"]["state"], rtol=0, atol=0
    )
    assert loaded["optimizer"]["param_groups"] == state["optimizer"]["param_groups"]
    assert loaded["schedule"] == state["schedule"]
    assert loaded["model"]._metadata == state["model"]._metadata
    assert loaded["model"]["0.weight"].data_ptr() == loaded["model"]["2.weight"].data_ptr()
    tied_model().load_state_dict(loaded["model"])


def test_plain_values_open_in_every_reader(round_trip):
    obj = {(1, 2): [None, True, -(2**2038), 1e300, 1j, "é", b"", b"\xff", {1}, (), [], {}]}
    assert round_trip(obj) == obj


def test_every_dtype_and_kind_of_view(round_trip):
    obj = []
    for name in DTYPES:
        base = torch.arange(24).reshape(4, 6).to(getattr(torch, name))
        obj += [base[:2], base[1].expand(5, 6), base[2:, ::2].T, base[3, 1], base[:0]]
    obj += [torch.tensor([1 + 2j]).conj()]
    assert list(map(bits, round_trip(obj))) == [bits(tensor.resolve_conj()) for tensor in obj]


def test_views_share_one_storage_and_expansions_stay_small(round_trip):
    base = torch.zeros(100, 8)
    obj = [base[:4], base[2:6].T, base[3].view(torch.uint8)[1:], base[50].expand(1000, 8)]
    first, second, as_bytes, expanded = round_trip(obj)
    first[3, 1] = 1
    assert second[1, 1] == 1
    assert as_bytes.any()
    assert [t.untyped_storage().nbytes() for t in (first, expanded)] == [6 * 32, 32]


def test_many_small_views_make_no_larger_a_file_than_torchs(round_trip, tmp_path):
    rows = list(torch.rand(2000, 4))
    assert torch.equal(torch.stack(round_trip(rows)), torch.stack(rows))
    save(rows, ours := tmp_path / "ours.pt")
    torch.save(rows, theirs := tmp_path / "theirs.pt")
    assert ours.stat().st_size < theirs.stat().st_size


def test_buffers_dtypes_and_devices_stay_what_they_are(round_trip):
    weight = torch.nn.Parameter(torch.ones(2))
    weight.is_initialized = True
    obj = [torch.nn.Buffer(torch.ones(2), persistent=False), weight]
    buffer, parameter, *values = round_trip([*obj, torch.float16, torch.device("cuda:1")])
    assert isinstance(buffer, torch.nn.Buffer) and buffer.persistent is False
    assert isinstance(parameter, torch.nn.Parameter) and parameter.is_initialized
    assert values == [torch.float16, torch.device("cuda:1")]


def test_parameters_stay_parameters(round_trip):
    frozen = torch.nn.Parameter(torch.ones(2), requires_grad=False)
    learning = torch.nn.Parameter(torch.ones(2))
    obj = [frozen, learning, learning.detach(), learning * 2]
    kinds = [(type(tensor), tensor.requires_grad) for tensor in obj]
    assert [(type(tensor), tensor.requires_grad) for tensor in round_trip(obj)] == kinds


@pytest.mark.parametrize("shape", [(4, 3, 2, 2), (4, 3, 1, 1)])
def test_a_pt_file_keeps_channels_last(tmp_path, shape):
    weight = torch.empty(shape, memory_format=torch.channels_last).normal_()
    save(weight, tmp_path / "a.pt")
    assert torch.load(tmp_path / "a.pt").stride() == weight.stride()


@settings(max_examples=60)
@given(random_views())
def test_random_views_open_in_torch_also_when_read_as_from_a_device(tmp_path_factory, arrays):
    path, base = tmp_path_factory.getbasetemp() / "views.pt", torch.arange(120, dtype=torch.int32)
    obj = [
        base.as_strided(a.shape, [stride // 4 for stride in a.strides], int(a.flat[0]))
        for a in arrays
        if a.size and min(a.strides) >= 0
    ]
    written = []
    for source in (obj, [tensors.on_torch_device(tensors.view_of(tensor)) for tensor in obj]):
        with warnings.catch_warnings(action="ignore"):
            save(source, path)
        assert list(map(bits, torch.load(path))) == list(map(bits, obj))
        written.append(path.read_bytes())
    assert written[0] == written[1]


def test_the_safetensors_library_opens_a_model_with_tied_weights(tmp_path):
    state = tied_model().to(torch.bfloat16).state_dict()
    save(state, tmp_path / "a.safetensors")
    del state["2.weight"]
    found = safetensors.torch.load_file(tmp_path / "a.safetensors")
    torch.testing.assert_close(found, dict(state), rtol=0, atol=0)


@pytest.mark.parametrize("protocol", [2, 4])
def test_files_that_torch_wrote_load(tmp_path, protocol):
    plain = [torch.Size([2]), torch.bfloat16, torch.device("cuda", 1), b"", b"\xff", {1}, 2j]
    obj = {"tensors": [torch.arange(9.0)[3::2], torch.ones(2, dtype=torch.uint16)], "plain": plain}
    torch.save(obj, tmp_path / "a.pt", pickle_protocol=protocol)
    loaded = load(tmp_path / "a.pt", framework="torch")
    assert list(map(bits, loaded["tensors"])) == list(map(bits, obj["tensors"]))
    assert repr(loaded["plain"]) == repr(plain)
    assert load(tmp_path / "a.pt")["plain"][:3] == [(2,), "bfloat16", "cuda:1"]


def test_a_file_that_torch_wrote_without_checksums_loads(tmp_path):
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.save(torch.ones(2), tmp_path / "a.pt")
    assert load(tmp_path / "a.pt").tolist() == [1, 1]


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.eye(2).to_sparse(),
        lambda: torch.empty(2, device="meta"),
        lambda: torch.nn.Linear(1, 1),
        lambda: torch.nn.LazyLinear(1).weight,
    ],
)
def test_what_is_not_a_dense_tensor_is_refused(tmp_path, make):
    with pytest.raises(ValueError, match="at 'a'"):
        save({"a": make()}, tmp_path / "a.pt")


def test_inspect_finds_bloat_and_shrink_removes_it(tmp_path, capsys):
    path, data = tmp_path / "gonflé 1.pt", torch.rand(400, 1024)
    extras = {"shape": data.shape, "dtype": torch.half, "device": torch.device("cpu")}
    obj = {"x": data[:25], "t": data[:25].T, "p": torch.nn.Parameter(data[-1]), **extras}
    torch.save({**obj, **training_state()}, path)
    assert main(["inspect", str(path)]) == 0
    assert "'x': float32 [25, 1024] uses 100.0 KiB of 1.6 MiB" in capsys.readouterr().out
    other = path.with_suffix(".safetensors")
    assert [main(["shrink", str(path), str(other)]) for _ in range(2)] == [0, 1]
    assert main(["shrink", str(path)]) == 0
    assert path.stat().st_size < 26 * 4096 + 10_000
    loaded = torch.load(path)
    assert repr({name: loaded[name] for name in obj}) == repr(obj)
    assert loaded["x"].data_ptr() == loaded["t"].data_ptr()
    assert torch.equal(loaded["x"], obj["x"])
    assert torch.equal(load(other, framework="torch")["x"], obj["x"])
    assert main(["shrink", str(path)]) == 0
    assert "nothing to gain" in capsys.readouterr().out


def test_shrink_says_what_overwriting_would_replace(tmp_path, capsys):
    first, second = tmp_path / "a.pt", tmp_path / "b.pt"
    torch.save(torch.ones(1000)[:1], first)
    torch.save(torch.zeros(1000)[:1], second)
    before = second.read_bytes()
    assert main(["shrink", str(first), str(second)]) == 1
    message = capsys.readouterr().err
    assert f"{second}: It exists" in message and f"with a shrunk copy of {first}" in message
    assert second.read_bytes() == before


def test_shrink_keeps_the_device_that_a_file_names(tmp_path, monkeypatch):
    path, locations = tmp_path / "a.pt", []
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:1")
    torch.save(torch.arange(1000)[:2], path)
    assert main(["shrink", str(path)]) == 0
    loaded = torch.load(path, map_location=lambda storage, tag: locations.append(tag) or storage)
    assert (loaded.untyped_storage().nbytes(), locations) == (16, ["cuda:1"])


def test_shrink_in_place_never_unties_tensors(tmp_path, capsys):
    path, data = tmp_path / "a.pt", torch.rand(100, 100)
    torch.save([data[:2], data[:, 0]], path)
    before = path.read_bytes()
    assert main(["shrink", str(path)]) == 1
    assert "name an OUTPUT" in capsys.readouterr().err
    assert path.read_bytes() == before
    assert main(["shrink", str(path), str(tmp_path / "b.pt")]) == 0
    assert "separate copies" in capsys.readouterr().err


@pytest.fixture
def folder(tmp_path):
    ids = torch.arange(23)
    write_shards({"id": ids, "x": ids[:, None].expand(23, 3).bfloat16()}, tmp_path / "set", 5)
    return tmp_path / "set"


def ids_of(batches):
    return [batch["id"].tolist() for batch in batches]


@pytest.mark.parametrize("kind", ["dataset", "loader", "tuple"])
def test_torchs_datasets_are_sharded_with_their_pairs_intact(tmp_path, kind):
    pair = torch.rand(7, 3, 2), torch.rand(7, 3)  # one sample looks like a batch of three
    dataset = TensorDataset(*pair)
    data = {"dataset": dataset, "loader": DataLoader(dataset, 4), "tuple": pair}[kind]
    write_shards(data, tmp_path, 5)
    (found,) = ShardLoader(tmp_path, 7, shuffle=False, framework="torch")
    torch.testing.assert_close(found, {"0": pair[0], "1": pair[1]}, rtol=0, atol=0)


def test_pictures_and_labels_are_sharded(tmp_path):
    write_shards(FakeData(3, (3, 4, 5)), tmp_path, 2, names=["image", "label"])
    (found,) = ShardLoader(tmp_path, 3, shuffle=False)
    image, label = FakeData(3, (3, 4, 5))[2]
    assert np.array_equal(found["image"][2], image) and found["label"][2] == label


def test_held_tensors_are_never_overwritten(folder):
    loader = ShardLoader(folder, 1, shuffle=False, framework="torch")
    held = [batch["x"][0].detach() for batch in loader]
    list(loader)
    assert held[0].dtype == torch.bfloat16
    assert torch.stack(held)[:, 2].tolist() == list(range(23))


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 3},
        {"num_workers": 2, "persistent_workers": True},
        {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "spawn"},
    ],
)
def test_dataloader_workers_give_the_loaders_own_order(folder, options):
    reference = ShardLoader(folder, 4, framework="torch")
    loader = copy.deepcopy(reference)
    epochs = [ids_of(reference) for _ in range(4)]
    batches = DataLoader(loader, batch_size=None, **options)
    assert len(batches) == 6
    assert [ids_of(batches), ids_of(batches)] == epochs[:2]
    next(iter(batches))
    assert ids_of(batches) == epochs[3]
    assert loader.epoch == 4
    loader.set_epoch(1, batch=2)
    assert [ids_of(batches), ids_of(batches)] == [epochs[1][2:], epochs[2]]


def test_the_rank_comes_from_torch_distributed(folder, monkeypatch):
    for name, value in {"is_initialized": True, "get_rank": 3, "get_world_size": 23}.items():
        monkeypatch.setattr(torch.distributed, name, lambda value=value: value)
    assert ids_of(ShardLoader(folder, 4, shuffle=False)) == [[3]]
    assert ShardLoader(folder, 4, world_size=1).num_samples == 23


def test_changes_to_a_mapped_tensor_survive_sharding(tmp_path):
    torch.save(torch.zeros(8, 100_000), tmp_path / "a.pt")
    mapped = torch.load(tmp_path / "a.pt", mmap=True).add_(1)
    write_shards({"x": mapped}, tmp_path / "set", 2)
    assert mapped.min() == 1
    assert all(batch["x"].min() == 1 for batch in ShardLoader(tmp_path / "set", 2))


@pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's process interfaces")
def test_sharding_a_mapped_tensor_keeps_few_pages_resident(tmp_path):
    save(np.zeros((400, 100_000), np.float32), tmp_path / "a.pt")  # 153 MiB
    assert benchmark.added_mib("torch map", tmp_path / "a.pt", tmp_path / "set") < 60
    shutil.rmtree(tmp_path)
