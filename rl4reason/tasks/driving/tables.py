"""nuScenes' own tables, which Lyft's data set shares."""

import collections
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rl4reason.data.files import read_rows
from rl4reason.runtime.errors import UserError, suggest
from rl4reason.tasks.driving.recordings import KeyFrame, kind_of, transform

_LIDAR = "LIDAR_TOP"


def read_tables(folder: Path, scenes: Sequence[str]) -> list[list[KeyFrame]]:
  """The key frames of each drive. Tables are streamed, since most of their rows are sweeps."""

  def rows(name: str) -> Iterator[dict[str, Any]]:
    return (row for _, row in read_rows(folder / f"{name}.json"))

  def column(name: str, field: str) -> dict[str, Any]:
    return {row["token"]: row[field] for row in rows(name)}

  names = column("scene", "name")
  if unknown := set(scenes) - set(names.values()):
    raise UserError(f"There is no scene {min(unknown)}. {suggest(min(unknown), names.values())}")
  samples = {
    x["token"]: x for x in rows("sample") if not scenes or names[x["scene_token"]] in scenes
  }
  channels = column("sensor", "channel")
  sensors = {x["token"]: x for x in rows("calibrated_sensor")}
  data = collections.defaultdict[str, dict[str, Any]](dict)
  for row in rows("sample_data"):
    if row["is_key_frame"] and row["sample_token"] in samples:
      channel = channels[sensors[row["calibrated_sensor_token"]]["sensor_token"]]
      data[row["sample_token"]][channel] = row
  wanted = {data[token][_LIDAR]["ego_pose_token"] for token in samples}
  poses = {x["token"]: _placed(x) for x in rows("ego_pose") if x["token"] in wanted}
  categories, instances = column("category", "name"), column("instance", "category_token")
  boxes = collections.defaultdict(list)
  for row in rows("sample_annotation"):
    if row["sample_token"] in samples:
      kind = kind_of(categories[instances[row["instance_token"]]])
      numbers = [*row["translation"], *_placed(row)[:3, 0], *row["size"][:2]]
      boxes[row["sample_token"]].append((np.array(numbers), kind))

  def key_frame(token: str) -> KeyFrame:
    lidar, numbers = data[token][_LIDAR], np.reshape([x for x, _ in boxes[token]], (-1, 8))
    pose = poses[lidar["ego_pose_token"]] @ _placed(sensors[lidar["calibrated_sensor_token"]])
    paths = {channel: row["filename"] for channel, row in data[token].items()}
    kinds = [kind for _, kind in boxes[token]]
    return KeyFrame(token, pose, numbers[:, :3], numbers[:, 3:6], numbers[:, 6:], kinds, paths)

  drives, left = [], dict(samples)
  for token in [x for x, row in samples.items() if row["prev"] not in samples]:
    drives.append(list[KeyFrame]())
    while token in left:
      drives[-1].append(key_frame(token))
      token = left.pop(token)["next"]
  return list(filter(None, drives))


def _placed(row: dict[str, Any]) -> np.ndarray:
  return transform(row["translation"], row["rotation"])
