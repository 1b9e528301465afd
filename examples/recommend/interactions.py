"""Reads who did what when, from a log as data sets publish it."""

import argparse
import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from pandas.tseries.api import guess_datetime_format
from torch import Tensor

from log_files import read_log

# How programs write a missing value, in lower case.
MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n")
# The years 1954 to 2064, as a spreadsheet numbers their days.
SPREADSHEET_DAYS = (20000, 60000)
# In the year 5138; as milliseconds, in 1973.
LATEST_SECOND = 10**11
# Two to learn from, and one to hold out.
SHORTEST = 3
MOST_STARS = 5


@dataclass(frozen=True)
class Histories:
    """Each user's items, numbered from 0, and their times in seconds, oldest first."""

    items: list[Tensor]
    times: list[Tensor]
    item_count: int
    ratings: list[Tensor] = field(default_factory=list)  # If they were asked for.

    @cached_property
    def transitions(self) -> list[NDArray[np.int64]]:
        """Each user's rows of item, time, next item and its time. NumPy slices faster."""
        events = (np.stack(pair, 1) for pair in zip(self.items, self.times, strict=True))
        return [np.hstack([each[:-1], each[1:]]) for each in events]


def add_log_options(parser: argparse.ArgumentParser, columns: str = "USER,ITEM,TIME") -> None:
    parser.add_argument("--time-format", help="of the file's dates, such as %%d/%%m/%%Y")
    parser.add_argument("--columns", metavar=columns, help="by name, or by number from 1")


def _as_dates(texts: "pd.Series[str]", time_format: str) -> "pd.Series[pd.Timestamp]":
    return pd.to_datetime(texts, format=time_format, errors="coerce", utc=True)


def _seconds(texts: "pd.Series[str]", time_format: str | None) -> "pd.Series[float]":
    """With their fractions, which order the items of one second."""
    first = texts.iloc[0]
    is_compact_date = texts.str.fullmatch(r"(19|20)\d\d[01]\d[0-3]\d").all()
    if time_format is None and re.fullmatch(r"-?\d+(\.\d*)?", first) and not is_compact_date:
        readings = [pd.to_numeric(texts.where(texts.str.fullmatch(r"-?\d{1,18}(\.\d*)?")))]
        if readings[0].between(*SPREADSHEET_DAYS).all():
            raise ValueError(f"expected Unix seconds or dates, got a spreadsheet's day, {first!r}")
        while (readings[0] >= LATEST_SECOND).all():  # Milliseconds or microseconds.
            readings[0] = readings[0] / 1000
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
        return whole[0]
    if whole:
        raise ValueError(
            f"expected --time-format, as the day of {first!r} may be its month, got none"
        )
    line = min(readings, key=lambda reading: reading.isna().sum()).isna().idxmax()
    raise ValueError(
        f"line {line}: expected Unix seconds or a date, alike on every line or as --time-format "
        f"says, got {texts.to_dict()[line]!r}"
    )


def _check_is_not_cut_off(texts: "pd.Series[str]") -> None:
    """The last line has no end, so its time may lack some digits."""
    last, others = texts.iloc[-1], texts.iloc[:-1]
    numbers = pd.to_numeric(texts, errors="coerce")
    if numbers.notna().all():
        is_short = 0 <= 5 * numbers.iloc[-1] < numbers.iloc[:-1].min()
    else:
        is_short = bool(others.str.match(r"\d{4}").all()) and len(last) < others.str.len().min()
    if is_short:
        raise ValueError(
            f"line {texts.index[-1]}: expected a time like the others, got {last!r}, as if the "
            "file were cut off. If it is whole, end that line"
        )


def _ratings(texts: "pd.Series[str]") -> Tensor:
    numbers = pd.to_numeric(texts.str.replace(",", "."), errors="coerce").astype(float)
    if not (is_stars := numbers.between(0, MOST_STARS)).all():
        line = is_stars.idxmin()
        raise ValueError(
            f"line {line}: expected 0 to {MOST_STARS} stars, got {texts.to_dict()[line]!r}"
        )
    return torch.tensor(numbers.to_numpy(np.float32))


def read_histories(
    path: Path,
    time_format: str | None = None,
    columns: str | None = None,
    with_ratings: bool = False,
) -> Histories:
    """Leaves out users with under SHORTEST items. Items at one time keep the file's order."""
    table, is_open_ended = read_log(path, columns, with_ratings)
    table = table[(table != "").any(axis=1)]
    for role in table.columns:
        if (is_missing := table[role].str.lower().isin(MISSING)).any():
            line = is_missing.idxmax()
            got = table[role][is_missing].iloc[0]
            raise ValueError(
                f"line {line}: expected the {role}, got {repr(got) if got else 'nothing'}"
            )
    if is_open_ended and len(table) > 1:
        _check_is_not_cut_off(table["time"])
    table = table[table.groupby("user")["item"].transform("size") >= SHORTEST]
    if table.empty:
        raise ValueError(f"expected a user with at least {SHORTEST} items, got none")

    users, items = (torch.tensor(pd.factorize(table[role])[0]) for role in ("user", "item"))
    seconds = _seconds(table["time"], time_format).to_numpy(np.float64)
    order = torch.tensor(seconds).argsort(stable=True)
    order = order[users[order].argsort(stable=True)]
    times, counts = torch.tensor(seconds).long(), users.bincount().tolist()
    ratings = [*_ratings(table["rating"])[order].split(counts)] if with_ratings else []
    return Histories(
        [*items[order].split(counts)], [*times[order].split(counts)], int(items.max()) + 1, ratings
    )
