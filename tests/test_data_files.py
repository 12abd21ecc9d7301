"""Image files, folders of them, and NumPy's files."""

import os
import shutil
import struct
import sys
import threading
import tracemalloc
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from image_files import pattern, write_images
from kancil import data

PIXELS = pattern(0, 0, 12, 12)
GREY = PIXELS[..., 0]


def everything(dataset, **options):
    images, labels = zip(*data.Batches(dataset, 7, **options), strict=True)
    return np.concatenate(images), np.concatenate(labels)


def counts(dataset):
    return dict(zip(dataset.classes, np.bincount(dataset.labels).tolist(), strict=True))


def reread(image, path, channels=3, **options):
    image.save(path, **options)
    return data.read_image(path, (channels, 12, 12)).transpose(1, 2, 0)


def png_header(width, height):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + header) + chunk(b"IDAT")


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("grey.png", Image.fromarray(GREY), GREY[..., None]),
        ("16-bit.png", Image.fromarray(GREY * np.uint16(257)), GREY[..., None]),
        ("16-bit.pgm", Image.fromarray(GREY * np.uint16(257)), GREY[..., None]),
        ("16-bit.tif", Image.fromarray((GREY * np.uint16(257)).astype(">u2")), GREY[..., None]),
        ("float.tif", Image.fromarray(GREY / np.float32(255)), GREY[..., None]),
        ("bits.png", Image.fromarray(GREY > 200), 255 * (GREY[..., None] > 200)),
        ("palette.gif", Image.fromarray(PIXELS).quantize(256), PIXELS),
        ("opaque.png", Image.fromarray(PIXELS).convert("RGBA"), PIXELS),
        ("clear.png", Image.new("RGBA", (12, 12), (9, 9, 9, 0)), 255),
        ("half.png", Image.new("LA", (12, 12), (0, 128)), 127),
        ("cmyk.tif", Image.fromarray(PIXELS).convert("CMYK"), PIXELS),
        ("cmyk.jpg", Image.new("CMYK", (12, 12), (0, 255, 255, 0)), [255, 0, 0]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_mode_gives_its_colours(tmp_path, name, image, expected):
    assert (reread(image, tmp_path / name) == expected).all()


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, 1), (8, 3)])
def test_exif_turns_an_image_upright(tmp_path, suffix, orientation, turns):
    exif, upright = Image.Exif(), pattern(0, 0, 12, 18)
    exif[0x0112] = orientation
    stored = Image.fromarray(np.rot90(upright, turns))
    assert (reread(stored, tmp_path / f"a.{suffix}", exif=exif) == upright[:, 3:15]).all()


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize("orientation", range(9))
def test_a_tag_of_the_wrong_type_does_not_cost_the_image(tmp_path, suffix, orientation):
    def saved(name, *tags):
        entries = b"".join(struct.pack("<HHI4s", *tag) for tag in tags)
        exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4)
        Image.fromarray(PIXELS).save(tmp_path / f"{name}.{suffix}", exif=exif)
        return tmp_path / f"{name}.{suffix}"

    turn, resolution_as_text = (0x0112, 3, 1, bytes([orientation])), (0x011A, 2, 3, b"72")
    with Image.open(saved("clean", turn)) as clean:
        expected = np.asarray(ImageOps.exif_transpose(clean)).transpose(2, 0, 1)
    assert (data.read_image(saved("odd", turn, resolution_as_text), (3, 12, 12)) == expected).all()


@pytest.mark.parametrize("size", [(9, 31), (200, 90)])
def test_files_and_arrays_are_resized_as_pillow_fits(tmp_path, size):
    pixels = pattern(0, 0, *size)
    Image.fromarray(pixels).save(tmp_path / "a.jpg")
    fitted = ImageOps.fit(Image.open(tmp_path / "a.jpg"), (16, 12), Image.BILINEAR)
    expected = np.asarray(fitted).transpose(2, 0, 1)
    assert (data.read_image(tmp_path / "a.jpg", (3, 12, 16)) == expected).all()
    np.savez(tmp_path / "a.npz", x=[np.asarray(Image.open(tmp_path / "a.jpg"))] * 2, y=[0, 0])
    train, _ = data.load(tmp_path / "a.npz", image_shape=(3, 12, 16))
    np.testing.assert_allclose(everything(train)[0][0], expected, atol=1.01)


