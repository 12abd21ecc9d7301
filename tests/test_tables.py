"""Labels in a CSV file, float labels, and weighted batches."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from image_files import kancil, no_pictures  # noqa: F401
from kancil import data

NAMES = ["é", "b c", *"defghijklm"]
ROWS = [
    ("file", "label"),
    *((f"{x}.png", ["chat, gris", "chien"][i % 2]) for i, x in enumerate(NAMES)),
]


@pytest.fixture(autouse=True)
def _images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("images").mkdir()
    for i, name in enumerate(NAMES):
        Image.new("L", (8, 8), i).save(f"images/{name}.png")


def text(rows, delimiter=",", end="\n"):
    quoted = ([f'"{x}"' if delimiter in str(x) else str(x) for x in row] for row in rows)
    return "".join(delimiter.join(row) + end for row in quoted)


def read(content, **options):
    """The names, and the labels in the order of the files."""
    Path("t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    sets = data.load("t.csv", **options)
    pairs = [(x[0, 0, 0, 0], y[0].tolist()) for s in sets for x, y in data.Batches(s, 1)]
    return sets[0].classes, [label for _, label in sorted(pairs)]


def column(title, *cells):
    return [
        ("file", title),
        *((f"{name}.png", cells[i % len(cells)]) for i, name in enumerate(NAMES)),
    ]


@pytest.mark.parametrize(
    "content",
    [
        text(ROWS),
        text(ROWS, ";", "\r\n").encode("utf-8-sig"),
        text(ROWS, "\t", "\r").encode("utf-16"),
        "sep=|\n" + text(ROWS, "|"),
        text(ROWS[1:]),
        "Details,\n" + text(ROWS),
        "My pets\n\n" + text(ROWS, ";"),
        "My pets,\n,\n" + text(ROWS),
        text([("", "", ""), *((f" {a} ", b, "") for a, b in ROWS), ("", "", "")]) + "\n\n",
        text([(i - 1 if i else "", *row[::-1]) for i, row in enumerate(ROWS)]),
        text([ROWS[0], *((f"C:\\data\\images\\{a.upper()}", b) for a, b in ROWS[1:])]),
        text([("id", "label"), *((a[:-4].replace("é", "e\u0301"), b) for a, b in ROWS[1:])]),
        text([(*row, "width" if row is ROWS[0] else 8) for row in ROWS + ROWS[1:3]]),
    ],
)
def test_a_table_as_people_save_it_reads_as_a_clean_one(content):
    assert read(content) == (("chat, gris", "chien"), [0, 1] * 6)


@pytest.mark.parametrize(
    ("content", "options", "names", "labels"),
    [
        (text(column("label", 10, 9)), {}, ("9", "10"), [1, 0]),
        (text(column("label", "010", "007", "1E3")), {}, ("007", "010", "1E3"), [1, 0, 2]),
        (text(column("label", "1.0", "0", "1")), {}, ("0", "1"), [1, 0, 1]),
        (text(column("label", "TRUE", "no", "1")), {}, ("no", "true"), [1, 0, 1]),
        (text(column("tags", "a;b", "b", "")), {}, ("a", "b"), [[1, 1], [0, 1], [0, 0]]),
        (text(column("tags", "a b", "b")), {}, ("a", "b"), [[1, 1], [0, 1]]),
        (text(column("dog", "red setter", "red kelpie")), {}, ("red kelpie", "red setter"), [1, 0]),
        (text(column("mass", "1,5", "-2"), ";"), {}, ("mass",), [[1.5], [-2]]),
        (text(column("labels", "1,2", "2")), {}, ("1", "2"), [[1, 1], [0, 1]]),
        (text(column("y", "['a', 'b']", "['b']", "[]")), {}, ("a", "b"), [[1, 1], [0, 1], [0, 0]]),
        (text(column("code", "1.1", "1.10")), {"label_kind": "classes"}, ("1.1", "1.10"), [0, 1]),
        (text(column("label", 10**17, 10**17 + 1)), {}, (f"{10**17}", f"{10**17 + 1}"), [0, 1]),
        (text(column("angle", "\N{MINUS SIGN}3", 7)), {}, ("angle",), [[-3], [7]]),
        (text(column("age", 30, 7)), {}, ("age",), [[30], [7]]),
        (text(column("n", 3, 7, 20)), {"label_kind": "numbers"}, ("n",), [[3], [7], [20]]),
        (
            text(column("a;b", "TRUE;1", "FALSE;0"), "|").replace("|", ";"),
            {},
            ("a", "b"),
            [[1, 1], [0, 0]],
        ),
        (text(column("a;b", "0;1", "1;0"), "|").replace("|", ";"), {}, ("a", "b"), [1, 0]),
        (
            text(column("a;b", "x;.5", "y;1"), "|").replace("|", ";"),
            {"labels": "b"},
            ("b",),
            [[0.5], [1]],
        ),
    ],
)
def test_the_kinds_of_labels(content, options, names, labels):
    assert read(content, **options) == (names, labels * (12 // len(labels)))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (text(ROWS).encode("cp1252"), "line 2 is not Unicode"),
        (text(column("n", 3, 7, 20)), "classes or amounts"),
        (text(column("mass", 1.5, "#DIV/0!")), "line 3.*not a number"),
        (text(column("mass", "1,500", "2")), "thousands or decimals"),
        (text(column("price", "1.500", "950"), ";"), "thousands or decimals"),
        (text(column("share", "10%", "25%")), "line 2.*plain number"),
        (text(column("cost", 3.5, "1,200.50")), "line 3.*plain number"),
        (text(column("weight", "2 kg", "3 kg")), "line 2.*plain number"),
        (text(column("label", "a", "#N/A")), "line 3.*plain number or a class"),
        (
            text(column("age;fold", "30;0", "7;2"), "|").replace("|", ";"),
            "'fold' has whole numbers",
        ),
        (text(column("label", "a", "")), "line 3.*empty"),
        (text([*ROWS, ("d.png", "other")]), "lines 4 and 14"),
        (text(ROWS) + "d.png,chat, gris\n", "line 14 has 3 cells"),
        (text(ROWS) + 'd.png,"chat\ne.png,chien\n', "quote"),
        ("a,b\nx,y\n", "no column names an image"),
        ("", "needs a column"),
    ],
)
def test_what_is_ambiguous_is_named(content, message):
    with pytest.raises(ValueError, match=rf"t\.csv: .*{message}"):
        read(content)


@pytest.mark.parametrize("words", [("split", "train", "val"), ("is_valid", "False", "True")])
def test_a_split_column_and_a_missing_file(words):
    rows = [(*row, words[0 if not i else 1 if i > 4 else 2]) for i, row in enumerate(ROWS)]
    Path("t.csv").write_text(text([*rows, ("gone.png", "chien", words[1])]), "utf-8")
    with pytest.warns(UserWarning, match="skipped"):
        assert [len(part) for part in data.load(".")] == [8, 4]


def test_a_row_without_its_file_gives_no_class_and_takes_no_other_image():
    Path("test").mkdir()
    with pytest.warns(UserWarning, match="skipped"):
        found = read(text([*ROWS, ROWS[0], ("test/d.png", "other")]))
    assert found == (("chat, gris", "chien"), [0, 1] * 6)


def test_two_spellings_of_a_class_are_named():
    with pytest.warns(UserWarning, match="'Cat', 'cat' count as different"):
        read(text(column("label", "cat", "Cat", "dog")))
    with pytest.warns(UserWarning, match="'007', '7' count as different"):
        assert read(text(column("label", "7", "007"))) == (("007", "7"), [1, 0] * 6)


def test_eval_names_the_labels_that_another_table_lacks(kancil, no_pictures):  # noqa: F811
    Path("t.csv").write_text(text(column("tags", "a;b", "b", "a")), "utf-8")
    kancil("train", "--data=t.csv", "--steps=2", "--output=r")
    Path("u.csv").write_text(text(column("tags", "b", "b", "")), "utf-8")
    assert "never mention 'a'" in kancil("eval", "r", "--data=u.csv")[1]


def test_batches_draw_by_weight_and_keep_float_labels():
    dataset = data.ArrayDataset(np.zeros((3000, 1, 2)), np.arange(3000)[:, None] % 3 / 2)
    ((_, y),) = data.Batches(dataset, 3000, train=True, weights=[0, 1, 3] * 1000)
    assert (y.dtype, y.shape, y.min()) == (np.float32, (3000, 1), 0.5)
    assert (y == 1).mean() == pytest.approx(0.75, abs=0.03)
    with pytest.raises(ValueError, match="3000 finite numbers"):
        data.Batches(dataset, 8, train=True, weights=[1, -1])


@pytest.mark.parametrize("kind", ["multi", "numbers"])
def test_the_command_line_learns_labels_and_numbers(kind, kancil, no_pictures):  # noqa: F811
    rng, rows = np.random.default_rng(0), [("file", "top", "bottom")]
    for i in range(160):
        lit = rng.integers(2, size=2) if kind == "multi" else rng.random(2)
        pixels = np.repeat(200 * lit, 4)[:, None] + rng.integers(20, size=(8, 8))
        Image.fromarray(np.uint8(pixels)).save(f"images/{i}.png")
        rows.append((f"{i}.png", *(lit if kind == "multi" else lit * (1e4, 0.01) + (5e4, 0))))
    Path("t.csv").write_text(text(rows))
    kancil("train", "--data=t.csv", "--steps=155", "--output=r")
    assert json.loads(kancil("eval", "r", "--json")[0])["f1" if kind == "multi" else "r2"] > 0.9
    kancil("export", "r", "m.onnx")
    for source in "r", "m.onnx":
        (answer,) = json.loads(kancil("predict", source, "images/0.png", "--json")[0])
        if kind == "multi":
            assert answer["labels"] == [rows[0][i] for i in (1, 2) if rows[1][i]]
        else:
            assert (
                abs(np.subtract([*answer["numbers"].values()], rows[1][1:])) < (2e3, 2e-3)
            ).all()


def test_the_command_line_takes_timms_names(kancil, no_pictures):  # noqa: F811
    Path("t.csv").write_text(text(ROWS), "utf-8")
    kancil("train", "--data=t.csv", "--model=mobilenetv3_small_050", "--steps=2", "--output=r")
    assert kancil("predict", "r", "images/d.png")[0].startswith("images/d.png\tch")
    assert "did you mean" in kancil("train", "--model=efficientnetb0", status=2)[1]
