"""nodes.csv and edges.csv: what the columns become, the ways that people save them, and what is refused."""

import csv
import gzip
import io
import re
import unicodedata

import numpy as np
import pandas as pd
import pytest
from own_files import EDGES, NODES, assert_same, dense, refusal, table, write

import data


def standard(values):
    values = np.array(values, dtype=float)
    return np.nan_to_num((values - np.nanmean(values)) / np.nanstd(values))


def test_the_graph_is_what_the_files_say(tmp_path):
    graph = data.load(write(tmp_path / "my graph"), scaling="standard")
    assert (graph.name, graph.split, graph.label_names) == ("my graph", "public", ("cat", "dog"))
    assert graph.ids.tolist() == ["007", "NA", "7", "Zoë", "e", "f", "g"]
    assert graph.y.tolist() == [0, 1, 0, 1, 0, 1, -1]
    assert [graph.train.tolist(), graph.val.tolist(), graph.test.tolist()] == [[0, 1], [2, 3], [4, 5]]
    pairs = {(0, 1), (2, 3), (0, 4), (2, 6)}
    assert set(zip(*graph.adj.nonzero(), strict=True)) == pairs | {pair[::-1] for pair in pairs}
    expected = [
        [0, 0, 1, 0, 0, 0, 0],  # New York
        [0, 1, 0, 1, 0, 0, 1],  # Paris
        [1, 0, 0, 0, 0, 1, 0],  # Zürich
        standard([1200, 800, 25000, np.nan, 3100, 40, 950]),
        standard([2, 12, 0, 61, 60, 2, 5]),
        [1, 0, 1, 0, 1, 1, 0],
        standard([1.5, -0.25, 1234.5, 0.125, 2, -7.75, 3.5]),
    ]
    np.testing.assert_allclose(dense(graph.x), np.array(expected).T, atol=1e-6)
    assert graph.x.dtype == np.float32 and graph.y.dtype == graph.train.dtype == np.int64


def test_a_directed_target_hears_from_its_source(tmp_path):
    graph = data.load(write(tmp_path), directed=True)
    assert set(zip(*graph.adj.nonzero(), strict=True)) == {(1, 0), (0, 1), (3, 2), (0, 4), (2, 6)}


