"""Records grouped into cells: the seeds that may be averaged. docs/reports.md gives the rules.

Nothing here, or in the scripts that build on it, imports PyTorch or reads a graph.
"""

import json
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

from common import fingerprint, methods, published, runs
from common.errors import UserError, printable
from common.files import ROOT, digest
from common.methods import mixture
from common.runs import Record, grouped
from common.settings import flag
from data.catalogue import GRAPHS
from experiments.stages import GRID_FOLDER, SEARCH_FOLDER

METHODS = {"mlp": "MLP", "sgc": "SGC", "gcn": "GCN", "sage": "GraphSAGE", "gin": "GIN", "gat": "GAT",
           "appnp": "APPNP", "gcn-lpa": "GCN-LPA", "dagnn": "DAGNN", "wgcn": "ωGCN", "aero": "AERO-GNN",
           "gpr": "GPR-GNN", "adagcn": "AdaGCN", "moe-gcn": "GraphMoE-GCN", "moe-sage": "GraphMoE-SAGE",
           "jaccard": "GCN-Jaccard", "grand": "GRAND", "gcnii": "GCNII", "gcn-erl": "GCN + entropy loss",
           "dagcn": "DaGCN", "tutor": "Tutor", "deep": "Deep GNN", "auto": "Auto"}  # fmt: skip
VARIANTS = {"": "Mowst", "star-": "Mowst*", "joint-": "Mowst joint", "held-out-": "Mowst, held-out gate"}
DATASETS = {"cora": "Cora", "citeseer": "Citeseer", "pubmed": "Pubmed", "computers": "Computers",
            "photo": "Photo", "physics": "Physics", "cs": "CS", "amherst41": "Amherst41",
            "cornell5": "Cornell5", "johnshopkins55": "JohnsHopkins55", "twitch-de": "Twitch-DE",
            "actor": "Actor", "squirrel-filtered": "Squirrel-filtered",
            "chameleon-filtered": "Chameleon-filtered", "minesweeper": "Minesweeper", "tolokers": "Tolokers",
            "flickr": "Flickr", "ogbn-products": "ogbn-products",
            "ogbn-arxiv": "ogbn-arxiv", "penn94": "Penn94", "pokec": "pokec", "twitch-gamer": "twitch-gamer",
            "cora-lcc": "Cora-LCC", "citeseer-lcc": "Citeseer-LCC",
            "pubmed-prognn": "Pubmed-ProGNN"}  # fmt: skip
PRESETS = ("released", "tuned", "general", "paper")  # in the order that a table prefers them
ABLATIONS = {"no-vng": {"vng": False}, "no-rng": {"rng": False}, "no-erl": {"erl": False}}
QUICK = "quick"  # the tag of `run_all.sh quick`
FIGURE = "figure"  # the tag of runs that are made for their curves
DEFAULTS = "defaults"  # the tag of runs that treat a named graph as a new one
UNTUNED, SEARCHED = "untuned", "searched"  # the tags of Auto's rivals
STAGE_TAGS = (QUICK, FIGURE, DEFAULTS, UNTUNED, SEARCHED)
BEFORE_REFIT = {
    "test_acc": "details.test.parts.training labels only",
    "test_score": "details.test.scores.training labels only",
}
LONGEST = 60  # letters of --expert-settings in a cell's name
BOTH_DEVICES = "These runs are from both a CPU and a GPU, on which one seed draws different random numbers."


def rank(name: str, known: Iterable[str]) -> tuple[int, str]:
    """Sorts known names in their own order, and the rest after them."""
    return [*known, name].index(name), name


def graph_name(dataset: str) -> str:
    return DATASETS.get(dataset, dataset)


def method_name(method: str) -> str:
    """The controls have no gate, so their names do not say Mowst."""
    variant, listed = mixture(method)
    if variant is None:
        return METHODS.get(method, printable(method))
    experts = [METHODS.get(expert, printable(expert)) for expert in listed]
    if variant == "alone-":
        return f"{experts[-1]}, trained as long"
    if variant == "average-":
        return f"Mean of {', '.join(experts[:-1]) or 'MLP'} and {experts[-1]}"
    return f"{VARIANTS[variant]} ({'+'.join(experts)})"


@dataclass(frozen=True, order=True)
class Condition:
    """A graph with a kind of split and a perturbation. Only runs in one place can be compared."""

    order: tuple[int, str]
    dataset: str
    unusual: bool  # not a named graph under its usual split, which is what published figures are for
    own: bool
    graph: str
    split: str
    perturb: str
    directed: bool
    synthetic: bool

    @classmethod
    def of(cls, r: Record) -> "Condition":
        own, directed, synthetic = (bool(r.get(key)) for key in ("own", "directed", "synthetic"))
        facts = None if own else GRAPHS.get(r["dataset"])
        order, unusual = rank(r["dataset"], DATASETS), facts is None or r["split"] != facts.split
        return cls(
            order, r["dataset"], unusual, own, r["graph"], r["split"], r["perturb"], directed, synthetic
        )

    @property
    def name(self) -> str:
        remarks = {
            f"own files {self.graph[:6]}": self.own,  # the hash tells two versions of a folder apart
            "synthetic data": self.synthetic,
            f"{self.split} split": self.unusual,
            "directed": self.directed,
            f"under {self.perturb}": bool(self.perturb),
        }
        title = self.dataset if self.own else graph_name(self.dataset)
        said = ", ".join(remark for remark, holds in remarks.items() if holds)
        return printable(f"{title} ({said})" if said else title)


