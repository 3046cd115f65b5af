"""What `predict` writes, read back by other libraries."""

import csv
import io
import json
from datetime import date
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from python_calamine import CalamineWorkbook

from maskwell.runtime import InputError, load
from maskwell.tasks.writers import formats
from maskwell.tasks.writers.table import Table
from tests.helpers.versions import in_process

TEXTS = ["Zoë left, at\nlast.", 'A "fine" film.']
INPUT = (
    'id,text,amount\n007,"Zoë left, at\nlast.",-1.50\n008,too,many,cells\n1e5,"A ""fine"" film.",\n'
)
READERS = {
    "csv": lambda path: pd.read_csv(path, dtype=str, keep_default_na=False),
    "tsv": lambda path: pd.read_csv(path, dtype=str, keep_default_na=False, sep="\t"),
    "xlsx": lambda path: pd.read_excel(
        path, engine="openpyxl", dtype=object, keep_default_na=False
    ),
    "parquet": lambda path: pd.read_parquet(path).astype(object).fillna(""),
}


@pytest.fixture
def predict(every_task, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.csv").write_text(INPUT, "utf-8")
    return lambda line: in_process("predict", *line.split(), root=every_task)


def served(root, name, inputs, **parameters):
    with load(name, root) as model:
        return model.predict(inputs, **parameters)


def lines(path):
    return list(map(json.loads, path.read_text().splitlines()))


@pytest.mark.parametrize("suffix", READERS)
def test_a_table_keeps_the_input_and_adds_the_result(predict, every_task, tmp_path, suffix):
    predict(f"classification --input in.csv --output out.{suffix.upper()}")
    table = READERS[suffix](f"out.{suffix.upper()}")
    best = [result[0] for result in served(every_task, "classification", TEXTS)]
    assert list(table) == ["id", "text", "amount", "label", "score", "error"]
    assert table.iloc[::2, :4].values.tolist() == [
        ["007", TEXTS[0], "-1.50", best[0]["label"]],
        ["1e5", TEXTS[1], "", best[1]["label"]],
    ]
    assert list(map(float, table.score[::2])) == pytest.approx([x["score"] for x in best], 1e-12)
    assert [error[:6] for error in table.error] == ["", "line 4", ""]
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    ("name", "row", "options", "columns"),
    [
        ("classification", {"text": "a"}, "-p top_k=2", "label score label_2 score_2"),
        ("classification", {"text": "a " * 600}, "", "label score truncated"),
        ("classification", {"text": "a", "label": "b"}, "", "predicted_label predicted_score"),
        ("multi-label", {"text": "a"}, "", "labels score_late score_damaged"),
        ("regression", {"text": "a"}, "", "score"),
        ("ner", {"text": "Ann left Rome"}, "", "entities spans"),
        (
            "qa",
            {"question": "a", "context": "b"},
            "",
            "answer score start end no_answer null_margin",
        ),
        ("multiple-choice", {"context": "a", "choices": ["b", "c"]}, "", "index choice score"),
        ("fill-mask", {"text": "a [MASK]"}, "", "score token token_str sequence"),
        ("features", {"text": "a"}, "-p pooling=mean", "embedding"),
        ("features", {"text": "a"}, "", "embedding"),
        (
            "generation",
            {"text": "a"},
            "-p max_new_tokens=4 -p min_new_tokens=4",
            "generated_text finish_reason",
        ),
    ],
)
def test_each_tasks_columns_hold_its_result(predict, tmp_path, name, row, options, columns):
    (tmp_path / "in.jsonl").write_text(json.dumps(row))
    for output in ("out.parquet", "out.json"):
        predict(f"{name} --input in.jsonl --output {output} {options}")
    [cells], [line] = pq.read_table("out.parquet").to_pylist(), lines(tmp_path / "out.json")
    assert list(cells) == [*row, *columns.split(), "error"]
    cells, result = {key.removeprefix("predicted_"): x for key, x in cells.items()}, line["result"]
    if name == "features":
        np.testing.assert_array_equal(cells["embedding"], result)
    elif name == "ner":
        assert json.loads(cells["spans"]) == result != []
        assert cells["entities"].startswith(f"{result[0]['word']} ({result[0]['entity_group']})")
    elif name == "multi-label":
        scores = {entry["label"]: entry["score"] for entry in result}
        assert {label: cells[f"score_{label}"] for label in scores} == scores
        assert set(cells["labels"].split("|")) - {""} == {x for x in scores if scores[x] > 0.5}
    else:
        best = result[0] if isinstance(result, list) else result
        assert all(cells[key] == best[key] for key in best.keys() & cells.keys())
        assert "label_2" not in cells or cells["label_2"] == result[1]["label"]


