"""One recorded attempt at a task, whatever file it came from."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from rl4reason.runtime.errors import UserError, abridge

MAX_STEPS = 1_000_000
SUCCESS_FIELDS = (
  "success",
  "is_success",
  "next.success",
  "episode_success",
  "is_episode_successful",
)

_PIXELS_KEPT = 2**24


class Calibration(NamedTuple):
  """A camera's pose and intrinsics, which project points into its image."""

  pose: np.ndarray  # x, y, z, roll, pitch, yaw: from the camera to the robot's base.
  intrinsics: np.ndarray  # [3, 3]

  def seen(self, points: np.ndarray) -> np.ndarray:
    """Points [..., 3] of the base as column, row and depth. Those behind the camera are NaN."""
    (cx, cy, cz), (sx, sy, sz) = np.cos(self.pose[3:]), np.sin(self.pose[3:])
    roll, pitch = [[1, 0, 0], [0, cx, -sx], [0, sx, cx]], [[cy, 0, sy], [0, 1, 0], [-sy, 0, cy]]
    rotation = np.array([[cz, -sz, 0], [sz, cz, 0], [0, 0, 1]]) @ pitch @ roll
    own = (points - self.pose[:3]) @ rotation
    depth = np.where(own[..., 2:] > 0, own[..., 2:], np.nan)
    return np.concatenate([(own @ self.intrinsics.T)[..., :2] / depth, depth], -1)


@dataclasses.dataclass(frozen=True)
class Camera:
  """A named camera, with functions that load its image and any depth map at a step."""

  name: str
  image: Callable[[int], Image.Image]  # Of a step.
  depth: Callable[[int], np.ndarray] | None = None  # [H, W] in metres.
  calibration: Calibration | None = None

  @property
  def on_wrist(self) -> bool:
    return any(word in self.name.lower() for word in ("wrist", "hand", "gripper"))


@dataclasses.dataclass(frozen=True)
class Episode:
  """The instruction, the robot's signals and the cameras of one attempt at a task."""

  instruction: str
  success: bool | None  # None where the data do not say.
  closure: np.ndarray  # [T], the share of the gripper's stroke: 0 is open and 1 is shut.
  cameras: Sequence[Camera]
  position: np.ndarray | None = None  # [T, 3] of the gripper, in metres.
  joints: np.ndarray | None = None  # [T, J]
  force: np.ndarray | None = None  # [T, F]
  stride: int = 1  # Only every so many steps have images.

  def __post_init__(self) -> None:
    if not 0 < len(self.closure) <= MAX_STEPS:
      raise UserError(f"It has {len(self.closure):,} steps, and the limits are 1 and {MAX_STEPS:,}")
    for name in ("closure", "position", "joints", "force"):
      values = getattr(self, name)
      if values is not None and not (
        len(values) == len(self.closure) and np.isfinite(values).all()
      ):
        raise UserError(f"Its {name} has gaps, or another length than its other signals")

  def calibrated(self, known: Mapping[str, Calibration]) -> "Episode":
    """Returns this episode with each camera's calibration, which `known` gives by camera name."""
    cameras = [dataclasses.replace(x, calibration=known.get(x.name)) for x in self.cameras]
    if unknown := set(known) - {x.name for x in cameras}:
      names = ", ".join(x.name for x in cameras)
      raise UserError(f"The calibration is for a camera '{min(unknown)}', and it has: {names}")
    return dataclasses.replace(self, cameras=cameras)


class Listed(NamedTuple):
  """An episode that is not read yet. It can be sent to another process."""

  name: str
  held_out: bool  # By the data set's own splits.
  load: Callable[[], Episode]


