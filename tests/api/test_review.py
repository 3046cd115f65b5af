import csv
import random

import pytest

from maskwell import api
from tests.helpers.support import run

SUBJECTS = {"a": "paris city river", "b": "darwin species book", "c": "first most time"}


def texts_of(labels, chance, count):
    words = " ".join(SUBJECTS[label] for label in labels).split()
    return [" ".join(chance.choices(words, k=14)) for _ in range(count)]


@pytest.fixture
def rows():
    chance = random.Random(0)
    return [{"text": x, "label": y} for y in SUBJECTS for x in texts_of(y, chance, 30)]


def test_wrong_labels_come_first_under_their_row_numbers(base, rows, tmp_path):
    rows[4]["label"], rows[70]["label"] = "b", "a"
    rows.append({"text": f" {rows[40]['text']}  ", "label": "c"})
    rows[0]["text"] = f"={rows[0]['text']}"
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows([rows[0], *(row.values() for row in rows)])
    out = tmp_path / "doubts.csv"
    done = run("review", "--data", tmp_path / "rows.csv", "--model", base, "--output", out)
    assert "repeated with different labels (first: rows 41, 91)" in done.stderr
    found = list(csv.DictReader(out.read_text("utf-8-sig").splitlines()))
    assert list(found[0]) == ["row", "text", "given", "suggested", "score", "conflicts_with"]
    first = {(x["row"], x["given"], x["suggested"], x["conflicts_with"]) for x in found[:3]}
    assert first == {("5", "b", "a", ""), ("71", "a", "c", ""), ("91", "c", "b", "41")}
    assert len(found) == len(rows)
    assert not any(x["text"].startswith("=") for x in found)


def test_a_missing_label_of_several_is_found(base, rows):
    rows = [row | {"label": [row["label"]]} for row in rows]
    rows[10]["label"] = ["b"]
    [first] = api.review(data=rows, model=base, task="multi-label", count=1).rows
    assert (first["row"], first["given"], first["suggested"]) == (11, "b", "a")


def test_the_next_texts_are_unsure_and_unlike_each_other(base, rows):
    chance = random.Random(1)
    kinds = ["a", "b", "c"] * 20 + ["ab"] * 30 + ["bc"] * 10
    pool = [texts_of(kind, chance, 1)[0] for kind in kinds] + [rows[0]["text"]]
    found = api.review(data=rows, model=base, unlabelled=pool, count=4)
    assert {kinds[each["row"] - 1] for each in found.rows} == {"ab", "bc"}
    assert all(each["text"] == pool[each["row"] - 1] for each in found.rows)
    assert any("1 of the unlabelled texts" in note for note in found.notes)
    renamed = [{"text": row["text"], "queue": row["label"]} for row in rows]
    few = api.review(data=renamed, model=base, unlabelled=pool[:3], label_column="queue")
    assert len(few.rows) == 3


def test_refusals(base, rows, tmp_path):
    (file := tmp_path / "rows.csv").write_text("text,label\none,a\ntwo,b\n")
    for options, phrase in [
        ({"task": "ner"}, "task must be one of"),
        ({"count": 0}, "1 or more"),
        ({"output": tmp_path / "out.txt"}, "end its name with"),
        ({"output": tmp_path / "no/out.csv"}, "no folder"),
        ({"data": file, "output": file}, "would be lost"),
        ({"data": file}, "too few distinct"),
        ({"unlabelled": rows}, "not labelled already"),
        ({"data": [row | {"text_pair": "x"} for row in rows]}, "these are pairs"),
    ]:
        with pytest.raises(api.MaskwellError, match=phrase):
            api.review(**{"data": rows, "model": base} | options)