def test_parquet_keeps_its_types_and_json_gets_the_narrowest(predict, tmp_path):
    given = pa.table(
        {
            "text": pa.array(TEXTS).dictionary_encode(),
            "small": pa.array([1, None], pa.int8()),
            "price": [Decimal("1.50"), None],
            "day": [date(2020, 1, 2), None],
            "tags": [[{"a": 1.5}], []],
            "ratio": [float("nan"), 1],
        }
    )
    pq.write_table(given, "in.parquet")
    predict("regression --input in.parquet --output out.parquet")
    assert pq.read_table("out.parquet").select(range(5)).equals(given.select(range(5)))
    predict("regression --input in.parquet --output out --keep-columns day,price,ratio")
    assert list(lines(tmp_path / "out")[0].values())[:4] == [1, "2020-01-02", "1.50", None]
    predict("regression --input in.parquet --output out.xlsx")
    cells = [cell.value for cell in openpyxl.load_workbook("out.xlsx").active[2]]
    assert cells[1:6] == [1, "1.50", "2020-01-02", '[{"a": 1.5}]', None]

    rows = [
        {"text": "a", "id": 2**60, "x": 1, "y": 1},
        {"text": "b", "x": 0.5, "y": "a", "z": True},
    ]
    (tmp_path / "in.jsonl").write_text("{broken\n" + "\n".join(map(json.dumps, rows)))
    predict("regression --input in.jsonl --output out.parquet")
    found = pq.read_table("out.parquet").slice(1).select(["id", "x", "y", "z"]).to_pydict()
    assert found == {"id": [2**60, None], "x": [1, 0.5], "y": ["1", "a"], "z": [None, True]}


def test_the_format_and_the_columns_can_be_chosen(predict, tmp_path):
    predict("regression --input in.csv --output out.csv --output-format jsonl --keep-columns ID")
    assert [line["id"] for line in lines(tmp_path / "out.csv")] == ["007", None, "1e5"]
    printed = predict("regression --input in.csv --output-format tsv --keep-columns amount,id")
    assert "amount\tid\tscore\terror\n-1.50\t007\t" in printed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--input in.csv --output old.csv --keep-columns key", "there is no column 'key'"),
        ("--input in.csv --output-format xlsx", "name a file with --output"),
        ("--input old.csv --output out --keep-columns row", "a JSON line has its own 'row'"),
        ("--input . --output old.csv", "is in the input folder"),
        ("--input old.csv#Sheet1 --output old.csv", "would be lost"),
    ],
)
def test_a_mistake_loses_nothing(predict, tmp_path, options, message):
    (tmp_path / "old.csv").write_text("row,text\n1,a\n")
    with pytest.raises(InputError, match=message):
        predict(f"regression {options}")
    assert (tmp_path / "old.csv").read_text() == "row,text\n1,a\n"


def test_each_file_of_a_folder_is_one_input(predict, every_task, tmp_path):
    files = {
        "a.txt": TEXTS[0].encode("utf-16"),
        "b/c.md": TEXTS[1].encode("utf-8-sig"),
        "d.csv": b"text\na\n",
        "e.pdf": b"%PDF-1.7\n",
        "f.png": b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR",
        ".git/config": b"hidden",
    }
    for name, content in files.items():
        (tmp_path / "texts" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "texts" / name).write_bytes(content)
    predict("ner --input texts --output out.jsonl")
    found = lines(tmp_path / "out.jsonl")
    assert [line["file"] for line in found] == list(files)[:5]
    assert [line["result"] for line in found[:2]] == served(every_task, "ner", TEXTS)
    assert all(line["error"].startswith(line["file"]) for line in found[2:])
    predict("ner --input texts --output out.csv")
    assert READERS["csv"]("out.csv").text.tolist() == [*TEXTS, "", "", ""]


def written(write, rows, *arguments):
    table, file, notes = Table(io.BytesIO()), io.BytesIO(), []
    for row in rows:
        table.add(row, {}, None)
    write(*arguments, table, file, notes.append)
    file.seek(0)
    return file, notes


PIECES = [
    "=",
    "+",
    "-",
    "@",
    "＝",
    "\t",
    "\r",
    "\n",
    " ",
    '"',
    ",",
    "1",
    "A1",
    "(",
    "\x01",
    "_x0041_",
]
cells = st.lists(st.sampled_from(PIECES), min_size=1, max_size=4).map("".join)


@settings(max_examples=30)
@given(cells)
@example("<r><t>a</t></r>")
@example("<r></is></c><c><f>1</f><is></r>")
@example("{=A1}")
@example("https://example.com")
def test_a_workbook_holds_any_text_as_text(text):
    file, _ = written(formats.write_workbook, [{text: text}])
    sheet = CalamineWorkbook.from_filelike(file).get_sheet_by_index(0)
    assert [row[0] for row in sheet.to_python(skip_empty_area=False)] == [text, text]
    assert [cell.data_type for cell in openpyxl.load_workbook(file).active["A"]] == ["s", "s"]


@given(cells, st.sampled_from(",\t"))
def test_no_cell_of_a_text_table_begins_a_formula(text, separator):
    file, notes = written(formats.write_separated, [{text: text}], separator)
    rows = csv.reader(io.TextIOWrapper(file, "utf-8-sig", newline=""), delimiter=separator)
    [name, _], [cell, _] = rows
    assert name == cell == "'" * len(notes) + text
    if cell != "-" and cell.lstrip().startswith(tuple("=+-@＝")):
        float(cell.replace(",", "."))  # only a number may


def test_what_a_sheet_cannot_hold_is_named(monkeypatch):
    monkeypatch.setattr(formats, "_SHEET_ROWS", 3)
    rows = [{"a": 10**15 + 1}, {"a": "\ud83d"}, {"a": "😀" * 20_000}]
    file, notes = written(formats.write_workbook, rows)
    sheets = [[cell.value for cell in sheet["A"]] for sheet in openpyxl.load_workbook(file)]
    assert sheets == [["a", "1000000000000001", "\\ud83d"], ["a", "😀" * 16_383]]
    assert ["2 sheets" in notes[0], "1 cells are cut" in notes[1]] == [True, True]
