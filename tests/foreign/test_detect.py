"""Annotations, the metric, and detection from the command line."""

import json
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from foreign.test_darknet import SHARED, conv, head
from image_files import kancil  # noqa: F401
from kancil import inference
from kancil._cli import tasks
from kancil._cli.detect import formats, scores
from kancil._cli.detect.examples import Example, read_examples

# ruff: noqa: F811

CLASSES, WIDTH, HEIGHT = ["=red", "绿"], 64, 48


def drawn(i):
    """An image, and its boxes as (class, left, top, right, bottom)."""
    rng = np.random.default_rng(i)
    pixels, boxes = rng.integers(60, size=(HEIGHT, WIDTH, 3), dtype=np.uint8), []
    for k in range(2):
        x, y, w, h = (32 * k + rng.integers(10), rng.integers(24), *rng.integers(12, 22, 2))
        pixels[y : y + h, x : x + w, (i + k) % 2] = 230
        boxes.append(((i + k) % 2, int(x), int(y), int(x + w), int(y + h)))
    return Image.fromarray(pixels), boxes


def voc(boxes, width=WIDTH, height=HEIGHT):
    form = "<object><name> {} </name><bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax>"
    form += "<ymax>{}</ymax></bndbox></object>\n"
    objects = "".join(form.format(CLASSES[k], *box) for k, *box in boxes)
    size = f"<size><width>{width}</width><height>{height}</height></size>"
    return f"<annotation>\n{size}{objects}</annotation>"


def yolo(boxes):
    rows = [
        (k, (a + c) / 2 / WIDTH, (b + d) / 2 / HEIGHT, (c - a) / WIDTH, (d - b) / HEIGHT)
        for k, a, b, c, d in boxes
    ]
    return "".join(" ".join(map(str, row)) + " \n" for row in rows)


def coco(each):
    found = [(i, *box) for i, boxes in enumerate(each) for box in boxes]
    return {
        "images": [{"id": i, "file_name": f"{i}.png"} for i in range(len(each))],
        "categories": [{"id": 7 + k, "name": name} for k, name in enumerate(CLASSES)],
        "annotations": [
            {"id": n, "image_id": i, "category_id": 7 + k, "bbox": [a, b, c - a, d - b]}
            for n, (i, k, a, b, c, d) in enumerate(found, 1)
        ],
    }


def write(root, kind, count=4, encoding="utf-8"):
    def put(name, text):
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(text, encoding, newline="\n" if encoding == "utf-8" else "\r\n")

    (root / "images").mkdir(parents=True)
    each = [drawn(i)[1] for i in range(count)]
    for i, boxes in enumerate(each):
        drawn(i)[0].save(root / "images" / f"{i}.png")
        if kind != "coco":
            put(
                *{"voc": (f"xml/{i}.xml", voc(boxes)), "yolo": (f"labels/{i}.txt", yolo(boxes))}[
                    kind
                ]
            )
    put(
        *(
            ("a.json", json.dumps(coco(each)))
            if kind == "coco"
            else ("data.yaml", f"names: {CLASSES}")
        )
    )
    return root


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("kind", ["voc", "yolo", "coco"])
def test_each_format_gives_the_same_boxes(tmp_path, kind, encoding):
    found = read_examples(write(tmp_path, kind, encoding=encoding))
    assert found.classes == CLASSES and tasks.task_of(tmp_path, None) == "detect"
    rows = [np.c_[x.labels, x.boxes * (x.size * 2)] for x in found.all]
    np.testing.assert_allclose(rows, [drawn(i)[1] for i in range(4)], atol=1e-6)


def lay_out(root, files):
    """A number stands for that image, and a pair for a format and that image's boxes."""
    for name, x in files.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(x, int):
            drawn(x)[0].save(path)
        else:
            path.write_text(x if isinstance(x, str) else x[0](drawn(x[1])[1]))
    return root


def one_coco(boxes):
    return json.dumps(coco([boxes]))


YOLO = {"obj/0.png": 0, "obj/0.txt": (yolo, 0), "obj/a.b.png": 1, "obj/a.b.txt": (yolo, 1)}
VOC = {"A/J/0.png": 0, "A/X/0.xml": (voc, 0), "B/J/0.png": 1, "B/X/0.xml": (voc, 1)}
TWINS = {"images/train/0.png": 0, "images/val/0.png": 1}
LABELS = {"labels/train/0.txt": (yolo, 0), "labels/valid/0.txt": (yolo, 1)}
JSON = {"a/instances_train.json": (one_coco, 0), "a/instances_valid.json": (one_coco, 1)}


