"""RLDS, the form of Open X-Embodiment: a TFRecord for each episode."""

import functools
import logging
import re
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from rl4reason.data.formats import tfds
from rl4reason.robo2vlm.episode import (
  SUCCESS_FIELDS,
  Camera,
  Episode,
  Listed,
  Signals,
  in_metres,
  longest_task,
  success_in,
)
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.settings import flatten

_log = logging.getLogger(__name__)
_KNOWN = {  # By the start of a data set's name.
  "bridge": Signals("state[6]", 1, 0, "state[0:3]"),
  "droid": Signals("gripper_position", 0, 1, "cartesian_position[0:3]"),
  "fractal20220817_data": Signals("gripper_closed", 0, 1, "base_pose_tool_reached[0:3]"),
  "kuka": Signals("gripper_closed", 0, 1),
}
_INSTRUCTIONS = ("language_instruction", "natural_language_instruction")
_OUTCOME = re.compile(r"/(success|failure)/")

_builder = functools.lru_cache(maxsize=1)(tfds.open_builder)


def list_episodes(folder: Path, signals: Signals) -> list[Listed]:
  """Returns the episodes of an RLDS folder, each with a function that loads it."""
  info = _builder(folder).info
  try:
    observed = info.features["steps"]["observation"]
  except KeyError:
    raise UserError(f"{folder} is a TFDS data set, but has no steps with observations.") from None
  known = next((x for name, x in _KNOWN.items() if info.name.startswith(name)), Signals())
  columns = list(flatten(_as_dict(observed)))
  if known.columns() and known.columns()[-1] not in columns:  # Releases of one set differ.
    known = Signals(known.gripper, known.gripper_open, known.gripper_closed)
  signals, listed = signals.over(known, info.name, columns), []
  for split in sorted(info.splits):
    paths = list(map(Path, info.splits[split].filepaths))
    if missing := [x for x in paths if not x.is_file()]:
      _log.warning("%d of %d files of the split %s are absent.", len(missing), len(paths), split)
    for shard, path in enumerate(paths):
      for number, offset in enumerate(tfds.record_offsets(path) if path.is_file() else ()):
        load = functools.partial(_read, folder, path, offset, signals)
        listed.append(Listed(f"{split}/{shard}/{number}", not split.startswith("train"), load))
  return listed


def _as_dict(feature: Any) -> Any:
  is_group = type(feature).__name__ == "FeaturesDict"
  return {name: _as_dict(x) for name, x in feature.items()} if is_group else feature


def _read(folder: Path, path: Path, offset: int, signals: Signals) -> Episode:
  record = _builder(folder).info.features.deserialize_example_np(tfds.read_record(path, offset))
  kept = (*_INSTRUCTIONS, *SUCCESS_FIELDS)
  steps = [flatten(x["observation"]) | {y: x[y] for y in kept if y in x} for x in record["steps"]]
  outcomes = {
    name: [x[name] for x in steps] for name in SUCCESS_FIELDS if steps and name in steps[0]
  }
  texts = [next((bytes(x[y]) for y in _INSTRUCTIONS if x.get(y)), b"") for x in steps]
  instructions = [text.decode(errors="replace") for text in texts]
  part = longest_task(instructions)
  columns = {name: [steps[n][name] for n in part] for name in (steps[0] if steps else ())}

  metadata = record.get("episode_metadata", {})
  success = success_in(metadata, record.get("attributes", {}), record, outcomes)
  # DROID records the outcome as a folder of its path.
  if success is None and (folder_name := _OUTCOME.search(str(metadata.get("file_path")))):
    success = folder_name[1] == "success"
  instruction = next((instructions[n] for n in part if instructions[n]), "")
  return Episode(instruction, success, cameras=_cameras(columns), **signals.read(columns))


def _cameras(columns: dict[str, list[Any]]) -> list[Camera]:
  def image(name: str, step: int) -> Image.Image:
    return Image.fromarray(columns[name][step])

  def depth(name: str, step: int) -> np.ndarray:
    return in_metres(columns[name][step])

  cameras = []
  for name, values in sorted(columns.items()):
    first = np.asarray(values[0])
    is_picture = first.dtype == np.uint8 and first.shape[2:] == (3,) and "depth" not in name
    if is_picture and first.any():  # A camera that an episode lacks is black.
      twin = re.sub("image|rgb", "depth", name)
      has_depth = twin != name and twin in columns
      deep = functools.partial(depth, twin) if has_depth else None
      cameras.append(Camera(name, functools.partial(image, name), deep))
  return cameras