def test_an_untidy_folder_equals_its_clean_twin(tmp_path):
    clean = write_images(tmp_path / "clean", ["big cat", "café", "dog"])
    untidy = write_images(tmp_path / "my photos", ["big cat", "cafe\u0301", "dog"], suffix=".PNG")
    write_images(untidy, [".git", "__MACOSX", "dog/.thumbnails", "dog/@eaDir"], count=1)
    for name in ("Thumbs.db", ".DS_Store", "dog/Thumbs.db", "dog/._0.PNG", "dog/notes.txt"):
        (untidy / name).write_bytes(b"clutter")
    for name in ("empty", "dog/more"):
        (untidy / name).mkdir()
    (untidy / "dog/9.PNG").rename(untidy / "dog/more/été 9.Jpeg")
    (untidy / "dog/loop").symlink_to(untidy)
    whole = (untidy / "dog/0.PNG").read_bytes()
    bad = {
        "cut.png": (whole[:500], "cannot be decoded"),
        "empty.jpg": (b"", "is not an image"),
        "huge.png": (png_header(60_000, 60_000), "is past the limit of 80,000,000 pixels"),
        "large.png": (png_header(9_000, 9_000), "is past the limit"),
        "script.jpg": (b"%!PS-Adobe-3.0 EPSF-3.0\n", "is not an image"),
    }
    for name, (content, _) in bad.items():
        (untidy / "dog" / name).write_bytes(content)
    (untidy / "dog/gone.png").symlink_to("nowhere")
    os.mkfifo(untidy / "dog/pipe.png")
    (untidy / "loose.png").write_bytes(whole)
    with pytest.warns(UserWarning) as caught:
        sets = data.load(untidy)
    said = "\n".join(str(warning.message) for warning in caught)
    assert all(f"{name}: {reason}" in said for name, (_, reason) in bad.items())
    assert all(name in said for name in ("gone.png", "pipe.png", "loose.png"))
    assert said.endswith("skipped 8 images in all")
    for actual, expected, count in zip(sets, data.load(clean), (8, 2), strict=True):
        assert (
            counts(actual) == counts(expected) == dict.fromkeys(["big cat", "café", "dog"], count)
        )
        np.testing.assert_array_equal(everything(actual)[0], everything(expected)[0])


def test_each_class_holds_out_its_share(tmp_path):
    labels = np.repeat([0, 1, 2, 3], [100, 20, 2, 1])
    np.savez(tmp_path / "a.npz", images=np.arange(123).reshape(-1, 1, 1), labels=labels)
    train, held = data.load(tmp_path / "a.npz", held_out=0.1)
    assert np.bincount(held.labels).tolist() == [10, 2, 1]
    assert held.classes == ("0", "1", "2", "3")
    assert sorted([*everything(train)[0].flat, *everything(held)[0].flat]) == list(range(123))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("train", "held"),
    [
        ("train", "val"),
        ("Training", "Test"),
        ("training_set", "test_set"),
        ("TrainData", "ValidationData"),
        ("seg_train/seg_train", "seg_test/seg_test"),
    ],
)
def test_a_given_split_is_kept(tmp_path, train, held):
    write_images(tmp_path / train, count=3)
    write_images(tmp_path / held, ["c"], count=2, seed=50)
    sets = data.load(tmp_path)
    assert [counts(part) for part in sets] == [{"a": 3, "b": 3, "c": 3}, {"a": 0, "b": 0, "c": 2}]
    write_images(tmp_path / held, ["d"], count=1)
    with pytest.raises(ValueError, match="held-out but no training images of 'd'"):
        data.load(tmp_path)


def test_parts_are_not_taken_for_classes_in_silence(tmp_path):
    with pytest.raises(ValueError, match="train and test have no class folders"):
        data.load(write_images(tmp_path / "1", ["train", "test"], count=2))
    write_images(tmp_path / "2", ["day/cat", "day/dog", "night/cat", "night/dog"], count=2)
    with pytest.raises(ValueError, match=r"be 'day', 'night', or the folders 'cat', 'dog'.*level"):
        data.load(tmp_path / "2")
    write_images(tmp_path / "pets/pets", ["strain", "train station"], count=2)
    assert data.load(tmp_path / "pets")[0].classes == ("strain", "train station")


