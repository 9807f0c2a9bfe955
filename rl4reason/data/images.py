"""Images, known by their content and loaded only when their pixels are needed."""

from __future__ import annotations

import base64
import dataclasses
import functools
import hashlib
import io
import os
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from rl4reason.runtime.errors import UserError

if TYPE_CHECKING:  # A run on text alone never imports PIL.
  from PIL import Image

MAX_PIXELS, MAX_BYTES, MAX_ASPECT = 2**26, 2**28, 200
KEY_BITS = 46
# PIL runs programs for some other formats.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM")
# A data URL, or how PNG, JPEG, GIF and WebP begin in base64.
_BASE64_IMAGE = re.compile(
  r"data:image/[\w+.-]+;base64,|iVBORw0KGgo|/9j/[A-Za-z0-9+/]{20}|R0lGOD|UklGR"
)


@dataclasses.dataclass(frozen=True, slots=True)
class Picture:
  """An image that is identified by its content and decoded only when `load` is called."""

  key: int  # Equal for equal content.
  size: tuple[int, int]  # Width and height, upright.
  load: Callable[[], Image.Image] = dataclasses.field(compare=False, repr=False)  # In RGB.

  def resized(self, size: tuple[int, int]) -> Picture:
    if size == self.size:
      return self
    return Picture(key_of(self.key, size), size, lambda: self.load().resize(size))

  def __reduce__(self) -> tuple[Any, ...]:
    """Pickles the pixels in place of `load`, so that one host can send the image to the others."""
    return Picture, (self.key, self.size, self.load().copy)

  def __deepcopy__(self, memo: Any) -> Picture:
    return self


Message = tuple[str | Picture, ...]


def key_of(*content: Any) -> int:
  """Hashes the bytes, texts and numbers that determine an image into that image's key."""
  digest = hashlib.blake2b(digest_size=8)
  for part in content:
    digest.update(part if isinstance(part, bytes) else ascii(part).encode())
  return int.from_bytes(digest.digest()) >> 64 - KEY_BITS


def as_picture(source: Any, folders: Sequence[Path] = ()) -> Picture:
  """Reads a path, bytes, base64, a PIL image, a uint8 array, or a `datasets` {bytes, path}.

  A relative path is sought in `folders` first.
  """
  from PIL import Image

  if isinstance(source, Mapping):
    source = source.get("bytes") or source.get("path")
  if isinstance(source, Picture):
    return source
  if isinstance(source, str) and _BASE64_IMAGE.match(source):
    try:
      source = base64.b64decode(source.rpartition(",")[2])
    except ValueError:
      raise UserError("An image in the data is damaged: it is not valid base64.") from None
  if isinstance(source, str) and source.startswith(("http://", "https://")):
    raise UserError(
      f"Images are never downloaded. Save {source:.200} as a file, and give its path."
    )
  if isinstance(source, str | os.PathLike):
    return _of_file(_found(Path(source).expanduser(), folders))
  if isinstance(source, bytes):
    return _of_bytes(lambda: source, "an image in the data")
  if isinstance(source, np.ndarray) and source.dtype == np.uint8 and source.ndim > 1:
    pixels = source[..., 0] if source.shape[2:] == (1,) else source
    source = Image.fromarray(pixels) if pixels.shape[2:] in ((), (3,), (4,)) else source
  if not isinstance(source, Image.Image):
    raise UserError(
      f"An image is a path, bytes, a PIL image or a uint8 array [H, W, 3], not {source!r:.60}."
    )
  _check_size(source.size, "the image")
  image = _upright_rgb(source)  # A copy, so that the caller may draw on the original.
  return Picture(key_of(image.size, image.tobytes()), image.size, image.copy)


def as_message(parts: Any) -> Message:
  """Converts text, an image or a list of both to a message. A `str` is never read as a path."""
  listed = parts if isinstance(parts, list | tuple) else [parts]
  return tuple(part if isinstance(part, str) else as_picture(part) for part in listed)


def pictures_in(message: Iterable[str | Picture]) -> list[Picture]:
  """Returns the images of a message, in order."""
  return [part for part in message if isinstance(part, Picture)]


def data_url(image: Image.Image) -> str:
  """Encodes an image as a PNG in a `data:` URL."""
  image.save(file := io.BytesIO(), "PNG")
  return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def _found(path: Path, folders: Sequence[Path]) -> Path:
  for candidate in (*(folder / path for folder in folders), path):
    if os.path.isfile(candidate):  # Unlike Path's, false for a name that is too long.
      return candidate.absolute()
  beside = f", neither here nor in {folders[0]}" if folders and not path.is_absolute() else ""
  raise UserError(f"There is no image file {path!s:.200}{beside}.")


def _of_file(path: Path) -> Picture:
  status = path.stat()
  if status.st_size > MAX_BYTES:
    raise UserError(f"{path} is larger than {MAX_BYTES >> 20} MiB, the limit for an image.")
  return _of_version(path, status.st_mtime_ns, status.st_size)


@functools.lru_cache(maxsize=2**16)  # Many questions may share a video's frames.
def _of_version(path: Path, modified: int, size: int) -> Picture:
  return _of_bytes(path.read_bytes, str(path))


def _of_bytes(read: Callable[[], bytes], name: str) -> Picture:
  size = _decoded(data := read(), name, _upright_size)
  return Picture(key_of(data), size, lambda: _decoded(read(), name, _upright_rgb))


def _decoded(data: bytes, name: str, use: Callable[[Image.Image], Any]) -> Any:
  from PIL import Image, UnidentifiedImageError

  try:
    with warnings.catch_warnings(action="ignore"):  # Of size, which is checked here.
      image = Image.open(io.BytesIO(data), formats=_FORMATS)
    _check_size(image.size, name)
    return use(image)
  except Image.DecompressionBombError:
    raise UserError(f"{name} has over {MAX_PIXELS:,} pixels. Scale it down.") from None
  except UnidentifiedImageError:
    raise UserError(f"{name} is no image in {', '.join(_FORMATS)} format.") from None
  except (OSError, ValueError, SyntaxError, EOFError) as error:
    raise UserError(f"{name} is a damaged image ({error}).") from None


def _check_size(size: tuple[int, int], name: str) -> None:
  if size[0] * size[1] > MAX_PIXELS:
    raise UserError(f"{name} has over {MAX_PIXELS:,} pixels: {size[0]} x {size[1]}. Scale it down.")
  if not min(size) or max(size) > MAX_ASPECT * min(size):
    raise UserError(f"{name} is {size[0]} x {size[1]}: over {MAX_ASPECT} times as long as wide.")


def _upright_size(image: Image.Image) -> tuple[int, int]:
  """Returns the size after EXIF rotation. It decodes the image too, to find damage before a run."""
  from PIL import ExifTags

  size = image.size
  image.draft(None, (1, 1))
  image.load()
  return size[::-1] if image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8) else size


def _upright_rgb(image: Image.Image) -> Image.Image:
  from PIL import Image, ImageOps

  image = ImageOps.exif_transpose(image)
  if image.mode.startswith("I"):  # PIL would clip 16 bits, not scale them.
    image = Image.fromarray((np.clip(np.asarray(image), 0, 2**16 - 1) >> 8).astype(np.uint8))
  if image.has_transparency_data:
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
  return image.convert("RGB")
