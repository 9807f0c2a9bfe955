"""Trains several configs with several seeds, and writes a report.

  rl4reason sweep --config=grpo_tiny --vary=objective=grpo,rloo --seeds=0,1,2 --workdir=runs/sweep

Keys that all runs share can be set with --config.KEY=VALUE.
Running the same command again resumes it.
"""

from collections.abc import Sequence
from typing import Any

from rl4reason.cli.flags import print_rows
from rl4reason.cli.flags.kinds import Flag, Flags
from rl4reason.cli.flags.terminal import figure, is_terminal, print_table
from rl4reason.cli.report import print_report
from rl4reason.runtime.errors import UserError, abridge
from rl4reason.runtime.files import as_path

_PRINTED: tuple[str, ...] = ("steps", "generated_tokens", "accuracy_before", "accuracy_after")
_PRINTED += ("reward_after",)
_PRINTED += ("env_steps", "return", "win_rate", "error")


def flags() -> Flags:
  return {
    "config": Flag(
      "The configs to train: shipped names or .py files, with commas.", Sequence[str], required=True
    ),
    "vary": Flag("A config key and the values to try for it, as KEY=A,B.", Sequence[str]),
    "seeds": Flag("The seeds to train each config with, such as 0,1,2.", default="0"),
    "workdir": Flag("The folder for report.html, and for each run in NAME/seed-N.", required=True),
  }


def run(args: Any) -> None:
  from rl4reason.evaluation.reporting.report import report
  from rl4reason.experiments.sweep import planned_runs, sweep

  if not all(seed.isdecimal() for seed in _listed(args.seeds)):
    raise UserError(f"--seeds takes whole numbers such as 0,1,2, not '{args.seeds}'.")
  varied = {key: _listed(values) for key, _, values in (x.partition("=") for x in args.vary)}
  if len(varied) < len(args.vary) or not all(map(all, varied.values())):
    raise UserError("Write each --vary as KEY=A,B, with a key of its own and no empty value.")
  configs, seeds = _listed(",".join(args.config)), list(map(int, _listed(args.seeds)))
  results = sweep(planned_runs(configs, seeds, varied, args.overrides), args.workdir)
  rows = [{"run": run} | {k: x[k] for k in _PRINTED if k in x} for run, x in results.items()]
  if is_terminal():
    print_table([{k.replace("_", " "): figure(k, x) for k, x in row.items()} for row in rows])
  else:
    print_rows(rows)
  folder, failed = as_path(args.workdir), [run for run in results if "error" in results[run]]
  if finished := [folder / run for run in results if run not in failed]:
    table = report(finished, folder / "report.html")
    if is_terminal():
      print_report(table)
  if failed:
    raise UserError(f"{len(failed)} of {len(results)} runs failed: {abridge(failed)}.")


def _listed(text: str) -> list[str]:
  return [item.strip() for item in text.split(",")]
