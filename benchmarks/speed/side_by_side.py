"""Times whole steps of rl4reason against TRL and Tunix at their fastest, or an earlier commit."""

import contextlib
import os
import tempfile
from pathlib import Path
from typing import Any

from absl import app, flags

import rl4reason
from benchmarks.record import record
from benchmarks.speed import workloads
from benchmarks.speed.peer_settings import PeerSearch
from benchmarks.speed.random_models import CONFIGS, random_model
from benchmarks.speed.trainers import (
  PEERS,
  Report,
  earlier_tree,
  figures_of,
  speedup,
  steps,
  take_turns,
)

_WORKLOAD = flags.DEFINE_enum("workload", "w", ["w", "g", *CONFIGS], "See docs/results/speed.md.")
_GSM8K = flags.DEFINE_string("gsm8k", None, "GSM8K's train.jsonl, for workload g.")
_PEERS = flags.DEFINE_list("peers", list(PEERS), "Which peers to time.")
_AGAINST = flags.DEFINE_string("against", None, "A commit of ours to compare with, not the peers.")
_LOOP = flags.DEFINE_bool("loop", False, "Compares with a Python loop of ours, not the peers.")
_ROUNDS = flags.DEFINE_integer("rounds", 3, "Timed steps each, after one to warm up.", 1)


def _against_commit(commit: str, workload: dict[str, Any], folder: Path) -> None:
  """Records the working tree's speed and memory beside an earlier commit's, both at `auto`."""
  tree, workload = earlier_tree(commit, folder / "tree"), workload | {"precision": "auto"}
  now, then = (
    steps("ours", workload, folder / "now"),
    steps("ours", workload, folder / "then", tree),
  )
  reports = take_turns({"now": now, "then": then}, _ROUNDS.value)
  figures = {who: figures_of(own) for who, own in reports.items()}
  summary = {"against": commit, "step_speedup": speedup(reports["now"], [reports["then"]])}
  record(f"against_{workload['name']}", f"make bench-against COMMIT={commit}", summary | figures)


def _against_loop(workload: dict[str, Any], folder: Path) -> None:
  """Records the speed of a user's own loop beside that of `train`."""
  workload = workload | {"precision": "auto"}
  trainers = {who: steps(who, workload, folder / who) for who in ("loop", "ours")}
  reports = take_turns(trainers, _ROUNDS.value)
  figures = {"loop": figures_of(reports["loop"]), "train": figures_of(reports["ours"])}
  summary = {"step_speedup": speedup(reports["loop"], [reports["ours"]])}
  record(f"loop_{workload['name']}", f"make bench-loop ROUNDS={_ROUNDS.value}", summary | figures)


def _against_peer(peer: str, workload: dict[str, Any], folder: Path) -> None:
  """Records `dtype=auto` against a peer's fastest settings, and on W float32 against float32."""
  search, is_w = PeerSearch(workload, folder), workload["name"] == "w"
  settings = {"rl4reason": {"precision": "auto"}, peer: search.fastest(peer)}
  if is_w:
    settings["rl4reason_float32"] = {"precision": "float32"}
    if settings[peer]["precision"] != "float32":
      settings[f"{peer}_float32"] = search.fastest(peer, ["float32"])
  scripts = {who: peer if who.startswith(peer) else "ours" for who in settings}
  trainers = {who: steps(scripts[who], workload | x, folder / who) for who, x in settings.items()}
  reports = take_turns(trainers, _ROUNDS.value)
  left_out = ("prompts", "gsm8k", *["model"] * (workload["name"] in CONFIGS))
  summary = {
    "workload": {key: x for key, x in workload.items() if key not in left_out},
    "seed": 0,
    "step_speedup": speedup(reports["rl4reason"], [reports[peer]]),
    "sampling_speedup": speedup(reports["rl4reason"], [reports[peer]], "seconds_sample"),
  }
  figures = {who: settings[who] | figures_of(own) for who, own in reports.items()}
  if workload["name"] != "g":
    _check_work(workload, reports)
  if is_w:
    in_float32 = [reports.get(f"{peer}_float32", reports[peer])]
    summary["step_speedup_in_float32"] = speedup(reports["rl4reason_float32"], in_float32)
    relaunch = steps("ours", workload | settings["rl4reason"], folder / "rl4reason")
    with contextlib.closing(relaunch):
      again = next(relaunch)
    kept = ("since_launch", "cache_hits", "cache_misses")
    figures["rl4reason"]["restart"] = {key: round(again.get(key, 0), 1) for key in kept}
  target = "families" if workload["name"] in CONFIGS else workload["name"]
  command = f"make bench-{target} PEERS={peer} ROUNDS={_ROUNDS.value}"
  record(f"workload_{workload['name']}_{peer}", command, summary | figures)


def _check_work(workload: dict[str, Any], reports: dict[str, list[Report]]) -> None:
  tokens = workload["prompts_per_step"] * workload["samples_per_prompt"] * workload["new_tokens"]
  counts = {x["generated_tokens"] for own in reports.values() for x in own if "failed" not in x}
  if counts | {report["trained_tokens"] for report in reports["rl4reason"]} != {tokens}:
    raise RuntimeError(f"A step did not work on all {tokens} tokens: {reports}")


def main(_: list[str]) -> None:
  name, gsm8k = _WORKLOAD.value, _GSM8K.value and os.path.abspath(_GSM8K.value)
  if name == "g" and not (gsm8k and os.path.isfile(gsm8k)):
    raise app.UsageError(f"Workload g needs --gsm8k=FILE, and there is no file {gsm8k}.")
  workload = workloads.for_peers(name, gsm8k, _ROUNDS.value + 2)
  with tempfile.TemporaryDirectory() as folder:
    if name in CONFIGS:  # Workload W on another model.
      workload["model"] = f"{folder}/model"
      rl4reason.export(random_model(name), workload["model"])
    if _AGAINST.value:
      _against_commit(_AGAINST.value, workload, Path(folder))
    elif _LOOP.value:
      _against_loop(workload, Path(folder))
    else:
      for peer in _PEERS.value:  # One at a time, since waiting trainers keep their memory.
        (own := Path(folder, peer)).mkdir()
        _against_peer(peer, workload, own)


if __name__ == "__main__":
  app.run(main)
