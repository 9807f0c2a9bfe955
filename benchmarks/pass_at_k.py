"""pass@k of the quick start's model before and after training, in and out of its domain."""

from pathlib import Path
from typing import Any

from absl import app, flags

import rl4reason
from benchmarks.record import RESULTS, record
from rl4reason.evaluation.pass_plot import plot_pass_at_k
from rl4reason.runtime.process import configure_process

_TRAINED = flags.DEFINE_string("trained", None, "The workdir of `make run`.", required=True)
_SVAMP = flags.DEFINE_string("svamp", None, "SVAMP.json.", required=True)
_KEPT = ("problems", "pass@1", "pass@4", "pass@16", "majority@16", "answer_entropy", "truncated")


def main(_: list[str]) -> None:
  configure_process()
  quickstart: Any = rl4reason.load_config("grpo_quickstart")
  tokens, runs = quickstart.sampling.max_new_tokens, dict[str, Any]()
  for name, model in (("before", quickstart.model.path), ("after", _TRAINED.value)):
    config = rl4reason.EvalConfig(
      model,
      [rl4reason.Dataset(quickstart.data.eval, limit=quickstart.evaluation.problems)],
      out_of_domain=[rl4reason.Dataset(_SVAMP.value, shuffle=0, limit=100)],
      k=16,
      reward=quickstart.reward,
    )
    config.sampling.max_new_tokens = tokens
    against = [results["workdir"] for results in runs.values()]
    runs[name] = rl4reason.evaluate(config, Path("runs/pass_at_k") / name, against=against)
  plot_pass_at_k(RESULTS / "pass_at_k.png", runs)
  figures = {
    name: {
      benchmark: {key: found[key] for key in _KEPT}
      | {"intervals": {key: found["intervals"][key] for key in ("pass@1", "pass@16")}}
      for benchmark, found in results["benchmarks"].items()
    }
    for name, results in runs.items()
  }
  changes = {key: runs["after"]["against"]["before"][key] for key in ("gained", "lost")}
  record("pass_at_k", "make bench-pass-at-k", {"seed": 0, "tokens": tokens, **figures, **changes})


if __name__ == "__main__":
  app.run(main)
