"""Installing the wheel, with no network; and the README's commands for a user's own graph."""

import csv
import json
import os
import re
import shutil
import site
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import api
from common import launcher
from reports import table_files

ROOT = Path(__file__).resolve().parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
NEW_SCRIPT = """import sys
import data
from common import files

if __name__ == "__main__":
    print(data.__file__, files.runs_dir(), sys.argv[1:], sep="\\n")
    sys.exit(7)
"""


USERS_PROGRAM = """import json, pickle, sys
import models
from mowst_dagcn import api, data as ours

run = api.fit("mowst-star", ours.load("synthetic"), epochs=2, device="cpu")
run.save("model.pt")
assert (api.load("model.pt", "synthetic", device="cpu").predictions() == run.predictions()).all(axis=None)
assert type(pickle.loads(pickle.dumps(run.graph))) is type(run.graph)
import data
record = run.record
print(json.dumps([models.whose, data.whose, "engine" in sys.modules, record["code"], record["val_acc"]]))
"""


def run(*command, cwd, status=0, **more):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    command = list(map(str, command))
    done = subprocess.run(
        command, cwd=cwd, env=environment | more, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done


@pytest.fixture
def checkout(tmp_path):
    """A copy, with a script and tuned settings that no list names, and output that must stay behind."""
    left = shutil.ignore_patterns(".git", ".venv*", ".*cache", ".hypothesis", "__pycache__", "runs", "shared")
    copy = Path(shutil.copytree(ROOT, tmp_path / "my checkout", ignore=left))
    for name, text in {"hello.py": NEW_SCRIPT, "results/tuned/new.json": "{}", "runs/mine.py": ""}.items():
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        (copy / name).write_text(text)
    return copy


def install(checkout):
    """Install into a new environment that borrows this one's libraries. Returns bin/ and site-packages."""
    home = checkout.parent / "an environment"
    venv.create(home, symlinks=True)
    (packages,) = home.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    run(sys.executable, "-m", "build", "--no-isolation", cwd=checkout)  # through a source archive
    (source,) = checkout.glob("dist/*.whl")
    flags = "--no-deps --no-build-isolation --no-index --no-cache-dir --ignore-installed"
    run(home / "bin" / "python", "-m", "pip", "install", *flags.split(), source, cwd=checkout)
    shutil.rmtree(checkout)
    return home / "bin", packages


def state(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def test_an_installed_copy_runs_anywhere_and_keeps_to_itself(checkout, tmp_path):
    patterns = ("**/*.py", "reports/*.jinja", "data/SHA256SUMS", "paper/*", "results/*/*", "example/*.csv")
    paths = [path.relative_to(checkout) for pattern in patterns for path in checkout.glob(pattern)]
    needed = [path for path in paths if path.parts[0] not in ("tests", "runs")]
    needed.remove(Path("common/installed.py"))  # it becomes __init__.py
    commands, packages = install(checkout)
    command, scripts, before = commands / "mowst-dagcn", packages / "mowst_dagcn", state(packages)
    (work := tmp_path / "my work").mkdir()

    assert [path for path in needed if not (scripts / path).exists()] == []
    assert not (scripts / "runs").exists() and not (scripts / "tests").exists()
    assert {path.name.split("-")[0] for path in packages.iterdir()} == {"mowst_dagcn", "borrowed.pth"}
    look = "import importlib.util as u; print([m for m in ('data', 'models', 'engine') if u.find_spec(m)])"
    assert run(commands / "python", "-c", look, cwd=work).stdout == "[]\n"

    (work / "data.py").write_text("raise SystemExit('the data.py of the user was imported')")
    said = run(command, "hello", "two words", cwd=work, status=7, PYTHONSAFEPATH="1").stdout.splitlines()
    assert said == [str(scripts / "data" / "__init__.py"), str(work / "runs"), "['two words']"]
    assert "hello" in run(command, cwd=work).stdout
    assert "run_all.sh quick" in run(command, "quick", "--help", cwd=work).stdout

    for name in ("data", "models"):
        (work / f"{name}.py").write_text("whose = 'mine'")
    answers = json.loads(run(commands / "python", "-c", USERS_PROGRAM, cwd=work).stdout)
    here = api.fit("mowst-star", "synthetic", epochs=2, device="cpu").record
    assert answers == ["mine", "mine", False, here["code"], here["val_acc"]]

    run(command, "quick", "--only", "synthetic", "mlp", "--seeds", "1", cwd=work)
    assert "synthetic" in (work / "runs" / "report.md").read_text(encoding="utf-8")
    assert state(packages) == before


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("train_mowst --seeds 1", "train_mowst.py --seeds 1"),
        ("train-mowst", "train_mowst.py"),
        ("predict.py", "predict.py"),
        ("dagcn --plan", "run_all.sh dagcn --plan"),
        ("my-table.toml --plan", "run_all.sh my-table.toml --plan"),
        ("--list", "run_all.sh --list"),
        ("run_all", "run_all.sh"),
    ],
)
def test_a_name_leads_to_its_script_or_command(words, expected):
    name, *arguments = words.split()
    _, file, *passed = launcher.command_for(name, arguments)
    assert [Path(file).name, *passed] == expected.split()


