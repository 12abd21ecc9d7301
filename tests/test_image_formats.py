"""An image file gives the values that it holds, or is named and skipped."""

import io
import struct
import sys
import tracemalloc

import imagecodecs
import numpy as np
import png
import pytest
import tifffile
from PIL import Image, features

from image_files import pattern, write_images
from kancil import data

RNG = np.random.default_rng(0)
RGB = RNG.integers(0, 4096, (10, 10, 3)).astype(np.uint16)
GREY = RNG.integers(200, 377, (10, 10, 1)).astype(np.uint16)
ALPHA = RNG.integers(0, 65536, (10, 10, 1)).astype(np.uint16)
BYTES = pattern(0, 0, 10, 10)


def read(path, channels=3):
    return data.read_image(path, (channels, 10, 10)).transpose(1, 2, 0)


def assert_reads(path, expected):
    np.testing.assert_allclose(read(path), np.broadcast_to(expected, (10, 10, 3)), atol=1e-4)


def write_png(path, values, bitdepth=16, **options):
    height, width, channels = values.shape
    kind = {"greyscale": channels < 3, "alpha": channels in (2, 4), "bitdepth": bitdepth}
    with open(path, "wb") as file:
        png.Writer(width, height, **kind, **options).write(
            file, values.reshape(height, -1).tolist()
        )
    return path


def over_white(values):
    return (values * (ALPHA / 65535) + (65535 - ALPHA)) / 257


@pytest.mark.parametrize("interlace", [False, True])
@pytest.mark.parametrize("values", [GREY, RGB], ids=["grey", "rgb"])
def test_a_png_keeps_its_16_bits(tmp_path, values, interlace):
    path = tmp_path / "a.png"
    assert_reads(write_png(path, values, interlace=interlace), values / 257)
    assert_reads(write_png(path, np.dstack([values, ALPHA])), over_white(values))
    clear = (values == values[0, 0]).all(axis=2, keepdims=True)
    write_png(path, values, transparent=tuple(values[0, 0].tolist()))
    assert_reads(path, np.where(clear, 255, values / 257))


@pytest.mark.parametrize("bits", [1, 2, 4, 8])
@pytest.mark.parametrize("shade", [0, 1])
def test_a_grey_pngs_transparent_shade_is_white(tmp_path, bits, shade):
    values = GREY % 2**bits
    values[0, 0] = shade
    write_png(tmp_path / "a.png", values, bits, transparent=shade)
    assert_reads(tmp_path / "a.png", np.where(values == shade, 255, values * 255 / (2**bits - 1)))


