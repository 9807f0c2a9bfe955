"""Single frames of a video."""

import math
from pathlib import Path
from typing import Any

from PIL import Image

from rl4reason.runtime.errors import UserError

_PIXELS_KEPT = 2**24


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