def test_every_stage_is_a_command():
    for stage in table_files.stages():
        first, *rest = ["run_all"] * (stage in launcher.scripts()) + [stage]  # a script's name comes first
        assert launcher.command_for(first, rest)[1:] == [str(ROOT / "run_all.sh"), stage]


@pytest.mark.parametrize(
    ("name", "match"),
    [
        ("predcit", "Did you mean predict"),
        ("models", "no script"),
        ("../x", "no script"),
        ("test", "checkout"),
    ],
)
def test_other_names_are_refused(name, match):
    with pytest.raises(SystemExit, match=match):
        launcher.command_for(name, [])


def test_the_dependencies_are_those_of_requirements_txt():
    lines = (ROOT / "requirements.txt").read_text(encoding="utf-8").splitlines()
    pinned = dict(re.findall(r"^([\w-]+)==([\w.]+)", "\n".join(lines).lower(), re.M))
    ranges = {needed.name: needed.specifier for needed in map(Requirement, PROJECT["dependencies"])}
    assert ranges.keys() == pinned.keys()
    assert [name for name, version in pinned.items() if version not in ranges[name]] == []


def test_the_citation_names_this_version_and_both_papers():
    text = (ROOT / "CITATION.cff").read_text(encoding="utf-8")
    assert f"\nversion: {PROJECT['version']}\n" in text and "Zeng" in text and "Huang" in text


def test_the_readme_leads_from_two_tables_to_predictions(checkout):
    section = (ROOT / "README.md").read_text(encoding="utf-8").split("\n## Your own graph\n")[1]
    block = re.search(r"```\w*\n(.*?)```", section, re.DOTALL)[1]
    block = re.sub(r"(train_auto|diagnose)\.py", r"\g<0> --experts mlp,gcn,link --epochs 40", block)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = run("bash", "-ec", block, cwd=checkout, PATH=path)
    out = done.stdout
    assert (
        done.stderr.count("refit 1 of") == 1
    )  # the diagnosis reuses the run, and trains only for its ranking

    page = Path(re.search(r"^wrote (.*\.html)$", out, re.M)[1])
    assert "A diagnosis of example (synthetic)" in (checkout / page).read_text(encoding="utf-8")
    scores = re.findall(r"accuracy ([\d.]+) \(recorded: ([\d.]+)\)", out)
    assert len(scores) == 1 and all(now == then for now, then in scores)
    with open(checkout / "example" / "nodes.csv") as nodes, open(checkout / "predictions.csv") as answers:
        pairs = list(zip(csv.DictReader(nodes), csv.DictReader(answers), strict=True))
    assert all(node["id"] == answer["id"] and answer["prediction"] for node, answer in pairs)
    right = [node["label"] == answer["prediction"] for node, answer in pairs if node["label"]]
    assert sum(right) > 0.75 * len(right)
