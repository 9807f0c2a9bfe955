"""Trains a model on a file of problems, or as a config describes.

  rl4reason train --config.model.path=Qwen/Qwen2.5-0.5B-Instruct --config.data.train=train.jsonl
  rl4reason train --config=grpo_tiny --workdir=runs/tiny --config.steps=20

Any key of the config can be set with --config.KEY=VALUE, and a stage's with
--config.stages.NAME.KEY=VALUE.
Running the same command again resumes it.
"""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import rl4reason
from rl4reason.cli.flags import CONFIG_HELP, config_from
from rl4reason.cli.flags.kinds import Flag, Flags
from rl4reason.devices.cluster import Cluster, detect_cluster, join
from rl4reason.runtime import hosts
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.settings import Count, Natural


def flags() -> Flags:
  return {
    "config": Flag(f"{CONFIG_HELP} Without it, a few keys are chosen to suit the run."),
    "workdir": Flag(
      "The folder or gs:// path for checkpoints, metrics and results (default: runs/CONFIG, or "
      "runs/MODEL)."
    ),
    "fork": Flag("Continues from a checkpoint of another run, given as RUN:STEP or RUN:STAGE."),
    "hosts": Flag(
      "The number of processes in a job (default: that of Slurm or a TPU slice, or 1).", Count
    ),
    "host-id": Flag("This process's index in a multi-host job, from 0.", Natural),
    "coordinator": Flag("The ADDRESS:PORT of host 0, to which the other hosts connect."),
  }


def run(args: Any) -> None:
  from rl4reason.evaluation.summary import pass_rates
  from rl4reason.experiments.kinds import check
  from rl4reason.experiments.suited import suited_config

  model = Path(args.overrides.get("model.path", "")).name
  workdir = args.workdir or f"runs/{Path(args.config).stem if args.config else model}"
  if args.config:
    check(config := config_from(args), args.overrides)
  if cluster := _cluster(args):
    join(cluster)
    _report_on_primary_only()
  if not args.config:
    config = suited_config(args.overrides, workdir)
  results = rl4reason.train(config, workdir, fork=args.fork)
  if hosts.index():
    return
  if "return" in results:
    _print_play(results)
  elif results["eval_problems"]:
    _print_comparison(results, config.sampling.max_new_tokens)
  if "reward" in (sampled := results.get("pass_at_k", {})):
    print(f"  {sampled['reward']:6.4g}  after, the mean reward of sampled responses")
  for name, value in pass_rates(sampled).items():
    print(f"  {value:6.1%}  after, {name} of sampled responses")
  print(f"{results['steps']} steps are saved in {workdir}.")


def _cluster(args: Any) -> Cluster | None:
  if args.hosts is None and args.host_id is None:
    return detect_cluster()
  if (args.hosts or 1) == 1 and not args.host_id:
    return None
  if (args.hosts or 1) == 1 or args.host_id is None or not args.coordinator:
    raise UserError("A job on several hosts needs all of --hosts, --host-id and --coordinator.")
  return Cluster(args.coordinator, args.hosts, args.host_id)


def _report_on_primary_only() -> None:
  """Silences the hosts that would repeat the primary one. On a TPU, that need not be host 0."""
  from rl4reason.devices.properties import check_devices

  check_devices()  # Asking for this host's index starts the backend, which may fail.
  if hosts.index():
    logging.getLogger("rl4reason").setLevel(logging.ERROR)


def _print_play(results: Mapping[str, Any]) -> None:
  print(
    f"In {results['episodes']} episodes after {results['env_steps']:,} environment steps, "
    "with 95% intervals:"
  )
  for name, (low, high) in results["intervals"].items():
    form = ".1%" if name == "win_rate" else ".2f"
    print(f"  {name.replace('_', ' ')} {results[name]:{form}} ({low:{form}} to {high:{form}})")


def _print_comparison(results: Mapping[str, Any], tokens: int) -> None:
  from rl4reason.evaluation.during_training import LENIENT_TOKENS

  for before, after in zip(results["samples_before"], results["samples_after"], strict=False):
    # repr escapes control characters, so a model's output cannot send commands to the terminal.
    print(f"{before['question']!r} (answer {before['answer']!r})")
    for label, sample in (("before", before), ("after", after)):
      verdict = {True: "right", False: "wrong", None: f"{sample['reward']:.3g}"}[sample["right"]]
      print(f"  {label:7}{verdict}  {sample['response']!r}")
  if results["accuracy_after"] is None:
    print(f"\nMean reward on {results['eval_problems']} held-out problems, decoded greedily:")
    print(f"  {results['reward_before']:.4g} before, {results['reward_after']:.4g} after")
    print("For an accuracy, let the reward return a dict with the term `correct`.")
    return
  lenient = f"before, {LENIENT_TOKENS * tokens} tokens, the answer anywhere in the text"
  accuracies = {
    f"before, {tokens} tokens": results["accuracy_before"],
    lenient: results["accuracy_before_lenient"],
    f"after, {tokens} tokens": results["accuracy_after"],
  }
  print(f"\nAccuracy on {results['eval_problems']} held-out problems, decoded greedily:")
  for label, accuracy in accuracies.items():
    if accuracy is not None:
      print(f"  {accuracy:6.1%}  {label}")
  if cut_off := results.get("truncated_after"):
    print(f"  {cut_off:6.1%}  of the responses after training were cut off at {tokens} tokens")
