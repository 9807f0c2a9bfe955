"""Planning examples from nuScenes, in either of its forms, and DriveLM's questions about it."""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from rl4reason.data.example import Example
from rl4reason.data.images import as_picture
from rl4reason.drive_r1.frames import STEPS, Frame, KeyFrame, Notes, frames_of
from rl4reason.drive_r1.infos import read_infos
from rl4reason.drive_r1.tables import Split, read_tables
from rl4reason.drive_r1.wording import Wording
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


@dataclasses.dataclass(slots=True)
class NuScenes(Wording):
  """A source of planning examples from nuScenes. Calling it returns the examples."""

  path: str | os.PathLike[str]  # A folder of tables, such as v1.0-mini, or an infos file.
  cameras: Sequence[str] = ("CAM_FRONT",)
  root: str | os.PathLike[str] | None = None  # Holds samples/. By default, what holds `path`.
  scenes: Sequence[str] = ()  # Names in the tables. With none, `split` chooses.
  drivelm: str | os.PathLike[str] | None = None  # Its labels word the thoughts of its frames.
  complete: bool = True  # Leaves out frames with no past, or with under 3 s of future.
  split: Split = "train"  # The official part of the tables to take: "train", "val" or "all".

  def __call__(self) -> list[Example]:
    notes = read_notes(Path(self.drivelm).expanduser()) if self.drivelm else {}
    read = self._read()
    frames = [
      dataclasses.replace(frame, images=self._images(key), notes=notes.get(key.token))
      for key, frame in read
      if (len(frame.history) and len(frame.future) == STEPS)
      or (len(frame.future) and not self.complete)
    ]
    if not frames:
      needed = "a past and 3 s of future" if self.complete else "a future"
      raise UserError(f"None of the {len(read)} key frames of {self.path} has {needed}.")
    return self._examples(frames, os.fspath(self.path))

  def _read(self) -> list[tuple[KeyFrame, Frame]]:
    path = Path(self.path).expanduser()
    if not (path.is_file() or (path / "sample.json").is_file()):
      raise UserError(f"{path} is neither an infos file nor a folder of tables such as v1.0-mini.")
    if path.is_file() and self.scenes:
      raise UserError("An infos file has no names of scenes to choose by. Give the tables.")
    try:
      if path.is_file():
        return list(read_infos(path))
      drives = read_tables(path, self.scenes, self.split)
      return [pair for x in drives for pair in zip(x, frames_of(x), strict=True)]
    except (KeyError, TypeError, ValueError, IndexError) as error:
      raise UserError(f"{path} is not in nuScenes' form ({error!r:.200}).") from None

  def _images(self, key: KeyFrame) -> list[Path]:
    root, found = Path(self.root or Path(self.path).parent).expanduser(), []
    for camera in self.cameras:
      if camera not in key.image_paths:
        raise UserError(f"{self.path} has no camera {camera}. {suggest(camera, key.image_paths)}")
      # An infos file holds the paths of the machine that made it.
      stored = PurePosixPath(key.image_paths[camera])
      places = [root.joinpath(*stored.parts[-3:]), root / stored, root / f"{camera}.jpg"]
      if not (path := next(filter(Path.is_file, places), None)):
        raise UserError(f"There is no image {places[0]}. Set root, or cameras=() for text alone.")
      found.append(path)
    return found
