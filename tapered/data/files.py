"""Local files as lines or rows. `datasets` opens, decompresses and decodes them."""

import itertools
import json
import re
import tempfile
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from ..errors import TaperedError
from ..progress import progress
from .chats import is_chat
from .columns import Row, known_shapes
from .tables import table_rows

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
    size = None if path.suffix.lower() in _COMPRESSIONS else path.stat().st_size
    with progress(f"Reading {path.name}", total=size, unit="B", unit_scale=True, delay=2) as bar:
        for batch in _stream("text", path, encoding="utf-8-sig", keep_linebreaks=True, chunksize=1 << 20):
            for line in batch["text"]:
                if "\0" in line:
                    raise TaperedError("It holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
                yield line
                bar.update(len(line.encode()))


def read_parquet(path: Path) -> Iterator[Row]:
    from pyarrow.parquet import read_metadata

    rows = (
        dict(zip(batch, values, strict=True))
        for batch in _stream("parquet", path, batch_size=256)
        for values in zip(*batch.values(), strict=True)
    )
    count = None if path.suffix.lower() in _COMPRESSIONS else read_metadata(path).num_rows
    yield from progress(f"Reading {path.name}", rows, total=count, unit="row", delay=2)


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
        document, last = [], 0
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
    if ("\\ud" in text or "\\uD" in text) and (half := next((m for m in _ESCAPE.finditer(text) if m[1]), None)):
        line = first_line + text.count("\n", 0, half.start())
        raise TaperedError(f"Line {line} holds {half[0]}, which is half of a character. Remove it.")
    try:
        return json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        raise TaperedError(f"Line {first_line + error.lineno - 1} is not JSON ({error.msg}). Correct it.") from error


def _rows_of_document(document: Any) -> list[Any]:
    if isinstance(document, dict):  # one row, or a wrapper such as {"data": [{...}, {...}]}
        lists = [value for value in document.values() if isinstance(value, list) and value]
        if len(lists) == 1 and isinstance(lists[0][0], dict) and not is_chat(lists[0]):
            beside = {name.casefold(): value for name, value in document.items() if value is not lists[0]}
            is_row = known_shapes(beside, False) or lists[0][0].keys() == {"type", "text"}  # or content in parts
            return [document] if is_row else lists[0]
    return document if isinstance(document, list) and not is_chat(document) else [document]