@dataclass(frozen=True, eq=False)
class Cell:
    """One record a seed, all of the same code and settings."""

    records: tuple[Record, ...]

    def __getitem__(self, key: str) -> Any:
        """What the records share: cell["method"], cell["preset"]."""
        return self.records[0][key]

    def __len__(self) -> int:
        return len(self.records)

    @cached_property
    def place(self) -> Condition:
        return Condition.of(self.records[0])

    @property
    def name(self) -> str:
        """With any option of ours: DaGCN + floor."""
        return " + ".join([method_name(self["method"]), *self.additions])

    @property
    def additions(self) -> list[str]:
        return methods.additions(self["method"], self["settings"])

    @property
    def own_search(self) -> str:
        return own_search(self.records[0])

    @property
    def unweighted(self) -> bool:
        """Does it minimise DaGCN's entropy-reduction loss without the fit weight, as the authors do?"""
        s = self["settings"]
        return bool(s.get("erl") and (s.get("beta") or s.get("agreement")) and not s.get("fit_weight"))

    @property
    def preset(self) -> str:
        """With whatever sets it apart from today's preset of that name, and is in no flag."""
        if self.own_search:
            return f"{self['preset']} by {self.own_search}"
        if self.unweighted and "fit_weight" not in self["changed"]:
            return f"{self['preset']} without the fit weight"
        return self["preset"]

    @property
    def devices(self) -> str:
        """What made its seeds: GPU, or 3 CPU + 7 GPU."""
        counts = Counter(map(device_of, self.records))
        if len(counts) == 1:
            return next(iter(counts))
        return " + ".join(f"{count} {device}" for device, count in sorted(counts.items()))

    @property
    def made(self) -> str:
        """When its last run ended."""
        return max(self.values("made"))

    @property
    def recipe(self) -> str:
        return f"{self.name}, {self.preset} {self.flags}".strip()

    @property
    def description(self) -> str:
        """All that tells it from the other cells of its graph."""
        return f"{self.recipe}, tag {printable(self['tag'])}" if self["tag"] else self.recipe

    @property
    def flags(self) -> str:
        """What was changed from the preset, as it would be typed."""
        words = (
            flag(name if value else f"no-{name}")
            if isinstance(value, bool)
            else f"{flag(name)} {cut(name, value)}"
            for name, value in sorted(self["changed"].items())
        )
        return printable(" ".join(words))

    @property
    def plain(self) -> bool:
        """A preset as it stands."""
        return not (self["tag"] or self["changed"])

    @property
    def published(self) -> str | None:
        """The paper's figure for this method or ablation, whatever else was changed but an option of ours."""
        if self.place.unusual or self.additions:
            return None
        for row, changed in ABLATIONS.items():
            if self["method"] == "dagcn" and changed.items() <= self["changed"].items():
                return published.cell("dagcn-ablation", row, self["dataset"] + self["perturb"])
        return published.accuracy(self["method"], self["dataset"], self["perturb"])

    def values(self, path: str = "test_acc") -> list[Any]:
        """From each record that has it. A path such as details.test.nodes goes into dictionaries."""
        return [value for record in self.records if (value := comparable(record, path)) is not None]

    def mean(self, path: str = "test_acc") -> float:
        return fmean(self.values(path))


def cut(name: str, value: Any) -> str:
    """A long --expert-settings would fill a table. The hash tells two apart that start alike."""
    text = str(value)
    is_long = name == "expert_settings" and len(text) > LONGEST
    return f"{text[: LONGEST - 10]}... {digest(text)[:6]}" if is_long else text


def own_search(record: Record) -> str:
    """Whose search chose its settings, unless they are committed, or a stage's from the paper's own grid."""
    folder = (record.get("tuned_file") or "results/tuned/").rpartition("tuned/")[0].removesuffix("/")
    if folder in ("results", GRID_FOLDER):
        return ""
    return f"the search in {printable(folder)}" if folder else "your search"


def device_of(record: Record) -> str:
    return "GPU" if record.get("device") == "cuda" else "CPU"


def devices_of(*found: Cell) -> frozenset[str]:
    return frozenset(device_of(record) for cell in found for record in cell.records)


def get_path(value: Any, path: str) -> Any:
    for key in path.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value


def comparable(record: Record, path: str) -> Any:
    """A figure of the record. A refitted run gives its test score from before it read validation labels."""
    if record["settings"].get("refit") and path in BEFORE_REFIT:
        path = BEFORE_REFIT[path]
    return get_path(record, path)


