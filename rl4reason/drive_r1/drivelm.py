"""DriveLM: questions and answers about nuScenes' key frames. It has no trajectories."""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rl4reason.data.example import Example
from rl4reason.data.images import as_picture
from rl4reason.drive_r1.frames import Notes
from rl4reason.runtime.errors import UserError, suggest
from rl4reason.runtime.files import read_json

CAMERAS = (
  *("CAM_FRONT", "CAM_FRONT_LEFT", "CAM_FRONT_RIGHT"),
  *("CAM_BACK", "CAM_BACK_LEFT", "CAM_BACK_RIGHT"),
)


@dataclasses.dataclass(slots=True)
class DriveLm:
  """Reads DriveLM's questions for SFT when it is called. Each answer is also its trace."""

  path: str | os.PathLike[str]
  cameras: Sequence[str] = CAMERAS  # A question about an object in another's view is left out.

  def __call__(self) -> list[Example]:
    if unknown := set(self.cameras) - set(CAMERAS):
      raise UserError(f"There is no camera {min(unknown)}. {suggest(min(unknown), CAMERAS)}")
    path, examples = Path(self.path).expanduser(), []
    unseen = [f",{camera}," for camera in CAMERAS if camera not in self.cameras]
    for token, paths, pairs, _ in _key_frames(path):
      images = [as_picture(paths.get(camera, camera), [path.parent]) for camera in self.cameras]
      examples += [
        Example(ask, answer, answer, images=images, subject=area, origin=f"{path}, frame {token}")
        for area, ask, answer in pairs
        if not any(mark in ask + answer for mark in unseen)
      ]
    return examples


def read_notes(path: Path) -> dict[str, Notes]:
  """Builds a chain of thought from the labels of each key frame, keyed by the frame's token."""
  notes = {}
  for token, _, pairs, objects in _key_frames(path):
    safe, priority = (
      next((answer for _, ask, answer in pairs if words in ask), "Unknown.")
      for words in ("safe actions", "priority of the objects")
    )
    for tag, (name, _) in objects.items():
      priority = priority.replace(tag, name)
    notes[token] = Notes(
      f"Safe here: {safe}",
      ", ".join(name for name, _ in objects.values()) + "." if objects else "None.",
      f"In order of priority: {priority}",
      " ".join(f"The {name} is {x}." for name, x in objects.values() if x) or "None.",
    )
  return notes


def _key_frames(path: Path) -> Iterator[tuple[str, Any, list[Any], dict[str, tuple[str, str]]]]:
  try:
    for scene in read_json(path).values():
      for token, frame in scene["key_frames"].items():
        pairs = [(area, x["Q"], x["A"]) for area, asked in frame["QA"].items() for x in asked]
        objects = {
          tag: (x["Visual_description"].rstrip(".").lower(), (x["Status"] or "").lower())
          for tag, x in frame.get("key_object_infos", {}).items()
        }
        yield token, frame["image_paths"], [x for x in pairs if x[2]], objects
  except (KeyError, TypeError, AttributeError) as error:
    raise UserError(f"{path} is not in DriveLM's form ({error!r}).") from None
