"""Finds a peer's fastest precision and batch size on this processor, by timing a step of each."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.record import RESULTS, hardware, record
from benchmarks.speed import trainers

# "mixed" is bfloat16 autocast over float32 weights, which is TRL's default.
_PRECISIONS = {"trl": ("bfloat16", "mixed", "float32"), "tunix": ("float32", "bfloat16")}
# TRL's batches are in rows and Tunix's in groups. The likeliest best comes first.
_BATCHES: dict[str, dict[str, tuple[int, ...]]] = {
  "w": {"trl": (8, 16, 4), "tunix": (1, 2)},
  "qwen3_5": {"trl": (8, 4, 2)},
  "qwen3_moe": {"trl": (16, 32, 8)},
  "tools": {"trl": (4, 8)},
  "quickstart": {"trl": (32, 16, 64)},
  "g": {"trl": (2, 4, 8), "tunix": (1,)},
}
# A trial of G is smaller than its step, and has responses of one length so that trials compare.
_TRIAL_SIZES: dict[str, dict[str, Any]] = {
  "g": {"prompts_per_step": 1, "new_tokens": 64, "stop_ids": []},
  "tools": {"prompts_per_step": 1},
  "quickstart": {"prompts_per_step": 8},
}


class PeerSearch:
  """Times trials, and records each as it ends. A later search on this processor reuses them."""

  def __init__(self, workload: Mapping[str, Any], folder: Path) -> None:
    self._workload, self._folder = workload, folder
    self._name = f"peer_settings_{workload['name']}"
    file = RESULTS / f"{self._name}.json"
    stored = json.loads(file.read_text()) if file.exists() else {}
    self._trials = stored["trials"] if stored.get("hardware") == hardware() else {}

  def fastest(self, peer: str, precisions: Sequence[str] = ()) -> dict[str, Any]:
    """Returns the best precision at the first batch size, with the best batch size for it."""
    batches = _BATCHES[self._workload["name"]][peer]
    # Without bfloat16 instructions float32 is far ahead, and its time cuts the other trials short.
    is_narrow = "bf16" in Path("/proc/cpuinfo").read_text()
    order = sorted(precisions or _PRECISIONS[peer], key=lambda x: not is_narrow and x != "float32")
    best = self._best_of(peer, [(x, batches[0]) for x in order])
    if "moe" in self._workload["name"]:  # Transformers has a loop over experts, too.
      best = self._best_of(peer, [best, (f"{best[0]} eager", best[1])])
    precision, batch = self._best_of(peer, [(best[0], x) for x in batches])
    return {"precision": precision, "batch": batch}

  def _best_of(self, peer: str, candidates: list[tuple[str, int]]) -> tuple[str, int]:
    best, limit = candidates[0], None
    for candidate in candidates:
      seconds = self._trial(peer, *candidate, limit).get("seconds")
      if seconds and (limit is None or seconds < limit):
        best, limit = candidate, seconds
    return best

  def _trial(self, peer: str, precision: str, batch: int, limit: float | None) -> dict[str, Any]:
    """Returns a step's seconds, or why it failed. It is stopped once it is slower than `limit`."""
    name = f"{peer}, {precision}, batch {batch}"
    known = self._trials.get(name)
    if known and not (known.get("limit") and known["limit"] < (limit or float("inf"))):
      return dict(known)
    warm_up = int(peer == "tunix")  # Its first step compiles.
    settings = {"precision": precision, "batch": batch, "limits": [None] * warm_up + [limit]}
    workload = {**self._workload, **_TRIAL_SIZES.get(self._workload["name"], {}), **settings}
    with contextlib.closing(trainers.steps(peer, workload, self._folder / "trial")) as steps:
      report = [next(steps) for _ in range(1 + warm_up)][-1]
    failure = {"failed": report["failed"], "limit": limit} if "failed" in report else None
    self._trials[name] = failure or {"seconds": round(report["seconds"], 1)}
    record(self._name, "make bench", {"trials": self._trials})
    return dict(self._trials[name])
