"""`mt.data.table` gives the numbers that were written, in whatever ordinary form, and names what it cannot read."""

import csv
import io
import sys
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
from compiler.onnx_text import source, weights
from support import assert_same_weights

import mslite_train as mt
from mslite_train.data.tables import text_files, workbooks

X = np.random.default_rng(0).normal(0, 30, (240, 3)).round(3)
NAMES = ["dry, warm", "grün", "ok"]
Y = np.arange(240) % 3
ROWS = [["a", "b", "c", "state"], *([*x, NAMES[y]] for x, y in zip(X.tolist(), Y, strict=True))]
COMMAS = [[str(cell).replace(".", ",") for cell in row] for row in ROWS]


@pytest.fixture(autouse=True)
def _small_blocks_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(text_files, "_BLOCK_CHARACTERS", 500)


def text(rows=ROWS, delimiter=",", end="\n", **options):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, lineterminator=end, **options).writerows(rows)
    return file.getvalue()


def read(path, columns=3, **options):
    """Return the features that a model gets."""
    model = mt.Model(source(f"float[N, {columns}] x", "y = Neg (x)", {}), threads=1)
    return -model.predict(mt.data.table(path, **options))


def write_workbook(path, **sheets):
    """Numbers, truth values and text are cells of those types, and a tuple has the days of a date."""
    main = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"
    links = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"

    def cell(name, value):
        if isinstance(value, str):
            return f'<c r="{name}" t="inlineStr"><is><t>{value}</t></is></c>' if value else ""
        if isinstance(value, tuple):
            return f'<c r="{name}" s="1"><v>{value[0]!r}</v></c>'
        return f'<c r="{name}" t="{"b" if isinstance(value, bool) else "n"}"><v>{+value}</v></c>'

    def relations(kind, targets):
        items = (f'<Relationship Id="r{n}" Type="{links}/{kind}" Target="{to}"/>' for n, to in enumerate(targets))
        return f"<Relationships>{''.join(items)}</Relationships>"

    with zipfile.ZipFile(path, "w") as book:
        names = "".join(f'<sheet name="{name}" sheetId="{n + 1}" r:id="r{n}"/>' for n, name in enumerate(sheets))
        book.writestr("_rels/.rels", relations("officeDocument", ["xl/workbook.xml"]))
        book.writestr(
            "xl/workbook.xml", f'<workbook xmlns="{main}" xmlns:r="{links}"><sheets>{names}</sheets></workbook>'
        )
        book.writestr("xl/_rels/workbook.xml.rels", relations("worksheet", [f"worksheets/{n}.xml" for n in sheets]))
        book.writestr(
            "xl/styles.xml", '<styleSheet><cellXfs><xf numFmtId="0"/><xf numFmtId="22"/></cellXfs></styleSheet>'
        )
        for name, rows in sheets.items():
            lines = [
                "".join(cell(f"{letter}{number}", value) for letter, value in zip("ABCDEFG", row, strict=False))
                for number, row in enumerate(rows, 1)
            ]
            data = "".join(f'<row r="{number}">{line}</row>' for number, line in enumerate(lines, 1))
            book.writestr(f"xl/worksheets/{name}.xml", f"<worksheet><sheetData>{data}</sheetData></worksheet>")


FORMS = {
    "plain": text().encode(),
    "semicolons and decimal commas": text(COMMAS, ";", "\r\n").encode("utf-8-sig"),
    "quoted decimal commas": text(COMMAS).encode(),
    "bars": text(delimiter="|").encode(),
    "old Mac": text(end="\r").encode(),
    "all quoted": text(quoting=csv.QUOTE_ALL).encode("utf-8-sig"),
    "UTF-16 with tabs": text(delimiter="\t").encode("utf-16"),
    "UTF-16, big-endian": ("\ufeff" + text()).encode("utf-16-be"),
    "title": text([["Pump 3", "", "", ""], ["Rate", 100], [], *ROWS]).encode(),
    "Excel's hint": ("sep=;\n" + text(delimiter=";")).encode(),
    "empty rows": text([row for line in ROWS for row in (line, [], [""] * 4, [" "])]).encode(),
    "trailing separators": text(end=",\n").encode(),
    "no last line end": text().strip().encode(),
    "padded": text(delimiter=";").replace(";", " ; ").encode(),
    "pandas": text([[number or "", *row] for number, row in enumerate(ROWS)]).encode(),
    "an id": text([[number or "ID", *row] for number, row in enumerate(ROWS)]).encode(),
    "names": text([[f"run{number}", *row] for number, row in enumerate(ROWS)]).encode(),
    "dates": text([[f"2026-03-01 10:{n % 60:02}" if n else "when", *row] for n, row in enumerate(ROWS)]).encode(),
    "Unix times": text([[1_800_000_000 + n if n else "when", *row] for n, row in enumerate(ROWS)]).encode(),
    "an empty column": text([[row[0], "", *row[1:]] for row in ROWS]).encode(),
}


