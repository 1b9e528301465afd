"""Finds the user's, item's and time's columns of a log: CSV, JSON lines or Parquet."""

import gzip
import re
from collections import deque
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TextIO

import pandas as pd

# The headings that are understood, in lower case and without spaces, underscores or a ":type".
HEADINGS = {
    "user": r"(user|customer|visitor|reviewer)(id)?",
    "item": r"(item|movie|product|video)(id)?|(parent)?asin",
    "time": r"time|timestamp|date|datetime|timems|unixreviewtime",
    "rating": r"rating|overall|stars",
}
TITLE_LINES = 20
# Each one's column in MovieLens's files, which have no headings.
_MOVIELENS = {"user": 0, "item": 1, "time": 3, "rating": 2}


class _Wanted(NamedTuple):
    roles: list[str]
    given: list[str] | None  # From --columns.

    @property
    def names(self) -> str:
        return f"{', '.join(self.roles[:-1])} and {self.roles[-1]}"

    @property
    def ask(self) -> str:
        return f"Give --columns {','.join(self.roles).upper()}, by name or by number from 1"


def _plain(heading: str) -> str:
    return re.sub(r":\w+$|[\s_\"-]", "", heading.lower())


def _columns_named(fields: list[str], wanted: _Wanted) -> list[int] | None:
    """None if the fields are not the headings."""
    names = [_plain(field) for field in fields]
    given = wanted.given
    patterns = (
        [re.escape(_plain(each)) for each in given]
        if given
        else map(HEADINGS.__getitem__, wanted.roles)
    )
    found = [[i for i, name in enumerate(names) if re.fullmatch(each, name)] for each in patterns]
    for place, each in enumerate(given or ()):
        if not found[place] and each.isdecimal() and int(each) <= len(fields):
            found[place] = [int(each) - 1]
    if not all(found):
        return None
    if not given and any(names[index] == "date" for index in found[2]):
        # A date is too coarse if there is better, but a "time" beside it may be of the day.
        finer = [index for index in found[2] if names[index] not in ("date", "time")]
        related = [i for i, name in enumerate(names) if re.search("date|time|hour|^ts$", name)]
        found[2] = finer or related
    for role, columns in zip(wanted.roles, found, strict=True):
        if len(columns) > 1:
            raise ValueError(
                f"expected one {role} column, got {[fields[i] for i in columns]}. {wanted.ask}"
            )
    return [columns[0] for columns in found]


def _fields_of(line: str, separator: str) -> list[str]:
    """Without their spaces and quotes, and without the empty ones at the end."""
    fields = [field.strip().strip('"').strip() for field in line.split(separator)]
    while fields and not fields[-1]:
        fields.pop()
    return fields


def _find_layout(lines: list[str], wanted: _Wanted) -> tuple[str, int, list[int]]:
    """The separator, the lines before the data, and the wanted columns."""
    given = wanted.given
    expected = (
        f"expected a line with the columns {given}"
        if given
        else f"expected a line that names {wanted.names} columns, or MovieLens's user, item, "
        "rating and time,"
    ) + f" in the first {TITLE_LINES} lines"
    by_number = given is not None and all(map(str.isdecimal, given))
    for number, line in enumerate(lines):
        for separator in ("::", *",;\t|"):
            fields = _fields_of(line, separator)
            # pandas is fast only with one character, so "::" has an empty column in its middle.
            step = len(separator)
            columns = _columns_named(fields, wanted) if len(fields) >= len(wanted.roles) else None
            if columns:
                is_data = by_number and re.search(r"\d", fields[columns[2]]) is not None
                return separator[0], number + (not is_data), [step * each for each in columns]
            if not given and len(fields) == 4 and all(re.fullmatch(r"[\d.]+", f) for f in fields):
                # An earlier line of as many fields has other headings, or is a faulty row.
                for earlier in lines[:number]:
                    if len(_fields_of(earlier, separator)) >= len(fields):
                        raise ValueError(f"{expected}, got {earlier!r}. {wanted.ask}")
                return separator[0], number, [step * _MOVIELENS[role] for role in wanted.roles]
    raise ValueError(f"{expected}, got {lines[0] if lines else ''!r:.200} at the top. {wanted.ask}")


def _open(path: Path) -> TextIO:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, "rt", encoding="utf-8-sig")


def _chosen(table: pd.DataFrame, wanted: _Wanted) -> pd.DataFrame:
    headings = list(map(str, table.columns))
    columns = _columns_named(headings, wanted)
    if columns is None:
        raise ValueError(f"expected {wanted.names} columns, got {headings}. {wanted.ask}")
    texts = table.iloc[:, columns].convert_dtypes().astype("string").fillna("")
    return texts.set_axis(wanted.roles, axis=1)


def _read_delimited(path: Path, lines: list[str], wanted: _Wanted) -> pd.DataFrame:
    separator, skipped, columns = _find_layout(lines, wanted)
    with _open(path) as file:
        table = pd.read_csv(
            file,
            sep=separator,
            skiprows=skipped,
            header=None,
            names=range(max(columns) + 1),
            usecols=columns,
            index_col=False,
            dtype=str,
            na_filter=False,
            skip_blank_lines=False,
        )
    table.index += skipped
    return table[columns].set_axis(wanted.roles, axis=1)


def read_log(
    path: Path, columns: str | None = None, with_ratings: bool = False
) -> tuple[pd.DataFrame, bool]:
    """The columns' texts by line and role, and whether the last line lacks its end."""
    given = None if columns is None else [each.strip() for each in columns.split(",")]
    wanted = _Wanted([*HEADINGS][: 3 + with_ratings], given)
    if given and (len(given) != len(wanted.roles) or len({*given} - {"", "0"}) < len(given)):
        count = "four" if with_ratings else "three"
        raise ValueError(f"expected {count} different columns, got {columns!r}. {wanted.ask}")
    is_open_ended = False
    try:
        if path.suffix.lower() == ".parquet":
            table = _chosen(pd.read_parquet(path), wanted).reset_index(drop=True)
        else:
            with _open(path) as file:
                lines = list(islice(file, TITLE_LINES))
                last = "".join(deque(file, 1) or lines[-1:])
            if "".join(lines).lstrip().startswith('{"'):
                with pd.read_json(
                    path,
                    lines=True,
                    chunksize=10**5,
                    dtype=False,
                    convert_dates=False,
                    encoding="utf-8-sig",
                ) as parts:
                    table = _chosen(pd.concat(map(_without_prose, parts)), wanted)
            else:
                table = _read_delimited(path, [line.rstrip() for line in lines], wanted)
                is_open_ended = not last.endswith("\n")
    except EOFError as error:
        raise ValueError(f"expected a whole file, got one that is cut off ({error})") from None
    table.index += 1
    return table.apply(lambda texts: texts.str.strip()), is_open_ended


def _without_prose(part: pd.DataFrame) -> pd.DataFrame:
    """A review's text would take most of the memory."""
    return part.assign(**dict.fromkeys({"reviewText", "text"} & {*part.columns}, ""))
