import gzip
import struct
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from idx_files import encode, write_folder
from kancil import data

FASHION = Path("/usr/share/datasets/fashion-mnist")
SAMPLE = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
plain_or_gzipped = pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["plain", "gzip"])


@pytest.fixture
def read(tmp_path):
    def read_bytes(content, name="sample"):
        (tmp_path / name).write_bytes(content)
        return data.read_idx(tmp_path / name)

    return read_bytes


def header(*shape):
    return struct.pack(f">HBB{len(shape)}I", 0, 8, len(shape), *shape)


def numbered(count):
    """A data set in which an image's pixels and its label both equal its position."""
    return data.ArrayDataset(np.arange(count).repeat(4).reshape(count, 1, 2, 2), np.arange(count))


def order(batches):
    return [int(label) for _, labels in batches for label in labels]


@plain_or_gzipped
@pytest.mark.parametrize(
    ("code", "dtype", "payload", "values"),
    [
        ("08", np.uint8, "01 ff", [1, 255]),
        ("09", np.int8, "01 ff", [1, -1]),
        ("0b", np.int16, "0102 fffe", [258, -2]),
        ("0c", np.int32, "00010000 fffffffd", [65536, -3]),
        ("0d", np.float32, "3f800000 c0200000", [1, -2.5]),
        ("0e", np.float64, "3ff0000000000000 c004000000000000", [1, -2.5]),
    ],
)
def test_read_idx_decodes_every_type(read, pack, code, dtype, payload, values):
    array = read(pack(bytes.fromhex(f"0000 {code} 02 00000001 00000002 {payload}")))
    assert array.dtype == dtype
    assert array.tolist() == [values]
    assert array.flags.writeable


@plain_or_gzipped
@pytest.mark.parametrize("name", ["sample", "sample.gz"])
def test_read_idx_goes_by_content_and_not_by_suffix(read, pack, name):
    np.testing.assert_array_equal(read(pack(encode(SAMPLE)), name), SAMPLE)


@plain_or_gzipped
def test_read_idx_reads_an_empty_array(read, pack):
    assert read(pack(header(0, 28, 28))).shape == (0, 28, 28)


@plain_or_gzipped
def test_every_truncation_is_refused(read, pack):
    content = encode(SAMPLE)
    for length in range(len(content)):
        with pytest.raises(ValueError, match="sample: truncated"):
            read(pack(content[:length]))


def test_every_interrupted_download_is_refused(read):
    content = gzip.compress(encode(SAMPLE))
    for length in range(len(content)):
        with pytest.raises(ValueError, match="sample: truncated"):
            read(content[:length])


def test_a_damaged_gzip_never_gives_other_values(read):
    content = gzip.compress(encode(SAMPLE))
    gzip_header = 10
    for position in range(gzip_header, len(content)):
        damaged = bytearray(content)
        damaged[position] ^= 0x01
        with pytest.raises(ValueError, match="sample: "):
            read(damaged)


@plain_or_gzipped
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"<!DOCTYPE html>", "not an IDX file: it starts with b'<!DO'"),
        (b"\x03\x08\0\0", "not an IDX file"),
        (b"\0\0\x07\x01", "not an IDX file"),
        (header(), "0 axes"),
        (b"\0\0\x08\xff", "255 axes"),
        (header(3) + b"abcd", r"too long.*shape \(3,\)"),
        (header(3) + bytes(20_000_000), "too long"),
        (header(5_000_000, 28, 28) + b"abc", "truncated.*3,920,000,000 bytes, but 3 follow"),
        (header(2**32 - 1, 2**32 - 1, 2**32 - 1), "past the limit of 8 GiB"),
        (header(0, 2**32 - 1, 2**32 - 1), "past the limit of 8 GiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_before_memory_is_taken(read, pack, content, message):
    content = pack(content)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            read(content)
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: name,
        lambda name: name + ".gz",
        lambda name: name.replace("-idx", ".idx"),
        lambda name: name.replace("-", "_"),
        lambda name: name.upper() + ".GZ",
        lambda name: "emnist-digits-" + name.replace("t10k", "test") + ".gz",
    ],
)
def test_load_idx_takes_the_usual_names(tmp_path, rename):
    folder = tmp_path / "données brutes"
    arrays = write_folder(folder, rename=rename)
    train, test = data.load_idx(str(folder))
    loaded = [train.images[:, 0], train.labels, test.images[:, 0], test.labels]
    for actual, expected in zip(loaded, arrays, strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_load_idx_passes_over_clutter(tmp_path):
    images, *_ = write_folder(tmp_path, rename=lambda name: name.replace("-idx", ".idx"))
    write_folder(tmp_path, rename=lambda name: name + ".gz")
    (tmp_path / "train-images-idx3-ubyte").mkdir()
    for name in ("._train-images-idx3-ubyte.gz", "train-images-idx3-ubyte.gz.part", ".DS_Store"):
        (tmp_path / name).write_bytes(b"clutter")
    np.testing.assert_array_equal(data.load_idx(tmp_path)[0].images[:, 0], images)


def test_load_idx_does_not_choose_between_data_sets(tmp_path):
    write_folder(tmp_path, rename=lambda name: "digits-" + name)
    write_folder(tmp_path, rename=lambda name: "letters-" + name)
    with pytest.raises(ValueError, match=r"several data sets \(digits-train.*letters-train"):
        data.load_idx(tmp_path)


def test_load_idx_names_the_missing_file(tmp_path):
    write_folder(tmp_path)
    (tmp_path / "t10k-labels-idx1-ubyte").unlink()
    with pytest.raises(FileNotFoundError, match="t10k-labels-idx1-ubyte"):
        data.load_idx(tmp_path)


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("train-labels-idx1", np.zeros(5), "has 129 images, but .* has 5 labels"),
        ("train-labels-idx1", np.zeros((129, 3)), r"shape \(labels\), got uint8 .* \(129, 3\)"),
        ("train-images-idx3", np.zeros(129), r"\(images, height, width\), got uint8 .* \(129,\)"),
        ("train-images-idx3", np.zeros((129, 0, 8)), "non-empty"),
        ("t10k-images-idx3", np.zeros((30, 9, 9)), r"\(1, 16, 16\), but test images \(1, 9, 9\)"),
        ("t10k-labels-idx1", np.full(30, 7), "has label 7, but training labels end at 2"),
    ],
)
def test_load_idx_refuses_files_that_do_not_fit_together(tmp_path, name, values, message):
    write_folder(tmp_path)
    (tmp_path / f"{name}-ubyte").write_bytes(encode(values))
    with pytest.raises(ValueError, match=message):
        data.load_idx(tmp_path)


