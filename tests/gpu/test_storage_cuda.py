import pytest

from slimskip.storage import ShardLoader, load, save, write_shards

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_views_on_a_gpu_are_saved_compactly_and_still_share(tmp_path, suffix):
    base, path = torch.rand(2000, 1000, device="cuda"), tmp_path / f"a{suffix}"
    obj = [base[:400], base[300:500].T, base[1000:, 7]]
    save(obj, path)
    loaded = load(path, framework="torch")
    assert all(torch.equal(found, view.cpu()) for found, view in zip(loaded, obj, strict=True))
    assert loaded[0][300].data_ptr() == loaded[1].data_ptr()
    assert path.stat().st_size < 4 * 501_000 + 2000


def test_shards_are_written_from_a_gpu(tmp_path):
    data = torch.rand(5, 7, device="cuda").bfloat16().T
    write_shards({"x": data}, tmp_path, 3)
    (batch,) = ShardLoader(tmp_path, 7, shuffle=False, framework="torch")
    assert torch.equal(batch["x"], data.cpu())
