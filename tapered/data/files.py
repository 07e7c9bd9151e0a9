"""Local files as lines or rows. `datasets` opens, decompresses and decodes them."""

import csv
import itertools
import json
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from ..errors import TaperedError

Row = dict[str, Any]

_COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst", ".zip")
_FORMATS = {
    ".txt": "text",
    ".text": "text",
    ".md": "text",
    ".raw": "text",
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
}
_TITLE_ROWS = 10


def file_format(path: Path) -> str | None:
    """The format that a file's name announces, under any compression."""
    if path.suffix.lower() in _COMPRESSIONS:
        path = path.with_suffix("")
    return _FORMATS.get(path.suffix.lower())


def _stream(builder: str, path: Path, **options: Any) -> Iterator[dict[str, list[Any]]]:
    import datasets

    # `datasets` reads a path as a pattern or a URL. Under a plain name, brackets and colons cannot be mistaken.
    with tempfile.TemporaryDirectory() as folder:
        suffix = path.suffix.lower() if path.suffix.lower() in _COMPRESSIONS else ""
        link = Path(folder, f"data{suffix}")
        link.symlink_to(path.resolve())
        stream = datasets.load_dataset(
            builder, data_files=str(link), split="train", streaming=True, cache_dir=folder, **options
        )
        yield from stream.iter(batch_size=256)


def read_lines(path: Path) -> Iterator[str]:
    for batch in _stream("text", path, encoding="utf-8-sig", keep_linebreaks=True, chunksize=1 << 20):
        for line in batch["text"]:
            if "\0" in line:
                raise TaperedError("It holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
            yield line


def read_parquet(path: Path) -> Iterator[Row]:
    for batch in _stream("parquet", path, batch_size=256):
        for values in zip(*batch.values(), strict=True):
            yield dict(zip(batch, values, strict=True))


# JSON and CSV are parsed from lines because the typed readers change text: they take "2020-01-01" for a time, "007"
# for a number and a row's surplus cell for an index.


def read_json(path: Path) -> Iterator[Row]:
    """One value on each line, or one document that holds a list of rows."""
    lines = ((number, line) for number, line in enumerate(read_lines(path), 1) if line.strip())
    head = list(itertools.islice(lines, 2))
    if len(head) == 2 and _is_json(head[0][1]):
        values: Any = (_parse_json(line, number) for number, line in itertools.chain(head, lines))
    else:
        document = "".join(line for _, line in itertools.chain(head, lines))
        values = _rows_of_document(_parse_json(document or "[]", 1))
    for value in values:
        yield value if isinstance(value, dict) else {"text": value}


def _is_json(line: str) -> bool:
    try:
        json.loads(line)
    except json.JSONDecodeError:
        return False
    return True


def _parse_json(text: str, first_line: int) -> Any:
    try:
        return json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        raise TaperedError(f"Line {first_line + error.lineno - 1} is not JSON ({error.msg}). Correct it.") from error


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(turn, dict) and "role" in turn for turn in value)


def _rows_of_document(document: Any) -> list[Any]:
    if isinstance(document, dict):  # a wrapper such as {"data": [{...}, {...}]}
        lists = [value for value in document.values() if isinstance(value, list) and value]
        if len(lists) == 1 and "text" not in document and isinstance(lists[0][0], dict) and not is_chat(lists[0]):
            return lists[0]
    return document if isinstance(document, list) and not is_chat(document) else [document]


def read_csv(path: Path, wanted: Collection[str]) -> Iterator[Row]:
    """The rows under the header, which is the first line to name one of the `wanted` columns."""
    lines = itertools.dropwhile(lambda numbered: not numbered[1].strip(), enumerate(read_lines(path), 1))
    head = list(itertools.islice(lines, _TITLE_ROWS))
    if not head:
        return
    skipped, delimiter = _find_header([line for _, line in head], wanted)
    csv.field_size_limit(2**31 - 1)  # the default refuses a long document
    rows = (line for _, line in itertools.chain(head[skipped:], lines))
    is_spaced = f"{delimiter} " in head[skipped][1]  # otherwise a cell's leading space is part of its text
    reader = csv.reader(rows, delimiter=delimiter, strict=True, skipinitialspace=is_spaced)
    header = [name.strip() for name in next(reader)]
    if any(header.count(name) > 1 for name in header if name.casefold() in wanted):
        raise TaperedError(f"Its header repeats a name: {', '.join(header)}. Rename one column.")
    for cells in reader:
        if not any(cell.strip() for cell in cells):
            continue
        if len(cells) > len(header):
            raise TaperedError(
                f"Line {head[skipped][0] + reader.line_num - 1} has {len(cells)} cells, and the header has "
                f"{len(header)}. Put quotes round text that holds {delimiter!r}."
            )
        yield dict(itertools.zip_longest(header, cells, fillvalue=""))


def _find_header(lines: list[str], wanted: Collection[str]) -> tuple[int, str]:
    columns: list[str] = []
    for index, line in enumerate(lines):
        splits = {mark: [cell.strip() for cell in next(csv.reader([line], delimiter=mark))] for mark in ",;\t|"}
        delimiter = max(splits, key=lambda mark: len(splits[mark]))
        cells = [cell for cell in splits[delimiter] if cell]
        if any(cell.casefold() in wanted for cell in cells):
            return index, delimiter
        if len(cells) > 1:  # not a title or an empty row, so it is the header
            columns = cells
            break
        columns = columns or cells
    raise TaperedError(f"Its columns are: {', '.join(columns)[:300]}. Name the one to read with --text-column.")
