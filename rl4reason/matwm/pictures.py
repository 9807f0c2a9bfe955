"""A run's pictures: its curves, a film of the team, and imagined futures beside real ones."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rl4reason.matwm.envs.interface import Spec
from rl4reason.matwm.forecasts import Forecast
from rl4reason.runtime.files import replacing

_BLUE, _ORANGE, _GREY = "#2563a8", "#d9730d", "#666666"
_FILM_SIDE, _FRAME_MILLISECONDS = 480, 120
_FEATURES_SHOWN, _FRAMES_SHOWN = 5, 9

Rows = Sequence[Mapping[str, Any]]


def plot_returns(path: Path, metrics: Rows, evaluations: Rows) -> None:
  """Plots the returns and any win rates of training and evaluation against environment steps."""
  names = ["return"] + ["win_rate"] * any("win_rate" in row for row in metrics)
  figure = _figure(4.5 * len(names), 3.4)
  for panel, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
    played = np.array([(x["env_steps"], x[name]) for x in metrics if name in x]).reshape(-1, 2)
    panel.plot(*played.T, ".", color=_BLUE, alpha=0.5, label="training")
    held_out = [(x["env_steps"], x[name], *x["intervals"][name]) for x in evaluations]
    steps, means, low, high = np.array(held_out).reshape(-1, 4).T
    panel.plot(steps, means, "o-", color=_ORANGE, label="evaluation, with 95% interval")
    panel.vlines(steps, low, high, color=_ORANGE)
    panel.set(title=name.replace("_", " ").capitalize(), xlabel="environment steps")
  figure.axes[0].legend(frameon=False)
  _save(figure, path)


def write_film(path: Path, frames: Sequence[np.ndarray]) -> None:
  """Writes the frames as a looping GIF."""
  from PIL import Image

  images = [Image.fromarray(np.ascontiguousarray(frame)) for frame in frames]
  for image in images:
    image.thumbnail((_FILM_SIDE, _FILM_SIDE))
  with replacing(path) as scratch:
    images[0].save(
      scratch, "GIF", save_all=True, append_images=images[1:], duration=_FRAME_MILLISECONDS, loop=0
    )


def plot_forecast(path: Path, forecast: Forecast, spec: Spec) -> None:
  """Plots an imagined rollout beside the real one. Of the longest, it has the median error."""
  lasts = forecast.valid.sum(0)
  rows, steps = np.flatnonzero(lasts == lasts.max()), lasts.max()
  errors = np.square(forecast.imagined - forecast.real)[:steps, rows].mean((0, 2))
  row = rows[np.argsort(errors)[len(rows) // 2]]
  real, imagined = forecast.real[:steps, row], forecast.imagined[:steps, row]
  figure = _figure(11, 3.2 if spec.is_image else 5.5)
  figure.suptitle("One agent's future, imagined from step 0 and its own actions alone")
  if spec.is_image:
    _frames(figure, *(x.reshape(-1, *spec.observation) for x in (real, imagined)))
  else:
    _features(figure, real, imagined, forecast)
  _save(figure, path)


def _frames(figure: Any, real: np.ndarray, imagined: np.ndarray) -> None:
  shown = np.unique(np.linspace(0, len(real) - 1, _FRAMES_SHOWN).round().astype(int))
  grid = figure.subplots(2, len(shown), squeeze=False)
  for panels, name, images in zip(grid, ("real", "imagined"), (real, imagined), strict=True):
    for panel, step in zip(panels, shown, strict=True):
      panel.imshow(np.clip(images[step] / 255, 0, 1), cmap="gray", vmin=0, vmax=1)
      panel.set(xticks=[], yticks=[], title=f"step {step}" if name == "real" else "")
    panels[0].set_ylabel(name)


def _features(figure: Any, real: np.ndarray, imagined: np.ndarray, forecast: Forecast) -> None:
  count = min(_FEATURES_SHOWN, real.shape[1]) + 1
  rows = 1 + (count > 3)
  *panels, last = (figure.add_subplot(rows, -(-count // rows), n + 1) for n in range(count))
  for panel, feature in zip(panels, np.argsort(-real.std(0)), strict=False):
    panel.plot(real[:, feature], "o-", color=_BLUE, label="real")
    panel.plot(imagined[:, feature], "o--", color=_ORANGE, label="imagined")
    panel.set(title=f"Feature {feature}", xlabel="step")
    panel.locator_params("x", integer=True)
  for panel in panels[1:]:
    panel.sharey(panels[0])
  panels[0].autoscale()
  panels[0].legend(frameon=False)
  labels = {"imagined": (_ORANGE, "imagined"), "repeated": (_GREY, "step 0, repeated")}
  for name, errors in forecast.errors().items():
    colour, label = labels[name]
    last.plot(np.arange(len(errors)) + 1, errors, "o-", color=colour, label=label)
  last.set(title="Mean squared error, all stretches", xlabel="step", ylim=(0, None))
  last.locator_params("x", integer=True)
  last.legend(frameon=False)


def _figure(width: float, height: float) -> Any:
  from matplotlib.figure import Figure  # Not pyplot, which would touch a notebook's own figures.

  return Figure(figsize=(width, height), dpi=110, layout="constrained")


def _save(figure: Any, path: Path) -> None:
  for panel in figure.axes:
    panel.spines[["top", "right"]].set_visible(False)
  with replacing(path) as scratch:
    figure.savefig(scratch, format="png")