@pytest.mark.parametrize(
    "files",
    [
        YOLO | {"train.txt": "data/obj/0.png\n", "valid.txt": "C:\\data\\obj\\a.b.png \n"},
        YOLO | {"ImageSets/Main/Train.txt": "0", "ImageSets/Main/Validation.txt": "0\na.b"},
        VOC | {"A/ImageSets/Main/train.txt": "0", "B/ImageSets/Main/val.txt": "0"},
        TWINS | LABELS,
        TWINS | JSON | {"a/person_keypoints_train.json": (one_coco, 2)},
    ],
)
def test_each_layout_gives_its_parts(tmp_path, files):
    found = read_examples(lay_out(tmp_path / "train", files))
    assert found.parts == ["train", "val"]
    rows = [np.c_[x.labels, x.boxes * (x.size * 2)] for x in found.all]
    np.testing.assert_allclose(rows, [drawn(i)[1] for i in range(2)], atol=1e-6)


@pytest.mark.parametrize("files", [LABELS, JSON])
def test_boxes_do_not_pass_to_another_parts_image(tmp_path, files):
    with pytest.warns(UserWarning, match="1 annotations whose image is missing"):
        assert read_examples(lay_out(tmp_path, files | {"images/val/0.png": 1})).parts == ["val"]


def test_yolos_numbers_are_named_by_any_yaml_file_or_by_the_run(tmp_path):
    with pytest.warns(UserWarning, match="names no classes"):
        found = read_examples(lay_out(tmp_path, YOLO)).relabelled(["b", "a"], tmp_path)
    assert found.classes == ["b", "a"] and found.all[1].labels.tolist() == [1, 0]
    lay_out(tmp_path, {"pets.yaml": "nc: 2\nnames: [x, y]", "args.yaml": "lr: 1"})
    assert read_examples(tmp_path).classes == ["x", "y"]
    with pytest.raises(ValueError, match="keypoints are not read"):
        read_examples(lay_out(tmp_path, {"pets.yaml": "kpt_shape: [2, 2]\nnames: [x, y]"}))


@pytest.mark.parametrize(
    "points", ["{x} {y}", "{x} {y} 0 0", "{x} {y} 1 0 0 0", "{x} {y} 0.9 " * 2, "{x} {y} " * 6]
)
def test_keypoints_without_a_yaml_file_are_not_taken_for_polygons(tmp_path, points):
    def posed(boxes):
        rows = map(str.split, yolo(boxes).splitlines())
        return "\n".join(" ".join([*row, points.format(x=row[1], y=row[2])]) for row in rows)

    unlabelled = "0 0.5 0.5 0.2 0.2" + " 0" * len(points.split())
    files = {"0.png": 0, "0.txt": (posed, 0), "classes.txt": "x\ny"}
    files |= {"1.png": 1, "1.txt": (yolo, 1), "2.png": 2, "2.txt": unlabelled}
    with pytest.raises(ValueError, match="boxes with keypoints"):
        read_examples(lay_out(tmp_path, files))


def test_polygons_give_the_boxes_around_them(tmp_path):
    def outlined(boxes):
        rows = [(k, *np.divide([a, b, c, b, c, d], [WIDTH, HEIGHT] * 3)) for k, a, b, c, d in boxes]
        return "\n".join(" ".join(map(str, row)) for row in rows)

    files = {"0.png": 0, "0.txt": (outlined, 0), "classes.txt": "x\ny"}
    (found,) = read_examples(lay_out(tmp_path, files)).all
    np.testing.assert_allclose(found.boxes * (found.size * 2), np.array(drawn(0)[1])[:, 1:], 1e-6)
    central = {"0.txt": "0 0.5 0.5 0.6 0.5 0.6 0.6", "data.yaml": "names: [x, y]"}
    (found,) = read_examples(lay_out(tmp_path, central)).all
    np.testing.assert_allclose(found.boxes, [[0.5, 0.5, 0.6, 0.6]], 1e-6)


