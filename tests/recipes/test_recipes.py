"""Users' files, as they come."""

import gzip
import re
import struct

import numpy as np
import pytest
import torch
from images import paint
from launching import run, torchrun
from PIL import Image

from loftnn.errors import InputError
from loftnn.recipes.images import read_image, read_images
from loftnn.recipes.text import read_text
from loftnn.recipes.vision import VisionRecipe

TEXT = "Grüße, 世界!\nThe second line.\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_text_is_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "a.txt").write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert read_text(tmp_path / "a.txt") == TEXT


def test_a_folder_gives_its_text_files_in_order_and_nothing_else(tmp_path):
    (tmp_path / "b").mkdir()
    (tmp_path / "b" / "two.md").write_text("two", encoding="utf-16")
    (tmp_path / "a.TXT").write_text("one\n")
    (tmp_path / ".hidden").write_text("no")
    Image.new("RGB", (9, 9)).save(tmp_path / "cover.png")
    assert read_text(tmp_path) == "one\ntwo\n"


def test_text_that_cannot_be_read_is_named(tmp_path):
    (tmp_path / "old.txt").write_bytes("plain\ncafé\n".encode("cp1252"))
    with pytest.raises(InputError, match="old.txt is neither UTF-8 nor UTF-16: see line 2"):
        read_text(tmp_path)
    with pytest.raises(InputError, match="absent.txt: No such file"):
        read_text(tmp_path / "absent.txt")


@pytest.mark.parametrize(("layout", "sizes"), [([""], (18, 2)), (["Train", "val"], (20, 20))])
def test_an_image_folder_is_read_despite_stray_files(tmp_path, layout, sizes):
    for name in layout:
        paint(tmp_path / name)
    training, validation, classes = read_images(tmp_path, None)
    assert classes == ["dark", "light"] and (len(training), len(validation)) == sizes
    images, labels = training.batch(torch.arange(len(training)))
    assert images.shape[1:] == (3, 32, 32)
    assert torch.equal(images.mean((1, 2, 3)) > 0, labels.bool())


@pytest.mark.parametrize("kept_bytes", [0, 700])
def test_a_broken_image_is_named(tmp_path, kept_bytes):
    paint(tmp_path)
    file = tmp_path / "light" / "bad.jpg"
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (64, 64, 3), np.uint8)).save(file)
    file.write_bytes(file.read_bytes()[:kept_bytes])
    with pytest.raises(InputError, match="light/bad.jpg is broken"):
        read_images(tmp_path, None)


def idx(array):
    return b"\0\0\x08" + struct.pack(f">B{array.ndim}I", array.ndim, *array.shape) + array.tobytes()


def test_idx_files_are_read_packed_or_not_and_a_short_one_is_named(tmp_path):
    pixels, labels = (
        np.arange(96, dtype=np.uint8).reshape(6, 4, 4),
        np.arange(6, dtype=np.uint8) % 3,
    )
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(pixels)))
    (tmp_path / "train-labels.idx1-ubyte").write_bytes(idx(labels))
    (tmp_path / "t10k-images-idx3-ubyte").write_bytes(idx(pixels[:2]))
    (tmp_path / "t10k-labels-idx1-ubyte.gz").write_bytes(idx(labels[:2]))
    training, validation, classes = read_images(tmp_path, None)
    assert (len(training), len(validation), classes) == (6, 2, ["0", "1", "2"])
    images, targets = training.batch(torch.tensor([5]))
    assert targets.item() == 2 and images[0, 2, 3, 3].item() == pytest.approx(95 / 127.5 - 1)
    assert read_images(tmp_path, 8)[0].batch(torch.tensor([0]))[0].shape == (1, 3, 8, 8)
    (tmp_path / "t10k-images-idx3-ubyte").write_bytes(idx(pixels[:2])[:-1])
    with pytest.raises(InputError, match="t10k-images-idx3-ubyte is cut short"):
        read_images(tmp_path, None)


@pytest.mark.parametrize("name", ["resnet50", "swin"])
def test_each_vision_model_takes_the_recipes_batches(tmp_path, name):
    paint(tmp_path)
    recipe = VisionRecipe(name, tmp_path, 4, 0, None)
    assert recipe.model(next(recipe.batches())[0]).shape == (4, 2)


@pytest.mark.system
@pytest.mark.long
def test_resnet_learns_fashion_mnist_under_torchrun():
    options = [
        "--model",
        "resnet18",
        "--parallelism",
        "hybrid",
        "--planner",
        "ecs",
        "--steps",
        "30",
    ]
    output = run(*torchrun(3), "-m", "loftnn", "train", "vision", *options).stdout
    assert float(re.search(r"accuracy ([\d.]+)% on 10,000", output)[1]) > 55


def test_transparency_and_floats_look_as_in_a_viewer_or_the_file_is_named(tmp_path):
    Image.new("RGBA", (2, 2), (255, 0, 0, 0)).save(tmp_path / "clear.png")
    Image.new("LA", (2, 2), (0, 128)).save(tmp_path / "half.png")
    Image.new("P", (2, 2), 0).save(tmp_path / "palette.png", transparency=0)
    Image.new("F", (2, 2), 0.5).save(tmp_path / "grey.tif")
    Image.new("F", (2, 2), 300.0).save(tmp_path / "heights.tif")
    for name, grey in {
        "clear.png": 255,
        "half.png": 127,
        "palette.png": 255,
        "grey.tif": 128,
    }.items():
        assert read_image(tmp_path / name).getpixel((0, 0)) == (grey,) * 3
    with pytest.raises(InputError, match="heights.tif has values outside 0 to 1"):
        read_image(tmp_path / "heights.tif")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be", "utf-32", "utf-32-le"])
def test_a_text_that_is_padded_with_nul_is_that_text(tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes("one line, süß\n".encode(encoding) + bytes(4096))
    assert read_text(tmp_path / "a.txt") == "one line, süß\n"


def test_files_that_are_left_out_are_counted_and_the_first_are_named(tmp_path):
    for label in "ab":
        (tmp_path / label).mkdir()
        for number in range(2):
            Image.new("RGB", (8, 8)).save(tmp_path / label / f"{number}.png")
    (tmp_path / "a" / "notes.txt").write_text("some text")
    with pytest.warns(UserWarning, match=r"hold no text: 4 \(a/0.png, a/1.png, b/0.png and 1 more"):
        assert read_text(tmp_path) == "some text\n"
    with pytest.warns(UserWarning, match=r"no images .*: 1 \(a/notes.txt\)"):
        read_images(tmp_path, None)
