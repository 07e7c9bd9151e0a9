"""Local files as lines or rows. `datasets` opens, decompresses and decodes them."""

import contextlib
import itertools
import json
import re
import tempfile
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import TaperedError
from ..progress import progress
from .chats import is_chat
from .columns import Row, known_shapes
from .tables import table_rows
from .values import WrittenNumber, parse_json, without_nulls

_BATCH_ROWS = 256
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
# One JSON escape, or a pair that makes one character. The group is half of such a pair.
_ESCAPE = re.compile(r"\\(?:ud[89ab]..\\ud[c-f]..|(ud[89a-f]..)|.)", re.IGNORECASE)


def file_format(path: Path) -> str | None:
    """The format that a file's name announces, under any compression."""
    if path.suffix.lower() == ".zip" and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            inner = [name for name in archive.namelist() if not name.startswith("__MACOSX") and name[-1] != "/"]
        path = Path(inner[0]) if len(inner) == 1 and Path(inner[0]).suffix else path.with_suffix("")
    elif path.suffix.lower() in _COMPRESSIONS:
        path = path.with_suffix("")
    return _FORMATS.get(path.suffix.lower())


@contextlib.contextmanager
def _opened(builder: str, path: Path, **options: Any) -> Iterator[Any]:
    import datasets

    # `datasets` reads a path as a pattern or a URL. Under a plain name, brackets and colons cannot be mistaken.
    with tempfile.TemporaryDirectory() as folder:
        suffix = path.suffix.lower() if path.suffix.lower() in _COMPRESSIONS else ""
        link = Path(folder, f"data{suffix}")
        link.symlink_to(path.resolve())
        yield datasets.load_dataset(
            builder,
            data_files=str(link),
            split="train",
            streaming=True,
            cache_dir=folder,
            **options,
        )


def read_lines(path: Path) -> Iterator[str]:
    """The lines of a text file, with their ends."""
    size = None if path.suffix.lower() in _COMPRESSIONS else path.stat().st_size
    with (
        progress(f"Reading {path.name}", total=size, unit="B", unit_scale=True, delay=2) as bar,
        _opened("text", path, encoding="utf-8-sig", keep_linebreaks=True, chunksize=1 << 20) as stream,
    ):
        for batch in stream.iter(batch_size=_BATCH_ROWS):
            for line in batch["text"]:
                if "\0" in line:
                    raise TaperedError("It holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
                yield line
                bar.update(len(line.encode()))


def read_parquet(path: Path) -> Iterator[Row]:
    """The rows of a Parquet file."""
    from pyarrow.parquet import read_metadata

    count = None if path.suffix.lower() in _COMPRESSIONS else read_metadata(path).num_rows
    with _opened("parquet", path, batch_size=_BATCH_ROWS) as stream:
        yield from progress(f"Reading {path.name}", arrow_rows(stream), total=count, unit="row", delay=2)


def arrow_rows(dataset: Any) -> Iterator[Row]:
    """The rows of a `datasets` object, without what Arrow added to them."""
    features = dataset.features or {}
    short_floats = [name for name, kind in features.items() if getattr(kind, "dtype", None) == "float32"]
    for batch in dataset.with_format(None).iter(batch_size=_BATCH_ROWS):
        for values in zip(*batch.values(), strict=True):
            row = {name: without_nulls(value) for name, value in zip(batch, values, strict=True)}
            for name in short_floats:  # as a Python float, 19.9 would gain digits
                if row[name] is not None:
                    row[name] = WrittenNumber(str(np.float32(row[name])))
            yield row


def read_csv(path: Path, wanted: Collection[str]) -> Iterator[Row]:
    """The rows under the header, which names one of the `wanted` columns."""
    is_tabbed = ".tsv" in (suffix.lower() for suffix in path.suffixes)
    return table_rows(read_lines(path), wanted, "\t,;|" if is_tabbed else ",;\t|")


# JSON is parsed from lines because the typed reader changes text: it takes "2020-01-01" for a time.
def read_json(path: Path) -> Iterator[Row]:
    """One value on each line, or one document that holds a list of rows."""
    lines = ((number, line) for number, line in enumerate(read_lines(path), 1) if line.strip())
    head = list(itertools.islice(lines, 2))
    if len(head) == 2 and _is_json(head[0][1]):
        values: Any = (_parse_json(line, number) for number, line in itertools.chain(head, lines))
    else:
        document = []
        last = 0
        for number, line in itertools.chain(head, lines):  # blank lines go back in, so that errors name the right one
            document.append("\n" * (number - last - 1) + line)
            last = number
        rows = _rows_of_document(_parse_json("".join(document) or "[]", 1))
        values = progress(f"Reading the rows of {path.name}", rows, unit="row", delay=2)
    for value in values:
        yield value if isinstance(value, dict) else {"text": value}


def _is_json(line: str) -> bool:
    try:
        json.loads(line)
    except json.JSONDecodeError:
        return False
    return True


def _parse_json(text: str, first_line: int) -> Any:
    if "\\ud" in text or "\\uD" in text:
        for escape in _ESCAPE.finditer(text):
            if escape[1]:
                line = first_line + text.count("\n", 0, escape.start())
                raise TaperedError(f"Line {line} holds {escape[0]}, which is half of a character. Remove it.")
    try:
        return parse_json(text.rstrip())
    except json.JSONDecodeError as error:
        raise TaperedError(f"Line {first_line + error.lineno - 1} is not JSON ({error.msg}). Correct it.") from error


def _rows_of_document(document: Any) -> list[Any]:
    if isinstance(document, dict):
        return _wrapped_rows(document) or [document]
    return document if isinstance(document, list) and not is_chat(document) else [document]


def _wrapped_rows(document: Row) -> list[Any]:
    """The rows in a wrapper such as {"data": [{...}, {...}]}, or none if the document is itself a row."""
    lists = [value for value in document.values() if isinstance(value, list) and value]
    if len(lists) != 1 or not isinstance(lists[0][0], dict) or is_chat(lists[0]):
        return []
    rows = lists[0]
    if rows[0].keys() == {"type", "text"}:  # content in parts
        return []
    columns = {name.casefold(): value for name, value in document.items()}
    for shape in known_shapes(columns, needs_answer=False):
        if any(columns[name] is not rows for name in shape):
            return []
    return rows
