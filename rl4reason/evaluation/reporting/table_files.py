"""Formats the results table for reading, and as Markdown, CSV, JSON and LaTeX."""

import csv
import io
import json
import re
from typing import Any

from rl4reason.evaluation.comparable import PAIR_UNLIKE
from rl4reason.evaluation.reporting.runs import Rows
from rl4reason.evaluation.reporting.table import headline_columns, is_rate

NOTHING = "\u2013"  # In an empty cell.

# A spreadsheet runs text that starts with one of these as a formula.
_STARTS_A_FORMULA = ("=", "+", "-", "@", "\t", "\r")
_LATEX = str.maketrans(
  {character: "\\" + character for character in "#$%&_{}"}
  | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
  | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
  | dict.fromkeys(map(chr, range(32)), " ")
)


def readable_tables(table: Rows) -> dict[str, Rows]:
  """Returns the results, and any differences from the baseline, as rows of text under a title."""
  baseline = next((row["baseline"] for row in table if row["baseline"]), None)
  tables = {
    "Scores, with rates in percent": _results(table),
    f"Paired differences from {baseline}": _comparisons(table),
  }
  return {title: rows for title, rows in tables.items() if rows}


def as_markdown(table: Rows) -> str:
  """Returns the tables of `readable_tables`. No text becomes a link, an image or a tag."""

  def plain(text: Any) -> str:
    one_line = re.sub(r"\n(.*)", r" (\1)", str(text), flags=re.DOTALL)
    return re.sub(r"[][\\`*_<>|&!$~]|:(?=/)", r"\\\g<0>", re.sub(r"\s", " ", one_line))

  lines = []
  for title, rows in readable_tables(table).items():
    cells = [map(plain, rows[0]), ["---"] * len(rows[0]), *(map(plain, x.values()) for x in rows)]
    lines += [f"**{plain(title)}**", "", *(f"| {' | '.join(line)} |" for line in cells), ""]
  return "\n".join(lines + [f"{plain(x)}\n" for x in protocol_notes(table, advice=False)])


def as_json(table: Rows) -> str:
  """Returns the table as a JSON list of its rows."""
  return json.dumps(table, indent=2) + "\n"


def as_csv(table: Rows) -> str:
  """Returns the table as CSV, without the seeds' own values. Text never becomes a formula."""
  names = [name for name in table[0] if name != "values"]
  writer = csv.writer(text := io.StringIO())
  writer.writerow(names)
  writer.writerows([_as_plain_text(row[name]) for name in names] for row in table)
  return text.getvalue()


def as_latex(table: Rows) -> str:
  """Returns a `tabular` of methods by benchmarks, which needs no package."""
  columns = headline_columns(table)
  cells = {(row["method"], row["benchmark"], row["metric"]): row for row in table}

  def line(*texts: str) -> str:
    return " & ".join(texts) + r" \\"

  lines = [
    "% Mean and standard deviation over seeds, and the paired difference from the baseline.",
    r"\begin{tabular}{l" + "r" * len(columns) + "}",
    r"\hline",
    line("Method", *(benchmark.translate(_LATEX) for benchmark, _ in columns)),
    line("", *((x + " (%)" * is_rate(x)).translate(_LATEX) for _, x in columns)),
    r"\hline",
  ]
  for method in dict.fromkeys(row["method"] for row in table):
    own = [cells.get((method, *column)) for column in columns]
    name = method + " (unfinished)" * any(row["unfinished"] for row in own if row)
    lines.append(line(name.translate(_LATEX), *map(_latex_mean, own)))
    if compared := [row for row in own if row and row["difference"] is not None]:
      against = r"\quad vs.\ " + compared[0]["baseline"].translate(_LATEX)
      lines.append(line(against, *map(_latex_difference, own)))
  lines.append(r"\hline")
  for note in protocol_notes(table, advice=False):
    lines.append(
      line(rf"\multicolumn{{{1 + len(columns)}}}{{p{{10cm}}}}{{{note.translate(_LATEX)}}}")
    )
  return "\n".join([*lines, r"\end{tabular}", ""])


