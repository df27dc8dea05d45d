"""What the figures show, that they fit a page, and that they regenerate byte for byte without PyTorch."""

import math
import re

import numpy as np
import pytest
from invented import RISING, attacked, plus, record, seeds, stand_in, store
from matplotlib.text import Text

import plots
from reports import cells, plot_style


def drawn(name, records):
    return plots.FIGURES[name](cells.arrange(records))


def lines(ax):
    return {line.get_label(): line.get_xydata().tolist() for line in ax.lines}


def labels(ax):
    return [text.get_text() for text in ax.get_yticklabels()]


def test_a_figure_needs_records():
    results = cells.arrange(seeds("dagcn") + seeds(tests=[None]))
    assert [name for name, make in plots.FIGURES.items() if make(results)] == [
        "mowst-simplex",
        "dagcn-accuracy",
    ]


def test_the_figures_of_the_committed_results_fit_a_page_and_show_no_flag(committed):
    with plot_style.styled():
        figures = [figure for make in plots.FIGURES.values() if (figure := make(committed))]
    assert len(figures) >= 10
    for figure in figures[: list(plots.FIGURES).index("attack-worst")]:  # the papers' keep to their methods
        assert not [
            text for text in figure.findobj(Text) if re.search("Auto|Tutor|held-out", text.get_text())
        ]
    for figure in figures:
        assert figure.get_figwidth() in (plot_style.COLUMN, plot_style.TEXT) and figure.get_figheight() < 8
        texts = [text for text in figure.findobj(Text) if text.get_text()]
        assert all(text.get_fontsize() >= 7 and "--" not in text.get_text() for text in texts)


def test_accuracy_beside_published():
    (ax,) = drawn(
        "dagcn-accuracy", seeds() + seeds("gat", tests=[50.0]) + seeds(tests=[9.0], tag="quick")
    ).axes
    assert labels(ax) == ["GCN", "GAT"] and ax.lines[0].get_xydata().tolist() == [[81, 0], [50, 1]]
    assert lines(ax)["published mean"] == [[81.5, 0], [83, 1]]


def test_a_users_graph_is_drawn_with_our_options_named():
    records = (
        seeds() + stand_in("gcn") + seeds("dagcn", "mine") + seeds("dagcn", "mine", settings={"floor": 1})
    )
    (ax,) = drawn("accuracy", records).axes
    assert ax.get_title().startswith("mine") and labels(ax) == ["DaGCN", "DaGCN + floor"]


def test_an_edit_against_its_baseline():
    records = seeds() + seeds(tests=RISING, tag="wide", changed={"hidden": 64}) + seeds(tests=[70.0], tag="z")
    validation, test = drawn("edits", records).axes
    assert labels(validation) == ["wide: GCN, Cora", "z: GCN, Cora"]
    assert [line.get_xydata().tolist() for line in test.lines[1:]] == [[[2, 0]], [[-10, 1]]]
    (bar,) = test.collections  # z has one pair
    assert bar.get_segments()[0][:, 0] == pytest.approx([-0.484, 4.484], abs=1e-3)


def test_loss_is_averaged_as_far_as_the_shortest_seed():
    short = {"curve": {"epoch": [1, 10], "train_loss": [4, 3], "val_loss": [4, 3]}}
    drawn_lines = lines(
        drawn("dagcn-loss", [record(), record(seed=1, details=short), record("dagcn")]).axes[0]
    )
    assert drawn_lines["GCN, training"] == [[1, 3], [10, 2]] and drawn_lines["DaGCN, validation"][-1] == [
        100,
        0.7,
    ]


def test_assembling_weights_are_shown_as_shares():
    (ax,) = drawn("dagcn-assembling", seeds("dagcn", groups=True)).axes
    assert [bar.get_height() for bar in ax.patches] == pytest.approx([0.3, 0.4, 0.3, 0.4])


def test_sensitivity_sweeps_one_setting_about_the_preset():
    records = seeds("dagcn") + seeds("dagcn", tests=[60.0], changed={"tau": 0.9})
    (ax,) = drawn("dagcn-sensitivity", records + seeds("dagcn", changed={"tau": 0.1, "beta": 4.0})).axes
    assert ax.get_xlabel() == "τ" and [text.get_text() for text in ax.get_xticklabels()] == ["0.5", "0.9"]
    assert list(ax.lines[0].get_ydata()) == [80, 60]


def test_a_published_point_under_attack_is_drawn_only_for_the_same_graph():
    records = attacked("dagcn", "prognn:0.2", dataset="citeseer-lcc") + attacked(
        "mlp", "", plus(-9), "citeseer-lcc"
    )
    drawn_lines = lines(drawn("dagcn-attack", records).axes[0])
    assert drawn_lines["GCN, published"][4] == [20, 62.03] and math.isnan(
        drawn_lines["DaGCN, published"][4][1]
    )
    assert [y for _, y in drawn_lines["MLP"]] == [72, 72]