def test_copies_of_a_file_stay_on_one_side(tmp_path):
    for path in list(write_images(tmp_path).glob("*/*")):
        shutil.copy(path, path.with_stem(f"{path.stem} (1)"))
    train, held = ([x.tobytes() for x in everything(part)[0]] for part in data.load(tmp_path))
    assert (len(train), len(held), set(train) & set(held)) == (48, 12, set())


def test_copies_across_classes_or_given_parts_are_named(tmp_path):
    write_images(tmp_path / "train", count=3)
    write_images(tmp_path / "val", ["a"], count=2, seed=50)
    shutil.copy(tmp_path / "train/a/2.png", tmp_path / "val/a/0.png")
    shutil.copy(tmp_path / "train/a/0.png", tmp_path / "train/c/stray.png")
    with pytest.warns(UserWarning) as caught:
        data.load(tmp_path)
    assert [str(warning.message).replace(f"{tmp_path}/", "") for warning in caught] == [
        "images that are in two classes: 1, such as train/c/stray.png, a copy of train/a/0.png",
        "left out of the score, as copies of training images: 1 of 2 images",
    ]


def test_arrays_do_not_hide_the_images_beside_them(tmp_path):
    np.save(write_images(tmp_path, count=2) / "x", X)
    np.save(tmp_path / "y", Y)
    with pytest.raises(ValueError, match=r"has both \.npy files and folders of images"):
        data.load(tmp_path)
    assert data.load(tmp_path / "x.npy")[0].classes == ("0", "1")


def test_train_may_be_a_class_or_the_only_part(tmp_path):
    assert data.load(write_images(tmp_path / "1", ["car", "train"]))[0].classes == ("car", "train")
    write_images(tmp_path / "2/train", ["a", "b"])
    assert [len(part) for part in data.load(tmp_path / "2")] == [16, 4]
    write_images(tmp_path / "2", ["test"], count=1)
    with pytest.warns(UserWarning, match="'test' left unused"):
        assert [len(part) for part in data.load(tmp_path / "2")] == [16, 4]
    (tmp_path / "2/test").rename(tmp_path / "2/car")
    with pytest.raises(ValueError, match="train may be a class or the training set"):
        data.load(tmp_path / "2")


X, Y = np.random.default_rng(0).integers(0, 256, (4, 3, 5, 6), np.uint8), np.array([1, 0, 1, 0])


@pytest.mark.parametrize("as_folder", [False, True])
@pytest.mark.parametrize(
    ("names", "x", "y"),
    [
        ("x_train y_train x_test y_test", X, Y),
        ("train_images train_labels val_images val_labels", X.transpose(0, 2, 3, 1), Y[:, None]),
        ("X Y X_val Y_val", np.asfortranarray(X.astype(">f8")), Y.astype(float)),
        ("images labels test-images test-labels", X, np.eye(2)[Y]),
        ("images labels test-images test-labels", X, np.array(["0", "1"])[Y]),
    ],
)
def test_arrays_as_they_are_saved(tmp_path, as_folder, names, x, y):
    arrays = dict(zip(names.split(), [x, y, x[:2], y[:2]], strict=True))
    np.savez_compressed(tmp_path / "a.npz", **arrays)
    for name, array in arrays.items():
        np.save(tmp_path / name, array)
    sets = data.load(tmp_path if as_folder else tmp_path / "a.npz")
    for part, count in zip(sets, (4, 2), strict=True):
        images, labels = everything(part)
        assert (images.tolist(), labels.tolist()) == (X[:count].tolist(), Y[:count].tolist())


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"arr_0": X, "arr_1": Y}, "needs arrays named images and labels.*'arr_0'"),
        ({"x": X, "images": X, "y": Y}, "cannot choose among"),
        ({"x": X, "y": Y.astype(object)}, "Object arrays cannot be loaded"),
        ({"x": X, "y": Y + 1j}, "y must hold a class's index"),
        ({"x": X, "y": Y[:3]}, "4 images need labels"),
        ({"x": X, "y": Y * 10**6}, "past the limit of 100,000"),
        ({"x": X.reshape(4, -1), "y": Y}, r"x must have shape .* not \(4, 90\)"),
        ({"x": X * np.nan, "y": Y}, "NaN"),
        ({"x": X, "y": Y, "x_val": X / 255, "y_val": Y}, "uint8 .* but x_val has float64"),
    ],
)
def test_bad_arrays_are_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(ValueError, match=f"a.npz: .*{message}"):
        data.load(tmp_path / "a.npz")