@pytest.mark.parametrize("kind", ["voc", "yolo", "coco"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_boxes_are_noticed_in_any_unicode(tmp_path, kind, encoding):
    assert tasks.task_of(write(tmp_path, kind, encoding=encoding), None) == "detect"


def test_other_data_take_the_runs_indices_by_name(tmp_path):
    found, names = read_examples(write(tmp_path, "coco")), ["spare", *CLASSES[::-1]]
    for i, x in enumerate(found.relabelled(names, tmp_path).all):
        assert [names[k] for k in x.labels] == [CLASSES[box[0]] for box in drawn(i)[1]]
    with pytest.raises(ValueError, match="the run has no class"):
        found.relabelled(["x", "y", "z"], tmp_path)


def test_roboflows_augmented_copies_stay_on_one_side(tmp_path):
    for i in range(12):
        lay_out(tmp_path, {f"{i % 3}_png.rf.{i}.png": i, f"{i % 3}_png.rf.{i}.txt": (yolo, i)})
    train, held = ({x.path.name[0] for x in part} for part in read_examples(tmp_path).split(0.4))
    assert len(train) == 2 and len(held) == 1 and not train & held


def test_a_part_without_boxes_is_refused(kancil):
    lay_out(Path("d"), TWINS | LABELS | {"labels/valid/0.txt": ""})
    error = kancil("train", "--data=d", "--model=n.cfg", "--output=r", status=1)[1]
    assert "none of its 1 held-out images has a box" in error


def test_a_palettes_indices_are_not_taken_for_grey():
    with pytest.raises(TypeError, match="not a Pillow image"):
        inference._detect.picture(drawn(0)[0].convert("P"))


def test_class_folders_with_boxes_are_still_classified(tmp_path):
    shutil.copytree(write(tmp_path, "voc") / "images", tmp_path / "cat")
    (tmp_path / "images").rename(tmp_path / "dog")
    assert tasks.task_of(tmp_path, None) == "classify"


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("stored", [False, True])
def test_boxes_follow_the_exif_orientation(tmp_path, orientation, stored):
    pixels, exif = np.zeros((HEIGHT, WIDTH), np.uint8), Image.Exif()
    pixels[5:15, 8:40], exif[274] = 255, orientation
    Image.fromarray(pixels).save(tmp_path / "a.png", exif=exif)
    upright = inference._detect.picture(tmp_path / "a.png").getbbox()
    text = voc([(0, 8, 5, 40, 15)]) if stored else voc([(0, *upright)], HEIGHT, WIDTH)
    (tmp_path / "a.xml").write_text(text)
    (x,) = read_examples(tmp_path).all
    np.testing.assert_allclose(x.boxes[0] * (x.size * 2), upright)


@pytest.mark.parametrize(
    ("kind", "name", "text", "message"),
    [
        ("voc", "xml/1.xml", voc([(0, 1, 1, 9, 9)], 128, 96), "128x96, but .* is 64x48"),
        ("voc", "xml/1.xml", voc([(0, 1, "", 9, 9)]), "ymin of object 1"),
        ("yolo", "labels/1.txt", "\n0 20 20 10 10", "line 2: .*fractions"),
        ("yolo", "labels/1.txt", "2 .5 .5 .1 .1", "line 1: there is no class 2"),
        ("coco", "a.json", json.dumps(coco([[(5, 1, 1, 9, 9)]])), "category 12"),
    ],
)
def test_bad_annotations_are_named(tmp_path, kind, name, text, message):
    (write(tmp_path, kind) / name).write_text(text)
    with pytest.raises(ValueError, match=f"{name}: .*{message}"):
        read_examples(tmp_path)


@SHARED
@given(
    st.integers(0, 2),
    st.integers(0, 999),
    st.integers(0, 9),
    st.sampled_from(["", "nan", "1e999", "[]", "{}", '"', "<", "null", "-", "\0", "9" * 400]),
)
def test_damaged_annotations_are_read_or_refused(tmp_path, kind, at, cut, patch):
    boxes, path = drawn(0)[1], tmp_path / "file"
    text = (voc(boxes), yolo(boxes), json.dumps(coco([boxes])))[kind]
    path.write_text(text[: at % len(text)] + patch + text[at % len(text) + cut :])
    try:
        found = (formats.read_voc, lambda p: formats.read_yolo(p, None), formats.read_coco)[kind](
            path
        )
    except ValueError as error:
        assert len(str(error)) < 600
    else:
        assert "nan" not in repr(found).replace("name=", "") or patch == "nan"


def test_the_metric_is_pycocotools(tmp_path):
    rng, each = np.random.default_rng(0), [drawn(i)[1] + drawn(i + 50)[1] for i in range(30)]
    truth, examples, found, results = coco(each), [], [], []
    for note in truth["annotations"]:
        note |= {"area": 100, "iscrowd": int(note["id"] % 12 == 0)}
    for i, boxes in enumerate(map(np.array, each)):
        crowds = (4 * i + np.arange(1, 5)) % 12 == 0
        examples.append(Example(Path(), i, (1, 1), boxes[:, 1:], boxes[:, 0], crowds))
        own = boxes[rng.integers(4, size=7)]
        corners, sure = own[:, 1:] + rng.normal(0, 1.5, (7, 4)), np.sort(rng.random(7))[::-1]
        found.append(inference.Detections(corners, sure, own[:, 0]))
        results += [
            {"image_id": i, "category_id": 7 + k, "bbox": [a, b, c - a, d - b], "score": score}
            for (a, b, c, d), score, k in zip(*found[-1], strict=True)
        ]
    (tmp_path / "a.json").write_text(json.dumps(truth | {"info": {}}))
    with warnings.catch_warnings(action="ignore"):
        peer = COCOeval(index := COCO(tmp_path / "a.json"), index.loadRes(results), "bbox")
        peer.evaluate(), peer.accumulate(), peer.summarize()
    assert 0.2 < peer.stats[0] < 0.8
    ours = scores.means(scores.precisions(found, examples, 3))
    np.testing.assert_allclose(ours, peer.stats[1::-1], atol=1e-6)


def test_a_detector_trains_resumes_predicts_and_exports(kancil):
    layers = conv(8, 3, 2) + conv(16, 3, 2) + conv(32, 3, 2) + conv(32) + head(170)
    cfg = f"[net] width=64 height=64 channels=3 letter_box=1 {layers} [yolo] classes=80 num=2 "
    Path("n.cfg").write_text("\n".join((cfg + "anchors=14,14,20,20").split()))
    write(Path("d"), "voc", 40)
    out = kancil("train", "--data=d", "--model=n.cfg", "--epochs=2", "--lr=0.01", "--output=r")[0]
    assert "32 training and 8 held-out" in out
    Path("n.cfg").unlink()
    kancil("train", "--output=r", "--resume", "--epochs=4")
    results = json.loads(kancil("eval", "r", "--json")[0])
    assert results["map_50"] > 0.9 and results["images"] == 8
    Image.new("L", (8, 8)).save(write(Path("f"), "voc", 41) / "images/bare.png")
    out, err = kancil("eval", "r", "--data=f")
    assert "\nData:  9 of the images in f\n" in out and err.count("without annotations") == 1
    assert (
        json.loads(kancil("eval", "r", "--json", "--data", write(Path("e"), "coco", 45))[0])[
            "images"
        ]
        == 13
    )

    image, boxes = drawn(99)
    image.resize((2 * WIDTH, 2 * HEIGHT)).save("big.jpg")
    kancil("export", "r", "m.onnx")
    kancil("export", "r", "q.onnx", "--int8")
    error = kancil("predict", "m.onnx", "big.jpg", "--checkpoint=last", status=2)[1]
    assert "--checkpoint is for a run folder" in error
    for source in "r", "m.onnx", "q.onnx":
        (result,) = json.loads(kancil("predict", source, "big.jpg", "--json", "--output=out")[0])
        best = sorted(result["boxes"][:2], key=lambda x: x["box"])
        assert [x["class"] for x in best] == [CLASSES[box[0]] for box in boxes]
        np.testing.assert_allclose([x["box"] for x in best], 2 * np.array(boxes)[:, 1:], atol=8)
    assert Image.open("out/big.png").size == (2 * WIDTH, 2 * HEIGHT)
    found = inference.detect(inference.load("q.onnx"), "big.jpg")
    np.testing.assert_allclose(found.boxes, [x["box"] for x in result["boxes"]], atol=0.01)
    net = inference.load("r").net
    net.train()
    alone = inference.detect(net, "big.jpg").scores
    with ThreadPoolExecutor(8) as pool:
        for found in pool.map(inference.detect, [net] * 64, ["big.jpg"] * 64):
            np.testing.assert_array_equal(found.scores, alone)
    assert net.training
    net.eval()
    image.save("out/big.png")
    assert (
        "no drawing of Kancil's" in kancil("predict", "r", "big.jpg", "--output=out", status=1)[1]
    )
