"""The questions as a TFDS data set. TFDS's own builder would hold a gigabyte to shuffle."""

import contextlib
import io
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from rl4reason.data.formats.tfds import offline_tfds
from rl4reason.robo2vlm.shards import read_questions
from rl4reason.runtime.files import make_folder, remove, replacing

_NAME, _VERSION = "robo2vlm", "1.0.0"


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
