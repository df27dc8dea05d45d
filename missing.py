"""Why a run is absent: the reasons in FOLDER/missing.toml, and their footnotes in a table.

Write the file by hand, or from a script that skips a run:

    missing.add(out, [missing.Reason("not run on CPU: over 30 minutes a seed", "aero", "physics")])
"""

import json
import tomllib
from collections.abc import Iterable
from dataclasses import asdict, astuple, dataclass, field
from pathlib import Path
from string import ascii_lowercase

import markup
from cells import printable
from errors import UserError
from storage import write_text

FORMAT = 1
NO_RECORD = "no record in this folder, and no reason in its missing.toml"


@dataclass(frozen=True)
class Reason:
    """It is shown only where a run is missing. An empty field stands for any."""

    reason: str
    method: str = ""
    dataset: str = ""
    preset: str = ""
    variant: str = ""  # of DaGCN: no-vng, no-rng, no-erl or exact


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
            "dataset, a preset and a variant."
        ) from None


def add(folder: Path, reasons: Iterable[Reason]) -> None:
    """Append those that are news. What is there stays as it was written."""
    path, latest, new = folder / "missing.toml", {astuple(one)[1:]: one.reason for one in read(folder)}, ""
    for one in reasons:
        if latest.get(astuple(one)[1:]) != printable(one.reason):
            latest[astuple(one)[1:]] = printable(one.reason)
            given = {key: printable(value) for key, value in asdict(one).items() if value or key == "reason"}
            new += "\n[[missing]]\n"
            new += "".join(f"{key} = {json.dumps(given[key], ensure_ascii=False)}\n" for key in given)
    if new:
        write_text(
            path, (path.read_text(encoding="utf-8") if path.is_file() else f"format = {FORMAT}\n") + new
        )


@dataclass
class Footnotes:
    """The gaps of one table."""

    reasons: list[Reason]
    used: list[str] = field(default_factory=list)

    def gap(self, method: str, dataset: str, preset: str = "", variant: str = "") -> str:
        """The text for an empty cell. Of the reasons that fit, the last counts."""
        run, reason = (method, dataset, preset, variant), NO_RECORD
        if preset == "tuned" and not variant:
            reason = "not run with tuned settings, which come from search.py"
        for one in self.reasons:
            if all(given in ("", value) for given, value in zip(astuple(one)[1:], run, strict=True)):
                reason = one.reason
        return self.mark(reason)

    def mark(self, reason: str) -> str:
        if reason not in self.used:
            self.used.append(reason)
        return f"missing ({letter(self.used.index(reason))})"

    def text(self) -> str:
        return "\n".join(f"- ({letter(n)}) {markup.escape(reason)}" for n, reason in enumerate(self.used))


def letter(n: int) -> str:
    return ascii_lowercase[n % 26] * (n // 26 + 1)