@pytest.mark.parametrize("form", [*FORMS, "workbook"])
def test_an_ordinary_form_gives_what_was_written(form):
    path = "t.csv" if form in FORMS else "t.xlsx"
    if form in FORMS:
        Path(path).write_bytes(FORMS[form])
    else:
        write_workbook(path, Empty=[], Data=[[], ["", "Pump 3"], *(["", *row] for row in ROWS)])
    dataset = mt.data.table(path)
    assert (dataset.class_names, dataset.sample_shape, len(dataset)) == (NAMES, (3,), 240)
    np.testing.assert_array_equal(read(path), X.astype(np.float32))


def test_it_trains_as_its_arrays():
    Path("t.csv").write_bytes(FORMS["semicolons and decimal commas"])
    file = mt.make_trainable(source("float[N, 3] x", "y = MatMul (x, w)", weights(w=(3, 3))), batch_size=16)
    model, wanted = mt.TrainModel(file, threads=1), mt.TrainModel(file, threads=1)
    model.fit(mt.data.table("t.csv"), seed=0, validation_split=0.25, verbose=0)
    wanted.fit(X, Y, seed=0, validation_split=0.25, verbose=0)
    assert_same_weights(model.get_weights(), wanted.get_weights())
    assert model.class_names == NAMES


def test_each_way_to_write_a_number_gives_its_bits():
    cells = ["-0", "+1", ".5", "007", "1.", "1E-3", "True", "FALSE", " true ", "\N{MINUS SIGN}2", "0.1", "16777217"]
    wanted = np.float32([-0.0, 1, 0.5, 7, 1, 1e-3, 1, 0, 1, -2, 0.1, 16777217])
    for cell, value in zip(cells, wanted, strict=True):
        Path("t.csv").write_text(f"a,b\n2,3\n{cell},4\n")
        assert read("t.csv", 2)[1, 0].tobytes() == value.tobytes(), cell


def test_a_quoted_line_end_may_lie_where_a_block_ends():
    Path("t.csv").write_text(text([[*row[:3], "one\n" * 30 if n else "note"] for n, row in enumerate(ROWS)]))
    np.testing.assert_array_equal(read("t.csv"), X.astype(np.float32))
    assert mt.data.table("t.csv").rows[-1].tolist() == [241, 241]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("a;b\n1,234;5\n12,500;6\n", "row 2, column 1 .*'1,234', in which ',' may be the decimal mark.*decimal=','"),
        ("a;b\n1.234;5\n12.500;6\n", "'1.234', in which '.' may be the decimal mark"),
        ("a\tb\n1,234\t5\n" + "1\t2\n" * 400 + "0.5\t6\n", "row 2, column 1 .*'1,234', in which"),
        ("a;b\n1,5;5\n2.5;6\n", "row 3.*not a number. The decimal mark is taken to be ',', as t.csv, row 2"),
        ("a;b\n1,5;5\n1.234,5;6\n", "without separators of thousands"),
        ("a,b\ng,rpm\n1,2\n3,4\n", "row 2, column 1 .*Remove a row of units"),
        ("a,b\n" + "1,2\n\n" * 300 + "1,nan\n", r"row 602, column 2 \('b'\), has 'nan'"),
        ("a,b\n" + "1,2\n" * 300 + "1\n2,3,4\n", "row 302, has 1 cell"),
        ("a,b\n" + "1,2,3\n" * 5, "row 2, has 3 cell"),
        ("a,b\n" + "".join(f"{n},{n} kg\n" for n in range(30)), "has '0 kg', which is not a number"),
        ("a,b\n1,2\n3,\0\0\n5,6\n", "row 3"),
        ("a,label\n1,2\n3,4\n", "Labels, times and an index are no features: 'label'"),
    ],
    ids=range(12),
)
def test_what_could_be_misread_is_refused_by_its_cause(content, cause):
    Path("t.csv").write_text(content)
    with pytest.raises(mt.InputError, match=cause):
        read("t.csv", 2)


def test_the_decimal_mark_may_show_late_or_be_given():
    Path("t.csv").write_text("a;b\n" + "1,234;5\n" * 300 + "0,125;6\n")
    assert read("t.csv", 2)[0, 0] == np.float32(1.234)
    Path("t.csv").write_text("a;b\n1,234;5\n")
    assert read("t.csv", 2, decimal=",")[0, 0] == np.float32(1.234)


def test_a_model_of_rows_may_take_a_time_as_a_feature():
    Path("t.csv").write_text("time,a\n1,5\n2,4\n3,6\n")
    assert read("t.csv", 2).tolist() == [[1, 5], [2, 4], [3, 6]]
    assert read("t.csv", 1).tolist() == [[5], [4], [6]]


