"""Compares training runs and evaluations, and writes the comparison in several formats."""

import logging
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from rl4reason.evaluation.reporting import table_files
from rl4reason.evaluation.reporting.curves import draw_figure
from rl4reason.evaluation.reporting.page import describe_divergence, write_page
from rl4reason.evaluation.reporting.reward_hacking import find_divergence
from rl4reason.evaluation.reporting.runs import Rows, find_workdirs, read_experiments
from rl4reason.evaluation.reporting.scores import read_methods
from rl4reason.evaluation.reporting.table import results_table
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.files import PathLike, absolute, make_folder, write_bytes
from rl4reason.workdirs.jsonl import read_lines
from rl4reason.workdirs.kinds import EvalWorkdir, TrainWorkdir

_PAGES, _FIGURES = (".html", ".htm"), (".pdf", ".svg", ".png")
_SECONDS_BETWEEN_LOOKS = 3
_TABLES = {
  ".md": table_files.as_markdown,
  ".csv": table_files.as_csv,
  ".tex": table_files.as_latex,
  ".json": table_files.as_json,
}

_log = logging.getLogger(__name__)


def report(
  workdirs: PathLike | Sequence[PathLike],
  output: PathLike | Sequence[PathLike] = (),
  *,
  baseline: PathLike | None = None,
  pair_unlike: bool = False,
) -> Rows:
  """Returns the table of methods by benchmarks, and writes any `output` files.

  Args:
    workdirs: workdirs of `train` and `eval`, or folders that hold them. Runs may be unfinished.
    output: files to write. The suffix chooses the page (.html), the table (.md, .csv, .tex,
      .json) or the figure (.pdf, .svg, .png).
    baseline: the name or a folder of the method that the others are compared with. None is the
      first.
    pair_unlike: whether to compare methods that were prompted, sampled or graded in different ways.

  Returns:
    A dict for each method, benchmark and metric. It has the `mean`, `std`, `low` and `high` over
    seeds, and the paired `difference` from the baseline with its interval and `p_value`.
    If the two were measured in different ways, `protocols_differ` says how.
  """
  paths = list(map(_checked_output, _listed(output)))
  return _write(_listed(workdirs), paths, baseline, pair_unlike, is_live=False)


def watch(
  folders: Sequence[PathLike],
  output: Sequence[PathLike],
  *,
  baseline: PathLike | None = None,
  pair_unlike: bool = False,
) -> Iterator[Rows]:
  """Does what `report` does whenever a run has changed, for ever. The page then reloads itself.

  It waits for runs that have yet to begin, and takes at most a fifth of a core's time.
  """
  paths, seen = list(map(_checked_output, output)), None
  while True:
    started = time.monotonic()
    try:
      if (state := _sizes_of_logs(folders)) != seen:
        seen = state
        yield _write(folders, paths, baseline, pair_unlike, is_live=True)
    except (UserError, FileNotFoundError) as error:  # A live run may be replacing a file.
      _log.warning("%s Waiting for the runs to change.", error)
    time.sleep(max(_SECONDS_BETWEEN_LOOKS, 4 * (time.monotonic() - started)))


def _sizes_of_logs(folders: Sequence[PathLike]) -> dict[Path, int]:
  runs, evaluations = find_workdirs(folders)
  files = [
    x for run in map(TrainWorkdir, runs) for x in (run.metrics, run.evaluations, run.results)
  ]
  files += [EvalWorkdir(path).responses for path in evaluations]
  # A bucket holds a live log's new lines in a folder of segments.
  return {file: sum(map(len, read_lines(file))) for file in files}


def _write(
  folders: Sequence[PathLike],
  paths: Sequence[Path],
  baseline: PathLike | None,
  pair_unlike: bool,
  *,
  is_live: bool,
) -> Rows:
  experiments = read_experiments(folders)
  methods = read_methods(experiments, find_workdirs(folders)[1])
  given = [f"{absolute(folder)}/" for folder in folders]
  methods.sort(  # In the order of the arguments, be they runs or evaluations.
    key=lambda x: min(i for i, y in enumerate(given) if f"{x.workdirs[0]}/".startswith(y))
  )
  table = results_table(methods, baseline, pair_unlike=pair_unlike)
  for note in table_files.protocol_notes(table):
    _log.warning("%s", note)
  if not table and any(path.suffix.lower() not in _PAGES for path in paths):
    raise UserError("No run has a held-out evaluation yet, so there is no table or figure.")
  runs = [run for own in experiments.values() for run in own if not run.plays]
  divergences = {run: found for run in runs if (found := find_divergence(run))}
  for run, found in divergences.items():
    _log.warning("%s may be gaming its reward. %s", run.workdir.path, describe_divergence(found))

  for path in paths:
    make_folder(path.parent)
    if (suffix := path.suffix.lower()) in _PAGES:
      write_page(path, table, experiments, divergences, is_live=is_live)
    elif suffix in _FIGURES:
      write_bytes(path, draw_figure(table, experiments, suffix[1:]))
    else:
      write_bytes(path, _TABLES[suffix](table).encode(errors="replace"))
  return table


def _listed(paths: PathLike | Sequence[PathLike]) -> Sequence[PathLike]:
  return [paths] if isinstance(paths, str | os.PathLike) else paths


def _checked_output(output: PathLike) -> Path:
  path, suffixes = absolute(output), [_PAGES[0], *_TABLES, *_FIGURES]
  if path.suffix.lower() not in (*_PAGES, *suffixes) or path.is_dir():
    raise UserError(f"The output must be a file that ends in {', '.join(suffixes)}, not {output}.")
  for folder in list(path.parents)[:3]:
    if os.fspath(folder) == "gs://":
      break
    workdir = TrainWorkdir(folder)
    own = [x for x in vars(workdir).values() if isinstance(x, type(path)) and x != folder]
    if any(x == path or x in path.parents for x in own) and workdir.exists():
      raise UserError(f"{output} is a file of the run in {folder}. Choose another name.")
  return path
