"""From a path to rows: tells formats apart by their content, and finds a folder's splits."""

import collections
import contextlib
import functools
import gzip
import io
import itertools
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from rl4reason.data.fields import FieldNames, header_score, plain_name
from rl4reason.data.formats import Row, arrow, tfds
from rl4reason.data.formats.json_rows import read_json_rows
from rl4reason.data.formats.tables import Table
from rl4reason.data.formats.text import read_pieces
from rl4reason.runtime.errors import UserError, abridge
from rl4reason.runtime.files import PathLike, read_json
from rl4reason.workdirs.workdir import Workdir

_JSON = (".json", ".jsonl", ".ndjson")
_SUFFIXES = (*_JSON, ".csv", ".tsv", ".parquet", ".arrow")
_ARCHIVES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
_SHARD = re.compile(r"-(\d+)-of-(\d+).*")


def open_splits(source: str | Path, names: FieldNames) -> dict[str, Iterable[Row]]:
  """Returns the rows of each split, which are read on demand. A single file is the split ""."""
  if isinstance(source, str):
    return dict((arrow if source.startswith(arrow.PREFIX) else tfds).open_splits(source))
  if not source.is_dir():
    return {"": read_rows(source, names)}
  if prepared := tfds.prepared_folder(source):
    return dict(tfds.open_splits(prepared))
  files: dict[str, list[Path]] = collections.defaultdict(list)
  if (index := source / "dataset_dict.json").is_file():
    files.update({name: _saved_files(source / name) for name in read_json(index).get("splits", ())})
  elif is_robo2vlm_output(source):
    for path in sorted(source.glob("[!.]*.parquet")):
      files[_SHARD.sub("", path.stem)].append(path)
  elif (source / "state.json").is_file():
    files[""] = _saved_files(source)
  else:
    for path in sorted([*source.iterdir(), *source.glob("data/*")]):
      if _suffix(path) in _SUFFIXES and not path.name.startswith((".", "dataset_info")):
        files[_SHARD.sub("", path_stem(path))].append(path)
  if not files:
    raise UserError(f"The folder {source} holds no data file ({', '.join(_SUFFIXES)}).")
  return {split: _split_rows(paths, names) for split, paths in files.items()}


def is_remote(name: str) -> bool:
  """Returns whether `name` is that of a data set in TFDS or on the Hugging Face Hub."""
  return name.startswith((tfds.PREFIX, arrow.PREFIX))


def is_robo2vlm_output(folder: PathLike) -> bool:
  """Returns whether `folder` holds a data set that the `robo2vlm` command wrote."""
  workdir = Workdir(folder)
  return workdir.exists() and read_json(workdir.config).get("kind") == "robo2vlm"


def _split_rows(paths: Sequence[Path], names: FieldNames) -> Iterator[Row]:
  """Yields the rows of a split's files. If they are numbered shards, none may be missing."""
  shards = [match for path in paths if (match := _SHARD.search(path.name))]
  found, totals = {int(x[1]) for x in shards}, {int(x[2]) for x in shards}
  if shards and (totals != {len(found)} or len(found) != len(shards)):
    raise UserError(
      f"{paths[0].parent} has {len(shards)} file(s) of a split that should have "
      f"{' or '.join(map(str, sorted(totals)))}: {abridge(x.name for x in paths)}. "
      "Fetch one whole set of shards, or name the files that you want."
    )
  for path in paths:
    yield from read_rows(path, names)


def read_rows(
  path: Path, names: FieldNames | None = None, columns: Sequence[str] = ()
) -> Iterator[Row]:
  """Yields the rows of one file, which may be gzipped or a pipe.

  For a table that holds something other than examples, `columns` identifies the header line.
  """
  name = str(path)
  try:
    with contextlib.ExitStack() as stack:
      file: Any = stack.enter_context(path.open("rb"))
      if file.peek(2).startswith(b"\x1f\x8b"):
        file = stack.enter_context(gzip.GzipFile(fileobj=file))
      start = file.peek(64)
      if start.startswith(_ARCHIVES):
        raise UserError(f"{name} is a workbook or an archive. Save it as CSV, or unpack it.")
      if start.startswith(b"version https://git-lfs"):
        raise UserError(f"{name} is a Git LFS pointer, not the data. Run `git lfs pull`.")
      if start.startswith(arrow.MAGIC) or _suffix(path) in (".parquet", ".arrow"):
        yield from arrow.read_arrow_rows(file, name)
      else:
        yield from _text_rows(read_pieces(file, name), path, names or FieldNames(), columns)
  except (EOFError, zlib.error, gzip.BadGzipFile) as error:
    raise UserError(f"{name} is a damaged gzip file: {error}.") from None
  except OSError as error:
    raise UserError(f"Cannot read {name}: {error.strerror}.") from None


def read_table_bytes(data: bytes, name: str, columns: Sequence[str]) -> Iterator[Row]:
  """Yields the rows of a CSV file that is in memory. `columns` are as for `read_rows`."""
  pieces = read_pieces(io.BufferedReader(io.BytesIO(data)), name)
  return _text_rows(pieces, Path(name), FieldNames(), columns)


def path_stem(path: Path) -> str:
  """Returns a file's name without its extension and without a final ".gz"."""
  return Path(path.name.removesuffix(".gz")).stem


def _suffix(path: Path) -> str:
  return Path(path.name.lower().removesuffix(".gz")).suffix


def _saved_files(folder: Path) -> list[Path]:
  try:
    return [folder / entry["filename"] for entry in read_json(folder / "state.json")["_data_files"]]
  except (KeyError, TypeError):
    raise UserError(f"{folder / 'state.json'} does not list the data set's files.") from None


def _text_rows(
  pieces: Iterator[str], path: Path, names: FieldNames, columns: Sequence[str]
) -> Iterator[Row]:
  start = ""
  for piece in pieces:
    if (start := start + piece).strip():
      break
  else:
    return
  pieces = itertools.chain([start], pieces)
  score = functools.partial(header_score, names=names)
  if _suffix(path) in _JSON or re.match(r"\s*(\{|\[[ \t\[]*([{\r\n]|$))", start):
    yield from read_json_rows(pieces, str(path), score)
  else:
    table = Table(
      pieces, str(path), functools.partial(_names_columns, columns) if columns else score
    )
    yield from table.rows(names.decimal)


def _names_columns(columns: Sequence[str], cells: Sequence[str]) -> int:
  """Scores a line as a header. Wanted columns count most, then having more than one cell."""
  return min(len(cells), 2) + 2 * len({*map(plain_name, columns)} & {*map(plain_name, cells)})