@pytest.mark.skipif(not FASHION.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_fashion_mnist_loads():
    train, test = data.load_idx(FASHION)
    assert train.image_shape == test.image_shape == (1, 28, 28)
    assert np.bincount(train.labels).tolist() == [6000] * 10
    assert np.bincount(test.labels).tolist() == [1000] * 10
    assert train.images.mean() / 255 == pytest.approx(0.2860, abs=1e-4)


def test_digits_are_split_by_class_and_share_no_image():
    train, held = data.load_digits()
    totals = np.array([178, 182, 177, 183, 181, 182, 181, 179, 174, 180])
    np.testing.assert_array_equal(np.bincount(held.labels), totals // 5)
    np.testing.assert_array_equal(np.bincount(train.labels), totals - totals // 5)
    assert train.image_shape == (1, 8, 8)
    assert (train.images.min(), train.images.max()) == (0, 16)
    assert not {x.tobytes() for x in train.images} & {x.tobytes() for x in held.images}


@pytest.mark.parametrize(
    ("images", "labels", "error", "message"),
    [
        (np.zeros((2, 1, 4)), ["a", "b"], TypeError, "labels must be integers or floats"),
        (np.zeros((2, 1, 4)), [0.0, np.nan], ValueError, "must be finite"),
        (np.zeros((2, 1, 4), complex), [0, 1], TypeError, "real numbers, got complex128"),
        (np.zeros(2), [0, 1], ValueError, r"got shape \(2,\)"),
        (np.zeros((0, 1, 4)), np.zeros(0, int), ValueError, "non-empty"),
        (np.zeros((2, 1, 4)), [0, 1, 2], ValueError, r"shape \(2,\), got \(3,\)"),
        (np.zeros((2, 1, 4)), [-1, 1], ValueError, "got -1 to 1"),
        (np.zeros((2, 1, 4)), [0, 2**32], ValueError, "got 0 to 4294967296"),
    ],
)
def test_array_dataset_refuses(images, labels, error, message):
    with pytest.raises(error, match=message):
        data.ArrayDataset(images, labels)


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 40), st.integers(1, 12), st.booleans(), st.booleans())
def test_an_epoch_holds_each_sample_once(count, size, train, drop_last):
    batches = data.Batches(numbered(count), size, train=train, drop_last=drop_last)
    sizes = [min(size, count - start) for start in range(0, count, size)]
    if sizes[-1] < size and (drop_last or (train and sizes[-1] == 1)):
        sizes.pop()
    epoch = list(batches)
    assert len(batches) == len(sizes)
    assert [len(labels) for _, labels in epoch] == sizes
    assert len(set(order(epoch))) == sum(sizes)
    assert train or order(epoch) == list(range(sum(sizes)))
    for images, labels in epoch:
        assert (images.dtype, labels.dtype) == (np.float32, np.int32)
        assert (images == labels[:, None, None, None]).all()


def test_the_training_order_depends_on_the_seed_and_the_epoch_alone():
    batches, twin, other = (data.Batches(numbered(50), 8, train=True, seed=s) for s in (3, 3, 4))
    first, second = order(batches), order(batches)
    assert first != second
    assert order(other) not in (first, second)
    twin.epoch = 1
    assert order(twin) == second


def test_batches_normalize_each_channel_and_leave_the_source_alone():
    images = np.random.default_rng(0).random((3, 2, 2, 2), dtype=np.float32)
    dataset = data.ArrayDataset(images.copy(), [0, 1, 0])
    [(batch, _)] = data.Batches(dataset, 3, mean=[1, 2], std=[4, 8])
    np.testing.assert_allclose(batch[:, 0], (images[:, 0] - 1) / 4)
    np.testing.assert_allclose(batch[:, 1], (images[:, 1] - 2) / 8)
    np.testing.assert_array_equal(dataset.images, images)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"batch_size": 0}, ValueError, "batch_size must be at least 1, got 0"),
        ({"batch_size": 2.5}, TypeError, "batch_size must be an integer"),
        ({"seed": -1}, ValueError, "seed must be at least 0"),
        ({"std": 0}, ValueError, "std must be positive"),
        ({"mean": [1, 2]}, ValueError, "each of the 1 channels"),
        ({"mean": np.nan}, ValueError, "mean must be a finite number"),
    ],
)
def test_batches_refuse(options, error, message):
    with pytest.raises(error, match=message):
        data.Batches(numbered(4), **{"batch_size": 2, **options})
