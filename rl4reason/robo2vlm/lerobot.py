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
from rl4reason.robo2vlm import video
from rl4reason.robo2vlm.episode import Camera, Episode, Listed, Signals, in_metres
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.files import read_json

_STATE, _SUCCESS = "observation.state", "next.success"
# Open and shut, by the start of `robot_type`. Newer recordings give both arms the last name.
_STROKES = dict.fromkeys(("so100", "so101", "so_follower"), (100, 0))


def list_episodes(root: Path, signals: Signals) -> list[Listed]:
  info = read_json(root / "meta/info.json")
  if not (version := str(info.get("codebase_version"))).startswith(("v2", "v3")):
    raise UserError(f"{root} is LeRobot {version}, and v2 and v3 are read.")
  try:
    signals = signals.over(_known(info), str(root), list(info["features"]))
    if any(x["dtype"] == "video" for x in info["features"].values()):
      video.decoder()
    held_out = [_range(x) for name, x in info.get("splits", {}).items() if name != "train"]
    return [
      Listed(
        str(row["episode_index"]),
        any(row["episode_index"] in x for x in held_out),
        functools.partial(_read, root, info, row, signals),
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


def _read(root: Path, info: dict[str, Any], row: dict[str, Any], signals: Signals) -> Episode:
  import pyarrow.parquet

  features, index = info["features"], row["episode_index"]
  path = _path(root, info, row, "data")
  table = pyarrow.parquet.read_table(path, filters=[("episode_index", "=", index)])
  table = table.sort_by("frame_index")
  wanted = {*signals.columns(), _STATE, _SUCCESS, "timestamp"}.intersection(table.column_names)
  columns = {name: table[name].to_pylist() for name in wanted}

  film = functools.cache(video.Video)

  def image(key: str, step: int) -> Image.Image:
    if features[key]["dtype"] == "image":
      return as_picture(table[key][step].as_py(), [root]).load()
    seconds = row.get(f"videos/{key}/from_timestamp", 0) + np.ravel(columns["timestamp"])[step]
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
  success = bool(np.any(columns[_SUCCESS])) if _SUCCESS in columns else None
  return Episode(next(iter(row["tasks"]), ""), success, cameras=cameras, joints=joints, **read)


def _camera(key: str) -> str:
  """The name that a camera's image and depth columns share."""
  return re.sub(r"^observation\.|images?[._]|[._]?depths?[._]?", "", key)


def _path(root: Path, info: dict[str, Any], row: dict[str, Any], kind: str, key: str = "") -> Path:
  prefix, index = f"videos/{key}/" if key else "data/", row["episode_index"]
  values = {"video_key": key, "episode_index": index, "episode_chunk": index // info["chunks_size"]}
  values |= {name: row.get(prefix + name) for name in ("chunk_index", "file_index")}
  # Not `str.format`, whose fields can reach into objects.
  pattern = info[f"{kind}_path"]
  return root / re.sub(r"\{(\w+):?(0\dd)?\}", lambda x: format(values[x[1]], x[2] or ""), pattern)
