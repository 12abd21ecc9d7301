"""A score or a prediction is of the right images on the right scale, or is refused."""

import json
import os
import re
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from image_files import kancil, no_pictures, pattern, write_images  # noqa: F401
from kancil import data
from kancil._cli import loop
from kancil._cli.classify import predict

# ruff: noqa: F811

pytestmark = pytest.mark.usefixtures("no_pictures")

Y = np.arange(60) % 3
X = np.stack([pattern(y, i, 8, 8) for i, y in enumerate(Y)])
NEW = np.stack([pattern(y, 100 + i, 8, 8) for i, y in enumerate(Y)])
QUICK = ["--epochs=2", "--batch-size=8", "--lr=0.005", "--output=r"]


def evaluated(kancil, *argv):
    return json.loads(kancil("eval", "r", "--json", *argv)[0])


def write_files(folder, images, labels, suffix=".png"):
    for i, (image, label) in enumerate(zip(images, labels, strict=False)):
        (path := Path(folder, str(label), f"{i}{suffix}")).parent.mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(path, image) if suffix == ".tif" else Image.fromarray(image).save(path)
    return folder


def test_16_bit_images_train_as_their_8_bit_copies_do(kancil):
    digits = data.load_digits()[1]
    images, labels = digits.images[:, 0].astype(np.uint16), digits.labels
    forms = {"copies": np.uint8(images * 15), "narrow": 200 + images * 11, "twelve": images * 255}
    results = {}
    for name, form in forms.items():
        write_files(f"new-{name}", form[150:], labels[150:])
        kancil("train", "--data", write_files(name, form[:150], labels), "--epochs=3")
        results[name] = json.loads(kancil("eval", f"runs/{name}", "--json")[0])["accuracy"]
        answers = json.loads(kancil("predict", f"runs/{name}", name, "--json")[0])
        assert np.mean([Path(x["path"]).parent.name == x["class"] for x in answers]) > 0.85
    assert min(results.values()) >= results["copies"] - 0.07 > 0.7
    for run, other in [("copies", "twelve"), ("twelve", "copies"), ("narrow", "twelve")]:
        out, err = kancil("predict", f"runs/{run}", f"{other}/3", status=1)
        assert (out, "on the scale of the training images" in err) == ("", True)
        assert "run's scale" in kancil("eval", f"runs/{run}", f"--data=new-{other}", status=1)[1]


