"""Segmentation from the command line."""

import csv
import json
import re
import shutil
from pathlib import Path

import nibabel
import numpy as np
import png
import pytest
import tifffile
from PIL import Image

from image_files import kancil, no_pictures  # noqa: F401
from kancil._checkpoint import files
from kancil._cli import loop
from kancil._cli.segment import cases, plan, resample, training, use
from kancil._cli.segment.files import read_image, read_mask

COLOURS = np.uint8([[0, 0, 0], [200, 10, 10], [10, 10, 200]])
AFFINE = np.array([[-1.5, 0, 0, 9], [0, 1.5, 0, -4], [0, 0, 5, 2], [0, 0, 0, 1]])


@pytest.fixture(autouse=True)
def _small(monkeypatch, no_pictures):  # noqa: F811
    monkeypatch.setattr(plan, "_WIDTHS", (8, 16))
    monkeypatch.setattr(training, "_LEAST_EPOCH", 20)
    monkeypatch.setattr(training, "_MOST_BATCH", 4)


def scene(seed, size=(20, 26)):
    """Two boxes, of shades that tell their classes."""
    rng, labels = np.random.default_rng(seed), np.zeros(size, np.uint8)
    for label in 1, 2:
        starts = [rng.integers(label - 1, n // 3 + 1) + (label - 1) * (n // 3) for n in size]
        labels[*(slice(a, a + n // 3) for a, n in zip(starts, size, strict=True))] = label
    return np.uint8(labels * 100 + rng.integers(20, size=size)), labels


def palette(labels, order=(0, 1, 2)):
    image = Image.fromarray(np.uint8(np.argsort(order))[labels])
    image.putpalette(COLOURS[list(order)].tobytes())
    return image


def write(mask=Image.fromarray, images="d/images/{}.png", masks="d/masks/{}.png", seeds=range(5)):
    for seed in seeds:
        shades, labels = scene(seed)
        for pattern, picture in (images, Image.fromarray(shades)), (masks, mask(labels)):
            (path := Path(pattern.format(seed))).parent.mkdir(parents=True, exist_ok=True)
            picture.save(path)


def write_scans(count=4, channels=1):
    for folder in "imagesTr", "labelsTr":
        Path("d", folder).mkdir(parents=True)
    for seed in range(count):
        shades, labels = scene(seed, (18, 21, 6))
        values, affine = np.int16(shades) * 2, AFFINE @ np.diag([1 + seed / 20, 1, 1, 1])
        values[0] = -1000
        for i in range(channels):
            nibabel.save(
                nibabel.Nifti1Image(values + i, affine), f"d/imagesTr/c{seed}_000{i}.nii.gz"
            )
        nibabel.save(nibabel.Nifti1Image(labels * 3, affine), f"d/labelsTr/c{seed}.nii.gz")
    names = {"background": 0, "=liver": 3, "spleen": 6}
    Path("d/dataset.json").write_text(json.dumps({"labels": names}), "utf-8-sig")


def train(kancil, *options, steps=60, **expected):  # noqa: F811
    return kancil(
        "train", "--data=d", "--output=r", f"--steps={steps}", "--lr=0.02", *options, **expected
    )


def table(path):
    return list(csv.DictReader(Path(path).read_text("utf-8-sig").splitlines()))


@pytest.mark.parametrize(
    "mask",
    [
        lambda labels: Image.fromarray(labels),
        lambda labels: Image.fromarray(np.uint16(labels) * 1000),
        lambda labels: Image.fromarray(np.uint8(labels == 2) * 255),
        lambda labels: Image.fromarray(COLOURS[labels]),
        palette,
    ],
)
def test_masks_come_back_as_they_were_given(mask, kancil):  # noqa: F811
    write(mask)
    train(kancil)
    shades, labels = scene(9, (21, 27))
    Image.fromarray(np.uint16(shades) * 16).save("new.tif")
    kancil("predict", "r", "new.tif", "--output=out")
    actual, expected = Image.open("out/new.png"), mask(labels)
    assert (actual.mode, actual.size) == (expected.mode, expected.size)
    assert (np.array(actual) == np.array(expected)).mean() > 0.95


def weights(kancil):  # noqa: F811
    train(kancil, steps=2)
    metrics = Path("r/metrics.csv").read_text()
    shutil.rmtree("d"), shutil.rmtree("r")
    return metrics


@pytest.mark.parametrize(
    "how",
    [
        {"images": "d/Image/{}.tif", "masks": "d/label/{}_mask.PNG"},
        {"images": "d/train/img/img_{}.bmp", "masks": "d/train/gt/seg_{}.tif"},
        {"mask": lambda labels: Image.fromarray(labels).convert("RGBA")},
        {"mask": lambda labels: Image.fromarray(np.float32(labels)), "masks": "d/masks/{}.tif"},
        {"mask": palette},
        {"images": "d/images/{}.ome.tif"},
    ],
)
def test_data_as_people_have_them_train_as_clean_ones(how, kancil):  # noqa: F811
    write()
    clean = weights(kancil)
    write(**how)
    assert weights(kancil) == clean


def test_palettes_that_differ_go_by_colour(kancil):  # noqa: F811
    write(lambda labels: Image.fromarray(COLOURS[labels]))
    clean = weights(kancil)
    write(palette)
    write(lambda labels: palette(labels, (2, 0, 1)), seeds=[1, 3])
    assert weights(kancil) == clean


def test_255_is_void_beside_indices_and_white_in_a_jpeg(kancil):  # noqa: F811
    write(lambda labels: Image.fromarray(np.where(np.eye(20, 26), 255, labels).astype("u1")))
    assert "'0', '1', '2', the first as background, 255 ignored" in train(kancil, steps=1)[0]
    shutil.rmtree("d"), shutil.rmtree("r")
    write(lambda labels: Image.fromarray(np.uint8(labels > 0) * 255), masks="d/masks/{}.jpg")
    assert "'0', '255'" in train(kancil, steps=1)[0]


def test_a_scan_gives_the_same_mask_in_any_orientation(kancil):  # noqa: F811
    write_scans()
    assert "CT clipped" in train(kancil, steps=100)[0]
    scan = nibabel.load("d/imagesTr/c3_0000.nii.gz")
    nibabel.save(scan, "a.nii")
    nibabel.save(scan.as_reoriented(turns := [[2, -1], [0, 1], [1, -1]]), "b.nii.gz")
    kancil("export", "r", "m.onnx")
    kancil("export", "r", "int8.onnx", "--int8")
    kancil("predict", "int8.onnx", "a.nii", "--output=int8")
    kancil("predict", "r", "a.nii", "b.nii.gz", "--output=out")
    kancil("predict", "m.onnx", "a.nii", "--output=again")
    a, b, c, true = map(
        nibabel.load, ["out/a.nii.gz", "out/b.nii.gz", "again/a.nii.gz", "d/labelsTr/c3.nii.gz"]
    )
    np.testing.assert_array_equal(a.affine, scan.affine)
    assert (nibabel.load("int8/a.nii.gz").get_fdata() == a.get_fdata()).mean() > 0.99
    np.testing.assert_array_equal(b.affine, nibabel.load("b.nii.gz").affine)
    np.testing.assert_array_equal(a.as_reoriented(turns).get_fdata(), b.get_fdata())
    assert (a.get_fdata() == true.get_fdata()).mean() > 0.97
    assert (a.get_fdata() == c.get_fdata()).mean() > 0.999


def test_the_tables_have_the_dice_of_the_written_masks(kancil):  # noqa: F811
    write_scans(channels=2)
    train(kancil, steps=20)
    kancil("predict", "r", "d/imagesTr", "--output=out")
    (row,) = table("r/per-case.csv")
    given, true = (
        nibabel.load(f"{x}/{row['case']}.nii.gz").get_fdata() == 3 for x in ("out", "d/labelsTr")
    )
    expected = 2 * (given & true).sum() / (given.sum() + true.sum())
    assert float(row["'=liver"]) == pytest.approx(expected, abs=1e-5)
    scored = json.loads(kancil("eval", "r", "--json")[0])
    assert scored["classes"][1] == {"class": "=liver", "cases": 1, "dice": float(row["'=liver"])}
    assert kancil("eval", "r")[0].endswith(f"\nDice: {scored['dice']:.4f}\n")


def test_stacks_are_volumes(kancil):  # noqa: F811
    for folder in "images", "masks":
        Path("d", folder).mkdir(parents=True)
    for seed in range(3):
        shades, labels = scene(seed, (9, 12, 15))
        tifffile.imwrite(
            f"d/images/{seed}.tif", np.uint16(shades) * 9, imagej=True, metadata={"axes": "ZYX"}
        )
        first, *rest = map(Image.fromarray, labels)
        first.save(f"d/masks/{seed}.tif", save_all=True, append_images=rest)
    train(kancil)
    kancil("predict", "r", "d/images/2.tif", "--output=out")
    assert (tifffile.imread("out/2.tif") == labels).mean() > 0.95


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda: Path("d/masks/3.png").unlink(), "no mask for 'd/images/3.png'"),
        (lambda: Image.new("L", (5, 6)).save("d/masks/3.png"), "d/masks/3.png: its size is 5x6"),
        (lambda: Path("d/images/3.png").write_bytes(b"x"), "d/images/3.png: is not an image"),
        (lambda: Image.new("1", (9000, 9000)).save("d/masks/3.png"), "3.png: is past the limit"),
        (lambda: shutil.copy("d/masks/3.png", "d/masks/3.bmp"), "have one stem"),
        (lambda: write(lambda x: Image.fromarray(x * 0)), "needs two classes"),
    ],
)
def test_bad_data_are_named_before_training(spoil, message, kancil):  # noqa: F811
    write()
    spoil()
    assert message in train(kancil, status=1)[1]
    assert not Path("r").exists()


def test_a_mask_of_another_affine_and_a_cut_scan_are_named(kancil):  # noqa: F811
    write_scans()
    path, labels = Path("d/labelsTr/c0.nii.gz"), scene(0, (18, 21, 6))[1] * 3
    nibabel.save(nibabel.Nifti1Image(labels, abs(AFFINE)), path)
    assert "c0.nii.gz: its affine" in train(kancil, status=1)[1]
    path.write_bytes(path.read_bytes()[:-20])
    assert "c0.nii.gz: cannot be read" in train(kancil, status=1)[1]


def test_slices_of_a_scan_stay_on_one_side(kancil):  # noqa: F811
    for patient in range(3):
        names = (f"d/{kind}/p{patient}_slice{{}}.png" for kind in ("images", "masks"))
        write(Image.fromarray, *names, range(4 * patient, 4 * patient + 4))
    train(kancil, steps=1)
    assert [len(held := table("r/per-case.csv")), len({row["case"][:2] for row in held})] == [4, 1]


def test_a_lone_case_is_not_called_held_out(kancil):  # noqa: F811
    write(seeds=[0])
    out, err = train(kancil, steps=1)
    assert "Training Dice" in out and "no case can be held out" in err


def test_nothing_but_a_prediction_is_replaced(kancil):  # noqa: F811
    write()
    train(kancil, steps=1)
    before = {path: path.read_bytes() for path in Path("d").rglob("*.png")}
    assert "is an input" in kancil("predict", "r", "d/images", "--output=d/images", status=1)[1]
    assert "is no prediction" in kancil("predict", "r", "d/images", "--output=d/masks", status=1)[1]
    assert before == {path: path.read_bytes() for path in Path("d").rglob("*.png")}
    assert kancil("predict", "r", "d/images", "--output=o") == kancil(
        "predict", "r", "d/images", "--output=o"
    )


def test_a_broken_run_resumes_bit_for_bit(kancil, monkeypatch):  # noqa: F811
    write()
    train(kancil, "--flip", steps=50)
    Path("r").rename("whole")
    train_epoch = loop.train_epoch

    def broken(*args):
        result = train_epoch(*args)
        if args[-1] == "Epoch 2/3":
            raise RuntimeError("broken")
        return result

    with monkeypatch.context() as patch:
        patch.setattr(loop, "train_epoch", broken)
        train(kancil, "--flip", steps=50, status=1)
    kancil("train", "--output=r", "--resume")
    np.testing.assert_equal(*(files.read(Path(run, "last.zip")) for run in ("r", "whole")))
    for name in "metrics.csv", "per-case.csv":
        assert Path("r", name).read_bytes() == Path("whole", name).read_bytes()


def test_the_overlays_are_drawn(kancil, monkeypatch):  # noqa: F811
    write_scans()
    drawn = {}
    monkeypatch.setattr(
        training.RunFolder,
        "draw",
        lambda run, task, history: drawn.update(task.pictures(history, run)),
    )
    train(kancil, steps=1)
    assert drawn["overlays.png"].startswith(b"\x89PNG")


@pytest.mark.parametrize("size", [(7, 40, 9), (23, 11, 30), (12, 12, 3)])
def test_labels_are_resized_as_their_one_hot_maps(size):
    labels = scene(0, (12, 17, 9))[1]
    shares = resample.resized(np.float32([labels == i for i in range(3)]), size)
    chosen = np.take_along_axis(shares, resample.resized_labels(labels, size)[None].astype(int), 0)
    np.testing.assert_allclose(chosen[0], shares.max(0), atol=2e-3)


def test_a_corrected_prediction_is_not_replaced(kancil):  # noqa: F811
    write_scans()
    train(kancil, steps=1)
    command = "predict", "r", "d/imagesTr/c0_0000.nii.gz", "--output=o"
    kancil(*command), kancil(*command)
    mask = nibabel.load(path := "o/c0_0000.nii.gz")
    values = np.uint8(mask.get_fdata())
    values[0, 0, 0] += 1
    nibabel.save(nibabel.Nifti1Image(values, mask.affine, mask.header), path)
    assert "has been edited" in kancil(*command, status=1)[1]


@pytest.mark.parametrize("name", ["all/p{}_slice{{}}", "p{}_z{{}}_ch0"])
def test_slices_stay_together_in_one_subfolder_and_with_a_tail(name, kancil):  # noqa: F811
    for patient in range(3):
        names = (f"d/{kind}/{name.format(patient)}.png" for kind in ("images", "masks"))
        write(Image.fromarray, *names, range(4 * patient, 4 * patient + 4))
    train(kancil, steps=1)
    held = [row["case"].split("_")[0] for row in table("r/per-case.csv")]
    assert held == held[:1] * 4


def write_patients(name, patients):
    """Each has four slices, two of each kind."""
    for patient, i in np.ndindex(patients, 4):
        own = name.format(patient=f"p{patient}", kind="ab"[i // 2], slice=i, of_kind=i % 2)
        write(Image.fromarray, f"d/images/{own}.png", f"d/masks/{own}.png", [4 * patient + i])


@pytest.mark.parametrize(
    ("name", "warns"),
    [
        ("{kind}/{patient}_slice{slice}", True),
        ("{patient}/{kind}/{of_kind}", False),
        ("all/{patient}/{kind}/{of_kind}", False),
        ("{patient}/{kind}_slice{of_kind}", False),
    ],
)
def test_a_patient_stays_on_one_side_across_subfolders(name, warns, kancil):  # noqa: F811
    write_patients(name, 5)
    assert ("flatter" in train(kancil, steps=1)[1]) == warns
    held = [re.search(r"p\d", row["case"])[0] for row in table("r/per-case.csv")]
    assert held == held[:1] * 4


@pytest.mark.parametrize("name", ["{kind}/{patient}_slice{of_kind}", "{kind}/{patient}/{of_kind}"])
def test_names_on_both_sides_that_may_be_patients_are_named(name, kancil):  # noqa: F811
    write_patients(name, 3)
    assert "both training and held-out cases are of 'p" in train(kancil, steps=1)[1]


def test_renamed_cases_do_not_move_into_the_score(kancil):  # noqa: F811
    write(images="d/images/a_z{}.png", masks="d/masks/a_z{}.png", seeds=range(6))
    assert "slices of one scan" in train(kancil, steps=1)[1]
    for path in [*Path("d").rglob("a_z[345].png")]:
        path.rename(path.with_name("b" + path.name[1:]))
    assert len(json.loads(kancil("eval", "r", "--json")[0])["cases"]) == 1


@pytest.mark.parametrize("pair", [("0_L", "0_L_mask"), ("0_ct", "0_ct_seg"), ("img_0", "gt_img_0")])
def test_a_mask_may_add_an_affix_to_a_name_that_has_one(pair, kancil):  # noqa: F811
    write(Image.fromarray, f"d/images/{pair[0]}.png", f"d/masks/{pair[1]}.png", [0])
    assert Path(cases.read_cases(Path("d"))[0][0].mask).stem == pair[1]


def test_a_missing_channel_is_not_taken_for_grey(kancil):  # noqa: F811
    for i in range(3):
        write(images=f"d/images/{{}}_000{i}.png")
    train(kancil, steps=1)
    for i in 1, 2:
        Path(f"d/images/3_000{i}.png").unlink()
    assert "has 1 channels" in kancil("predict", "r", "d/images", "--output=o", status=1)[1]
    shutil.rmtree("r")
    assert "3_0000.png: lacks a channel" in train(kancil, steps=1, status=1)[1]


def test_ignore_is_no_class_beside_regions(kancil):  # noqa: F811
    write(lambda labels: Image.fromarray(np.where(np.eye(20, 26), 3, labels).astype("u1")))
    names = {"background": 0, "whole": [1, 2], "core": 2, "ignore": 3}
    Path("d/dataset.json").write_text(json.dumps({"labels": names}))
    assert "'2', the first as background, 3 ignored" in train(kancil, steps=1)[0]


def test_classes_in_light_greys_are_not_rounded(kancil):  # noqa: F811
    values = np.zeros((20, 26), np.uint8)
    values[0, :5] = 100, 200, 210, 220, 230
    write(lambda _: Image.fromarray(values))
    assert "6 classes" in train(kancil, steps=1)[0]


def test_a_reordered_palette_is_scored_by_colour(kancil):  # noqa: F811
    write(palette)
    train(kancil, steps=20)
    before = kancil("eval", "r", "--json")[0]
    write(lambda labels: palette(labels, (2, 0, 1)))
    assert kancil("eval", "r", "--json")[0] == before


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.uint16])
def test_a_tiff_mask_that_shows_0_as_white_keeps_its_values(dtype, tmp_path):
    labels = scene(0)[1].astype(dtype)
    tifffile.imwrite(path := str(tmp_path / "m.tif"), labels, photometric="miniswhite")
    np.testing.assert_array_equal(read_mask(path).values[0], labels * (255 if dtype is bool else 1))


@pytest.mark.parametrize(
    ("notes", "across"), [({"unit": "micron"}, 0.25), ({"unit": "nm", "spacing": 1000}, 250)]
)
def test_a_stack_has_its_spacing_in_mm(notes, across, tmp_path):
    how = {"imagej": True, "resolution": (1 / across,) * 2, "metadata": {"axes": "ZYX"} | notes}
    tifffile.imwrite(path := str(tmp_path / "s.tif"), scene(0, (9, 12, 15))[0], **how)
    assert read_image([path]).spacing == pytest.approx((1e-3, 2.5e-4, 2.5e-4))


@pytest.mark.parametrize(
    ("notes", "spacing"),
    [
        ({"PhysicalSizeZ": 2}, (2e-3, 5e-4, 2.5e-4)),
        (
            {"PhysicalSizeZ": 2, "PhysicalSizeZUnit": "mm", "PhysicalSizeXUnit": "nm"},
            (2, 5e-4, 2.5e-7),
        ),
        ({"PhysicalSizeZ": 2, "axes": "TYX"}, None),
        ({}, None),
    ],
)
def test_an_ome_stack_has_its_spacing_in_mm(notes, spacing, tmp_path):
    notes = {"axes": "ZYX", "PhysicalSizeX": 0.25, "PhysicalSizeY": 0.5} | notes
    tifffile.imwrite(path := str(tmp_path / "s.ome.tif"), scene(0, (9, 12, 15))[0], metadata=notes)
    assert read_image([path]).spacing == pytest.approx(spacing)


def deep_mask(path, values):
    height, width, channels = (values := np.uint16(values)).shape
    if path.suffix == ".tif":
        tifffile.imwrite(path, values, photometric="rgb")
    elif path.suffix == ".ppm":
        path.write_bytes(b"P6 %d %d 65535\n" % (width, height) + values.astype(">u2").tobytes())
    else:
        kind = {"greyscale": channels < 3, "alpha": channels != 3, "bitdepth": 16}
        with path.open("wb") as file:
            png.Writer(width, height, **kind).write(file, values.reshape(height, -1).tolist())
    return read_mask(str(path)).values[0]


@pytest.mark.parametrize(
    ("name", "channels"), [("m.png", 2), ("m.png", 3), ("m.png", 4), ("m.tif", 3), ("m.ppm", 3)]
)
def test_a_mask_of_16_bit_channels_keeps_its_low_bytes(name, channels, tmp_path):
    labels = np.array([1, 2, 1000])[scene(0)[1]]
    values = np.dstack([labels] * channels)
    if channels != 3:
        values[..., -1] = 65535
    np.testing.assert_array_equal(deep_mask(tmp_path / name, values), labels)


def test_16_bit_colours_are_those_of_8_bits_or_refused(tmp_path):
    Image.fromarray(colours := COLOURS[scene(0)[1]]).save(path := tmp_path / "m.png")
    expected = read_mask(str(path)).values[0]
    np.testing.assert_array_equal(deep_mask(path, np.uint16(colours) * 257), expected)
    with pytest.raises(ValueError, match=r"m\.png: has 16-bit colours"):
        deep_mask(path, colours)


def test_odd_headers_are_read_or_named(kancil):  # noqa: F811
    write_scans()
    train(kancil, steps=1)
    scan = nibabel.load("d/imagesTr/c0_0000.nii.gz")
    for name, units in ("odd.nii", 255), ("micron.nii", 3):
        scan.header["xyzt_units"] = units
        nibabel.save(scan, name)
    Path("cut.nii").write_bytes(Path("odd.nii").read_bytes()[:400])
    kancil("predict", "r", "odd.nii", "--output=o")
    errors = kancil("predict", "r", "micron.nii", "cut.nii", "--output=o", status=1)[1]
    assert "check its unit" in errors and "too short for its size" in errors


@pytest.mark.parametrize(("dim", "bright"), [(1, 255), (255, 65535), (1, 65535)])
def test_black_and_white_masks_of_two_depths_are_refused(kancil, dim, bright):  # noqa: F811
    for white, seeds in (dim, range(3)), (bright, range(3, 5)):
        shades = np.array([0, white, white], np.min_scalar_type(white))
        write(lambda labels, shades=shades: Image.fromarray(shades[labels]), seeds=seeds)
    assert f"marks with {dim}, but d/masks/4.png with {bright}" in train(kancil, status=1)[1]


def test_int8_calibrates_on_training_cases_alone(kancil, monkeypatch):  # noqa: F811
    write()
    train(kancil, steps=1)
    with open("r/per-case.csv", newline="") as file:
        held = {row["case"] for row in csv.DictReader(file)}
    seen, prepared = set(), use.prepared
    monkeypatch.setattr(use, "prepared", lambda p, case: seen.add(case.name) or prepared(p, case))
    kancil("export", "r", "int8.onnx", "--int8")
    assert held and seen == set("01234") - held