@pytest.mark.parametrize("name", ["a.npz", "x.npy"])
def test_truncated_arrays_are_refused(tmp_path, name):
    np.savez(tmp_path / "a.npz", x=X, y=Y)
    np.save(tmp_path / "x", X)
    np.save(tmp_path / "y", Y)
    assert len(data.load(tmp_path / name)[0]) == 2
    for length in (300, 50, 0):
        os.truncate(tmp_path / name, length)
        with pytest.raises(ValueError, match=f"{name}: "):
            data.load(tmp_path / name)


@pytest.mark.parametrize("kind", ["images", "npy"])
def test_a_data_set_streams(tmp_path, kind):
    if kind == "images":
        write_images(tmp_path, count=50)
    else:
        np.save(tmp_path / "x", np.zeros((150, 3, 100, 100), np.float32))
        np.save(tmp_path / "y", np.arange(150) % 3)
    train, _ = data.load(tmp_path, image_shape=(3, 100, 100))
    tracemalloc.start()
    try:
        assert sum(len(labels) for _, labels in data.Batches(train, 2, workers=2)) == 120
        assert tracemalloc.get_traced_memory()[1] < 120 * 3 * 100 * 100
    finally:
        tracemalloc.stop()


def test_crops_and_flips_depend_on_the_seed_and_the_epoch_alone(tmp_path):
    train, _ = data.load(write_images(tmp_path))
    options = {"train": True, "crop": 0.4, "flip": True}
    plain, threaded = (everything(train, workers=n, **options)[0] for n in (0, 3))
    np.testing.assert_array_equal(plain, threaded)
    np.testing.assert_array_equal(everything(train, rank=1, ranks=2, **options)[0], plain[1::2])
    assert (plain != everything(train, train=True, flip=True)[0]).any(axis=(1, 2, 3)).all()
    np.testing.assert_array_equal(everything(train, crop=0.4, flip=True)[0], everything(train)[0])


def test_a_crop_keeps_its_share_and_a_flip_mirrors():
    ramps = data.ArrayDataset(np.broadcast_to(np.arange(100.0), (70, 1, 100, 100)), [0] * 70)
    rows = everything(ramps, train=True, crop=0.5, flip=True)[0][:, 0, 0]
    spans = rows[:, -1] - rows[:, 0]
    assert 49 < abs(spans).min() < 55 < 94 < abs(spans).max() <= 99
    assert 20 < (spans < 0).sum() < 50
    assert rows.min(axis=1).max() > 25


@settings(max_examples=60)
@given(st.integers(1, 30), st.integers(1, 6), st.integers(1, 5))
def test_shards(count, size, ranks):
    dataset = data.ArrayDataset(np.zeros((count, 1)), np.arange(count))

    def shards(train):
        shares = [
            data.Batches(dataset, size, train=train, rank=r, ranks=ranks) for r in range(ranks)
        ]
        batches = [[labels.tolist() for _, labels in share] for share in shares]
        assert list(map(len, shares)) == list(map(len, batches))
        return batches, [label for share in batches for batch in share for label in batch]

    assert sorted(shards(False)[1]) == list(range(count))
    batches, seen = shards(True)
    assert len({tuple(map(len, share)) for share in batches}) == 1
    assert count - 2 * ranks < len(seen) == len(set(seen))


def test_a_failed_read_reaches_the_loop_and_the_threads_end(tmp_path):
    paths = sorted(write_images(tmp_path).glob("*/*"))
    paths[9].write_bytes(b"")
    dataset = data.ImageDataset(paths, [0] * 30, image_shape=(1, 8, 8))
    with pytest.raises(ValueError, match=r"a/9\.png: is not an image"):
        everything(dataset)
    next(iter(data.Batches(dataset, 2)))
    for thread in threading.enumerate():
        if thread.name.startswith("kancil-data"):
            thread.join(60)
            assert not thread.is_alive()


def test_a_missing_pillow_names_its_extra(tmp_path, monkeypatch):
    write_images(tmp_path, count=2)
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install .*\[images\]"):
        data.load(tmp_path)
