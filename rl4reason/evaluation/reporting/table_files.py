"""Formats the results table for reading, and as CSV, JSON and LaTeX."""

import csv
import io
import json
from typing import Any

from rl4reason.evaluation.comparable import PAIR_UNLIKE
from rl4reason.evaluation.reporting.runs import Rows
from rl4reason.evaluation.reporting.table import headline_columns, is_rate

# A spreadsheet runs text that starts with one of these as a formula.
_STARTS_A_FORMULA = ("=", "+", "-", "@", "\t", "\r")
_LATEX = str.maketrans(
  {character: "\\" + character for character in "#$%&_{}"}
  | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
  | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
  | dict.fromkeys(map(chr, range(32)), " ")
)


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
