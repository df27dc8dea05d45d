"""Numbers, dates, lists and words as people write them. What could mean two things is refused."""

import re
import unicodedata
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from data.own.columns import Column, all_match, matches, share
from data.own.flags import quoted
from data.own.summary import shown

GAPS = ("NA", "N/A", "n/a", "na", "NaN", "nan", "-nan", "NAN", "<NA>", "#N/A", "NULL", "null", "\\N", "?")
NUMERIC_GAPS = (*GAPS, "None", "none", "NaT", "-", "–", "—", ".")  # among text, these may be real values
TRUTH = "(?i)^(true|yes|false|no)$"
SPACERS = " \xa0\u2009\u202f'’"  # between thousands, whatever the decimal mark
MARKS = {"point": (".", ","), "comma": (",", ".")}  # decimal, thousands


def number_pattern(decimal: str, thousands: str) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{thousands}{SPACERS}]\d{{3}})+)"
    return rf"(?i)^[-+−]?(({whole}([{decimal}]\d*)?|[{decimal}]\d+)(e[-+]?\d+)?|inf|infinity)$"


NUMBER = {name: number_pattern(*marks) for name, marks in MARKS.items()}
DIGITS = rf"\p{{Nd}}[\p{{Nd}}.,．{SPACERS}]*"
# A number with a sign, a currency or a unit that we do not interpret: 12%, $5, (3.5), 4-, 12 kg.
NUMBER_WITH_UNIT = rf"^[-+−－(]?(\p{{Sc}}\s?-?)?{DIGITS}([-)%\p{{Sc}}]|\s[\pL°/]{{1,4}})?$"
PLAIN_NUMBER = "|".join(NUMBER.values())
ANY_NUMBER = f"{NUMBER_WITH_UNIT}|{PLAIN_NUMBER}"
ISO_DATE = r"^\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d{1,6})?)?Z?)?$"
MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
DAY = (
    rf"\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{{4}}|\d\d?/\d\d?/\d\d"
    rf"|\d\d?[- ]{MONTH}[- ]\d{{2,4}}|{MONTH} \d\d?, \d{{4}}"
)
ANY_DATE = rf"(?i)^(?P<day>{DAY})(?:[T ](?P<time>\d.*))?$"
DATE_FORMS = {
    "day-first": ("%d/%m/%Y", "%d/%m/%y"),
    "month-first": ("%m/%d/%Y", "%m/%d/%y"),
    "": ("%Y/%m/%d", "%d/%b/%Y", "%d/%B/%Y", "%d/%b/%y", "%b/%d/%Y", "%B/%d/%Y"),
}
BRACKETED = r"(?s)^(tensor\(|array\()?[\[{].*[\]}]\)?$"
WRAPPER = r"^(tensor|array)\(|np\.\w+\(([^()]*)\)"  # as Python prints arrays and NumPy's numbers
WORD_BREAK = r"[^\pL\pM\pN]+"

Readings = dict[str, np.ndarray]  # a column's values under each decimal mark that fits all its cells


def floats(cells: pa.ChunkedArray) -> np.ndarray:
    return pc.cast(cells, pa.float64()).to_numpy()


def read_numbers(cells: pa.ChunkedArray, decimal: str | None) -> Readings:
    """Empty if the cells are not numbers. A gap is null in `cells`, and NaN in the result."""
    readings = {}
    if decimal != "comma" and all_match(cells[:100], NUMBER["point"]):
        with suppress(pa.ArrowInvalid):  # the usual spelling needs no regular expression
            readings["point"] = floats(cells)
            if not pc.any(pc.match_substring(cells, ".")).as_py():
                return dict.fromkeys(MARKS, readings["point"])
    for name in [decimal] if decimal else MARKS:
        if name not in readings and all_match(cells, NUMBER[name]):
            mark, thousands = MARKS[name]
            plain = pc.replace_substring_regex(cells, f"[{thousands}{SPACERS}]", "")
            readings[name] = floats(pc.replace_substring(pc.replace_substring(plain, mark, "."), "−", "-"))
    return readings


def decimal_mark(column: Column, readings: Readings, evidence: set[str]) -> str:
    """The decimal mark. Where 1.234 may be over a thousand, other columns or the delimiter must tell."""
    if len(readings) == 1:
        return next(iter(readings))
    point, comma = readings["point"], readings["comma"]
    if not (differs := (point != comma) & ~np.isnan(point)).any():
        return "point"
    if len(evidence) == 1:
        return next(iter(evidence))
    usual, other = ("comma", ".") if column.delimiter == ";" else ("point", ",")
    if evidence or pc.any(pc.match_substring(column.cells, other)).as_py():
        cause = f"could be {point[differs][0]:.15g} or {comma[differs][0]:.15g}"
        column.refuse(differs, f"{cause}. Say --decimal point or --decimal comma.")
    return usual