PLANES = {"photometric": "rgb", "planarconfig": "separate"}
TIFFS = {
    "grey": (GREY[..., 0], {}, GREY / 257),
    "white is zero": (GREY[..., 0], {"photometric": "miniswhite"}, 255 - GREY / 257),
    "white is zero, 8 bits": (BYTES[..., 0], {"photometric": "miniswhite"}, 255 - BYTES[..., :1]),
    "rgb": (RGB, {}, RGB / 257),
    "planes": (RGB.transpose(2, 0, 1), PLANES, RGB / 257),
    "planes, 8 bits": (BYTES.transpose(2, 0, 1), PLANES, BYTES),
    "alpha": (np.dstack([RGB, ALPHA]), {"extrasamples": [2]}, over_white(RGB)),
    "grey and alpha": (np.dstack([GREY, ALPHA]), {"extrasamples": [2]}, over_white(GREY)),
    "premultiplied": (
        np.dstack([BYTES // 2, np.full((10, 10), 128, np.uint8)]),
        {"extrasamples": [1]},
        BYTES // 2 + 127,
    ),
    "signed": (GREY[..., 0].astype(np.int16) - 1000, {}, (GREY - 1000.0) / 257),
    "signed bytes": (BYTES[..., 0].view(np.int8), {}, BYTES[..., :1].view(np.int8)),
    "float rgb": (RGB / 4095, {"photometric": "rgb"}, RGB / 4095 * 255),
    "turned": (np.rot90(RGB), {"extratags": [(274, "H", 1, 6)]}, RGB / 257),
}


@pytest.mark.parametrize(
    "how",
    [{}, {"byteorder": ">", "compression": "lzw"}, {"tile": (16, 16), "bigtiff": True}],
    ids=str,
)
@pytest.mark.parametrize("name", TIFFS)
def test_a_tiff_gives_its_values(tmp_path, name, how):
    values, options, expected = TIFFS[name]
    tifffile.imwrite(tmp_path / "a.tif", values, **options, **how)
    assert_reads(tmp_path / "a.tif", expected)


@pytest.mark.parametrize("white", [4095, 65535])
def test_a_ppm_keeps_its_depth(tmp_path, white):
    (tmp_path / "a.ppm").write_bytes(b"P6 10 10 %d\n" % white + RGB.astype(">u2").tobytes())
    assert_reads(tmp_path / "a.ppm", RGB / white * 255)


@pytest.mark.skipif(not features.check("avif"), reason="this Pillow reads no AVIF")
@pytest.mark.parametrize("bits", [10, 12])
def test_an_avif_keeps_its_depth(tmp_path, bits):
    path, white = tmp_path / "a.avif", 2**bits - 1
    rgb, alpha = RGB & white, ALPHA & white
    for values, expected in [
        (GREY[..., 0], GREY),
        (rgb, rgb),
        (np.dstack([rgb, alpha]), rgb * (alpha / white) + (white - alpha)),
    ]:
        path.write_bytes(imagecodecs.avif_encode(values, level=100, bitspersample=bits))
        assert_reads(path, expected / white * 255)
    path.write_bytes(imagecodecs.avif_encode(np.stack([rgb, rgb]), bitspersample=bits))
    with pytest.raises(ValueError, match="several pictures of more than 8 bits"):
        read(path)


def test_a_deep_image_is_resized_and_made_grey_as_its_8_bit_copy(tmp_path):
    pixels = pattern(0, 0, 23, 40)
    Image.fromarray(pixels).save(tmp_path / "8.png")
    write_png(tmp_path / "16.png", pixels * np.uint16(257))
    for channels in (1, 3):
        deep, copy = (read(tmp_path / f"{bits}.png", channels) for bits in (16, 8))
        assert (deep.dtype, copy.dtype) == (np.float32, np.uint8)
        np.testing.assert_allclose(deep, copy, atol=1.5)


@pytest.mark.parametrize("suffix", ["tga", "TGA", "pcx", "qoi"])
def test_a_class_in_a_rarer_format_is_read(tmp_path, suffix):
    write_images(tmp_path, "ab", count=3)
    write_images(tmp_path, "c", count=3, suffix=f".{suffix}", seed=9)
    assert data.load(tmp_path)[0].classes == ("a", "b", "c")
    Image.fromarray(BYTES).save(tmp_path / f"a.{suffix}")
    assert_reads(tmp_path / f"a.{suffix}", BYTES)


def test_a_tgas_padding_is_no_transparency(tmp_path):
    Image.fromarray(np.dstack([BYTES, 0 * BYTES[..., 0]])).save(tmp_path / "a.tga")
    assert_reads(tmp_path / "a.tga", BYTES)


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_damaged_exif_costs_no_image(tmp_path, suffix):
    path, exif, rng = tmp_path / f"a.{suffix}", Image.Exif(), np.random.default_rng(0)
    exif.update({0x011A: 72.0, 0x0128: 2, 0x010F: "maker"})
    whole = exif.tobytes()
    Image.fromarray(BYTES).save(path)
    expected = read(path)
    blocks = [whole[:n] for n in range(7, len(whole), 3)] + [b"Exif\0\0" + b"junk" * 9]
    for position in range(6, len(whole)):
        blocks.append(whole[:position] + rng.bytes(1) + whole[position + 1 :])
    for number, block in enumerate(blocks):
        Image.fromarray(BYTES).save(path, exif=block, **({"dpi": (72, 72)} if number % 2 else {}))
        assert (read(path) == expected).all()


@pytest.mark.parametrize("suffix", ["jpg", "webp"])
@pytest.mark.parametrize("tags", [{}, {0x010F: "maker"}])
def test_xmp_does_not_turn_an_image(tmp_path, suffix, tags):
    exif = Image.Exif()
    exif.update(tags)
    options = {"exif": exif} if tags else {}
    Image.fromarray(BYTES).save(tmp_path / f"a.{suffix}", **options)
    Image.fromarray(BYTES).save(
        tmp_path / f"b.{suffix}", xmp=b'<x tiff:Orientation="6"/>', **options
    )
    assert (read(tmp_path / f"b.{suffix}") == read(tmp_path / f"a.{suffix}")).all()


def with_preview(path, **options):
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(BYTES[:4, :4], subfiletype=1, metadata=None, **options)
        tiff.write(GREY[..., 0], metadata=None)


@pytest.mark.parametrize(
    ("name", "write", "reason"),
    [
        ("a.NEF", lambda path: with_preview(path, subifds=1), "raw file"),
        ("a.dng", lambda path: tifffile.imwrite(path, BYTES), "raw file"),
        (
            "dng.tif",
            lambda path: tifffile.imwrite(path, BYTES, extratags=[(50706, "B", 4, (1, 4, 0, 0))]),
            "raw file",
        ),
        ("nef.tif", lambda path: with_preview(path, subifds=1), "starts with a preview"),
        ("a.tif", with_preview, "starts with a preview"),
        (
            "bands.tif",
            lambda path: tifffile.imwrite(
                path, RGB, photometric="minisblack", planarconfig="contig"
            ),
            r"shape \(10, 10, 3\), which is neither",
        ),
        (
            "channels.tif",
            lambda path: tifffile.imwrite(path, RGB.transpose(2, 0, 1)[:2], imagej=True),
            r"shape \(2, 10, 10\), which is neither",
        ),
        ("float.tif", lambda path: tifffile.imwrite(path, GREY[..., 0] / 2), "white is unknown"),
        (
            "inks.tif",
            lambda path: tifffile.imwrite(path, np.dstack([RGB, GREY]), photometric="separated"),
            "16 bits a sample",
        ),
        ("text.ppm", lambda path: path.write_text("P3 1 1 4095 1 2 3\n"), "plain-text PPM"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_picture_is_named_and_skipped(tmp_path, name, write, reason):
    write(write_images(tmp_path, count=2) / "a" / name)
    with pytest.warns(UserWarning) as caught:
        assert sum(map(len, data.load(tmp_path))) == 6
    assert str(caught[0].message).startswith(f"skipped {tmp_path}/a/{name}: ")
    with pytest.raises(ValueError, match=reason):
        read(tmp_path / "a" / name)


def test_a_huge_tiff_is_refused_by_its_header(tmp_path):
    tifffile.imwrite(out := io.BytesIO(), GREY[..., 0], metadata=None)
    content = out.getvalue()
    for tag in (256, 257):
        content = content.replace(*(struct.pack("<HHII", tag, 4, 1, n) for n in (10, 60_000)))
    (tmp_path / "a.tif").write_bytes(content)
    with pytest.raises(ValueError, match="past the limit of 80,000,000 pixels"):
        read(tmp_path / "a.tif")


@pytest.mark.parametrize("how", [{}, {"compression": "lzw"}, {"compression": "zlib"}], ids=str)
def test_a_tiff_that_lacks_a_part_is_not_filled_in(tmp_path, how):
    tifffile.imwrite(path := tmp_path / "a.tif", RGB, rowsperstrip=2, metadata=None, **how)
    whole = path.read_bytes()
    for length in range(0, len(whole) - 8, 13):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=r"a\.tif: "):
            read(path)
    path.write_bytes(whole.replace(*(struct.pack("<HHII", 257, 4, 1, n) for n in (10, 12))))
    with pytest.raises(ValueError, match="strips or tiles are missing"):
        read(path)


@pytest.mark.parametrize("side", [10, 700])
def test_a_damaged_length_takes_no_memory(tmp_path, side):
    pixels = pattern(0, 0, side, side)
    content = imagecodecs.png_encode(pixels)
    at = content.rindex(b"IDAT")
    (tmp_path / "a.png").write_bytes(content[: at - 4] + b"\xff" + content[at - 3 :])
    tracemalloc.start()
    try:
        found = data.read_image(tmp_path / "a.png", (3, side, side))
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()
    assert (found == pixels.transpose(2, 0, 1)).all()


@pytest.mark.filterwarnings("ignore:skipped")
def test_ordinary_images_need_only_pillow(tmp_path, monkeypatch):
    for suffix in ("jpg", "png", "bmp", "gif", "webp"):
        write_images(tmp_path, count=2, suffix=f".{suffix}")
    tifffile.imwrite(tmp_path / "a" / "raw.NEF", RGB)
    for library in ("tifffile", "imagecodecs"):
        monkeypatch.setitem(sys.modules, library, None)
    assert sum(len(labels) for x in data.load(tmp_path) for _, labels in data.Batches(x, 8)) == 30


def test_a_missing_library_is_not_taken_for_a_bad_file(tmp_path, monkeypatch):
    tifffile.imwrite(tmp_path / "a.tif", RGB)
    monkeypatch.setitem(sys.modules, "tifffile", None)
    with pytest.raises(ModuleNotFoundError, match=r"a\.tif: .*tifffile.*\[images\]"):
        read(tmp_path / "a.tif")
