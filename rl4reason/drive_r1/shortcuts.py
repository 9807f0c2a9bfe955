"""The shortcut test: does a planner use its images, or does it only extrapolate its history?"""

import dataclasses
import functools
import io
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from rl4reason.data.example import Example
from rl4reason.data.images import Picture, key_of
from rl4reason.drive_r1.actions import meta_action, stated_action
from rl4reason.drive_r1.frames import STEPS, Frame, frame_of
from rl4reason.drive_r1.metrics import PROTOCOLS, by_horizon, corners, distances, scores
from rl4reason.drive_r1.wording import ASK, plan_in, thought_in
from rl4reason.rewards.protocol import Report, Respond
from rl4reason.rollouts.responses import Response

_SHOWN = 6
_COLOURS = {"true": "#222222", "planned": "#d9730d", "constant velocity": "#2563a8"}

_TURNING = 2.0  # Metres to either side after 3 s.
_EXCEPTION = 1.0  # Metres from where constant velocity would be after 3 s.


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


def agrees(frame: Frame, text: str) -> bool:
  """Returns whether the meta action that a response states describes its own planned path."""
  plan = plan_in(text)
  return plan is not None and stated_action(thought_in(text)) == meta_action(frame.history, plan)


def report(examples: Sequence[Example], responses: Sequence[Response], respond: Respond) -> Report:
  """Measures the plans as they are, with inputs altered, and against constant velocity.

  Args:
    examples: the evaluation's examples, each with a frame.
    responses: the model's response to each unaltered example.
    respond: samples a response to each of a list of altered examples.

  Returns:
    The metrics of each condition, and the files plans.jsonl and plans.png.
  """
  frames = list(map(frame_of, examples))
  answered = {"all_inputs": responses} | {x: respond(y) for x, y in _altered(examples).items()}
  texts = {name: [x.text for x in found] for name, found in answered.items()}
  read = {name: list(map(plan_in, found)) for name, found in texts.items()}
  # An unparseable response stands still. Constant velocity in its place would hide it.
  plans = {name: [np.zeros((STEPS, 2)) if x is None else x for x in y] for name, y in read.items()}
  plans["constant_velocity"] = [frame.constant_velocity() for frame in frames]

  figures = {name: _figures(frames, found, plans["all_inputs"]) for name, found in plans.items()}
  del figures["all_inputs"]["st_p3_l2_change"]
  for name, found in texts.items():
    figures[name]["unparseable"] = float(np.mean([x is None for x in read[name]]))
    figures[name]["agreement"] = float(np.mean(list(map(agrees, frames, found))))
  rows = [
    {"token": x.token, "l2": float(distances(x, plan).mean()), "response": text}
    for x, plan, text in zip(frames, plans["all_inputs"], texts["all_inputs"], strict=True)
  ]
  files = {
    "plans.jsonl": "".join(json.dumps(row) + "\n" for row in rows).encode(),
    "plans.png": plot_plans(examples, read["all_inputs"]),
  }
  return Report(figures, files)


def _altered(examples: Sequence[Example]) -> dict[str, list[Example]]:
  changes: dict[str, list[dict[str, Any]]] = {}
  if first := next((x.images[0] for x in examples if x.images), None):
    colour = first.load().resize((1, 1), Image.Resampling.BOX).getpixel((0, 0))
    changes["blank_images"] = [
      {"images": [_blank(y.size, colour) for y in x.images]} for x in examples
    ]
    if half := len(examples) // 2:  # Neighbours may be frames of one drive.
      changes["swapped_images"] = [
        {"images": x.images} for x in (*examples[half:], *examples[:half])
      ]
  changes["no_history"] = [{"question": ASK}] * len(examples)
  return {
    name: [dataclasses.replace(x, **y) for x, y in zip(examples, found, strict=True)]
    for name, found in changes.items()
  }


def _blank(size: tuple[int, int], colour: Any) -> Picture:
  """Returns a plain image. Its colour is a usual one, since black breaks a small model's format."""
  return Picture(key_of(size, colour), size, functools.partial(Image.new, "RGB", size, colour))


def _figures(
  frames: Sequence[Frame], plans: Sequence[np.ndarray], unaltered: Sequence[np.ndarray]
) -> dict[str, Any]:
  whole = [i for i, frame in enumerate(frames) if len(frame.future) == STEPS]
  errors, before = (
    np.array([by_horizon(distances(frames[i], x[i]), "st_p3").mean() for i in whole])
    for x in (plans, unaltered)
  )
  turns = np.array([abs(frames[i].future[-1, 0]) >= _TURNING for i in whole], bool)
  misses = [distances(frames[i], frames[i].constant_velocity())[-1] for i in whole]
  exceptions = np.array(misses) >= _EXCEPTION
  changes, interval = errors - before, None
  if len(changes) > 1:
    margin = 1.96 * changes.std(ddof=1) / len(changes) ** 0.5
    interval = [float(changes.mean() + x) for x in (-margin, margin)]
  return {protocol: scores(frames, plans, protocol) for protocol in PROTOCOLS} | {
    "st_p3_l2_straight": _mean(errors[~turns]),
    "st_p3_l2_turning": _mean(errors[turns]),
    "st_p3_l2_ordinary": _mean(errors[~exceptions]),
    "st_p3_l2_exceptions": _mean(errors[exceptions]),
    "st_p3_l2_change": {"mean": _mean(changes), "interval": interval},
  }


def _mean(values: np.ndarray) -> float | None:
  return float(values.mean()) if len(values) else None