def curves(method, **columns):
    """Two seeds, the second 2 points higher."""
    records = []
    for seed in (0, 1):
        curve = {name: [value + 2 * seed for value in values] for name, values in columns.items()}
        records.append(
            record(method, "actor", seed, tag="figure", details={"curve": curve | {"epoch": [1, 2]}})
        )
    return records


def test_the_test_curve_is_drawn_only_if_every_run_has_it():
    weak = curves("mowst-star-gcn", val_score=[10, 20], test_score=[30, 40])
    for more, part, means in (({}, "Validation", [11, 21]), ({"test_score": [0, 0]}, "Test", [31, 41])):
        figure = drawn("mowst-figure1", weak + curves("mowst-star-gcn+gcn", val_score=[5, 6], **more))
        (ax,) = figure.axes
        assert figure.get_supylabel().startswith(part) and ax.lines[0].get_ydata().tolist() == means
        assert ax.collections[0].get_paths()[0].vertices[:, 1].max() == pytest.approx(means[1] + 2**0.5)
    assert drawn("mowst-figure1", weak) is None


def test_the_earliest_ridge_is_on_top():
    curve = {"epoch": list(range(1, 32)), "confidence": [[30 - n, 10, n] for n in range(31)]}
    (ax,) = drawn("mowst-figure2", stand_in("mowst-star-gcn", details={"curve": curve})).axes
    top, *_, bottom = (ridge.get_data() for ridge in ax.patches)
    epochs = dict(zip(ax.get_yticks(), labels(ax), strict=True))
    assert (epochs[top.baseline.item()], epochs[bottom.baseline.item()]) == ("1", "31")
    assert top.baseline > bottom.baseline and (top.values.argmax(), bottom.values.argmax()) == (0, 2)
    assert "75 %" in ax.texts[0].get_text()


@pytest.mark.parametrize(("after", "still"), [([[2, 2], [3, 3]], False), ([[0, 0], [1, 1]], True)])
def test_moves_are_drawn_by_group_and_time(after, still):
    moves = {"before": [[0, 0], [1, 1]], "after": after, "confident": [False, True]}
    (ax,) = drawn("mowst-figure3", stand_in("mowst-gcn", details={"moves": moves})).axes
    assert (lines(ax)["others, start"], lines(ax)["most confident, end"]) == ([[0, 0]], after[1:])
    assert ("No node moved" in ax.get_title()) == still


def routed(method, curves, **more):
    def details(routed, acc):
        figures = {"routed": routed, "acc": acc, "edges": [400 * share**0.5 for share in routed]}
        return {"test": {"routing": figures | {"full": {"edges": 800}}}}

    return [record(method, seed=seed, details=details(*curve), **more) for seed, curve in enumerate(curves)]


def test_routing_averages_seeds_at_equal_shares_routed():
    two = [([0, 1], [60, 80]), ([0, 0.5, 1], [70, 90, 80])]
    records = (
        routed("mowst-star-gcn", two) + routed("mowst-star-sage", two) + routed("mowst-gcn", two, tag="x")
    )
    records += routed("mowst-gcn", [([0.5, 1], [70, 80])])
    in_turn, star = map(np.array, lines(drawn("mowst-routing", records).axes[0]).values())
    assert star[::5].tolist() == [[0, 65], [50, 80], [100, 80]] and np.isnan(in_turn[:5, 1]).all()
    assert lines(drawn("mowst-routing-work", records).axes[0])["Mowst* (GCN)"][::10] == [[0, 65], [50, 80]]


@pytest.mark.filterwarnings("error")
def test_any_text_can_be_drawn_and_stays_inside_the_figure(tmp_path):
    text = "$\\oops{$ 图\n\udcff" * 30
    records = [
        run for graph in (text, f"{text}2") for tag in ("", text) for run in seeds("gcn", graph, tag=tag)
    ]
    with plot_style.styled():
        for name in ("accuracy", "edits"):
            plot_style.save(figure := drawn(name, records), tmp_path / name)
            assert all(ax.title.get_window_extent().x1 <= figure.bbox.x1 for ax in figure.axes)


def test_scripts_need_no_torch_and_repeat_byte_for_byte(script, tmp_path, monkeypatch):
    records = seeds(tag="quick", code="older") + seeds(tag="quick") + seeds("dagcn", tag="quick")
    folder = store(tmp_path / "out", records)
    (folder / "records" / "cut.json").write_text('{"format": 1, "met')
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    done = script("report.py", "out")
    assert done.stdout == "out/report.md\n" and "cut.json is damaged" in done.stderr
    first = {f"figures/{path.name}": path.read_bytes() for path in (folder / "figures").iterdir()}
    linked = re.findall(r"\((figures/.*?)\)", (folder / "report.md").read_text(encoding="utf-8"))
    assert set(linked) == first.keys() and len(first) == 4

    (tmp_path / "matplotlibrc").write_text("font.size: 30\naxes.facecolor: red")
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "86400")
    for name in ("figures/quick.png", "figures/quick.pdf"):
        (folder / name).unlink()
    assert script("plots.py", "out", "--only", "quick").stdout == "out/figures/quick.png\n"
    assert first == {name: (folder / name).read_bytes() for name in first}