def test_a_run_on_8_bits_takes_any_8_bit_image_and_full_16_bit_ones(kancil):
    kancil("train", "--data", write_files("d", X, Y), *QUICK)
    deep = write_files("deep", NEW * np.uint16(257), Y, ".tif")
    copies = evaluated(kancil, "--data", write_files("copies", NEW, Y))
    assert evaluated(kancil, "--data", deep)["loss"] == pytest.approx(copies["loss"], abs=1e-4)
    kancil("predict", "r", deep, write_files("dark", [NEW[0] // 50, NEW[0] * 0], Y))


@pytest.mark.parametrize(
    ("trained", "right", "refused"),
    [
        (X / 127.5 - 1, [NEW / 127.5 - 1], ["files", NEW, NEW / 255, NEW - 127.5]),
        (
            np.uint8(X > 80),
            [np.uint8(NEW > 80), np.uint8(NEW > 80) * 255, "files"],
            [NEW / 127.5 - 1],
        ),
        (X // 16, [NEW // 16], ["files", NEW]),
        (X / 255, [NEW, NEW / 245, "files"], [NEW * 16.0, NEW / 127.5 - 1, NEW / 255**2]),
        (X * 16.0, [NEW * 16.0], ["files", NEW, NEW * 256.0]),
    ],
    ids=["-1 to 1", "0 and 1", "0 to 15", "0 to 1", "12 bits"],
)
def test_other_scales_are_converted_or_refused(kancil, trained, right, refused):
    def saved(x):
        if isinstance(x, str):
            return write_files("files", NEW, Y)
        np.savez("new.npz", x=x, y=Y)
        return "new.npz"

    np.savez("d.npz", x=trained, y=Y)
    kancil("train", "--data=d.npz", *QUICK)
    for x in right:
        assert evaluated(kancil, "--data", saved(x))["accuracy"] == 1
    for x in refused:
        assert "the run was trained on" in kancil("eval", "r", "--data", saved(x), status=1)[1]
    if any(isinstance(x, str) for x in refused):
        assert kancil("predict", "r", "files", status=1)[0] == ""


def test_eval_never_counts_a_training_image(kancil):
    kancil("train", "--data", write_files("d", X, Y), *QUICK)
    before = evaluated(kancil)
    [(held, _)] = data.Batches(data.load("d")[1], 60)
    trained = [
        i for i, x in enumerate(X) if not (held == x.transpose(2, 0, 1)).all((1, 2, 3)).any()
    ]
    first = trained[0]
    Image.fromarray(X[first] // 2 * 2).save(f"d/{Y[first]}/{first}.png")
    Image.fromarray(NEW[0]).save("d/0/-added.png")
    assert evaluated(kancil) == before
    os.rename("d", "moved")
    assert evaluated(kancil, "--data=moved") == before
    np.savez("same.npz", x=X[::-1], y=Y[::-1])
    assert evaluated(kancil, "--data=same.npz")["images"] == 12
    write_files("mixed", [*NEW[:9], *X[trained[:4]]], [*Y[:9], *Y[trained[:4]]], ".bmp")
    mixed = evaluated(kancil, "--data=mixed")
    assert (mixed["part"], mixed["images"], mixed["left_out"]) == ("all", 9, 4)
    write_files("d", X // 2 * 2, Y)
    assert "no image that the run held out" in kancil("eval", "r", status=1)[1]


def test_a_few_training_images_are_known_in_any_type(kancil):
    grey, new = X[..., 0], NEW[:6, ..., 0]
    np.savez("d.npz", x=grey, y=Y, x_val=new, y_val=Y[:6])
    kancil("train", "--data=d.npz", *QUICK)
    mixed = np.concatenate([new, grey[:3]])
    np.savez("whole.npz", x=np.float32(mixed), y=Y[:9])
    np.savez("unit.npz", x=mixed / 255, y=Y[:9])
    write_files("rgb", np.stack([mixed] * 3, -1), Y), write_files("deep", mixed * np.uint16(257), Y)
    loss = evaluated(kancil)["loss"]
    for name in ("whole.npz", "unit.npz", "rgb", "deep"):
        result = evaluated(kancil, "--data", name)
        assert (result["left_out"], result["loss"]) == (3, pytest.approx(loss, abs=1e-4))
    np.savez("d.npz", x=grey / 255, y=Y, x_val=new / 255, y_val=Y[:6])
    assert evaluated(kancil)["loss"] == pytest.approx(loss, abs=1e-4)
    assert "other training data" in kancil("train", "--output=r", "--resume", status=1)[1]


@pytest.mark.parametrize("side", [40, 24])
def test_eval_knows_its_data_when_they_are_moved_and_encoded_anew(kancil, side):
    def enlarged(images, side):
        return [np.asarray(Image.fromarray(x).resize((side, side))) for x in images]

    kancil("train", "--data", write_files("d", enlarged(X, 40), Y), "--image-size=8", *QUICK)
    shutil.rmtree("d")
    write_files("moved", enlarged(X, side), Y, ".jpg")
    assert "seems to be the run's training data" in kancil("eval", "r", "--data=moved", status=1)[1]
    write_files("others", enlarged(NEW, side), Y, ".jpg")
    assert evaluated(kancil, "--data=others")["images"] == 60


@pytest.mark.parametrize("bits", [8, 12, 14])
@pytest.mark.parametrize("full", [Y == 0, np.arange(60) % 2 == 0], ids=["a class", "in each class"])
def test_two_depths_in_one_folder_are_refused(tmp_path, bits, full):
    white = np.where(full, 65535, 2**bits - 1)[:, None, None, None]
    with pytest.raises(ValueError, match=f"seem to have {bits} bits in 16"):
        data.load(write_files(tmp_path, np.uint16(X / 255 * white), Y, ".tif"))
    table = tmp_path / "labels.csv"
    table.write_text("file,label\n" + "".join(f"{i}.tif,c{y}\n" for i, y in enumerate(Y)))
    with pytest.raises(ValueError, match=f"seem to have {bits} bits in 16"):
        data.load(table)


def test_dim_and_bright_images_of_one_depth_are_not_refused(tmp_path):
    grey = np.stack([pattern(0, i)[..., 0] - 150 for i in range(60)]) / 100
    hot = grey * 4095
    hot[::4, 3, 3] = 65535
    forms = {
        "exposures": grey * np.geomspace(300, 65535, 60)[:, None, None],
        "hot pixels": hot,
        "a dark class": 100 + grey * np.where(Y, 40_000, 700)[:, None, None],
        "blank frames": 900 + grey * np.where(np.arange(60) % 7, 40_000, 50)[:, None, None],
    }
    for name, form in forms.items():
        assert sum(map(len, data.load(write_files(tmp_path / name, np.uint16(form), Y)))) == 60


@pytest.mark.parametrize("kind", ["files", "arrays"])
def test_copies_in_the_held_out_part_are_left_out_and_counted(kancil, kind):
    held, labels = [*NEW[:6], *X[:3]], Y[:9]
    np.savez("arrays.npz", x=X, y=Y, x_val=held, y_val=labels)
    write_files("files/train", X, Y), write_files("files/val", held, labels)
    out, err = kancil("train", "--data", kind + ".npz" * (kind == "arrays"), *QUICK)
    assert "60 training and 6 held-out" in out
    assert "copies of training images: 3 of 9" in err
    assert [evaluated(kancil)[key] for key in ("images", "left_out")] == [6, 3]
    write_files("lossy/train", X // 4 * 4, Y)
    write_files("lossy/val", np.stack(held) // 4 * 4, labels)
    assert evaluated(kancil, "--data=lossy")["left_out"] == 3


def test_held_out_arrays_cut_from_the_training_ones_are_not_trained_on(kancil):
    np.savez("d.npz", x=X, y=Y, x_val=X[:9], y_val=Y[:9])
    assert "51 training and 9 held-out" in kancil("train", "--data=d.npz", *QUICK)[0]
    assert evaluated(kancil)["images"] == 9
    np.savez("d.npz", x=X, y=Y, x_val=X, y_val=Y)
    assert "are also training images" in kancil("train", "--data=d.npz", status=1)[1]


@pytest.mark.parametrize("position", [60, -1])
def test_resuming_notices_any_changed_byte(kancil, position):
    write_images(Path("d"), count=3, side=64, suffix=".bmp")
    kancil("train", "--data=d", "--image-size=8", *QUICK)
    content = bytearray(Path("d/a/0.bmp").read_bytes())
    content[position] ^= 1
    Path("d/a/0.bmp").write_bytes(content)
    assert "other training data" in kancil("train", "--output=r", "--resume", status=1)[1]


def test_what_the_data_do_not_say_is_kept_with_the_run(kancil):
    np.savez("d.npz", x=np.random.default_rng(0).random((10, 20, 4, 4)), y=np.arange(10) % 2)
    assert "--channels" in kancil("train", "--data=d.npz", *QUICK, status=1)[1]
    assert "20x4x4" in kancil("train", "--data=d.npz", "--channels=first", *QUICK)[0]
    write_images(Path("d"), ["day/cat", "day/dog", "night/cat", "night/dog"], count=2, side=8)
    assert "'cat', 'dog'" in kancil("train", "--data=d", "--class-level=2", "--epochs=1")[0]
    for run in ("r", "runs/d"):
        assert "of 2)" in kancil("eval", run)[0]
        kancil("train", "--output", run, "--resume")


def test_class_names_match_in_either_unicode_form(kancil):
    names = ["café", "naïve", "한"]
    kancil("train", "--data", write_images(Path("d"), names, count=3, side=8), *QUICK)
    Path("r/classes.json").write_text(json.dumps([unicodedata.normalize("NFD", x) for x in names]))
    result = evaluated(kancil, "--data", write_images(Path("new"), names, count=1, seed=9))
    assert [(row["class"], row["images"]) for row in result["classes"]] == [(x, 1) for x in names]


def test_predict_goes_on_past_what_is_missing(kancil):
    kancil("train", "--data", write_files("d", X[:9], Y), *QUICK)
    os.mkdir("empty"), os.symlink("loop", "loop")
    out, err = kancil("predict", "r", "gone.png", "empty", "loop", "d/0/0.png", status=1)
    assert out.startswith("d/0/0.png\t")
    assert re.findall(r"skipped (\S+)", err) == ["gone.png:", "empty:", "loop:", "3"]


def test_predict_ranks_only_the_classes_that_it_prints(kancil, monkeypatch):
    shares = np.random.default_rng(0).integers(0, 50, 1000) / 50
    for count in (1, 30, 2000):
        assert (predict._ranking(shares, count) == np.argsort(-shares, kind="stable")[:count]).all()
    kancil("train", "--data", write_files("d", X[:9], Y), *QUICK)
    counts, ranking = [], predict._ranking
    monkeypatch.setattr(predict, "_ranking", lambda p, n: counts.append(n) or ranking(p, n))
    for options in ([], ["--top=2"], ["--json"]):
        kancil("predict", "r", "d/0/0.png", *options)
    assert counts == [1, 2, 3]


def test_a_run_on_data_is_kept_in_a_new_folder(kancil, monkeypatch):
    write_files("photos", X[:9], Y)
    for expected in ("runs/photos", "runs/photos-2"):
        assert f"Output: {expected}\n" in kancil("train", "--data=photos", "--epochs=1")[0]
        kancil("predict", expected, "photos")
    kancil("train", "--data=photos", "--model=lenet", status=1)
    monkeypatch.chdir("photos")
    kancil("train", "--data=.", "--epochs=1")
    assert sorted(os.listdir()) == ["0", "1", "2"]
    assert sorted(os.listdir("../runs")) == ["photos", "photos-2", "photos-3"]


def before_epoch_2(monkeypatch, action):
    train_epoch = loop.train_epoch

    def spy(*args):
        if args[-1] == "Epoch 2/2":
            monkeypatch.setattr(loop, "train_epoch", train_epoch)
            action()
        return train_epoch(*args)

    monkeypatch.setattr(loop, "train_epoch", spy)


@pytest.mark.parametrize("remove", [shutil.rmtree, lambda path: os.rename(path, "old")])
def test_a_run_stops_when_its_folder_becomes_anothers(kancil, monkeypatch, remove):
    second = {}

    def start_another():
        remove("r")
        kancil("train", "--data=d.npz", *QUICK, "--seed=1")
        second.update({path: path.read_bytes() for path in Path("r").iterdir()})

    np.savez("d.npz", x=X, y=Y)
    before_epoch_2(monkeypatch, start_another)
    assert "r has been deleted, moved or" in kancil("train", "--data=d.npz", *QUICK, status=1)[1]
    assert {path: path.read_bytes() for path in Path("r").iterdir()} == second


def test_a_run_whose_arrays_are_saved_over_can_be_resumed(kancil, monkeypatch):
    np.save("x", X), np.save("y", Y)
    before_epoch_2(monkeypatch, lambda: np.save("x", X[:2]))
    assert "x.npy: has changed" in kancil("train", "--data=x.npy", *QUICK, status=1)[1]
    np.save("x", X)
    assert "1 of 2 epochs done" in kancil("train", "--output=r", "--resume")[0]


def test_a_classifier_refuses_a_threshold(kancil):
    kancil("train", "--data", write_files("d", X, Y), *QUICK)
    assert "for boxes" in kancil("predict", "r", "d", "--threshold=0.9", status=2)[1]