@pytest.mark.parametrize(
    ("labels", "names"),
    [(Y + 9, ["9", "10", "11"]), (X[:, 0], None), (np.arange(240) * 7, None), (Y > 0, ["False", "True"])],
)
def test_labels_are_classes_unless_they_are_quantities(labels, names):
    Path("t.csv").write_text(text([["a", "target"], *zip(X[:, 1].tolist(), labels.tolist(), strict=True)]))
    dataset = mt.data.table("t.csv")
    assert (dataset.class_names, dataset.sample_shape) == (names, (1,))
    if labels.dtype != bool:
        np.testing.assert_array_equal(dataset.label_values, labels[:, None])


def test_a_slip_in_a_label_does_not_become_a_class():
    Path("t.csv").write_text(text([*ROWS, [1, 2, 3, "OK"]]))
    with pytest.raises(mt.InputError, match=r"row 242.*'OK', and 80 rows have 'ok'"):
        _ = mt.data.table("t.csv").class_names


def test_a_workbook_has_dates_and_truth_values():
    seconds = [*range(6), *range(60, 66)]
    write_workbook("t.xlsx", Log=[["when", "on"], *([(46000 + s / 86400,), s % 2 == 1] for s in seconds)])
    assert mt.data.table("t.xlsx", window=4, stride=2).rows.tolist() == [[2, 5], [4, 7], [8, 11], [10, 13]]
    assert read("t.xlsx", 1).ravel().tolist() == [0, 1] * 6


def test_another_sheet_may_validate_and_the_same_may_not():
    write_workbook("t.xlsx", Old=ROWS[:9], New=[ROWS[0], *ROWS[9:15]])
    model = mt.TrainModel(mt.make_trainable(source("float[N, 3] x", "y = MatMul (x, w)", weights(w=(3, 3)))))
    old, new = (mt.data.table("t.xlsx", sheet=name) for name in ("Old", "New"))
    assert "val_loss" in model.fit(old, validation_data=new, verbose=0)
    with pytest.raises(mt.InputError, match="sheet 'Old'"):
        model.fit(old, validation_data=mt.data.table("t.xlsx", sheet="Old"))


def test_a_workbook_with_a_cell_far_from_its_table_is_refused():
    write_workbook("near.xlsx", Data=ROWS[:5])
    with zipfile.ZipFile("near.xlsx") as near, zipfile.ZipFile("far.xlsx", "w") as far:
        corner = b'<row r="1048576"><c r="BZ1048576"><v>1</v></c></row></sheetData>'
        for name in near.namelist():
            far.writestr(name, near.read(name).replace(b"</sheetData>", corner))
    with pytest.raises(mt.InputError, match="far from the table"):
        read("far.xlsx")


def test_a_workbook_that_cannot_be_read_says_why(monkeypatch):
    write_workbook("t.xlsx", Notes=[["Hello"]], Data=[[], [], *ROWS[:5], [1, "", 2, "ok"]])
    Path("broken.xlsx").write_bytes(Path("t.xlsx").read_bytes()[:900])
    for path, options, cause in [
        ("t.xlsx", {}, "several sheets: 'Notes', 'Data'. Say with sheet="),
        ("t.xlsx", {"sheet": "Date"}, "closest names are 'Data'"),
        ("t.xlsx", {"sheet": "Data"}, r"row 8, column 2 \('b'\), is empty"),
        ("broken.xlsx", {}, "cannot be read as a workbook"),
    ]:
        with pytest.raises(mt.InputError, match=cause):
            read(path, **options)
    monkeypatch.setattr(workbooks, "MAX_WORKBOOK_BYTES", 100)
    with pytest.raises(mt.InputError, match="the limit for a workbook"):
        read("t.xlsx")
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    with pytest.raises(mt.UnsupportedError, match=r"mslite-train\[tables\]"):
        read("t.xlsx")


def test_memory_stays_near_the_size_of_the_numbers(monkeypatch):
    monkeypatch.setattr(text_files, "_BLOCK_CHARACTERS", 4000)
    Path("t.csv").write_text("a,b,c,d,e,f,g,h\n" + "0.125,1.5,2.5,3.5,4.5,5.5,6.5,7.5\n" * 20_000)
    model = mt.Model(source("float[N, 64, 8] x", "y = ReduceSum <keepdims = 0> (x, axes)", {"axes": [1, 2]}))
    dataset = mt.data.table("t.csv", window=64, stride=8, delimiter=",")
    model.predict(dataset)  # This imports what is needed.
    tracemalloc.start()
    try:
        model.predict(dataset)
        assert tracemalloc.get_traced_memory()[1] < 2 * 20_000 * 8 * 4
    finally:
        tracemalloc.stop()
