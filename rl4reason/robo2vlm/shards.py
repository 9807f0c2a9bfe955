"""Stores questions as Parquet files, and as a TFDS data set."""

import contextlib
import dataclasses
import functools
import gc
import io
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rl4reason.data.formats.tfds import offline_tfds
from rl4reason.robo2vlm.episode import Calibration, Episode, Listed
from rl4reason.robo2vlm.phases import spans_of
from rl4reason.robo2vlm.questions import ask
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.files import make_folder, remove, replacing
from rl4reason.runtime.process import release_free_memory

_FOOTER = b"rl4reason.episodes"
_COLUMNS = {
  "id": pa.string(),
  "question": pa.string(),
  "choices": pa.list_(pa.string()),
  "correct_answer": pa.int64(),
  "image": pa.struct([("bytes", pa.binary()), ("path", pa.string())]),
  "tag": pa.string(),
  "episode": pa.string(),
}
# With this, Hugging Face's `datasets` decodes the images.
_FEATURES = {"huggingface": json.dumps({"info": {"features": {"image": {"_type": "Image"}}}})}

_NAME, _VERSION = "robo2vlm", "1.0.0"


@dataclasses.dataclass(frozen=True)
class Shard:
  """The episodes and settings from which one Parquet file is written."""

  path: Path
  episodes: Sequence[Listed]
  neighbours: Sequence[Listed]  # Of the same split. Their instructions are wrong choices.
  calibrations: Mapping[str, Mapping[str, Calibration]]  # By episode, then by camera.
  seed: int
  count: int
  assume_success: bool

  def is_done(self) -> bool:
    """Returns whether the file exists with no failed episode. A failed one is tried again."""
    try:
      reports = read_reports(self.path)
    except (OSError, KeyError, ValueError):
      return False
    return all("error" not in report for report in reports)

  def write(self) -> None:
    schema, reports = pa.schema(_COLUMNS, _FEATURES), []
    instructions = functools.cache(lambda: list(_instructions(self.neighbours)))
    with replacing(self.path) as scratch, pq.ParquetWriter(scratch, schema) as writer:
      for listed in self.episodes:
        reports.append(report := dict[str, Any](episode=listed.name))
        try:
          episode = self._completed(listed.name, listed.load())
          report["phases"] = spans = spans_of(episode)
          asked = ask(listed.name, episode, spans, self.seed, self.count, instructions)
        except Exception as error:  # Decoders and parsers have no common error.
          report["error"] = (str(error) if isinstance(error, UserError) else repr(error))[:500]
          continue
        tags = [row["tag"] for row in asked.rows]
        report |= {"questions": {x: tags.count(x) for x in tags}, "skipped": asked.skipped}
        writer.write_table(pa.Table.from_pylist(asked.rows, schema))
      writer.add_key_value_metadata({_FOOTER: json.dumps(reports)})
    gc.collect()  # Frames are large but few, so they do not set a collection off.
    pa.default_memory_pool().release_unused()
    release_free_memory()

  def _completed(self, name: str, episode: Episode) -> Episode:
    episode = episode.calibrated(self.calibrations[name])
    assumed = episode.success is None and self.assume_success
    return dataclasses.replace(episode, success=assumed or episode.success)


def read_reports(path: Path) -> list[dict[str, Any]]:
  """Reads each episode's report from the footer of a shard."""
  return json.loads((pq.read_metadata(path).metadata or {})[_FOOTER])


def read_questions(path: Path) -> Iterator[dict[str, Any]]:
  """Yields a shard's rows, reading one row group at a time."""
  with pq.ParquetFile(path) as file:
    for group in range(file.num_row_groups):
      yield from file.read_row_group(group, use_threads=False).to_pylist()


def _instructions(episodes: Sequence[Listed]) -> Iterator[str]:
  for listed in episodes:
    try:
      yield listed.load().instruction.strip()
    except Exception:  # It is reported in its own turn.
      continue


def write_tfds(home: Path, shards: Mapping[str, Sequence[Path]]) -> None:
  """Writes a TFDS data set under `home`, from each split's Parquet files that have rows."""
  from array_record.python.array_record_module import ArrayRecordWriter

  tfds, folder = offline_tfds(), home / _NAME / _VERSION
  text = tfds.features.Text
  features = tfds.features.FeaturesDict(
    {name: text() for name in ("id", "question", "tag", "episode")}
    | {"choices": tfds.features.Sequence(text()), "correct_answer": tfds.features.Scalar(np.int64)}
    | {"image": tfds.features.Image(encoding_format="jpeg")}
  )
  make_folder(folder.parent)
  with replacing(folder) as scratch:
    scratch.mkdir()
    splits = []
    for split, paths in shards.items():
      names = tfds.core.ShardedFileTemplate(
        data_dir=scratch, dataset_name=_NAME, split=split, filetype_suffix="array_record"
      )
      lengths, targets = [], names.sharded_filepaths(len(paths))
      for path, target in zip(paths, targets, strict=True):
        lengths.append(0)
        with contextlib.closing(
          ArrayRecordWriter(str(target), "group_size:1,uncompressed")
        ) as writer:
          for row in read_questions(path):
            writer.write(
              features.serialize_example(row | {"image": io.BytesIO(row["image"]["bytes"])})
            )
            lengths[-1] += 1
      size = sum(Path(x).stat().st_size for x in targets)
      splits.append(tfds.core.SplitInfo(split, lengths, size, filename_template=names))
    identity = tfds.core.DatasetIdentity(_NAME, tfds.core.Version(_VERSION), str(scratch), __name__)
    info = tfds.core.DatasetInfo(builder=identity, features=features)
    info.set_file_format("array_record")
    info.set_splits(tfds.core.SplitDict(splits))
    info.write_to_directory(scratch)
    remove(folder)
