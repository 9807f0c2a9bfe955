"""Measures the host memory that saving a checkpoint adds, for the state of Qwen2.5-0.5B."""

import re
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp

import rl4reason
from benchmarks.record import record
from rl4reason.devices.mesh import bytes_per_device
from rl4reason.training.plan import sized_stages
from rl4reason.workdirs.checkpoints import Checkpoints


def _status(name: str) -> int:
  return 1024 * int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def main() -> None:
  config = rl4reason.Config()
  config.model.path, config.data.train = "Qwen/Qwen2.5-0.5B", "unread.jsonl"
  shapes = sized_stages(config, jax.devices())[0].model.variables["params"]
  trees = {"weights": shapes, "optimizer": {"mu": shapes, "nu": shapes}}
  with tempfile.TemporaryDirectory() as folder:
    checkpoints, host = Checkpoints(Path(folder)), {"best_step": None}
    checkpoints.save(0, {"weights": {"x": jnp.ones(1)}}, host)  # This imports Orbax.
    state = jax.block_until_ready(jax.tree.map(lambda x: jnp.ones(x.shape, x.dtype), trees))
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, started = _status("VmRSS"), time.perf_counter()
    checkpoints.save(1, state, host)
    figures = {"added_bytes": _status("VmHWM") - before, "seconds": time.perf_counter() - started}
  record("saving", "make bench-saving", {"state_bytes": bytes_per_device(trees)} | figures)


if __name__ == "__main__":
  main()
