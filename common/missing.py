"""Why a run is absent: the reasons in FOLDER/missing.toml.

run_all.sh writes the file when it skips a run or one fails. It can be written by hand too.
"""

import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from common.errors import UserError

FORMAT = 1
CLEAN = "clean"  # the `perturb` of a reason that holds only on the graph as it is


@dataclass(frozen=True)
class Reason:
    """Why runs are missing. An empty field stands for any."""

    reason: str
    method: str = ""
    dataset: str = ""
    preset: str = ""
    variant: str = ""  # of DaGCN: no-vng, no-rng, no-erl or exact
    perturb: str = ""  # as --perturb spells it, or CLEAN


def reason_for(reasons: Iterable[Reason], method: str, dataset: str, flags: Mapping[str, object]) -> str:
    """The first of the reasons that fits a run with these flags, or nothing."""
    switched_off = [f"no-{name}" for name, value in flags.items() if value is False]
    fitting: dict[str, list[object]] = {
        "method": [method],
        "dataset": [dataset],
        "preset": [str(flags.get("preset")).replace("committed", "tuned")],
        "variant": [*switched_off, "exact" if flags.get("virtual") == "dense" else ""],
        "perturb": [flags.get("perturb") or CLEAN],
    }
    for reason in reasons:
        if all(getattr(reason, key) in ("", *values) for key, values in fitting.items()):
            return reason.reason
    return ""


def read(folder: Path) -> list[Reason]:
    if not (path := folder / "missing.toml").is_file():
        return []
    try:
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        if content.get("format") != FORMAT:
            raise UserError(f"{path} must start with `format = {FORMAT}`, the one that this release reads.")
        return [Reason(**{key: str(entry[key]) for key in entry}) for entry in content.get("missing", [])]
    except (ValueError, TypeError) as error:
        raise UserError(
            f"{path} cannot be read: {error}. Each [[missing]] has a reason, and may have a method, a "
            "dataset, a preset, a variant and a perturb."
        ) from None
