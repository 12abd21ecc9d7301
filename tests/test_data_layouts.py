"""No class or held-out part vanishes, and what could be read in two ways is refused."""

import os
import pickle
import shutil

import numpy as np
import pytest
from PIL import Image

from idx_files import encode, write_folder
from image_files import pattern, write_images
from kancil import data
from kancil.data import _layout

Y = np.arange(20) % 2
X = np.stack([pattern(y, i, 8, 8) for i, y in enumerate(Y)])


def pixels(dataset):
    return np.concatenate([images for images, _ in data.Batches(dataset, 7)])


def load_arrays(tmp_path, arrays, **options):
    np.savez(tmp_path / "a.npz", **arrays)
    return data.load(tmp_path / "a.npz", **options)


@pytest.mark.parametrize("name", ["a/loop.png", "a/loop", "loop", "loop.jpg", "a/gone"])
def test_a_link_that_leads_nowhere_is_named_and_skipped(tmp_path, name):
    link = write_images(tmp_path, count=2) / name
    link.symlink_to(link.name if "loop" in name else "nowhere")
    with pytest.warns(UserWarning) as caught:
        assert sum(map(len, data.load(tmp_path))) == 6
    assert f"skipped {link}: " in str(caught[0].message)


@pytest.mark.parametrize("name", ["val", "Test", "train/d", "train/001.Albatross"])
def test_a_part_or_a_class_that_is_a_dangling_link_is_an_error(tmp_path, name):
    write_images(tmp_path / "train", count=2)
    (tmp_path / name).symlink_to("/unmounted/disk")
    with pytest.raises(ValueError, match=f"{name}: is a link to /unmounted/disk, which is not"):
        data.load(tmp_path)


@pytest.mark.parametrize("place", ["train/d", "val/b", "test/a"])
@pytest.mark.parametrize("name", ["1.heic", "1.png", "1.xyz", "deeper/1.nii.gz", "1"])
def test_a_class_that_would_vanish_is_an_error(tmp_path, place, name):
    write_images(tmp_path / "train", count=2)
    if place == "val/b":
        write_images(tmp_path / "val", "a", count=1, seed=9)
    (path := tmp_path / place / name).parent.mkdir(parents=True)
    path.write_bytes(b"not a picture that can be read")
    with pytest.raises(ValueError, match=f"{place.removesuffix('/a')}.* no .*image.*{path.name}"):
        data.load(tmp_path)


def test_a_folder_of_notes_is_named_and_images_need_no_suffix(tmp_path):
    for path in list(write_images(tmp_path, count=2).glob("b/*")):
        path.rename(path.with_suffix(""))
    (tmp_path / "labels").mkdir()
    (tmp_path / "labels/a.txt").touch()
    with pytest.warns(UserWarning, match="labels: has no images"):
        assert data.load(tmp_path)[0].classes == ("a", "b", "c")


@pytest.mark.parametrize("part", ["", "train"])
def test_the_level_of_the_classes_can_be_given(tmp_path, part):
    names = ["day/cat", "day/dog", "dusk/cat", "night/cat", "night/dog"]
    write_images(tmp_path / part, names, count=2)
    with pytest.raises(ValueError, match="--class-level 1 or 2"):
        data.load(tmp_path)
    assert data.load(tmp_path, class_level=1)[0].classes == ("day", "dusk", "night")
    train, held = data.load(tmp_path, class_level=2)
    assert train.classes == ("cat", "dog")
    assert np.bincount([*train.labels, *held.labels]).tolist() == [6, 4]
    with pytest.raises(ValueError, match="cat: has no class folders, at level 3"):
        data.load(tmp_path, class_level=3)


def test_names_with_train_in_them_are_looked_at_a_few_times_each(tmp_path, monkeypatch):
    class Counted(type(tmp_path)):
        looks = 0

        @property
        def name(self):
            Counted.looks += 1
            return super().name

    for i in range(200):
        (tmp_path / f"strain_{i}").mkdir()
        (tmp_path / f"strain_{i}/a.png").touch()
    monkeypatch.setattr(_layout, "Path", Counted)
    [listing] = _layout.Layout(_layout.Reading()).parts(tmp_path)
    assert len(listing.classes) == 200 <= Counted.looks < 20 * 200


def test_copies_of_training_images_are_not_held_out(tmp_path):
    write_images(tmp_path / "train", count=3)
    write_images(tmp_path / "val", count=2, seed=50)
    expected = pixels(data.load(tmp_path)[1])
    shutil.copy(tmp_path / "train/a/0.png", tmp_path / "val/b/same.png")
    Image.open(tmp_path / "train/c/1.png").save(tmp_path / "val/c/converted.bmp")
    with pytest.warns(UserWarning, match="left out of the score.*: 2 of 8 images"):
        np.testing.assert_array_equal(pixels(data.load(tmp_path)[1]), expected)
    shutil.rmtree(tmp_path / "val")
    (tmp_path / "val").symlink_to("train")
    with pytest.raises(ValueError, match="all 9 images to be scored are also training images"):
        data.load(tmp_path)