def protocol_notes(table: Rows, *, advice: bool = True) -> list[str]:
  """Returns a sentence for each method that was measured otherwise than its baseline."""
  unpaired = " No difference is given." + f" For one all the same, add {PAIR_UNLIKE}." * advice
  notes = (
    f"{row['method']} is not measured as {row['baseline']} is: {row['protocols_differ']}."
    + unpaired * (row["difference"] is None)
    for row in table
    if row["protocols_differ"]
  )
  return list(dict.fromkeys(notes))


def number(row: dict[str, Any], name: str, sign: str = "") -> str:
  """Returns one of a row's figures as text, in percentage points if its metric is a rate."""
  if is_rate(row["metric"]):
    return format(100 * row[name], f"{sign}z.1f")
  return format(row[name], f"{sign}z.{0 if abs(row['mean']) >= 1000 else 3}f")


def p_value(row: dict[str, Any]) -> str:
  """Returns a row's p-value as text, such as "p = 0.17"."""
  return "p < 0.001" if row["p_value"] < 0.001 else f"p = {row['p_value']:.2g}"


def _results(table: Rows) -> Rows:
  """Returns a row for each method, with a column for each benchmark and headline metric."""
  columns, cells = headline_columns(table), {}
  for row in table:
    text = number(row, "mean") + " (unfinished)" * row["unfinished"]
    if row["std"] is not None:
      text += f" \u00b1 {number(row, 'std')}\n{_interval(row, '')}"
    cells[row["method"], row["benchmark"], row["metric"]] = text
  return [
    {"Method": method, "Seeds": _seeds([row for row in table if row["method"] == method])}
    | {": ".join(column): cells.get((method, *column), NOTHING) for column in columns}
    for method in dict.fromkeys(row["method"] for row in table)
  ]


def _seeds(rows: Rows) -> str:
  counts = sorted({row["seeds"] for row in rows})
  return f"{counts[0]} to {counts[-1]}" if len(counts) > 1 else str(counts[0])


def _comparisons(table: Rows) -> Rows:
  columns = headline_columns(table)
  return [
    {
      "Method": row["method"],
      "Benchmark": row["benchmark"],
      "Metric": row["metric"],
      "Difference": number(row, "difference", "+"),
      "95% interval": _interval(row, "difference_"),
      "Test": NOTHING if row["p_value"] is None else p_value(row),
      "It covers": row["test_covers"] or NOTHING,
      "Problems": row["paired_problems"] or NOTHING,
    }
    for row in table
    if row["difference"] is not None and (row["benchmark"], row["metric"]) in columns
  ]


def _interval(row: dict[str, Any], prefix: str) -> str:
  """Returns the interval of a mean or of a difference, unless it is too wide to say anything."""
  low, high, sign = f"{prefix}low", f"{prefix}high", "+" * bool(prefix)
  if row[low] is None:
    return NOTHING
  if is_rate(row["metric"]) and row[high] - row[low] >= (1 if prefix else 0.5):
    return "too few problems" if prefix and row["test_covers"] == "problems" else "too few seeds"
  return f"{number(row, low, sign)} to {number(row, high, sign)}"


def _as_plain_text(value: Any) -> Any:
  is_risky = isinstance(value, str) and value.lstrip(" ").startswith(_STARTS_A_FORMULA)
  return f"'{value}" if is_risky else value


def _latex_mean(row: dict[str, Any] | None) -> str:
  if not row:
    return "--"
  spread = "" if row["std"] is None else r" \pm " + number(row, "std")
  return f"${number(row, 'mean')}{spread}$"


def _latex_difference(row: dict[str, Any] | None) -> str:
  if not row or row["difference"] is None:
    return ""
  test = "" if row["p_value"] is None else f" (${p_value(row)}$)"
  return f"${number(row, 'difference', '+')}${test}"
