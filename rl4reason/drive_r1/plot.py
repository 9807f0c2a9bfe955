"""Planned against true paths, seen from above, each under its first image."""

import io
from collections.abc import Sequence

import numpy as np

from rl4reason.data.example import Example
from rl4reason.drive_r1.frames import frame_of
from rl4reason.drive_r1.metrics import corners, distances

_SHOWN = 6
_COLOURS = {"true": "#222222", "planned": "#d9730d", "constant velocity": "#2563a8"}


def plot_plans(examples: Sequence[Example], plans: Sequence[np.ndarray | None]) -> bytes:
  """Returns a PNG of a few evenly spaced examples. A plan of None is labelled unparseable."""
  from matplotlib.figure import Figure

  chosen = range(0, len(examples), max(1, len(examples) // _SHOWN))[:_SHOWN]
  rows = 1 + any(examples[i].images for i in chosen)
  size = (max(2.2 * len(chosen), 5), 1.2 + 2 * rows)
  figure = Figure(figsize=size, dpi=100, layout="constrained")
  grid = figure.subplots(rows, len(chosen), squeeze=False, height_ratios=[2, 3][-rows:])
  for index, panels in zip(chosen, grid.T, strict=True):
    frame, plan, panel = frame_of(examples[index]), plans[index], panels[-1]
    for picture in examples[index].images[:1]:
      panels[0].imshow(picture.load())
      panels[0].set_axis_off()
    for outline in corners(frame.agents(0).boxes):
      panel.fill(*outline.T, color="#cccccc")
    paths = frame.future, plan, frame.constant_velocity()
    for (name, colour), path, style in zip(_COLOURS.items(), paths, (".-", ".-", ":"), strict=True):
      points = np.vstack([(0, 0), (0, 0) if path is None else path])
      panel.plot(*points.T, style, color=colour, label=name)
    far = max(20, 1.2 * np.abs([*frame.future, *paths[2]]).max())
    title = "unparseable" if plan is None else f"mean error {distances(frame, plan).mean():.2f} m"
    panel.set(xlim=(-far / 2, far / 2), ylim=(-3, far), aspect="equal", xlabel="metres")
    panel.set_title(title, fontsize=10)
  figure.legend(*panel.get_legend_handles_labels(), loc="outside lower center", ncols=3)
  figure.savefig(file := io.BytesIO(), format="png")
  return file.getvalue()
