"""Reads who did what when, from one of MovieLens's files or a CSV file."""

import re
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from pandas.tseries.api import guess_datetime_format
from torch import Tensor

# The headings that are understood, in lower case and without spaces, underscores or a ":type".
HEADINGS = {
    "user": r"(user|customer)(id)?",
    "item": r"(item|movie|product)(id)?",
    "time": r"time|timestamp|date|datetime",
}
TITLE_LINES = 20
# The years 1954 to 2064, as a spreadsheet numbers their days.
SPREADSHEET_DAYS = (20000, 60000)
# In the year 5138; as milliseconds, in 1973.
LATEST_SECOND = 10**11
# Two to learn from, and one to hold out.
SHORTEST = 3


@dataclass(frozen=True)
class Histories:
    """Each user's items, numbered from 0, and their times in seconds, oldest first."""

    items: list[Tensor]
    times: list[Tensor]
    item_count: int

    @cached_property
    def transitions(self) -> list[NDArray[np.int64]]:
        """Each user's rows of item, time, next item and its time. NumPy slices faster."""
        events = (np.stack(pair, 1) for pair in zip(self.items, self.times, strict=True))
        return [np.hstack([each[:-1], each[1:]]) for each in events]


def _columns_named(fields: list[str]) -> list[int] | None:
    names = [re.sub(r":\w+$|[\s_\"-]", "", field.lower()) for field in fields]
    found = {
        role: [index for index, name in enumerate(names) if re.fullmatch(pattern, name)]
        for role, pattern in HEADINGS.items()
    }
    if not all(found.values()):
        return None
    for role, columns in found.items():
        if len(columns) > 1:
            raise ValueError(f"expected one {role} column, got {[fields[i] for i in columns]}")
    return [columns[0] for columns in found.values()]


def _fields_of(line: str, separator: str) -> list[str]:
    """Without their spaces and quotes, and without the empty ones at the end."""
    fields = [field.strip().strip('"').strip() for field in line.split(separator)]
    while fields and not fields[-1]:
        fields.pop()
    return fields


def _find_layout(lines: list[str]) -> tuple[str, int, list[int]]:
    """The separator, the lines before the data, and the user's, item's and time's columns."""
    expected = (
        "expected a line that names user, item and time columns, or MovieLens's user, item, rating "
        f"and time, in the first {TITLE_LINES} lines"
    )
    for number, line in enumerate(lines):
        for separator in ("::", *",;\t|"):
            fields = _fields_of(line, separator)
            # pandas is fast only with one character, so "::" has an empty column in its middle.
            step = len(separator)
            if columns := _columns_named(fields):
                return separator[0], number + 1, [step * column for column in columns]
            if len(fields) == 4 and all(re.fullmatch(r"[\d.]+", field) for field in fields):
                # An earlier line of as many fields has other headings, or is a faulty row.
                for earlier in lines[:number]:
                    if len(_fields_of(earlier, separator)) >= len(fields):
                        raise ValueError(f"{expected}, got {earlier!r}")
                return separator[0], number, [0, step, 3 * step]
    raise ValueError(f"{expected}, got {lines[0] if lines else ''!r} at the top")


def _as_dates(texts: "pd.Series[str]", time_format: str) -> "pd.Series[pd.Timestamp]":
    return pd.to_datetime(texts, format=time_format, errors="coerce", utc=True)


def _seconds(texts: "pd.Series[str]", time_format: str | None) -> "pd.Series[int]":
    first = texts.iloc[0]
    is_compact_date = texts.str.fullmatch(r"(19|20)\d\d[01]\d[0-3]\d").all()
    if time_format is None and re.fullmatch(r"-?\d+(\.\d*)?", first) and not is_compact_date:
        readings = [pd.to_numeric(texts.where(texts.str.fullmatch(r"-?\d{1,18}(\.\d*)?")))]
        if readings[0].between(*SPREADSHEET_DAYS).all():
            raise ValueError(f"expected Unix seconds or dates, got a spreadsheet's day, {first!r}")
        while (readings[0] >= LATEST_SECOND).all():  # Milliseconds or microseconds.
            readings[0] //= 1000
    else:
        formats = [time_format or "ISO8601"]
        if time_format is None and not re.match(r"\d{4}", first):
            morning = first.replace("PM", "AM")  # pandas cannot guess from an afternoon.
            guesses = {guess_datetime_format(morning, dayfirst=order) for order in (False, True)}
            formats = sorted(filter(None, guesses)) or formats
        epoch = pd.Timestamp(0, tz="UTC")
        readings = [(_as_dates(texts, each) - epoch).dt.total_seconds() for each in formats]
    whole = [reading for reading in readings if reading.notna().all()]
    if len(whole) == 1 or (whole and whole[0].equals(whole[1])):
        return whole[0].astype("int64")
    if whole:
        raise ValueError(
            f"expected --time-format, as the day of {first!r} may be its month, got none"
        )
    line = min(readings, key=lambda reading: reading.isna().sum()).isna().idxmax()
    raise ValueError(
        f"line {line}: expected Unix seconds or a date, alike on every line or as --time-format "
        f"says, got {texts.to_dict()[line]!r}"
    )


def read_histories(path: Path, time_format: str | None = None) -> Histories:
    """Leaves out users with under SHORTEST items. Items at one time keep the file's order."""
    with path.open(encoding="utf-8-sig") as file:
        separator, skipped, columns = _find_layout(
            [line.rstrip() for line in islice(file, TITLE_LINES)]
        )
    table = pd.read_csv(
        path,
        sep=separator,
        encoding="utf-8-sig",
        skiprows=skipped,
        header=None,
        names=range(max(columns) + 1),
        usecols=columns,
        index_col=False,
        dtype=str,
        na_filter=False,
        skip_blank_lines=False,
    )
    table = table[columns].set_axis(list(HEADINGS), axis=1).apply(lambda texts: texts.str.strip())
    table.index += skipped + 1
    table = table[(table != "").any(axis=1)]
    for role in HEADINGS:
        if (is_empty := table[role] == "").any():
            raise ValueError(f"line {is_empty.idxmax()}: expected the {role}, got nothing")
    table = table[table.groupby("user")["item"].transform("size") >= SHORTEST]
    if table.empty:
        raise ValueError(f"expected a user with at least {SHORTEST} items, got none")

    users, items = (torch.tensor(pd.factorize(table[role])[0]) for role in ("user", "item"))
    times = torch.tensor(_seconds(table["time"], time_format).to_numpy())
    order = times.argsort(stable=True)
    order = order[users[order].argsort(stable=True)]
    counts = users.bincount().tolist()
    return Histories(
        [*items[order].split(counts)], [*times[order].split(counts)], int(items.max()) + 1
    )
