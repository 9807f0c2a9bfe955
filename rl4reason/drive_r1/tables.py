"""nuScenes' own tables, which Lyft's data set shares."""

import collections
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from rl4reason.data.files import read_rows
from rl4reason.drive_r1.frames import KeyFrame, kind_of, transform
from rl4reason.runtime.errors import UserError, suggest

Split = Literal["train", "val", "all"]

_LIDAR = "LIDAR_TOP"
# The numbers of nuScenes' 150 official validation scenes, as ranges from first to last.
_VALIDATION = (
  *((3, 3), (12, 18), (35, 36), (38, 39), (92, 110), (221, 221), (268, 278), (329, 332)),
  *((344, 346), (519, 524), (552, 565), (625, 627), (629, 630), (632, 638), (770, 771)),
  *((775, 775), (777, 778), (780, 784), (794, 800), (802, 802), (904, 917), (919, 931)),
  *((962, 963), (966, 969), (971, 972), (1059, 1073)),
)
_MINI_VALIDATION = ((103, 103), (916, 916))


def read_tables(folder: Path, scenes: Sequence[str], split: Split) -> list[list[KeyFrame]]:
  """Returns the key frames of each named scene, or with no names, of each scene in the split."""

  def rows(name: str) -> Iterator[dict[str, Any]]:
    return (row for _, row in read_rows(folder / f"{name}.json"))

  def column(name: str, field: str) -> dict[str, Any]:
    return {row["token"]: row[field] for row in rows(name)}

  names = column("scene", "name")
  if unknown := set(scenes) - set(names.values()):
    raise UserError(f"There is no scene {min(unknown)}. {suggest(min(unknown), names.values())}")
  chosen = set(scenes) or _scenes_of(split, set(names.values()), folder)
  samples = {x["token"]: x for x in rows("sample") if names[x["scene_token"]] in chosen}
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


def _scenes_of(split: Split, names: set[str], folder: Path) -> set[str]:
  ranges = _MINI_VALIDATION if "mini" in folder.name else _VALIDATION
  held_out = {f"scene-{n:04}" for first, last in ranges for n in range(first, last + 1)}
  by_split = {"train": names - held_out, "val": names & held_out, "all": names}
  if not by_split.get(split):
    raise UserError(f"{folder} has no scene in the split {split!r}. Choose train, val or all.")
  return by_split[split]


def _placed(row: dict[str, Any]) -> np.ndarray:
  return transform(row["translation"], row["rotation"])