@pytest.mark.parametrize(
    "shape",
    [
        (200, 9, 9),
        (9, 9, 200),
        (200, 3, 3),
        (3, 3, 50),
        (3, 9, 3),
        (3, 9, 4),
        (6, 6, 6),
        (8, 20, 30),
    ],
)
def test_axes_that_could_be_either_way_must_be_given(tmp_path, shape):
    x = np.random.default_rng(0).random((4, *shape), np.float32)
    arrays = {"x": x, "y": Y[:4], "x_val": x, "y_val": Y[:4]}
    with pytest.raises(ValueError, match=f"{shape[0]} channels or {shape[2]}: .*--channels"):
        load_arrays(tmp_path, arrays)
    assert (pixels(load_arrays(tmp_path, arrays, channels="first")[0]) == x).all()
    assert (
        pixels(load_arrays(tmp_path, arrays, channels="last")[1]) == x.transpose(0, 3, 1, 2)
    ).all()


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 20, 30), (13, 64, 64)])
def test_usual_axes_need_no_word(tmp_path, shape):
    x = np.zeros((4, *shape))
    for stored in (x, x.transpose(0, 2, 3, 1)):
        assert load_arrays(tmp_path, {"x": stored, "y": Y[:4]})[0].image_shape == shape


def test_spellings_of_val_pair_up(tmp_path):
    arrays = {"x": X, "y": Y, "x_val": X[:3], "y_valid": Y[:3], "x_test": X[:5], "y_test": Y[:5]}
    assert list(map(len, load_arrays(tmp_path, arrays))) == [20, 3]


@pytest.mark.parametrize(
    "names",
    [
        "x_val y_test",
        "x_val",
        "test_labels",
        "x_dev y_dev",
        "testX testY",
        "xval yval",
        "x_te y_te",
    ],
)
def test_held_out_arrays_that_do_not_pair_are_named(tmp_path, names):
    arrays = {"x": X, "y": Y, "values": Y, "interval": Y}
    assert len(load_arrays(tmp_path, arrays)[0]) == 16
    with pytest.raises(ValueError, match=", ".join(map(repr, names.split()))):
        load_arrays(tmp_path, arrays | dict.fromkeys(names.split(), Y))


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (X / 255, X * 0.96),
        (X / 255, X / 127.5 - 1),
        (X / 255, X / 255 - 0.5),
        (X / 255, X / 255 / 255),
        (X / 127.5 - 1, (X - X.mean()) / X.std()),
        (X, X // 128),
        (X, X // 16),
        (X.astype(np.uint16), X * np.uint16(16)),
    ],
)
def test_parts_on_different_scales_are_refused(tmp_path, one, other):
    for x, x_val in ((one, other), (other, one)):
        arrays = {"x": x[:14], "y": Y[:14], "y_val": Y[14:]}
        assert len(load_arrays(tmp_path, arrays | {"x_val": x[14:]})[1]) == 6
        with pytest.raises(ValueError, match=r"x has values from .* but x_val from .*one scale"):
            load_arrays(tmp_path, arrays | {"x_val": x_val[14:]})


def test_a_darker_part_or_a_hot_pixel_is_no_other_scale(tmp_path):
    deep = X * np.uint16(16)
    deep[0, 0, 0, 0] = 65535
    for x, x_val in ((X, X // 3), (X / 255, X / 240), (deep, deep[1:])):
        load_arrays(tmp_path, {"x": x, "y": Y, "x_val": x_val[:9], "y_val": Y[:9]})


def test_files_on_different_scales_are_refused(tmp_path):
    write_folder(tmp_path / "idx")
    (tmp_path / "idx/t10k-images-idx3-ubyte").write_bytes(encode(np.ones((30, 16, 16))))
    with pytest.raises(ValueError, match="but test images from 1 to 1"):
        data.load(tmp_path / "idx")
    folder = write_images(tmp_path / "images", count=2)
    Image.fromarray(X[0, ..., 0] * np.uint16(257)).save(folder / "a/deep.png")
    assert sum(map(len, data.load(folder))) == 7
    Image.fromarray(X[0, ..., 0] * np.uint16(16)).save(folder / "a/deep.png")
    with pytest.raises(ValueError, match=r"8-bit images, such as .* deeper ones, such as .*deep"):
        data.load(folder)


@pytest.mark.parametrize("count", [2, 20, 40])
def test_arrays_that_are_saved_over_raise(tmp_path, count):
    np.save(tmp_path / "x", X)
    np.save(tmp_path / "y", Y)
    os.utime(tmp_path / "x.npy", (0, 0))
    train, _ = data.load(tmp_path)
    np.testing.assert_array_equal(pixels(pickle.loads(pickle.dumps(train))), pixels(train))
    np.save(tmp_path / "x", np.zeros((count, 8, 8, 3), np.uint8))
    with pytest.raises(ValueError, match=r"x\.npy: has changed while it was in use"):
        pixels(train)