@dataclasses.dataclass(slots=True)
class Signals:
  """Where a data set keeps what. A signal is a column, or numbers of one, as in state[0:3]."""

  gripper: str | None = None
  gripper_open: float | None = None  # Its values when it is wide open, and shut on nothing.
  gripper_closed: float | None = None
  position: str | None = None
  force: str | None = None

  def over(self, known: "Signals", source: str, columns: Sequence[str]) -> "Signals":
    """Returns these settings, with those that are unset taken from the data set's `known` ones."""
    if self.gripper not in (None, known.gripper):
      known = Signals(position=known.position, force=known.force)
    given = {name: x for name, x in dataclasses.asdict(self).items() if x is not None}
    merged = dataclasses.replace(known, **given)
    if not merged.gripper:
      raise UserError(
        f"Which signal of {source} is the gripper? Name it, as in --gripper='state[6]'. "
        f"The columns are {abridge(columns, 20)}."
      )
    if None in (merged.gripper_open, merged.gripper_closed):
      raise UserError(
        f"Which way does {merged.gripper} of {source} run? Give its values with --gripper-open "
        "and --gripper-closed."
      )
    if merged.gripper_open == merged.gripper_closed:
      raise UserError("--gripper-open and --gripper-closed must differ.")
    for signal in filter(None, (merged.gripper, merged.position, merged.force)):
      if _parsed(signal)[0] not in columns:
        raise UserError(f"{source} has no {signal}. Its columns are {abridge(columns, 20)}.")
    return merged

  def columns(self) -> list[str]:
    return [_parsed(x)[0] for x in (self.gripper, self.position, self.force) if x]

  def read(self, columns: Mapping[str, Any]) -> dict[str, Any]:
    """Returns an `Episode`'s closure, position and force from the data set's columns."""
    gripper, position, force = (
      _taken(columns, x) if x else None for x in (self.gripper, self.position, self.force)
    )
    assert not (gripper is None or self.gripper_open is None or self.gripper_closed is None)
    if gripper.shape[1] != 1 or (position is not None and position.shape[1] != 3):
      raise UserError("The gripper must be 1 number and the position 3, as in state[0:3]")
    closure = (gripper[:, 0] - self.gripper_open) / (self.gripper_closed - self.gripper_open)
    return {"closure": closure, "position": position, "force": force}


def longest_task(instructions: Sequence[str]) -> range:
  """Returns the longest run of steps with one instruction, which is the part that is asked about.

  A step without an instruction belongs to the one before it, or at the start to the first one.
  """
  starts, current = [0], next(filter(None, instructions), "")
  for step, text in enumerate(instructions):
    if text and text != current:
      starts.append(step)
      current = text
  return max(itertools.starmap(range, itertools.pairwise([*starts, len(instructions)])), key=len)


def success_in(*sources: Mapping[str, Any]) -> bool | None:
  """Returns whether an episode succeeded, by the first of its records that says, or else None.

  A record holds either one value for the episode, or one for each step, of which any will do.
  """
  for source, name in itertools.product(sources, SUCCESS_FIELDS):
    if source.get(name) is not None:
      values = np.ravel(source[name]).astype(str)
      return bool(np.isin(np.char.lower(values), ("true", "1", "1.0", "success", "yes")).any())
  return None


def in_metres(depth: Any) -> np.ndarray:
  """Converts a depth map to metres, taking integers to be millimetres."""
  values = np.squeeze(depth)
  return values / 1000 if values.dtype.kind in "iu" else values


def _parsed(signal: str) -> tuple[str, slice]:
  name, _, inside = signal.removesuffix("]").partition("[")
  first, colon, last = inside.partition(":")
  try:
    if inside and not colon:
      return name, slice(int(first), int(first) + 1 or None)
    return name, slice(int(first or 0), int(last) if last else None)
  except ValueError:
    raise UserError(
      f"A signal is written like state, state[6] or state[0:3], not {signal}."
    ) from None


def _taken(columns: Mapping[str, Any], signal: str) -> np.ndarray:
  name, part = _parsed(signal)
  values = np.asarray(columns[name], float)
  return values.reshape(len(values), -1)[:, part]


def decoder() -> Any:
  """Imports PyAV, or raises `UserError` with the command that installs it."""
  try:
    import av
  except ImportError:
    raise UserError("Videos need PyAV. Run: pip install 'rl4reason[robot]'") from None
  return av


class Video:
  """Decodes single frames, and caches those between a key frame and the one that was asked for."""

  def __init__(self, path: Path) -> None:
    self._path, self._half_frame = path, 0.0
    self._kept: dict[float, Any] = {}  # By time.

  def frame_at(self, seconds: float) -> Image.Image:
    if not any(abs(time - seconds) <= self._half_frame for time in self._kept):
      self._decode_until(seconds)
    nearest = min(self._kept, key=lambda time: abs(time - seconds), default=math.inf)
    if abs(nearest - seconds) > 3 * self._half_frame:  # Recorders often lose the last frame.
      raise UserError(f"{self._path} has no frame at {seconds:.2f} s")
    return self._kept[nearest].to_image()

  def _decode_until(self, seconds: float) -> None:
    if not self._path.is_file():
      raise UserError(f"There is no video {self._path}")
    # As a file, so that no playlist in its place can name other files or hosts.
    with self._path.open("rb") as file, decoder().open(file, format="mp4") as container:
      stream = container.streams.video[0]
      stream.codec_context.thread_count = 1
      self._half_frame = 0.5 / float(stream.average_rate or 30)
      start = float((stream.start_time or 0) * stream.time_base)
      container.seek(int((start + seconds) / stream.time_base), stream=stream)
      for frame in container.decode(stream):
        while len(self._kept) * frame.width * frame.height > _PIXELS_KEPT:
          del self._kept[next(iter(self._kept))]
        self._kept[frame.time - start] = frame
        if frame.time - start >= seconds - self._half_frame:
          return