def resaved(text, change=lambda row: row, **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows(map(change, csv.reader(io.StringIO(text))))
    return out.getvalue()


def header(change):
    return lambda text: change(text.split("\n", 1)[0]) + "\n" + text.split("\n", 1)[1]


def german(text):
    return text.replace(",", ";").replace(".", ",")


SAVED = {
    "semicolons": lambda text: text.replace(",", ";"),
    "decimal commas": german,
    "thousands points": lambda text: german(text).replace("1234", "1.234").replace("25000", "25.000"),
    "thousands spaces": lambda text: german(text).replace("1234", "1\xa0234"),
    "thousands commas": lambda text: text.replace("1234.5", '"1,234.5"').replace("25000", '"25,000"'),
    "exponents and minus signs": lambda text: text.replace("1200", "1.2E+3").replace("-7", "−7"),
    "tabs": lambda text: text.replace(",", "\t"),
    "bars": lambda text: text.replace(",", "|"),
    "spaces": lambda text: resaved(text, delimiter=" ", quoting=csv.QUOTE_ALL),
    "all quoted": lambda text: resaved(text, quoting=csv.QUOTE_ALL),
    "space before a quote": lambda text: resaved(text, quoting=csv.QUOTE_ALL).replace(",", ", "),
    "padded cells": lambda text: text.replace(",", " ,\xa0"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "no last line end": str.rstrip,
    "blank rows": lambda text: text.replace("\n", "\n\n  \n,\n") + ",,,,,,,,,,\n\x1a",
    "title": lambda text: "Customers, by id\nExported;today\n\n" + text,
    "sep line": lambda text: "sep=;\n" + german(text),
    "header case and spaces": header(lambda line: line.upper().replace(",", " , ")),
    "commented header": header(lambda line: "# " + line),
    "line break in a name": header(lambda line: line.replace("score", '"score\n(points)"')),
    "trailing separator": lambda text: text.replace("\n", ",\n"),
    "trailing separator on rows": lambda text: text.replace("\n", ",\n").replace(",\n", "\n", 1),
    "some trailing separators": lambda text: text.replace("e\n", "e,,\n"),
    "column order": lambda text: resaved(text, lambda row: row[::-1]),
    "pandas index": lambda text: pd.read_csv(io.StringIO(text), dtype=str, keep_default_na=False).to_csv(),
    "other words": lambda text: text.replace(",val,", ",Validation,").replace("true", "YES"),
    "marks for gaps": lambda text: text.replace("val,,", "val,NA,").replace("g,,,", "g,,NA,"),
    "decomposed accents": lambda text: unicodedata.normalize("NFD", text),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    **{
        codec: lambda text, codec=codec: text.encode(codec)
        for codec in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
    },
}


@pytest.mark.parametrize("way", SAVED)
def test_files_as_people_save_them(tmp_path, way):
    clean = data.load(write(tmp_path / "clean"))
    assert_same(data.load(write(tmp_path / "nodes", nodes=SAVED[way](NODES))), clean)
    assert_same(data.load(write(tmp_path / "edges", edges=SAVED[way](EDGES))), clean)


def test_file_names_vary(tmp_path):
    clean = data.load(write(tmp_path))
    (tmp_path / "nodes.csv").rename(tmp_path / "Nodes.CSV.txt")
    (tmp_path / "edges.tsv.gz").write_bytes(gzip.compress(EDGES.replace(",", "\t").encode()))
    assert "both edges.csv and edges.tsv.gz" in refusal(tmp_path)
    (tmp_path / "edges.csv").unlink()
    assert_same(data.load(tmp_path), clean)
    assert "Give the folder" in refusal(tmp_path / "Nodes.CSV.txt")
    (tmp_path / "Nodes.CSV.txt").rename(tmp_path / "nodes.xlsx")
    assert re.search("no nodes.csv.*nodes.xlsx", refusal(tmp_path))


@pytest.mark.parametrize(
    "codec, word",
    [
        ("cp1251", "Москва"),
        ("shift_jis", "東京都"),
        ("gbk", "北京"),
        ("cp1250", "Wrocław"),
        ("mac_roman", "Zürich"),
        ("cp850", "Orléans"),
    ],
)
def test_other_encodings_can_be_named(tmp_path, codec, word):
    nodes, edges = NODES.replace("Zürich", word).replace("ë", ""), EDGES.replace("ë", "")
    folder = write(tmp_path / "legacy", nodes.encode(codec), edges)
    graph = data.load(folder, text_encoding=codec)
    assert graph.encoding == data.load(write(tmp_path / "utf8", nodes, edges)).encoding


def test_the_encoding_is_windows_1252_or_stated(tmp_path, capsys):
    data.load(write(tmp_path, NODES.encode("cp1252")))
    assert "nodes.csv: read as windows-1252 (see --text-encoding)" in capsys.readouterr().err
    nodes = NODES.replace("Zürich", "ＡＢ、").replace("ë", "").encode("shift_jis")
    assert "not text in utf-8 or windows-1252" in refusal(write(tmp_path, nodes))
    wide = [text.replace("Zoë", "Зоя").encode("utf-16-le") for text in (NODES, EDGES)]
    assert data.load(write(tmp_path, *wide), text_encoding="UTF-16LE").ids[3] == "Зоя"


WRONG = [  # the file, a text in it and its replacement, and the message
    ("edges", "g,7", "g,nobody", r"edges.csv, line 8, column 'target': 'nobody' is not an id in nodes.csv"),
    ("edges", "e,007", "e,07", r"line 7, .*'07' is not an id in nodes.csv, though '007' is"),
    ("edges", "e,e", "e,", r"line 6, column 'target': '' is an empty id"),
    ("edges", EDGES, "a,b,c\n7,e,f", r"edges.csv, line 1: no column is called 'source'.*--source-column"),
    ("edges", "source,target\n", "e,f\nsource,target\n", r"line 2: the header stands below line 1"),
    ("edges", EDGES, "", r"edges.csv is empty"),
    ("nodes", NODES, "\n", r"nodes.csv is empty"),
    ("nodes", NODES, "PK\x03\x04", r"nodes.csv is an Excel workbook"),
    ("nodes", "\nf,", "\nNA,", r"nodes.csv, line 7, column 'id': 'NA' is a duplicate id, first on line 3"),
    ("nodes", "\nf,", "\n,", r"line 7, column 'id': '' is an empty id"),
    ("nodes", "-7.75", "-inf", r"line 7, column 'score': '-inf' is infinite"),
    ("nodes", "-7.75", "1e39", r"line 7, column 'score': '1e39' is infinite, or too large"),
    ("nodes", "3100", "lots", r"line 6, column 'income': 'lots' is not a plain number.*--missing lots"),
    ("nodes", "0.125", '"0,125"', r"line 5, column 'score': '0,125' is not a plain number"),
    ("nodes", "2024-02-29", "2023-02-29", r"line 6, column 'joined': '2023-02-29' is not a date"),
    ("nodes", "2024-02-29", "01/02/2024", r"line 6, column 'joined': '01/02/2024' could .*--date-order"),
    ("nodes", "dog", "cat", r"line 2, column 'label': 'cat' is the only class"),
    ("nodes", "f,dog", "f,Dog", r"line 7, column 'label': 'Dog' is nearly 'dog' of line 3"),
    ("nodes", "g,,", "g,NA,", r"line 8, column 'label': 'NA' could be a class.*--unlabelled NA"),
    ("nodes", "train", "val", r"nodes.csv, column 'split' has an empty training set"),
    ("nodes", "dog,train", "dog,val", r"nodes.csv, column 'split' has one class only in its training set"),
    ("nodes", "dog,val", "dog,vale", r"line 5, column 'split': 'vale' is not train, val or test"),
    ("nodes", "label", "pet", r"line 1: no column is called 'label'.*'pet'.*--label-column"),
    ("nodes", "score", "Income", r"line 1: two columns are called 'income'"),
    ("nodes", "score", "", r"line 2, column '': '1.5' is in a column with no name"),
    ("nodes", "New York", "New York, NY", r"line 4: .* has 9 cells, but the table has 8"),
    ("nodes", ",2024-01-05,false\n", "", r"line 8: .* has 6 cells"),
    ("nodes", "29,true", '29,"true', r"line 6: a cell begins with a quote"),
    ("nodes", "05,false\n", "05,false\nTotal,,,31090,1233.625,,,\n", r"line 9, .*row of totals"),
]


@pytest.mark.parametrize("file, old, new, message", WRONG, ids=range(len(WRONG)))
def test_a_refusal_names_file_line_and_cause(tmp_path, file, old, new, message):
    text = {"nodes": NODES, "edges": EDGES}[file]
    assert re.search(message, refusal(write(tmp_path, **{file: text.replace(old, new)})))


def test_lines_count_titles_blanks_and_breaks_in_cells(tmp_path):
    nodes = "Title\n\n" + NODES.replace("New York", '"New\n\nYork"').replace("\ne,", "\n\n\ne,")
    assert "line 13, column 'score'" in refusal(write(tmp_path, nodes.replace("-7.75", "inf")))


def features(folder, options=None, **columns):
    graph = data.load(write(folder, table(**columns)), for_prediction=True, **options or {})
    return dense(graph.x).T.tolist()


def test_an_ambiguous_number_needs_the_flag(tmp_path):
    nodes = table(n=["1.234", 5, 6, 7, 8, 9, 10]).replace(",", ";")
    assert "line 2, column 'n': '1.234' could be 1.234 or 1234" in refusal(write(tmp_path, nodes))
    for decimal, value in {"point": 1.234, "comma": 1234}.items():
        assert data.load(tmp_path, decimal=decimal, scaling="none").x[0, 0] == np.float32(value)


@pytest.mark.parametrize("cell", ["{}%", "${}", "({})", "{} kg"])
def test_dressed_numbers_do_not_become_categories(tmp_path, cell):
    nodes = table(n=[cell.format(n) for n in range(7)])
    assert "line 2, column 'n'" in refusal(write(tmp_path, nodes))
    assert data.load(tmp_path, categorical="N").features == 7


def test_kinds_of_column(tmp_path):
    assert features(tmp_path, zip=["01", "1", *["01"] * 5]) == [[1, 0, 1, 1, 1, 1, 1], [0, 1, 0, 0, 0, 0, 0]]
    assert features(tmp_path, land=["NA", *["DE"] * 6])[1] == [1, 0, 0, 0, 0, 0, 0]
    assert features(tmp_path, ticked=[1, 1, "", "", "", "", ""], same=[5] * 7) == [[1, 1, 0, 0, 0, 0, 0]]
    raw = {"scaling": "none", "missing": ["-99", "lots"]}
    assert features(tmp_path, raw, n=[1, 3, "-99.0", "lots", "", "NaN", 5]) == [[1, 3, 3, 3, 3, 3, 5]]
    assert features(tmp_path, raw, f10=range(7), f2=range(7, 14)) == [[*range(7, 14)], [*range(7)]]
    assert sorted(features(tmp_path)) == sorted(np.eye(7).tolist())  # no features: the ids
    assert features(tmp_path, {"categorical": "a"}, a=[""] * 7) == features(tmp_path)


def test_kinds_of_label(tmp_path):
    def labels(cells, **options):
        graph = data.load(write(tmp_path, table(label=cells)), for_prediction=True, **options)
        return graph.label_names, graph.y.tolist()

    assert labels(["10.0", 2, 10, "2.0", "NA", "nan", ""]) == (("2", "10"), [1, 0, 1, 0, -1, -1, -1])
    assert labels([-1, 1, 1, 1, 1, 1, 1])[0] == ("-1", "1")
    cells = ["NA", "EU", "None", "NA", "EU", "None", ""]
    assert labels(cells, categorical=["label"]) == (("EU", "NA", "None"), [1, 0, 2, 1, 0, 2, -1])
    assert labels(cells, unlabelled=["NA"]) == (("EU", "None"), [-1, 0, 1, -1, 0, 1, -1])
    assert "--unlabelled -1" in refusal(write(tmp_path, table(label=[0, 1, 0, 1, 0, 1, -1])))
    assert labels([0, 1, 0, 1, 0, 1, "-1.0"], unlabelled=["-1"])[1] == [0, 1, 0, 1, 0, 1, -1]


def test_names_leaks_words_and_measurements(tmp_path, capsys):
    rows = [f"{n},{'ab'[n % 2]},Person {n},{n % 2},{3 * (n == 5)},{n / 7}\n" for n in range(120)]
    graph = data.load(write(tmp_path, "id,label,name,code,word,size\n" + "".join(rows), "a,b"), keep="code")
    summary = capsys.readouterr().err
    assert re.search("left out, as names.*'name'", summary)
    assert "labels can be read off column 'code'" in refusal(tmp_path)
    assert graph.features == 3 and dense(graph.x)[:, 2].tolist() == [n == 5 for n in range(120)]
    assert data.load(tmp_path, categorical=["name"], keep="code").features == 123
    assert "look like measurements" in refusal(tmp_path, label_column="size")


def test_flags_name_other_columns(tmp_path):
    clean = data.load(write(tmp_path / "clean"), drop=["city", "Score"])
    nodes = NODES.replace("id,label,split", "user,pet,fold")
    folder = write(tmp_path / "other", nodes, EDGES.replace("source,target", "from,to"))
    names = {"id": "user", "label": "pet", "split": "fold", "source": "from", "target": "to"}
    options = {f"{role}_column": name for role, name in names.items()}
    assert_same(data.load(folder, drop=["city", "score"], **options), clean)
    assert clean.features == 3
    assert "no column is called 'citty'" in refusal(folder, drop=["citty"], **options)
    assert "no option dorp" in refusal(folder, dorp=["city"])
    assert "cannot separate cells" in refusal(folder, delimiter="comma")
    assert "not an encoding" in refusal(folder, text_encoding="rot13")


def test_the_unnamed_index_of_pandas_can_hold_the_ids(tmp_path):
    assert_same(data.load(write(tmp_path / "a", NODES.removeprefix("id"))), data.load(write(tmp_path / "b")))
