"""A table as Markdown, LaTeX and CSV."""

import csv
import re
import shutil
import subprocess

import pytest
from invented import RISING, record, rows, seeds

from common.files import ROOT
from reports import cells, export, items
from reports.table import Row, Table, number

TEXT = "=1+1;@a|b\n# <img src=x> ![i](//x) *c* `d` $e$ http://f &amp; \udcff\\input{x} 5% ^~_ --no [é] 图 Ж"


def tables(records):
    return items.tables(cells.arrange(records))


def read_csv(table, folder):
    path = export.write(table, folder / "table", [])[1]
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))


def test_csv_has_one_number_a_cell(tmp_path):
    made = tables(seeds() + seeds("dagcn", tests=RISING) + seeds("gat", "photo", [90.0]))
    gcn, theirs, gat, *_ = read_csv(made["dagcn-accuracy"], tmp_path)
    assert [gcn[f"Cora{part}"] for part in ("", " sd", " seeds", " preset")] == ["81", "1", "3", "released"]
    assert [theirs[name] for name in ("Method", "Cora", "Cora sd")] == ["GCN, published", "81.5", "0.82"]
    assert [gat[name] for name in ("Cora", "Photo", "Photo sd")] == ["", "90", ""]
    cora, _ = read_csv(made["dagcn-gains"], tmp_path)
    assert [float(cora[f"GCN{part}"]) for part in ("", " low", " high", " pairs")] == [2, -0.4841, 4.4841, 3]


def test_latex_marks_the_best_and_the_published():
    table = tables(seeds() + seeds("dagcn", tests=RISING[:2]))["dagcn-accuracy"]
    body = export.latex(table, "name", []).split("\\midrule\n")[1].split("\n\\bottomrule")[0]
    assert body.splitlines() == [
        r"GCN & 81.0 $\pm$ 1.0 \\",
        r"\textit{GCN, published} & \textit{81.5 $\pm$ 0.82} \\",
        r"DaGCN & \textbf{82.0 $\pm$ 1.4}\textsuperscript{(2)} \\",
        r"\textit{DaGCN, published} & \textit{84.8 $\pm$ 0.53} \\",
    ]


def test_users_text_stays_text(tmp_path):
    table = tables(seeds(dataset=TEXT, tag=TEXT, changed={"experts": TEXT}))["accuracy"]
    (row,) = rows("# All\n" + export.markdown(table), "All")
    assert (
        r"a\|b \# &lt;img src=x&gt; ![i\](//x) \*c\* \`d\` \$e\$ http\://f &amp;amp;  \\input" in row["Tag"]
    )
    assert row["Tag"] in row["Graph"] and row["Tag"] in row["Changed"]
    (row,) = read_csv(table, tmp_path)
    assert all(row[name].startswith(("'=1+1;'@a|b", "'--experts")) for name in ("Graph", "Tag", "Changed"))
    assert export.tex("\\input{x} 5% --no [é] 图") == (
        r"\textbackslash{}input\{x\} 5\% -{}-{}no {[}\'{e}{]} {[}U+56FE{]}"
    )


def test_a_wide_table_is_set_in_blocks_that_repeat_its_labels():
    header = ["Method", *(f"G{n}" for n in range(20))]
    text = export.latex(Table(header, [Row("Mine", [number(1e8 + n) for n in range(20)])]), "name")
    lines = [line for line in text.splitlines() if line.startswith("Mine")]
    assert len(lines) > 2 and sum(line.count("100,000,0") for line in lines) == 20


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="there is no LaTeX")
def test_latex_compiles_and_fits_an_article(tmp_path):
    records = seeds(dataset=TEXT) + seeds(dataset=TEXT, tag=TEXT) + seeds(tag="*[x]")
    records += [record(tag=f"[{n}]", test=None) for n in range(export.LONG + 1)]
    for name, table in tables(records).items():
        export.write(table, tmp_path / name)
    (tmp_path / "mark.txt").write_text(r"\typeout{committed}")
    files = [*tmp_path.glob("*.tex"), tmp_path / "mark.txt", *ROOT.glob("results/tables/*.tex")]
    assert {"edits", "runs-design", "dagcn-attack"} < {path.stem for path in files}
    # In place of shrinking a table, say how wide it is.
    preamble = r"""\documentclass{article}\usepackage{booktabs,longtable}
        \newcommand\resizebox[3]{\sbox0{#3}\typeout{width \the\wd0}}"""
    body = "".join(path.read_text(encoding="utf-8") + r"\clearpage" for path in files)
    (tmp_path / "paper.tex").write_text(rf"{preamble}\begin{{document}}{body}\end{{document}}")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "-no-shell-escape", "paper.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, stdin=subprocess.DEVNULL, text=True)
    assert done.returncode == 0 and "Overfull" not in done.stdout, done.stdout[-2000:]
    widths = re.findall(r"width (.*)pt", done.stdout.partition("committed")[2])
    assert max(map(float, widths)) < 345 / 0.8  # an article's line
