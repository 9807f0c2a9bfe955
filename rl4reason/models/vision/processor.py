"""Cuts an image into tiles as the model's Hugging Face processor does, and writes its prompt text.

Axis letters are those of `devices/arrays.py`.
"""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from rl4reason.models.architecture import Vision
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.files import read_json

if TYPE_CHECKING:
  from PIL import Image

FILE = "preprocessor_config.json"
_EDGE, _WHOLE = "<fake_token_around_image>", "<global-img>"
IDEFICS_TOKENS = (_EDGE, _WHOLE, "<image>")
_MAX_IMAGE_TOKENS = 2**16  # The limit for one image, whatever the processor's config allows.

Size = tuple[int, int]  # Width and height.


@dataclasses.dataclass(frozen=True, eq=False)
class Processor:
  """The image preprocessing of one model: resizing, tiling and cutting into patches."""

  vision: Vision
  config: Mapping[str, Any]  # The contents of preprocessor_config.json.

  @property
  def token(self) -> str:
    """The special token that stands for an image embedding in a prompt."""
    return "<image>" if self._is_tiled else "<|image_pad|>"

  @property
  def placeholder(self) -> str:
    """The text that a chat template writes for an image."""
    return self.token if self._is_tiled else f"<|vision_start|>{self.token}<|vision_end|>"

  def layout(self, size: Size) -> tuple[int, int, int]:
    """Returns the number of tiles of an image, and the rows and columns of tokens in each."""
    unit, (width, height) = self.vision.patch * self.vision.merge, self._resized(size)[-1]
    if not self._is_tiled:
      return 1, height // unit, width // unit
    parts, side = width * height // self.vision.tile**2, self.vision.tile // unit
    return parts + (parts > 1), side, side

  def frame(self, size: Size) -> str:
    """Returns the text that an image's `token` expands to, with one `token` for each tile."""
    if not self._is_tiled:
      return self.token
    columns, rows = (x // self.vision.tile for x in self._resized(size)[-1])
    lines = [
      "".join(f"{_EDGE}<row_{r + 1}_col_{c + 1}>{self.token}" for c in range(columns)) + "\n"
      for r in range(rows)
    ]
    return ("".join(lines) + "\n") * (rows * columns > 1) + f"{_EDGE}{_WHOLE}{self.token}{_EDGE}"

  def patches(self, image: "Image.Image") -> np.ndarray:
    """Resizes and tiles an image, and returns its uint8 patches [I, J, P, F]."""
    vision, (count, rows, columns) = self.vision, self.layout(image.size)
    resample = self.config.get("resample", 1 if self._is_tiled else 3)  # Lanczos or bicubic.
    for size in self._resized(image.size):
      image = image.resize(size, resample)
    tiles, side = [image], vision.tile
    if count > 1:
      corners = [(x, y) for y in range(0, image.height, side) for x in range(0, image.width, side)]
      tiles = [image.crop((x, y, x + side, y + side)) for x, y in corners]
      tiles.append(image.resize((side, side), resample))
    m, p = vision.merge, vision.patch
    pixels = np.array(tiles)[:, : rows * m * p, : columns * m * p]
    cut = pixels.reshape(count, rows, m, p, columns, m, p, 3).transpose(0, 1, 4, 2, 5, 7, 3, 6)
    return cut.reshape(count, rows * columns, m * m, -1)

  def limited(self, tokens: int) -> "Processor":
    """Returns a processor that shrinks each image to at most `tokens` tokens."""
    vision, size = self.vision, self.config["size"]
    unit = vision.patch * vision.merge
    if self._is_tiled:
      if tokens < (each := (vision.tile // unit) ** 2):
        raise UserError(f"image_tokens must be at least {each}, which is one tile of this model.")
      side = min(math.isqrt(tokens // each - 1) * vision.tile, size["longest_edge"])
      changes: dict[str, Any] = {"size": {"longest_edge": side}}
      changes = changes if side > vision.tile else {"do_image_splitting": False}
    else:
      most = min(tokens * unit**2, size["longest_edge"])
      changes = {"size": {"shortest_edge": min(size["shortest_edge"], most), "longest_edge": most}}
    return Processor(vision, {**self.config, **changes})

  def files(self) -> dict[str, Mapping[str, Any]]:
    """Returns the JSON files that transformers needs to load this processor, by file name."""
    if not self._is_tiled:
      return {FILE: self.config}
    tokens = math.prod(self.layout((1, 1))[1:])
    outer = {"image_seq_len": tokens, "processor_class": "Idefics3Processor"}
    return {FILE: self.config, "processor_config.json": outer}

  @property
  def _is_tiled(self) -> bool:
    return self.vision.family == "idefics3"

  def _resized(self, size: Size) -> list[Size]:
    """Returns the sizes to which an image is scaled, in order. Idefics3 resizes it twice."""
    limits, tile = self.config["size"], self.vision.tile
    if not self._is_tiled:
      unit = self.vision.patch * self.vision.merge
      return [fitted(size, unit, limits["shortest_edge"], limits["longest_edge"])]
    upright, long = size[1] > size[0], limits["longest_edge"]

    def short_side(long: int, like: Size) -> int:
      ratio = like[0] / like[1]
      return int(long * ratio if upright else long / ratio)

    def oriented(long: int, short: int) -> Size:
      return (short, long) if upright else (long, short)

    short = short_side(long, size)
    first = oriented(long, max(1, short + short % 2))
    if not self.config.get("do_image_splitting", True):
      return [first, (tile, tile)]
    long += -long % tile
    short = max(1, short_side(long, first))
    return [first, oriented(long, short + -short % tile)]


def fitted(size: Size, unit: int, least: int, most: int) -> Size:
  """Returns the nearest size in multiples of `unit` with `least` to `most` pixels, as Qwen does."""
  sides, area = [round(x / unit) for x in size], math.prod(size)
  if math.prod(sides) * unit**2 > most:
    sides = [math.floor(x / math.sqrt(area / most) / unit) for x in size]
  elif math.prod(sides) * unit**2 < least:
    sides = [math.ceil(x * math.sqrt(least / area) / unit) for x in size]
  return max(1, sides[0]) * unit, max(1, sides[1]) * unit


def read_processor(folder: Path, vision: Vision) -> Processor:
  """Reads the image processor's settings from a Hugging Face folder.

  They are in preprocessor_config.json, though transformers 5 may put them in processor_config.json.
  """
  outer = folder / "processor_config.json"
  config = read_json(outer).get("image_processor") if outer.exists() else None
  if config is None and not (folder / FILE).exists():
    raise UserError(f"{folder} has no {FILE}. Save the model's processor beside it.")
  config = dict(config or read_json(folder / FILE))
  for step in ("do_resize", "do_rescale", "do_normalize"):
    if config.get(step) is False:
      raise UserError(f"{folder}: an image processor with {step}=false is not supported.")
  try:
    size = dict(config.get("size") or {})
    if vision.family != "idefics3":
      for edge, older in (("shortest_edge", "min_pixels"), ("longest_edge", "max_pixels")):
        size[edge] = int(config.pop(older, None) or size.get(edge) or size.pop(older))
    mean, spread = (tuple(map(float, config[name])) for name in ("image_mean", "image_std"))
    vision = dataclasses.replace(vision, mean=mean, spread=spread)
    return Processor(vision, config | {"size": size}).limited(_MAX_IMAGE_TOKENS)
  except (KeyError, TypeError, ValueError) as error:
    raise UserError(f"{folder}: the image processor's settings are faulty ({error!r}).") from None


def plain_processor(vision: Vision) -> Processor:
  """Returns a default processor for a model without files. For Idefics3, an image is one tile."""
  config: dict[str, Any] = {"image_mean": vision.mean, "image_std": vision.spread}
  if vision.family != "idefics3":
    limits = {"shortest_edge": 56**2, "longest_edge": 16_384 * 28**2}
    return Processor(vision, config | {"size": limits})
  config |= {key: {"longest_edge": vision.tile} for key in ("size", "max_image_size")}
  names = {"image_processor_type": "Idefics3ImageProcessor", "processor_class": "Idefics3Processor"}
  return Processor(vision, config | names | {"do_image_splitting": False})
