import tarfile

import numpy as np
import pytest
from PIL import Image

from examples import densenet_data


def test_a_folder_of_images_as_people_keep_one(tmp_path):
    for name in ("chats é", "dogs/indoor", ".thumbnails", "empty"):
        (tmp_path / name).mkdir(parents=True)
    Image.new("RGBA", (20, 9), (255, 0, 0, 255)).save(tmp_path / "chats é" / "a.PNG")
    Image.fromarray(np.full((5, 5), 0x4000, "uint16")).save(tmp_path / "dogs/indoor" / "b.png")
    Image.new("L", (5, 5)).save(tmp_path / ".thumbnails" / "c.png")
    (tmp_path / "dogs" / "._b.png").write_text("resource fork")
    (tmp_path / "dogs" / "notes.txt").write_text("no image")
    images, labels = densenet_data.read_folder(tmp_path, 8)
    assert images.shape == (2, 8, 8, 3)
    assert images[:, 0, 0].tolist() == [[255, 0, 0], [64, 64, 64]]
    assert labels.tolist() == [0, 1]

    (tmp_path / "dogs" / "broken.jpg").write_text("no image")
    with pytest.raises(SystemExit, match=r"broken\.jpg is no readable image"):
        densenet_data.load(str(tmp_path), 8)
    with pytest.raises(SystemExit, match="for each class, found 0"):
        densenet_data.load(str(tmp_path / "missing"), 8)


def test_cifar_is_fetched_once_and_read(tmp_path, monkeypatch):
    planes = np.repeat(np.array([10, 20, 30], "uint8"), 1024)
    with tarfile.open(tmp_path / "served.tar.gz", "w:gz") as tar:
        for label, name in enumerate(["data_batch_1.bin", "data_batch_2.bin", "test_batch.bin"]):
            (tmp_path / name).write_bytes(bytes([label]) + (planes + label).tobytes())
            tar.add(tmp_path / name, f"cifar-10-batches-bin/{name}")
    monkeypatch.setattr(densenet_data, "CIFAR_URL", (tmp_path / "served.tar.gz").as_uri())
    monkeypatch.setattr(densenet_data, "CIFAR_CACHE", tmp_path / "cache" / "cifar.tar.gz")
    (images, labels), (_, test_labels) = densenet_data.read_cifar(densenet_data.download_cifar())
    assert images[:, 5, 7].tolist() == [[10, 20, 30], [11, 21, 31]]
    assert (labels.tolist(), test_labels.tolist()) == ([0, 1], [2])

    (tmp_path / "served.tar.gz").unlink()
    assert densenet_data.load("cifar10", 32)[0][0].dtype == np.float32
