"""CSV and TSV lines as rows. Cells stay text, where the typed readers would take "007" for a number."""

import csv
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from ..errors import TaperedError
from ..global_effects import allow_long_csv_cells
from .columns import Row, naming_advice, wanted_names
from .values import Cell

_TITLE_ROWS = 10
_NAME = re.compile(r"[A-Za-z_][\w.-]*")
_ID = re.compile(r"[\w.-]*\d[\w.-]*")
_QUOTES = 'Write a quote within a quoted cell as "", or save the rows as JSONL.'


def table_rows(text: Iterable[str], wanted: Collection[str], delimiters: str = ",;\t|") -> Iterator[Row]:
    """The rows under the header. Of `delimiters`, a header with one column is taken to have the first."""
    lines = itertools.dropwhile(lambda numbered: not numbered[1].strip(), enumerate(text, 1))
    head = list(itertools.islice(lines, _TITLE_ROWS))
    if not head:
        return
    allow_long_csv_cells()
    skipped, delimiter = _find_header([line for _, line in head], wanted, delimiters)
    spanned: list[tuple[int, str]] = []  # the lines of the row at hand

    def noted() -> Iterator[str]:
        for numbered in itertools.chain(head[skipped:], lines):
            spanned.append(numbered)
            yield numbered[1]

    is_spaced = _is_spaced(head[skipped][1], delimiter)
    reader = csv.reader(noted(), delimiter=delimiter, strict=True, skipinitialspace=is_spaced)
    try:
        header = [name.strip() for name in next(reader)]
        names = [name.casefold() for name in header]
        if any(names.count(name) > 1 for name in names if name in wanted):
            raise TaperedError(f"Its header repeats a name: {', '.join(header)}. Rename one column.")
        spanned.clear()
        for cells in reader:
            _check_row(cells, spanned, header, delimiter)
            spanned.clear()
            if any(cell.strip() for cell in cells) and cells != header:  # files joined end to end repeat it
                yield dict(itertools.zip_longest(header, map(Cell, cells), fillvalue=""))
    except csv.Error as error:
        raise TaperedError(f"Line {spanned[0][0]} opens a quote that does not end its cell. {_QUOTES}") from error


def _is_spaced(header: str, delimiter: str) -> bool:
    """Whether the file has a space after every delimiter. Otherwise a cell's leading space is part of its text."""
    outside_quotes = re.sub(r'"[^"]*"', '""', header)
    later_cells = outside_quotes.rstrip().split(delimiter)[1:]
    return bool(later_cells) and all(cell.startswith(" ") for cell in later_cells)


def _check_row(cells: list[str], spanned: list[tuple[int, str]], header: list[str], delimiter: str) -> None:
    (first, _) = spanned[0]
    (last, _) = spanned[-1]
    if len(cells) > len(header) and any(cell.strip() for cell in cells):
        raise TaperedError(
            f"Line {last} has {len(cells)} cells, and the header has {len(header)}. "
            f"Put quotes round text that holds {delimiter!r}."
        )
    split = [line.split(delimiter) for _, line in spanned if line.strip()] if last > first else []
    are_rows = [len(row) == len(header) for row in split]
    # Tab-separated files are often written with no quoting. Commas are common in text, so there it takes ids too.
    if delimiter in "\t|":
        is_doubtful = any(are_rows[1:])
    else:
        has_several = len(split) > 1 and len(header) > 1
        is_doubtful = has_several and all(are_rows) and all(_ID.fullmatch(row[0]) for row in split)
    if is_doubtful:
        raise TaperedError(f"Line {first} opens a quote that line {last} closes, across what look like rows. {_QUOTES}")


class _Line(NamedTuple):
    """A line near the top of a table, split by the delimiter that gives it the most cells."""

    position: int
    delimiter: str
    cells: list[str]  # those that hold anything

    def count_of(self, wanted: Collection[str]) -> int:
        return sum(cell.casefold() in wanted for cell in self.cells)

    @property
    def has_only_names(self) -> bool:
        return all(_NAME.fullmatch(cell.replace(" ", "_")) for cell in self.cells)


def _find_header(texts: list[str], wanted: Collection[str], delimiters: str) -> tuple[int, str]:
    """The header's index and delimiter. It names a `wanted` column, or is the one name above a single column."""
    lines = []
    for position, text in enumerate(texts):
        splits = {mark: next(csv.reader([text], delimiter=mark)) for mark in delimiters}
        delimiter = max(splits, key=lambda mark: len(splits[mark]))
        cells = [cell.strip() for cell in splits[delimiter] if cell.strip()]
        if cells:
            lines.append(_Line(position, delimiter, cells))
    header = _named_header(lines, wanted) or _lone_header(lines)
    if header is None:
        columns = next((line.cells for line in lines if len(line.cells) > 1), lines[0].cells if lines else [])
        advice = naming_advice([name.casefold() for name in columns])
        missing = "" if wanted == wanted_names(()) else f"It has no column {' or '.join(sorted(wanted))}. "
        raise TaperedError(
            f"{missing}Its columns are: {', '.join(columns)[:300]}. {advice} If those are not names, add a header."
        )
    return header.position, header.delimiter


def _named_header(lines: list[_Line], wanted: Collection[str]) -> _Line | None:
    """The first line that names a wanted column, unless that is a title, or a row under another header."""
    header = None
    for line in lines:
        if header is None and line.count_of(wanted):
            header = line
        elif header is not None and line.count_of(wanted) and len(line.cells) > 1:
            # A title may have a wanted word in it. The header under it has more, or is the first line of several names.
            is_under_lone_title = len(header.cells) == 1 and line.has_only_names
            if is_under_lone_title or (line.count_of(wanted) > header.count_of(wanted) and line.has_only_names):
                header = line
    if header is None:
        return None
    above = [line for line in lines if line.position < header.position and len(line.cells) > 1]
    is_surely_header = header.count_of(wanted) > 1 or all(len(line.cells) < len(header.cells) for line in above)
    if not is_surely_header and any(line.has_only_names for line in above):
        return None  # one of those may be the header, and this a row that holds the word
    return header


def _lone_header(lines: list[_Line]) -> _Line | None:
    """A single name, above text that is no name."""
    are_names = [all(_NAME.fullmatch(cell) for cell in line.cells) for line in lines[:2]]
    return lines[0] if are_names == [True, False] and len(lines[0].cells) == 1 else None
