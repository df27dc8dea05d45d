"""Numbers and dates as people write them. What could mean two things is refused, never guessed."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from data.own_table import Column, first

GAPS = ("NA", "N/A", "n/a", "na", "NaN", "nan", "-nan", "NAN", "<NA>", "#N/A", "NULL", "null", "\\N", "?")
NUMERIC_GAPS = (*GAPS, "None", "none", "NaT", "-", "–", "—", ".")  # among text, these may be real values
TRUTH = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
SPACERS = " \xa0\u2009\u202f'’"  # between thousands, whatever the decimal mark
MARKS = {"point": (".", ","), "comma": (",", ".")}  # decimal, thousands


def number_pattern(decimal: str, thousands: str) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{thousands}{SPACERS}]\d{{3}})+)"
    return rf"(?i)^[-+−]?(({whole}([{decimal}]\d*)?|[{decimal}]\d+)(e[-+]?\d+)?|inf|infinity)$"


NUMBER = {name: number_pattern(*marks) for name, marks in MARKS.items()}
DIGITS = rf"\p{{Nd}}[\p{{Nd}}.,．{SPACERS}]*"
# A number with a sign, a currency or a unit that we do not interpret: 12%, $5, (3.5), 4-, 12 kg.
DRESSED = rf"^[-+−－(]?(\p{{Sc}}\s?-?)?{DIGITS}([-)%\p{{Sc}}]|\s[\pL°/]{{1,4}})?$"
ISO_DATE = r"^\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d{1,6})?)?Z?)?$"
MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
ANY_DATE = (
    rf"(?i)^(\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{{4}}|\d\d?/\d\d?/\d\d"
    rf"|\d\d?[- ]{MONTH}[- ]\d{{2,4}}|{MONTH} \d\d?, \d{{4}})([T ]\d.*)?$"
)


@dataclass(frozen=True)
class Numbers:
    """A column's values under each decimal mark that fits all its cells. NaN is a gap."""

    readings: dict[str, np.ndarray]

    @property
    def evidence(self) -> set[str]:
        return set(self.readings) if len(self.readings) == 1 else set()


def matches(cells: pa.ChunkedArray, pattern: str) -> pa.ChunkedArray:
    return pc.match_substring_regex(cells, pattern)


def share(cells: pa.ChunkedArray, pattern: str) -> float:
    """Of the cells that are not gaps."""
    return pc.mean(matches(cells, pattern)).as_py() or 0.0


def floats(cells: pa.ChunkedArray) -> np.ndarray:
    return pc.cast(cells, pa.float64()).to_numpy()


def read_numbers(cells: pa.ChunkedArray, decimal: str | None) -> Numbers:
    """`cells` has its gaps as nulls."""
    readings = {}
    for name in [decimal] if decimal else MARKS:
        if pc.all(matches(cells[:100], NUMBER[name])).as_py() is False:
            continue
        if name == "point":  # the usual spelling, with no regular expression
            try:
                readings[name] = floats(cells)
                if not pc.any(pc.match_substring(cells, ".")).as_py():
                    return Numbers(dict.fromkeys(MARKS, readings[name]))
                continue
            except pa.ArrowInvalid:
                pass
        if pc.all(matches(cells, NUMBER[name])).as_py() is not False:
            mark, thousands = MARKS[name]
            plain = pc.replace_substring_regex(cells, f"[{thousands}{SPACERS}]", "")
            readings[name] = floats(pc.replace_substring(pc.replace_substring(plain, mark, "."), "−", "-"))
    return Numbers(readings)


def settle(column: Column, numbers: Numbers, evidence: set[str], delimiter: str) -> str:
    """The decimal mark. Where 1.234 may be over a thousand, other columns or the delimiter must tell."""
    if len(numbers.readings) == 1:
        return next(iter(numbers.readings))
    point, comma = numbers.readings["point"], numbers.readings["comma"]
    differs = (point != comma) & ~np.isnan(point)
    if not differs.any():
        return "point"
    if len(evidence) == 1:
        return next(iter(evidence))
    usual, other = ("comma", ".") if delimiter == ";" else ("point", ",")
    if not evidence and not pc.any(pc.match_substring(column.cells, other)).as_py():
        return usual
    row = int(differs.argmax())
    raise column.fault(
        row, f"could be {point[row]:.15g} or {comma[row]:.15g}. Say --decimal point or --decimal comma."
    )


def first_misfit(cells: pa.ChunkedArray, decimal: str | None) -> int:
    """The first cell that is no number under the decimal mark that fits the most cells."""
    best = decimal or max(MARKS, key=lambda name: share(cells, NUMBER[name]))
    return first(pc.invert(matches(cells, NUMBER[best])))


def read_truth(cells: pa.ChunkedArray) -> np.ndarray | None:
    if pc.all(matches(cells, f"(?i)^({'|'.join(TRUTH)})$")).as_py() is False:
        return None
    return floats(pc.take(list(TRUTH.values()), pc.index_in(pc.utf8_lower(cells), pa.array(list(TRUTH)))))


def read_dates(column: Column, cells: pa.ChunkedArray, advice: str) -> np.ndarray:
    """Days since 1970. Only ISO 8601 is read: 01/02/2024 is in January or February."""
    row = first(pc.invert(matches(cells, ISO_DATE)))
    if row < 0:
        try:
            moments = pc.cast(pc.utf8_rtrim(cells, "Z"), pa.timestamp("us"))
            return pc.cast(moments.cast(pa.int64()), pa.float64(), safe=False).to_numpy() / 86_400e6
        except pa.ArrowInvalid as error:  # such as 30 February; Arrow quotes the cell
            row = max(0, first(pc.starts_with(cells, str(error).split("'")[1])))
    raise column.fault(row, f"is not a date in the form 2024-01-31. Write the dates so, {advice}")
