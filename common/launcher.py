"""The `mowst-dagcn` command of an installed copy: any script, or any command of run_all.sh.

The wheel holds the checkout's files in mowst_dagcn/. Python puts a script's own folder first on the
path, so the scripts find `data` and `models` there, and no other program does.
"""

import difflib
import os
import re
import shutil
import sys
import textwrap
from pathlib import Path

HERE = Path(__file__).resolve().parent.parent
FOR_CHECKOUTS = ("test", "setup", "gpu")
HELP = """\
usage: mowst-dagcn SCRIPT [options]     as python SCRIPT.py; each has --help
       mowst-dagcn COMMAND [options]    as bash run_all.sh COMMAND: {commands}
       mowst-dagcn NAME [options]       one table or figure, such as dagcn-accuracy; --list has the names
       mowst-dagcn FILE.toml [options]  your own table
       mowst-dagcn run_all [options]    as bash run_all.sh: the full reproduction

  mowst-dagcn quick
  mowst-dagcn train_mowst --dataset cora
  mowst-dagcn diagnose --dataset {example}

{scripts}

Records go to ./runs. The manual is in {docs}"""


def scripts() -> list[str]:
    """The files that do something when run."""
    files = sorted(HERE.glob("*.py"))
    return [file.stem for file in files if b'\nif __name__ == "__main__":' in file.read_bytes()]


def commands() -> list[str]:
    """The commands that run_all.sh names in its opening comment."""
    return re.findall(r"^# +bash run_all\.sh ([a-z][\w-]*) ", (HERE / "run_all.sh").read_text("utf-8"), re.M)


def command_for(name: str, arguments: list[str]) -> list[str]:
    """The command line for `mowst-dagcn NAME ...`. A script wins over a run_all.sh command of its name."""
    if (stem := name.removesuffix(".py").replace("-", "_")) in scripts():
        return [sys.executable, str(HERE / f"{stem}.py"), *arguments]
    if name not in ("run_all", "run_all.sh"):
        stage = name.partition("-")[0]  # a table's name starts with its stage's, and a flag with nothing
        if stage and not name.endswith(".toml") and not {name, stage} & set(commands()):
            near = difflib.get_close_matches(stem, [*scripts(), *commands()], 1)
            hint = f"Did you mean {near[0]}?" if near else "See mowst-dagcn --help."
            sys.exit(f"error: there is no script or command {name!r}. {hint}")
        arguments = [name, *arguments]
    if arguments and arguments[0] in FOR_CHECKOUTS:
        sys.exit(
            f"error: an installed copy has no tests. Run `bash run_all.sh {arguments[0]}` in a checkout."
        )
    if not (bash := shutil.which("bash")):
        sys.exit(f"error: {name!r} is not a script, and the commands of run_all.sh need bash. Install it.")
    return [bash, str(HERE / "run_all.sh"), *arguments]


def main() -> None:
    name, *arguments = sys.argv[1:] or ["--help"]
    if name in ("-h", "--help", "help"):
        names = textwrap.fill("Scripts: " + ", ".join(scripts()), 100, subsequent_indent="  ")
        stages = ", ".join(command for command in commands() if command not in FOR_CHECKOUTS)
        print(HELP.format(scripts=names, commands=stages, example=HERE / "example", docs=HERE / "docs"))
        return
    command = command_for(name, arguments)
    os.environ["PYTHON"] = sys.executable  # so that run_all.sh makes no environment of its own
    os.environ.pop("PYTHONSAFEPATH", None)  # it would keep the script's folder off the path
    os.execv(command[0], command)  # no process stays in between, so signals and the status pass unchanged
