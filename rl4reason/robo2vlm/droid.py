"""DROID in Ctrl-World's layout: annotation/SPLIT/ID.json, with a video for each camera."""

import functools
from pathlib import Path

from PIL import Image

from rl4reason.robo2vlm import episode
from rl4reason.robo2vlm.episode import Camera, Episode, Listed, Signals
from rl4reason.runtime.files import read_json

_CAMERAS, _HERTZ, _STRIDE = ("exterior 1", "exterior 2", "wrist"), 15, 3
_STATE = [f"observation.state.{x}_position" for x in ("gripper", "cartesian", "joint")]
_KNOWN = Signals(_STATE[0], 0, 1, f"{_STATE[1]}[0:3]")


def list_episodes(root: Path, signals: Signals) -> list[Listed]:
  """Lists the episodes under `root` without reading them. All splits but "train" are held out."""
  episode.decoder()
  signals = signals.over(_KNOWN, str(root), _STATE)
  return [
    Listed(
      f"{x.parent.name}/{x.stem}",
      x.parent.name != "train",
      functools.partial(_read, root, x, signals),
    )
    for x in sorted(root.glob("annotation/*/[!.]*.json"))
  ]


def _read(root: Path, path: Path, signals: Signals) -> Episode:
  row = read_json(path)
  cameras = [
    Camera(name, functools.partial(_image, episode.Video(root / entry["video_path"])))
    for name, entry in zip(_CAMERAS, row["videos"], strict=False)
  ]
  instruction = next(filter(None, row.get("texts", ())), "")
  success = None if row.get("success") is None else bool(row["success"])
  return Episode(instruction, success, cameras=cameras, stride=_STRIDE, **signals.read(row))


def _image(film: episode.Video, step: int) -> Image.Image:
  return film.frame_at(step / _HERTZ)
