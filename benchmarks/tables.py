"""Writes the README and the results from the templates in pages/ and the records in results/."""

import json
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jinja2

from benchmarks.record import RESULTS, ROOT

_TEMPLATES = ROOT / "benchmarks/pages"  # Laid out as the pages are in the repository.


def _number(value: Any, places: int = 0, scale: float = 1) -> str:
  """Returns a number, a list of them, or the `mean` of a figure over seeds, as text."""
  if isinstance(value, dict):
    return _number(value["mean"], places, scale)
  if isinstance(value, Iterable):
    return ", ".join(_number(x, places, scale) for x in value)
  return f"{value * scale:z,.{places}f}".replace("-", "\u2212")


def _percent(value: Any, places: int = 1) -> str:
  return _number(value, places, 100)


def _interval(values: list[float], places: int = 1, scale: float = 1) -> str:
  """Returns [mean, low, high] as "mean (low to high)"."""
  return "{} ({} to {})".format(*(_number(x, places, scale) for x in values))


def _reported(study: dict[str, Any], method: str, figure: str, split: str = "test") -> list[float]:
  """Returns a figure of each of a method's runs in a `Study`, in the order of their seeds."""
  own = [x for x in study["runs"] if x["method"] == method and x["split"] == split]
  return [x["figures"][figure] for x in sorted(own, key=lambda x: x["seed"])]


def render() -> dict[Path, str]:
  """Returns each page by its path. It is an error to name a figure that no record holds."""
  environment = jinja2.Environment(
    undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True
  )
  environment.filters |= {"n": _number, "pct": _percent, "interval": _interval}
  environment.filters |= {"mean": statistics.fmean, "median": statistics.median}
  environment.filters["reported"] = _reported
  records = {path.stem: json.loads(path.read_text()) for path in RESULTS.glob("*.json")}
  return {
    ROOT / path.relative_to(_TEMPLATES).with_suffix(""): environment.from_string(
      path.read_text("utf-8")
    ).render(records, records=records)
    for path in _TEMPLATES.rglob("*.jinja")
  }


if __name__ == "__main__":
  for page, text in render().items():
    page.write_text(text, "utf-8")