def by_place(found: Iterable[Cell]) -> dict[Condition, list[Cell]]:
    return grouped(found, lambda cell: cell.place)


def measure(*found: Cell) -> tuple[str, str]:
    """What to compare these by: "score" and its name if all share another metric, and else "acc"."""
    metrics = {cell["settings"].get("metric", "accuracy") for cell in found}
    return ("score", metrics.pop()) if len(metrics) == 1 and metrics != {"accuracy"} else ("acc", "accuracy")


def select(found: Iterable[Cell], **wanted: Any) -> list[Cell]:
    """select(found, method="gcn", changed={})"""
    return [cell for cell in found if all(cell[key] == value for key, value in wanted.items())]


@dataclass(frozen=True)
class Results:
    """The cells of a folder, each list sorted by place, tag, method and preset."""

    tested: list[Cell]
    design: list[Cell]  # made with --no-test
    ooc: list[Cell]  # from ooc.py
    superseded: list[Cell]

    def on_devices(self) -> str:
        """A remark, if the runs are not all from one kind of device."""
        found = [*self.tested, *self.design, *self.ooc]
        if len(devices_of(*found)) < 2:
            return ""
        mixed = sum(len(devices_of(cell)) > 1 for cell in found)
        return f"{BOTH_DEVICES} Cells with seeds of both: {mixed} of {len(found)}."


def identity(record: Record) -> tuple[Any, ...]:
    """What names a cell, in the order that tables list them."""
    return (
        Condition.of(record),
        record["tag"],
        rank(record["method"], METHODS),
        tuple(methods.additions(record["method"], record["settings"])),
        own_search(record),
        rank(record["preset"], PRESETS),
        len(record["changed"]),
        json.dumps(record["changed"], sort_keys=True),
        record["test_acc"] is None,
    )


def version(record: Record) -> str:
    return json.dumps([record["code"], record["settings"]], sort_keys=True)


def split_off(records: list[Record]) -> tuple[list[Record], list[Record]]:
    """Of one version's records, oldest first: the current one of each seed, and those on a replaced split."""
    task = {record["seed"]: record.get("task") for record in records}
    replaced = {record.get("task") for record in records if record.get("task") != task[record["seed"]]}
    replaced.discard(records[-1].get("task"))
    old = [record for record in records if record.get("task") in replaced]
    return [record for record in records if record.get("task") not in replaced], old


def one_a_seed(records: list[Record]) -> Cell:
    """The newest, but one made with --groups before one without: it holds the same scores, and more."""
    ranked = sorted(records, key=lambda record: get_path(record, "details.val.groups") is not None)
    kept = {record["seed"]: record for record in ranked}
    return Cell(tuple(kept[seed] for seed in sorted(kept)))


def by_todays_code(record: Record) -> bool:
    script, settings = methods.script_of(record["method"])[0], record["settings"]
    if record["method"] == "ooc":
        script, settings = "ooc", {}
    try:
        return record["code"] == fingerprint.of_run(ROOT / f"{script}.py", settings)
    except SyntaxError:  # an edit is under way
        return False


def current_version(versions: dict[str, list[Record]]) -> str:
    """The one that was asked for last, of those that today's code made if it made any."""
    last = {name: records[-1] for name, records in versions.items()}
    if len({record["code"] for record in last.values()}) > 1:
        last = {name: record for name, record in last.items() if by_todays_code(record)} or last
    return max(last, key=lambda name: age(last[name]))


def age(record: Record) -> tuple[str, str]:
    """Sorts the oldest first."""
    return runs.last_asked(record), record["id"]


def arrange(records: Iterable[Record]) -> Results:
    results = Results([], [], [], [])
    for _, history in sorted(grouped(sorted(records, key=age), key=identity).items()):
        versions = grouped(history, key=version)
        current, old = split_off(versions.pop(current_version(versions)))
        results.superseded.extend(map(one_a_seed, filter(None, [*versions.values(), old])))
        scored = results.design if current[0]["test_acc"] is None else results.tested
        (results.ooc if current[0]["method"] == "ooc" else scored).append(one_a_seed(current))
    return results


def with_search(record: Record, folder: Path) -> Record:
    """A run of the stage's searched GCN gains the cost of its search, which an archive then keeps."""
    path = Path(record.get("tuned_file") or "")
    if path.parent == Path(SEARCH_FOLDER, "tuned") and "search" not in record:
        with suppress(OSError, ValueError, LookupError, TypeError):  # the table then shows a gap
            tuned = json.loads((folder / path).read_bytes())
            if tuned["settings"] == record["settings"]:  # else a later search has replaced the file
                return record | {"search": {key: tuned["search"][key] for key in ("trials", "cpu_seconds")}}
    return record


def read(folder: Path) -> list[Record]:
    """A folder's records. No other folder stands in for an empty one."""
    if records := [with_search(record, folder) for record in runs.read_all(folder)]:
        return records
    raise UserError(
        f"there are no records in {folder / 'records'}. Run `bash run_all.sh quick` or a trainer first, "
        "or name another folder, such as results for the committed runs."
    )
