"""Names, numbers and dates, from the ways in which people spell them."""

import datetime
import re
import unicodedata
from collections.abc import Hashable, Sequence
from numbers import Number

import numpy as np
import pandas as pd

_MISSING = {"", "na", "n/a", "#n/a", "nan", "nat", "null", "none", "missing", "?", "-", "--", "."}
_WORDS = {"true": 1.0, "false": 0.0}
_SYMBOLS = re.compile("[$€£¥₹%]")
_ORNAMENTS = re.compile(_SYMBOLS.pattern + r"|(?<=\d)[ '’](?=\d{3}\b)")
_NUMBERS = {
    mark: re.compile(rf"[+-]? ?(\d{{1,3}}([{sep}]\d\d\d?)*[{sep}]\d{{3}}|\d*)([{mark}]\d*)?(e.+)?")
    for mark, sep in (".,", ",.")
}
_CLOCK = re.compile(r"(\d\d?):(\d\d)(?::(\d\d(?:\.\d+)?))?")
_YEAR_LAST = re.compile(r"(\d\d?)[-/.](\d\d?)[-/.](\d{4}|\d\d)( .*)?")
_MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_DATE = re.compile(
    rf"\d{{4}}(-\d\d$|[-/.]\d\d?[-/.]\d)|.*\b({_MONTHS}).*\b\d{{4}}\b|\d\d?[- ]({_MONTHS})[- ]\d\d$"
)


def name_of(value: object) -> str:
    """A value as tidy text. 1, 1.0 and "1.0" are "1", since a NaN turns integers into floats."""
    text = " ".join(unicodedata.normalize("NFKC", str(value)).split())
    return text[:-2] if text.endswith(".0") and text[:-2].lstrip("-").isdigit() else text


def is_missing(value: object) -> bool:
    return isinstance(value, str) and name_of(value).lower() in _MISSING


def number_of(value: object, decimal: str) -> float:
    """The number that a value is or spells with this decimal mark, or NaN. Times are seconds."""
    if isinstance(value, Number | np.bool_):
        return float(value)  # type: ignore[arg-type]
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    text = _ORNAMENTS.sub("", name_of(value).lower()).strip().replace("−", "-")
    text = f"-{text[1:-1]}" if text[:1] + text[-1:] == "()" else text
    if clock := _CLOCK.fullmatch(text):
        return 3600 * int(clock[1]) + 60 * int(clock[2]) + float(clock[3] or 0)
    if not _NUMBERS[decimal].fullmatch(text) or (decimal == "." and text.lstrip("+-")[:2] == "0,"):
        return _WORDS.get(text, np.nan)
    try:
        return float(re.sub(rf"[ ,.](?<![{decimal}])", "", text).replace(",", "."))
    except ValueError:
        return np.nan


def symbol_of(value: object) -> str:
    """The sign of a currency or of per cent in a number's text, or nothing."""
    return "".join(_SYMBOLS.findall(value)) if isinstance(value, str) else ""


def require_one_reading(values: Sequence[object], name: Hashable) -> None:
    """Raise if a value is another number with a decimal comma than with a point."""
    for value in values:
        if abs(number_of(value, ".") - number_of(value, ",")) > 0:
            raise _unclear_mark(name, value)


def _unclear_mark(name: Hashable, value: object) -> ValueError:
    return ValueError(
        f"In the column {name!r}, {value!r} may have decimals or thousands. Read it as numbers, "
        "with the decimal= and thousands= of pandas.read_csv."
    )


def decimal_mark(values: Sequence[object], name: Hashable, *, exact: bool = False) -> str:
    """The mark that reads the most of these values.

    Where both read them all, 1,234 is taken for thousands, unless the unit must be ``exact``.
    """
    texts = [value for value in values if isinstance(value, str)]
    if not any("," in text or "." in text for text in texts):
        return "."
    points, commas = (np.array([number_of(text, mark) for text in texts]) for mark in ".,")
    if (unread := np.isnan(points).sum() - np.isnan(commas).sum()) or np.isnan(points).any():
        return "," if unread > 0 else "."
    differ, dotted = points != commas, any("." in text for text in texts)
    if differ.any() and (not differ.all() and abs(points[differ]).min() >= 1 if dotted else exact):
        raise _unclear_mark(name, texts[differ.argmax()])
    return "."


def date_of(value: object, day_first: bool) -> pd.Timestamp | None:
    """The time that a value is or spells, or None."""
    if isinstance(value, str):
        value = name_of(value)
        if match := _YEAR_LAST.fullmatch(value):
            month, day = (match[2], match[1]) if day_first else (match[1], match[2])
            if int(month) > 12:
                return None
            value = f"{month}/{day}/{match[3]}{match[4] or ''}"
        elif not _DATE.match(value.lower()):
            return None
    elif isinstance(value, pd.Period):
        return value.start_time
    elif not isinstance(value, datetime.date | np.datetime64):
        return None
    try:
        return pd.Timestamp(value)
    except ValueError:
        return None


def is_day_first(values: Sequence[object], name: Hashable) -> bool | None:
    """Whether dates that end in the year begin with the day, or None if none of them tells."""
    matches = (_YEAR_LAST.fullmatch(name_of(value)) for value in values if isinstance(value, str))
    pairs = [(int(match[1]), int(match[2]), match[0]) for match in matches if match]
    if telling := [first > 12 for first, second, _ in pairs if max(first, second) > 12]:
        return 2 * sum(telling) > len(telling)
    if unclear := [text for first, second, text in pairs if first != second]:
        raise ValueError(
            f"In the column {name!r}, {unclear[0]!r} may begin with the day or the month. Convert "
            "it with pandas.to_datetime(..., format=...), or make the column's dtype 'category'."
        )
    return None