def first_misfit(cells: pa.ChunkedArray, decimal: str | None) -> int:
    """The first cell that is no number under the decimal mark that fits the most cells."""
    best = decimal or max(MARKS, key=lambda name: share(cells, NUMBER[name]))
    return pc.index(matches(cells, NUMBER[best]), False).as_py()


def read_dates(column: Column, cells: pa.ChunkedArray, stated: str | None, recipe: dict, advice: str) -> Any:
    """Days since 1970. Their order is the `stated` one, else the only one that fits, else the recipe's."""
    earlier = recipe.setdefault("order", "")
    if share(cells, ISO_DATE) == 1:
        with suppress(pa.ArrowInvalid):  # such as 30 February, which is named below
            moments = pc.cast(pc.utf8_rtrim(cells, "Z"), pa.timestamp("us"))
            return pc.cast(moments.cast(pa.int64()), pa.float64(), safe=False).to_numpy() / 86_400e6
    import pandas as pd  # slow to import

    def days(texts: pa.ChunkedArray, form: str) -> np.ndarray:
        moments = pd.to_datetime(texts.to_pandas(), format=form, errors="coerce", utc=True)
        return ((moments - pd.Timestamp("1970-01-01", tz="UTC")) / pd.Timedelta(days=1)).to_numpy()

    parts = pc.extract_regex(cells, ANY_DATE)
    day = pc.replace_substring_regex(pc.struct_field(parts, "day"), "[-., ]+", "/")
    time = days(pc.binary_join_element_wise("1970-01-01", pc.struct_field(parts, "time"), " "), "mixed")
    readings = {}
    for order in [stated] if stated else ["day-first", "month-first"]:
        forms = (*DATE_FORMS[order], *DATE_FORMS[""])
        readings[order] = np.fmax.reduce([days(day, form) for form in forms]) + time
    filled = cells.is_valid().to_numpy()
    misfits = {order: np.isnan(values) & filled for order, values in readings.items()}
    best = min(misfits, key=lambda order: (misfits[order].sum(), order != earlier))
    column.refuse(misfits[best], f"is not a date like the others. Write the dates as 2024-01-31, {advice}")
    fitting = [readings[order] for order in readings if not misfits[order].any()]
    cause = "could have the day or the month first, and no day above 12 in the column settles it"
    is_open = (fitting[0] != fitting[-1]) & filled & (not earlier)
    column.refuse(is_open, f"{cause}. Say --date-order day-first or --date-order month-first.")
    recipe["order"] = best if len(fitting) == 1 else earlier
    return readings[best]


def list_separator(some: pa.ChunkedArray) -> str | None:
    """What stands between the items, if these cells could be lists."""
    bracketed = share(some, BRACKETED) > 0.5
    spaced_numbers = share(some, r"^[\[(]?\s*([-+]?[\d.]+([eE][-+]?\d+)?\s*)+[\])]?$") > 0.9
    for mark in ";|,":
        if share(some, re.escape(mark)) > (0 if bracketed else 0.02):
            return re.escape(mark)
    if bracketed:
        return r"\s+" if spaced_numbers else r"""['"]\s+['"]|,"""  # NumPy prints no commas
    return r"\s+" if spaced_numbers and share(some, r"\s") > 0.2 else None


def split(cells: pa.ChunkedArray, separator: str) -> tuple[np.ndarray, pa.ChunkedArray]:
    """All items of all cells, and the row of each. Words are in lower case."""
    if separator == WORD_BREAK:
        cells = pc.utf8_lower(cells)
    else:
        cells = pc.utf8_trim(pc.replace_substring_regex(cells, WRAPPER, r"\2"), "[](){} \n")
    lists = pc.split_pattern_regex(cells, separator)
    rows = np.repeat(np.arange(len(cells)), pc.list_value_length(lists).fill_null(0).to_numpy())
    items = pc.utf8_trim(pc.list_flatten(lists), " \t\n'\"")
    filled = pc.not_equal(items, "")
    return rows[filled.to_numpy()], items.filter(filled)


def check_spelling(column: Column, values: list[str]) -> None:
    """Refuse 'Paris' beside 'paris.', which is more often a slip than two categories."""
    seen: dict[str, str] = {}
    for value in values:
        other = seen.setdefault(unicodedata.normalize("NFKC", value).casefold().rstrip(".") or value, value)
        if other != value:
            early, late = sorted(column.find(text) for text in (other, value))
            cause = f"is nearly {shown(column.cells[early].as_py())} of {column.unit} {column.lines[early]}"
            advice = f"Spell them alike, or keep them apart with --categorical {quoted(column.name)}"
            raise column.fault(late, f"{cause}. {advice}.")
