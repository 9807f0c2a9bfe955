"""Planning examples from nuScenes, in either of its forms."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from rl4reason.data.example import Example
from rl4reason.drive_r1.drivelm import read_notes
from rl4reason.drive_r1.frames import STEPS, Frame
from rl4reason.drive_r1.infos import read_infos
from rl4reason.drive_r1.recordings import KeyFrame, frames_of
from rl4reason.drive_r1.tables import Split, read_tables
from rl4reason.drive_r1.wording import Wording
from rl4reason.runtime.errors import UserError, suggest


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
