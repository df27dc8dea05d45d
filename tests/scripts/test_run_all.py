"""run_all.sh. The set-up runs against stand-ins for venv and pip, in a folder with spaces in its name."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import tomllib

import pytest
from conftest import ROOT
from packaging.specifiers import SpecifierSet
from processes import finish, started, until

from common import launcher, runs
from reports import table_files

# Notes each call of venv and pip. pip leaves half a package while the file `stall` exists.
PYTHON = """#!/bin/sh
case "$1 $2" in
"-m venv")
    echo venv >>"$STATE/calls"
    [ "$3" = --clear ] && rm -rf "$4"; mkdir -p "$4/bin"; cp "$0" "$4/bin/python";;
"-m pip")
    [ -e "$STATE/refuse" ] && exit 1
    case "$*" in
    *--dry-run*) exit 0;;
    *torch==*+*) echo "$*" | sed 's/.*+/pip-/' >>"$STATE/builds"; exec test -z "$LACKING";;
    *uv==*) exit 0;;
    esac
    echo "$*" >>"$STATE/arguments"; echo pip >>"$STATE/calls"
    half="$(dirname "$0")/half-$$"; touch "$half"
    while [ -e "$STATE/stall" ]; do sleep 0.05; done
    rm "$half";;
"-m uv") echo "$*" | sed 's/.*--torch-backend /uv-/; s/ .*//' >>"$STATE/builds"; [ "$LACKING" != both ];;
"-m pytest") echo "$* in $PWD with $GRAPH_MIRROR";;
*) exec {python} "$@";;
esac
"""
SHELL_TOOLS = ("bash", "cmp", "cp", "dirname", "grep", "mkdir", "rm", "sed", "sleep", "test", "touch")


class Project:
    def __init__(self, folder):
        self.state, self.root = folder, folder / "my project"
        (tools := folder / "tools").mkdir()
        self.tool("python3", PYTHON.format(python=shlex.quote(sys.executable)))
        self.tool("nvidia-smi", '#!/bin/sh\n[ "$GPU" ]')
        self.tool("uname", "#!/bin/sh\necho ${SYSTEM:-Linux}")
        self.root.mkdir()
        for name in SHELL_TOOLS:  # and no others, such as this machine's sbatch
            (tools / name).symlink_to(shutil.which(name))
        for name in ("run_all.sh", "requirements.txt", "requirements-dev.txt"):
            shutil.copy(ROOT / name, self.root)
        (self.root / "experiments").mkdir()
        (self.root / "experiments" / "__main__.py").write_text(
            "import sys; print('ran', sys.argv[1:], repr(sys.stdin.read()))"
        )
        self.env = {**os.environ, "PYTHON": "", "STATE": str(folder), "PATH": str(tools)}
        self.env |= dict.fromkeys(("TORCH_BUILD", "GPU", "SYSTEM", "LACKING"), "")

    def tool(self, name, text):
        (self.state / "tools" / name).write_text(text)
        (self.state / "tools" / name).chmod(0o755)

    def builds(self):
        """Of PyTorch, that were asked for by name."""
        return (self.state / "builds").read_text().split() if (self.state / "builds").exists() else []

    def start(self, *words, **env):
        return started("bash", self.root / "run_all.sh", *words, env=self.env | env, cwd=self.state)

    def run(self, *words, status=0, **env):
        with self.start(*words, **env) as process:
            return finish(process, status)

    def calls(self):
        return (self.state / "calls").read_text().split() if (self.state / "calls").exists() else []

    def halves(self):
        return list(self.root.glob(".venv/bin/half-*"))


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def test_installs_once_from_wheels_and_passes_the_words_on(project):
    assert "ran ['quick', '--out', 'a b'] ''" in project.run("quick", "--out", "a b")
    assert "ran []" in project.run()
    assert project.calls() == ["venv", "pip"]
    arguments = (project.state / "arguments").read_text()
    assert "--only-binary :all:" in arguments and "requirements-dev" not in arguments


@pytest.mark.parametrize(
    ("machine", "asked"),
    [
        ({}, ["pip-cpu"]),  # pip's own sources have it, so no other is tried
        ({"LACKING": "pip"}, ["pip-cpu", "uv-cpu"]),
        ({"LACKING": "both"}, ["pip-cpu", "uv-cpu"]),
        ({"GPU": "yes"}, []),
        ({"SYSTEM": "Darwin"}, []),
        ({"TORCH_BUILD": "default"}, []),
        ({"GPU": "yes", "TORCH_BUILD": "cu126", "LACKING": "pip"}, ["pip-cu126", "uv-cu126"]),
    ],
)
def test_the_build_of_pytorch_suits_the_machine(project, machine, asked):
    text = project.run("quick", **machine)
    assert (project.builds(), project.calls()) == (asked, ["venv", "pip"]) and "ran ['quick']" in text
    assert ("the usual one is installed" in text) == (machine.get("LACKING") == "both")


def test_a_login_node_gets_the_build_that_its_jobs_need(project):
    project.tool("sbatch", "")
    project.run("quick")
    assert project.builds() == []


def test_no_other_build_stands_in_for_a_named_one(project):
    assert "cu99 build cannot be had" in project.run("quick", status=1, TORCH_BUILD="cu99", LACKING="both")
    assert project.calls() == ["venv"]
    assert "ran ['quick']" in project.run("quick")


def test_changed_requirements_are_installed_into_the_same_environment(project):
    project.run()
    (project.root / "requirements.txt").write_text("torch==2.13.0\n")
    project.run()
    assert project.calls() == ["venv", "pip", "pip"]


def test_the_test_command_adds_its_tools_and_keeps_a_relative_mirror(project):
    (project.state / "graphs").mkdir()
    text = project.run("test", "-k", "ops", GRAPH_MIRROR="graphs")
    assert f"-k ops in {project.root} with {project.state / 'graphs'}" in text
    assert "requirements-dev.txt" in (project.state / "arguments").read_text()


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize("command", ["quick", "setup"])
def test_an_interrupted_install_is_not_trusted(project, how, command):
    if command == "setup":  # into an environment that was sound
        project.run()
    (project.state / "stall").touch()
    with project.start(command) as process:
        until(project.halves)
        os.killpg(process.pid, how)
        assert process.wait() != 0
    (project.state / "stall").unlink()
    assert "ran ['quick']" in project.run("quick")
    assert not project.halves() and project.calls()[-2:] == ["venv", "pip"]


def test_a_failed_install_says_so_and_is_tried_again(project):
    (project.state / "refuse").touch()
    text = project.run("quick", status=1)
    assert "error: pip could not install requirements.txt" in text and "ran" not in text.split()
    (project.state / "refuse").unlink()
    assert "ran ['quick']" in project.run("quick")


def test_a_sound_environment_survives_a_failed_addition(project):
    project.run("quick")
    (project.state / "refuse").touch()
    project.run("test", status=1)
    assert "ran ['quick']" in project.run("quick")


def test_a_venv_of_the_users_own_is_added_to_not_cleared(project):
    shutil.copytree(project.state / "tools", project.root / ".venv/bin")
    (project.root / ".venv/bin/python3").rename(project.root / ".venv/bin/python")
    project.run("quick")
    assert project.calls() == ["pip"]


def test_two_at_once_install_once(project):
    (project.state / "stall").touch()
    with project.start("quick") as first:
        until(project.halves)
        with project.start("quick") as second:
            assert "waiting for another" in second.stdout.readline()
            (project.state / "stall").unlink()
            assert "ran ['quick']" in finish(first) and "ran ['quick']" in finish(second)
    assert project.calls() == ["venv", "pip"]


def test_closed_standard_input(project):
    command = ["bash", "-c", 'bash "$0" quick <&-', project.root / "run_all.sh"]
    assert subprocess.check_output(command, env=project.env, text=True) == "ran ['quick'] ''\n"


def test_python_names_an_environment_to_use_as_it_is(project):
    assert "ran ['quick']" in project.run("quick", PYTHON=sys.executable)
    assert "is not Python 3.11" in project.run("quick", PYTHON="/no/such/python", status=1)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", project.state / "bare"], check=True)
    assert "lacks torch" in project.run("quick", PYTHON="bare/bin/python", status=1)
    assert project.calls() == []


def test_python_is_checked_for_every_package_of_the_requirements(project):
    (project.root / "requirements.txt").write_text(
        "# a comment\nscikit-learn==1.9.1\nabsent_one>=2\nAbsent-Two\n"
    )
    (line,) = project.run("quick", PYTHON=sys.executable, status=1).splitlines()
    assert "lacks absent_one Absent-Two. Install requirements.txt" in line
    (project.root / "requirements.txt").write_text("numpy\n")
    (project.root / "requirements-dev.txt").write_text("pytest-xdist\nabsent-three==1\n")
    assert "ran ['quick']" in project.run("quick", PYTHON=sys.executable)
    assert "lacks absent-three. Install requirements-dev" in project.run(
        "setup", PYTHON=sys.executable, status=1
    )


@pytest.mark.parametrize("minor", [10, 11, 14, 15])
def test_only_a_python_that_pyproject_allows_makes_the_environment(project, minor):
    pretend = f"import sys; sys.version_info = (3, {minor}, 0); exec(sys.argv[1])"
    answer = f'[ "$1" = -c ] && exec {shlex.quote(sys.executable)} -c "{pretend}" "$2"\ncase'
    project.tool("python3", (project.state / "tools" / "python3").read_text().replace("case", answer, 1))
    allowed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["requires-python"]
    if f"3.{minor}" in SpecifierSet(allowed):
        assert "ran ['quick']" in project.run("quick")
    else:
        assert "from 3.11 to 3.14" in project.run("quick", status=1)
        project.tool("python3.12", PYTHON.format(python=shlex.quote(sys.executable)))
        assert "ran ['quick']" in project.run("quick") and project.calls() == ["venv", "pip"]


@pytest.fixture
def with_torch(project):
    """`with_torch(*devices)` are the variables that give every Python a stand-in for PyTorch."""
    (project.root / "benchmarks").mkdir()
    (project.root / "benchmarks" / "gpu.py").write_text("import sys; print('checked', sys.argv[1:])")
    shutil.copy(project.state / "tools" / "python3", project.state / "tools" / "python")
    (site := project.state / "site").mkdir()

    def variables(*devices):
        (site / "torch.py").write_text(
            "from unittest.mock import Mock\n"
            f"def ones(size, device):\n assert device in {devices}\n return Mock()"
        )
        return {"PYTHONPATH": str(site)}

    return variables


def test_gpu_installs_nothing_where_pytorch_works(project, with_torch):
    assert "checked ['--out', 'a b']" in project.run("gpu", "--out", "a b", **with_torch("cuda"))
    assert "checked" in project.run("gpu", "--device=cuda:1", **with_torch("cuda:1", "cpu"))
    assert "checked" in project.run("gpu", "--device", "cpu", **with_torch("cpu"))
    (project.state / "site" / "sitecustomize.py").write_text("import sys; sys.modules['scipy'] = None")
    assert "python3 lacks scipy" in project.run("gpu", status=1, **with_torch("cuda"))
    assert project.calls() == []


def test_gpu_without_a_card_is_one_line_and_with_one_installs_what_is_missing(project, with_torch):
    (line,) = project.run("gpu", status=1, **with_torch("cpu")).splitlines()
    assert "no NVIDIA GPU" in line and project.calls() == []
    assert "checked []" in project.run("gpu", GPU="yes", **with_torch("cpu"))
    assert project.calls() == ["venv", "pip", "pip"]


def test_the_installed_command_passes_on_the_names_of_tables_and_figures():
    for name in table_files.items():
        assert launcher.command_for(name, ["--plan"])[1:] == [str(ROOT / "run_all.sh"), name, "--plan"]


def test_help_tells_of_the_stages_and_installs_nothing(project):
    text = project.run("dagcn", "--help")
    assert all(f"bash run_all.sh {stage} " in text for stage in table_files.stages())
    assert project.calls() == []


def test_two_real_runs_at_once_on_one_folder(tmp_path):
    words = ["quick", "--only", "synthetic", "gcn", "--seeds", "2", "--device", "cpu", "--out", "my runs"]
    options = {"env": os.environ | {"PYTHON": sys.executable}, "cwd": tmp_path}
    command = ["bash", ROOT / "run_all.sh", *words]
    with started(*command, **options) as first, started(*command, **options) as second:
        texts = finish(first), finish(second)
    assert all("synthetic graph" in text and "shortened" in text for text in texts)
    out = tmp_path / "my runs"
    assert sorted(record["seed"] for record in runs.read_all(out)) == [0, 1]
    assert "GCN" in (out / "report.md").read_text() and any(out.glob("figures/*.png"))


@pytest.mark.parametrize("ci", ["", "true"])
def test_without_slurm_ci_fails_and_a_developers_run_goes_on(ci, tmp_path):
    for folder in (".ci", "tools"):
        (tmp_path / folder).mkdir()
    script = (ROOT / ".ci" / "run").read_text().replace("/usr/sbin", "/nowhere")
    (tmp_path / ".ci" / "run").write_text(script)
    for name in ("bash", "dirname", "env"):
        (tmp_path / "tools" / name).symlink_to(shutil.which(name))
    for name, text in {
        "tools/apt-get": 'echo "apt-get $*" >&2; [ "$2" = update ]',
        "tools/python": "",
        "run_all.sh": 'echo "run_all $1"',
    }.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    env = {"PATH": str(tmp_path / "tools"), "PYTHON": "python", "CI": ci}
    done = subprocess.run(["bash", ".ci/run"], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert ("run_all test" in done.stdout, "error: CI runs a stage" in done.stderr) == (not ci, bool(ci))
    assert ("--no-install-recommends slurmctld" in done.stderr) == (bool(ci) and os.geteuid() == 0)
