"""Why a run is absent: the reasons in FOLDER/missing.toml, and their footnotes in a table."""

import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from string import ascii_lowercase

import markup
from errors import UserError

FORMAT = 1
NO_RECORD = "this folder has no record of the run, nor of an attempt"


@dataclass(frozen=True)
class Reason:
    """An empty method, dataset or preset stands for any."""

    reason: str
    method: str = ""
    dataset: str = ""
    preset: str = ""


def read(folder: Path) -> list[Reason]:
    if not (path := folder / "missing.toml").is_file():
        return []
    try:
        content = tomllib.loads(path.read_text(encoding="utf-8"))
        if content.get("format") != FORMAT:
            raise UserError(f"{path} must start with `format = {FORMAT}`, the one that this release reads.")
        return [Reason(**{key: str(entry[key]) for key in entry}) for entry in content.get("missing", [])]
    except (ValueError, TypeError) as error:
        raise UserError(
            f"{path} cannot be read: {error}. Each [[missing]] has a reason, and may have a method, a "
            "dataset and a preset."
        ) from None


@dataclass
class Footnotes:
    """The gaps of one table."""

    reasons: list[Reason]
    used: list[str] = field(default_factory=list)

    def gap(self, method: str, dataset: str, preset: str = "", otherwise: str = NO_RECORD) -> str:
        """The text for an empty cell."""
        fitting = (
            one.reason
            for one in self.reasons
            if one.method in ("", method) and one.dataset in ("", dataset) and one.preset in ("", preset)
        )
        return self.mark(next(fitting, otherwise))

    def mark(self, reason: str) -> str:
        if reason not in self.used:
            self.used.append(reason)
        return f"missing ({letter(self.used.index(reason))})"

    def text(self) -> str:
        return "\n".join(f"- ({letter(n)}) {markup.escape(reason)}" for n, reason in enumerate(self.used))


def letter(n: int) -> str:
    return ascii_lowercase[n % 26] * (n // 26 + 1)
