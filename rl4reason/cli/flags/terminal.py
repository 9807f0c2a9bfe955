"""Shows results as tables, when a person is looking at the terminal."""

import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_RATES = ("pass@", "mean@", "majority@", "checked@", "structure@", "accuracy", "win_rate")
_SHARES = ("no_answer", "truncated")


def is_terminal() -> bool:
  """Returns whether results go to a person, and not to a pipe or a file."""
  return sys.stdout.isatty()


def print_table(rows: Sequence[Mapping[str, Any]], title: str | None = None) -> None:
  """Prints a table with a column for each key of any row. No cell can send a terminal command."""
  from rich import box
  from rich.console import Console
  from rich.table import Table
  from rich.text import Text

  def text(value: Any) -> Text:
    return Text(_CONTROL.sub("\ufffd", "" if value is None else str(value)))

  names = list(dict.fromkeys(name for row in rows for name in row))
  heading = title and text(title)
  table = Table(box=box.SIMPLE_HEAD, title=heading, title_justify="left", title_style="bold")
  for name in names:
    is_figure = all(re.match(r"[-+\u2013]?[\d.]|\u2013|$", str(x.get(name) or "")) for x in rows)
    table.add_column(text(name), justify="right" if is_figure else "left", overflow="fold")
  for row in rows:
    table.add_row(*(text(row.get(name)) for name in names))
  Console().print(table)


def figure(name: str, value: Any, sign: str = "") -> str:
  """Returns a metric's value as text, in percent if it is a rate."""
  if not isinstance(value, int | float):
    return "" if value is None else str(value)
  if name.startswith(_RATES) or name in _SHARES:
    return f"{value:{sign}z.1%}"
  return f"{value:{sign},}" if isinstance(value, int) else f"{value:{sign}z.3f}"


def print_evaluation(results: Mapping[str, Any]) -> None:
  """Prints what `eval` has found: for all, for each benchmark, and against each baseline."""

  def interval(name: str, low: float | None, high: float | None, sign: str = "") -> str:
    return "" if low is None else f"{figure(name, low, sign)} to {figure(name, high, sign)}"

  benchmarks, bounds = results.get("benchmarks", {}), results.get("intervals", {})
  print_table(
    [
      {"Metric": name, "Mean" if benchmarks else "Value": figure(name, value)}
      | {"95% interval": interval(name, *bounds.get(name, (None, None)))}
      | {key: figure(name, x.get(name)) for key, x in benchmarks.items()}
      for name, value in results.items()
      if isinstance(value, int | float) and (value or not name.startswith("grader_"))
    ]
  )
  for baseline, found in results.get("against", {}).items():
    rows = [
      {
        "Metric": name,
        "Baseline": figure(name, found["baseline"][name]),
        "This run": figure(name, found["baseline"][name] + x["difference"]),
        "Difference": figure(name, x["difference"], "+"),
        "95% interval": interval(name, x["low"], x["high"], "+"),
        "p": None if x["p_value"] is None else f"{x['p_value']:.2g}",
      }
      for name, x in found["differences"].items()
    ]
    counts = f"{found['gained']} gained and {found['lost']} lost of {found['problems']} problems"
    print_table(rows, f"Against {baseline}: {counts}")
