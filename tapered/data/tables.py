"""CSV and TSV lines as rows. Cells stay text, where the typed readers would take "007" for a number."""

import csv
import itertools
import re
from collections.abc import Collection, Iterable, Iterator

from ..errors import TaperedError
from .columns import Row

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
    skipped, delimiter = _find_header([line for _, line in head], wanted, delimiters)
    csv.field_size_limit(2**31 - 1)  # the default refuses a long document
    spanned: list[tuple[int, str]] = []  # the lines of the row at hand

    def noted() -> Iterator[str]:
        for numbered in itertools.chain(head[skipped:], lines):
            spanned.append(numbered)
            yield numbered[1]

    is_spaced = f"{delimiter} " in head[skipped][1]  # otherwise a cell's leading space is part of its text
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
                yield dict(itertools.zip_longest(header, cells, fillvalue=""))
    except csv.Error as error:
        raise TaperedError(f"Line {spanned[0][0]} opens a quote that does not end its cell. {_QUOTES}") from error


def _check_row(cells: list[str], spanned: list[tuple[int, str]], header: list[str], delimiter: str) -> None:
    (first, _), (last, _) = spanned[0], spanned[-1]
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
        is_doubtful = len(split) > 1 < len(header) and all(are_rows) and all(_ID.fullmatch(row[0]) for row in split)
    if is_doubtful:
        raise TaperedError(f"Line {first} opens a quote that line {last} closes, across what look like rows. {_QUOTES}")


def _find_header(lines: list[str], wanted: Collection[str], delimiters: str) -> tuple[int, str]:
    """The header's index and delimiter. It names a `wanted` column, or is the one name above a single column."""
    seen: list[tuple[int, str, list[str]]] = []
    for index, line in enumerate(lines):
        splits = {mark: [cell.strip() for cell in next(csv.reader([line], delimiter=mark))] for mark in delimiters}
        delimiter = max(splits, key=lambda mark: len(splits[mark]))
        if cells := [cell for cell in splits[delimiter] if cell]:
            seen.append((index, delimiter, cells))
        if len(cells) > 1:  # not a title or an empty row, so no header comes after it
            break
    if named := [line for line in seen if any(cell.casefold() in wanted for cell in line[2])]:
        is_titled = len(named[-1][2]) > 1 and all(_NAME.fullmatch(cell.replace(" ", "_")) for cell in named[-1][2])
        return named[-1 if is_titled else 0][:2]
    are_names = [all(map(_NAME.fullmatch, cells)) for _, _, cells in seen]
    if are_names[:2] == [True, False] and len(seen[0][2]) == 1:
        return seen[0][:2]
    columns = next((cells for _, _, cells in seen if len(cells) > 1), seen[0][2] if seen else [])
    raise TaperedError(
        f"Its columns are: {', '.join(columns)[:300]}. Name the one to read with --text-column, or add a header."
    )
