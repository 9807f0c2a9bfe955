"""Shows results as tables, when a person is looking at the terminal."""

import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_RATES = ("pass@", "mean@", "majority@", "checked@", "structure@", "accuracy", "win_rate")
_SHARES = ("no_answer", "truncated")
_GAP = 3  # The characters between two columns.


def is_terminal() -> bool:
  """Returns whether results go to a person, and not to a pipe or a file."""
  return sys.stdout.isatty()


def print_table(rows: Sequence[Mapping[str, Any]], title: str | None = None) -> None:
  """Prints a table with a column for each key of any row. No cell can send a terminal command.

  Columns that do not fit with their words whole go in a further table, which repeats the first.
  """
  from rich import box
  from rich.console import Console
  from rich.table import Table
  from rich.text import Text

  def text(value: Any) -> Text:
    return Text(_CONTROL.sub("\ufffd", "" if value is None else str(value)))

  console, names = Console(), list(dict.fromkeys(name for row in rows for name in row))
  if title:
    console.print(text(title), style="bold")
  cells = {name: [text(name), *(text(row.get(name)) for row in rows)] for name in names}
  measured = {name: list(map(console.measure, own)) for name, own in cells.items()}
  least = {name: max(x.minimum for x in own) for name, own in measured.items()}
  most = {name: max(x.maximum for x in own) for name, own in measured.items()}
  for widths in _widths_by_table(least, most, console.width):
    table = Table(box=box.SIMPLE_HEAD)
    for name, width in widths.items():
      is_figure = all(re.match(r"[-+\u2013]?[\d.]|\u2013|$", x.plain) for x in cells[name][1:])
      justify: Any = "right" if is_figure else "left"
      table.add_column(cells[name][0], justify=justify, width=width, overflow="fold")
    for row in zip(*(cells[name][1:] for name in widths), strict=True):
      table.add_row(*row)
    console.print(table)


def _widths_by_table(
  least: Mapping[str, int], most: Mapping[str, int], screen: int
) -> list[dict[str, int]]:
  """Splits the columns into tables that fit the screen, and returns each table's column widths.

  Args:
    least: the width of each column's longest word.
    most: the width of each column's longest line.
    screen: the characters in a line of the terminal.
  """

  def spare(widths: Mapping[str, int]) -> int:
    return screen - 1 - sum(width + _GAP for width in widths.values())

  columns = [{name: max(1, min(x, screen // 2 - _GAP - 1))} for name, x in least.items()]
  tables = columns[:1]
  for column in columns[1:]:
    if spare(tables[-1] | column) < 0:
      tables.append(columns[0])
    tables[-1] = tables[-1] | column
  for widths in tables:
    for name in sorted(widths, key=lambda name: most[name] - least[name]):
      widths[name] += max(0, min(spare(widths), most[name] - widths[name]))
  return tables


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
