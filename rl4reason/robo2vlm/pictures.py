"""What a question shows: tiles with captions, and marks on an image."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from rl4reason.vilasr.environment import font

COLOURS = {
  "Red": "red",
  "Green": "lime",
  "Blue": "blue",
  "Yellow": "yellow",
  "Purple": "darkviolet",
}
LONGEST_SIDE = 1280
_LEAST_WIDTH, _CELL, _TEXT_LINES = 256, (400, 290), 11


def tiled(images: Sequence[Image.Image], captions: Sequence[str], across: int = 2) -> Image.Image:
  """Arranges captioned images in a grid with `across` columns."""
  across = min(across, len(images))
  width = min(max(_LEAST_WIDTH, *(x.width for x in images)), LONGEST_SIDE // across)
  height = max(round(x.height * width / x.width) for x in images)
  sheet = Image.new("RGB", (across * width, math.ceil(len(images) / across) * height))
  pen, letters = ImageDraw.Draw(sheet), font(max(14, width // 12))
  for number, (image, caption) in enumerate(zip(images, captions, strict=True)):
    left, top = number % across * width, number // across * height
    sheet.paste(ImageOps.pad(image, (width, height)), (left, top))
    if caption:
      pen.rectangle(pen.textbbox((left + 3, top), caption, letters), "black")
      pen.text((left + 3, top), caption, "white", letters)
  return sheet


def radius(image: Image.Image) -> float:
  """Returns a dot's radius: 15 pixels in 720 rows as published, but always large enough to see."""
  return max(3.0, min(image.size) / 40)


def dotted(image: Image.Image, points: Any, colours: Sequence[str]) -> Image.Image:
  """Returns a copy of the image with a coloured dot at each point."""
  pen = ImageDraw.Draw(image := image.copy())
  for point, colour in zip(points, colours, strict=True):
    pen.circle(tuple(point), radius(image), COLOURS[colour], "black")
  return image


def with_arrows(image: Image.Image, start: Any, angles: Any, colours: Sequence[str]) -> Image.Image:
  """Returns a copy of the image with a coloured arrow from `start` at each angle, in radians."""
  pen, size = ImageDraw.Draw(image := image.copy()), radius(image)
  shape = size * np.array([0.25j, 5 + 0.25j, 5 + 1j, 7, 5 - 1j, 5 - 0.25j, -0.25j])
  for angle, colour in zip(angles, colours, strict=True):
    points = complex(*start) + shape * np.exp(1j * angle)
    pen.polygon([(x.real, x.imag) for x in points], COLOURS[colour])
  return image


def with_path(image: Image.Image, points: np.ndarray) -> Image.Image:
  """Returns a copy of the image with a line through the points, from a green dot to a red one."""
  pen = ImageDraw.Draw(image := image.copy())
  pen.line(points.ravel().tolist(), "yellow", round(radius(image) / 2), "curve")
  return dotted(image, points[[0, -1]], ["Green", "Red"])


def contact_sheet(rows: Sequence[tuple[Image.Image, dict[str, Any]]]) -> Image.Image:
  """Questions in rows of four, each with its right choice marked."""
  (width, height), line = _CELL, 16
  whole = height + _TEXT_LINES * line
  sheet = Image.new("RGB", (4 * width, math.ceil(len(rows) / 4) * whole), "white")
  pen = ImageDraw.Draw(sheet)
  for number, (image, row) in enumerate(rows):
    left, top = number % 4 * width + 4, number // 4 * whole + 4
    sheet.paste(shown := ImageOps.contain(image, (width - 8, height - 8)), (left, top))
    lines = [(f"{row['tag']}, {row['episode']}", "gray")]
    lines += [(x, "black") for x in textwrap.wrap(row["question"], 62, max_lines=4)]
    for index, choice in enumerate(row["choices"]):
      right = index == row["correct_answer"]
      lines.append((f"{'[x]' if right else '[  ]'} {choice:.58}", "green" if right else "black"))
    for index, (text, colour) in enumerate(lines):
      pen.text(
        (left, top + shown.height + 4 + index * line),
        text.encode("ascii", "replace").decode(),
        colour,
        font(13),
      )
  return sheet
