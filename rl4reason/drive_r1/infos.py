"""The `infos` files of MMDetection3D, UniAD, VAD and GPT-Driver, as pickles or JSON."""

import dataclasses
import json
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rl4reason.drive_r1.frames import (
  STEPS,
  Agents,
  Frame,
  KeyFrame,
  agents_of,
  frames_of,
  kind_of,
  transform,
)
from rl4reason.runtime.errors import UserError

_LONGEST_GAP = 1.2e6  # Microseconds between key frames of one drive.
_NUMPY = ("_reconstruct", "_frombuffer", "scalar", "ndarray", "dtype")


class _DataOnly(pickle.Unpickler):
  def find_class(self, module: str, name: str) -> Any:
    is_array = module.partition(".")[0] == "numpy" and name in _NUMPY
    if not is_array and (module, name) not in (
      ("_codecs", "encode"),
      ("collections", "OrderedDict"),
    ):
      raise pickle.UnpicklingError(f"it would run {module}.{name}, and only arrays are loaded")
    return super().find_class(module.replace("numpy.core", "numpy._core"), name)


def read_infos(path: Path) -> Iterator[tuple[KeyFrame, Frame]]:
  """Yields each entry of an `infos` file as a key frame and a frame, in order of time."""
  drives: list[list[dict[str, Any]]] = []
  for info in sorted(_entries(path), key=lambda x: x["timestamp"]):
    if not drives or _is_apart(drives[-1][-1], info):
      drives.append([])
    drives[-1].append(info)
  for drive in drives:
    keys = list(map(_key_frame, drive))
    for info, key, frame in zip(drive, keys, frames_of(keys), strict=True):
      # A file may hold chosen frames without their neighbours.
      stored = _stored(info, frame) if "gt_ego_fut_trajs" in info else frame
      yield key, stored if len(stored.future) > len(frame.future) else frame


def _entries(path: Path) -> list[dict[str, Any]]:
  with path.open("rb") as file:
    try:
      found = _DataOnly(file).load() if file.peek(1)[:1] == b"\x80" else json.load(file)
    except (pickle.UnpicklingError, EOFError, ValueError, RecursionError) as error:
      raise UserError(f"Cannot read {path}: {error}.") from None
  if isinstance(found, dict) and "data_list" in found:
    raise UserError(f"{path} has MMDetection3D 1.1's `data_list`. Give nuScenes' tables instead.")
  return found.get("infos", list(found.values())) if isinstance(found, dict) else found


def _is_apart(earlier: dict[str, Any], later: dict[str, Any]) -> bool:
  gap = later["timestamp"] - earlier["timestamp"]
  unlinked = later.get("prev", earlier["token"]) != earlier["token"]
  return bool(
    gap > _LONGEST_GAP or unlinked or earlier.get("scene_token") != later.get("scene_token")
  )


def _boxes(info: dict[str, Any]) -> np.ndarray:
  """Returns boxes [N, 6] of x, y, z, width, length and heading, in the lidar's coordinates."""
  boxes = np.array(info.get("gt_boxes", ()), float)
  boxes = boxes[:, :7] if len(boxes) else np.zeros((0, 7))
  cars = boxes[[str(name).endswith("car") for name in info.get("gt_names", ())]]
  if len(cars) and np.median(cars[:, 3] - cars[:, 4]) > 0:
    raise UserError(
      "Its boxes have the length before the width, as since MMDetection3D 1.0. "
      "Give nuScenes' tables instead"
    )
  return np.column_stack([boxes[:, :5], -boxes[:, 6] - np.pi / 2])


def _key_frame(info: dict[str, Any]) -> KeyFrame:
  ego, lidar = (
    transform(info[f"{x}_translation"], info[f"{x}_rotation"]) for x in ("ego2global", "lidar2ego")
  )
  pose, boxes = ego @ lidar, _boxes(info)
  headings = np.column_stack([np.cos(boxes[:, 5]), np.sin(boxes[:, 5])]) @ pose[:3, :2].T
  centres = boxes[:, :3] @ pose[:3, :3].T + pose[:3, 3]
  kinds = [kind_of(str(name)) for name in info.get("gt_names", ())]
  paths = {name: camera["data_path"] for name, camera in info.get("cams", {}).items()}
  return KeyFrame(info["token"], pose, centres, headings, boxes[:, 3:5], kinds, paths)


def _stored(info: dict[str, Any], frame: Frame) -> Frame:
  """Returns the frame with the paths that the entry itself stores.

  GPT-Driver stores positions, including the origin. VAD stores the steps between positions.
  """
  past, future = (np.array(info[f"gt_ego_{x}_trajs"], float)[:, :2] for x in ("his", "fut"))
  if len(future) > STEPS:
    past, future = past[:-1], future[1 : 1 + STEPS]
  else:
    past, future = -past[::-1].cumsum(0)[::-1], future.cumsum(0)
  # Before a drive's start, the stored history is made up from its future.
  past = past[max(0, len(past) - info.get("frame_idx", len(past))) :]
  future = future[: int(np.sum(info.get("gt_ego_fut_masks", STEPS)))]
  boxes, kinds = frame.agents(0)
  moves, turns, known = (
    np.array(info[f"gt_agent_fut_{x}"], float).reshape(len(boxes), STEPS, size)
    for x, size in (("trajs", 2), ("yaw", 1), ("masks", 1))
  )

  def agents(step: int) -> Agents:
    change = np.concatenate([moves, 0 * moves, turns], -1)[:, :step].sum(1)
    seen = known[:, step - 1, 0] > 0 if step else np.ones(len(boxes), bool)
    return agents_of((boxes + change)[seen], list(kinds[seen]))

  return dataclasses.replace(frame, history=past, future=future, agents=agents)
