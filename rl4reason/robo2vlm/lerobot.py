"""LeRobot v2, with a file for each episode, and v3, with many episodes in a file."""

import functools
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from rl4reason.data.files import read_rows
from rl4reason.data.images import as_picture
from rl4reason.robo2vlm import episode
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
from rl4reason.runtime.files import read_json

_STATE = "observation.state"
_MOST_LOST_FRAMES = 2  # Recorders often lose the last frame or two of a video.
# Open and shut, by the start of `robot_type`. Newer recordings give both arms the last name.
_STROKES = dict.fromkeys(("so100", "so101", "so_follower"), (100, 0))


def list_episodes(root: Path, signals: Signals) -> list[Listed]:
  """Returns the episodes of a LeRobot folder, each with a function that loads it."""
  info = read_json(root / "meta/info.json")
  if not (version := str(info.get("codebase_version"))).startswith(("v2", "v3")):
    raise UserError(f"{root} is LeRobot {version}, and v2 and v3 are read.")
  try:
    signals = signals.over(_known(info), str(root), list(info["features"]))
    if any(x["dtype"] == "video" for x in info["features"].values()):
      episode.decoder()
    held_out = [_range(x) for name, x in info.get("splits", {}).items() if name != "train"]
    tasks = _tasks(root)
    return [
      Listed(
        str(row["episode_index"]),
        any(row["episode_index"] in x for x in held_out),
        functools.partial(_read, root, info, row, signals, tasks),
      )
      for row in _episode_rows(root, version)
    ]
  except (KeyError, TypeError, ValueError) as error:
    raise UserError(f"{root}/meta is not in LeRobot's form ({error!r}).") from None


def _range(text: str) -> range:
  return range(*map(int, text.split(":")))


def _episode_rows(root: Path, version: str) -> Iterator[dict[str, Any]]:
  many = sorted(root.glob("meta/episodes/*/*.parquet"))
  for path in many if version.startswith("v3") else [root / "meta/episodes.jsonl"]:
    for _, row in read_rows(path):
      yield {name: x for name, x in row.items() if not name.startswith("stats")}


def _tasks(root: Path) -> dict[int, str]:
  """Returns each task's text by its index. Version 3 keeps the text as a pandas index."""
  path = next(filter(Path.is_file, (root / f"meta/tasks.{x}" for x in ("parquet", "jsonl"))), None)
  rows = [row for _, row in read_rows(path)] if path else []
  return {row["task_index"]: row.get("task") or row.get("__index_level_0__", "") for row in rows}


def _known(info: dict[str, Any]) -> Signals:
  names = info["features"].get(_STATE, {}).get("names") or []
  names = next(iter(names.values())) if isinstance(names, dict) else names
  grippers = [i for i, name in enumerate(names) if "gripper" in str(name).lower()]
  kind = str(info.get("robot_type"))
  stroke = next((x for name, x in _STROKES.items() if kind.startswith(name)), (None, None))
  start = names.index("x") if "x" in names else 0
  has_position = names[start : start + 3] == ["x", "y", "z"]
  return Signals(
    f"{_STATE}[{grippers[0]}]" if len(grippers) == 1 else None,
    stroke[0],
    stroke[1],
    f"{_STATE}[{start}:{start + 3}]" if has_position else None,
  )


def _read(
  root: Path, info: dict[str, Any], row: dict[str, Any], signals: Signals, tasks: dict[int, str]
) -> Episode:
  import pyarrow.parquet

  features, index = info["features"], row["episode_index"]
  path = _path(root, info, row, "data")
  table = pyarrow.parquet.read_table(path, filters=[("episode_index", "=", index)])
  table = table.sort_by("frame_index")
  success = success_in(row, table.select(set(SUCCESS_FIELDS) & set(table.column_names)).to_pydict())
  table = table.slice(0, _steps_on_film(table, row, info))
  instructions = _instructions(table, row, tasks)
  table = table.slice((part := longest_task(instructions)).start, len(part))
  wanted = {*signals.columns(), _STATE, "timestamp"}
  columns = {name: table[name].to_pylist() for name in wanted.intersection(table.column_names)}

  film = functools.cache(episode.Video)

  def image(key: str, step: int) -> Image.Image:
    if features[key]["dtype"] == "image":
      return as_picture(table[key][step].as_py(), [root]).load()
    start, end = (row.get(f"videos/{key}/{x}_timestamp") for x in ("from", "to"))
    seconds = (start or 0) + np.ravel(columns["timestamp"])[step]
    # The frame at `to_timestamp` is the next episode's first.
    seconds = seconds if end is None else min(seconds, end - 1 / info["fps"])
    return film(_path(root, info, row, "video", key)).frame_at(seconds)

  def depth(key: str, step: int) -> np.ndarray:
    value = table[key][step].as_py()
    is_file = isinstance(value, dict)
    return in_metres(Image.open(io.BytesIO(value["bytes"]), formats=["PNG"]) if is_file else value)

  # Depth in a video has lost its scale.
  depths = {_camera(key): key for key in table.column_names if "depth" in key}
  cameras = [
    Camera(
      name := _camera(key),
      functools.partial(image, key),
      functools.partial(depth, depths[name]) if name in depths else None,
    )
    for key, feature in features.items()
    if feature["dtype"] in ("video", "image") and "depth" not in key
  ]
  read, joints = signals.read(columns), None
  if _STATE in columns:
    state = np.array(columns[_STATE], float).reshape(len(table), -1)
    own = re.fullmatch(rf"{_STATE}\[(-?\d+)\]", str(signals.gripper))
    joints = np.delete(state, [int(own[1])] if own else [], axis=1)
  return Episode(instructions[part.start], success, cameras=cameras, joints=joints, **read)


def _steps_on_film(table: Any, row: dict[str, Any], info: dict[str, Any]) -> int:
  """Returns how many steps have a frame of this episode in every video."""
  seconds = [
    end - row[name.replace("/to_", "/from_")]
    for name, end in row.items()
    if name.endswith("/to_timestamp") and end is not None
  ]
  if not seconds:
    return len(table)
  times = np.ravel(table["timestamp"].to_pylist())
  count = int((times < min(seconds) - 0.5 / info["fps"]).sum())
  if count < len(table) - _MOST_LOST_FRAMES:
    raise UserError(f"Its video ends after {count} of its {len(table)} steps")
  return count


def _instructions(table: Any, row: dict[str, Any], tasks: dict[int, str]) -> list[str]:
  """Returns the task of each step. Without a `task_index`, that is the episode's only task."""
  listed = row.get("tasks", row.get("task")) or [""]
  listed = [listed] if isinstance(listed, str) else listed
  if "task_index" in table.column_names and tasks:
    return [tasks[index] for index in np.ravel(table["task_index"].to_pylist()).tolist()]
  return [listed[0] if len(set(listed)) == 1 else ""] * len(table)


def _camera(key: str) -> str:
  """Returns the name that a camera's image and depth columns share."""
  return re.sub(r"^observation\.|images?[._]|[._]?depths?[._]?", "", key)


def _path(root: Path, info: dict[str, Any], row: dict[str, Any], kind: str, key: str = "") -> Path:
  prefix, index = f"videos/{key}/" if key else "data/", row["episode_index"]
  values = {"video_key": key, "episode_index": index, "episode_chunk": index // info["chunks_size"]}
  values |= {name: row.get(prefix + name) for name in ("chunk_index", "file_index")}
  # Not `str.format`, whose fields can reach into objects.
  pattern = info[f"{kind}_path"]
  return root / re.sub(r"\{(\w+):?(0\dd)?\}", lambda x: format(values[x[1]], x[2] or ""), pattern)
