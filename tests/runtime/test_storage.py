import signal

import jax.numpy as jnp
import pytest

from rl4reason import UserError
from rl4reason.runtime.checkpoints import Checkpoints
from rl4reason.runtime.files import replacing
from rl4reason.runtime.stopping import Stopped, StopRequest
from rl4reason.runtime.workdir import Workdir

ARRAYS = {"weights": {"w": jnp.arange(4096.0)}}


def test_a_failed_write_leaves_the_old_file(tmp_path):
  (tmp_path / "file").write_text("old")
  with pytest.raises(OSError, match="full"), replacing(tmp_path / "file") as scratch:
    scratch.write_text("ne")
    raise OSError("The disk is full.")
  assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_half_written_checkpoint_is_ignored_and_cleared_but_the_users_copies_stay(tmp_path):
  checkpoints = Checkpoints(tmp_path)
  checkpoints.save(1, ARRAYS, {"best_step": None})
  for name in ("5/arrays", "1-keep"):
    (tmp_path / name).mkdir(parents=True)
  assert checkpoints.latest() == 1
  with pytest.raises(UserError, match="no best checkpoint"):
    checkpoints.find("best")
  checkpoints.save(2, ARRAYS, {"best_step": None})
  assert sorted(path.name for path in tmp_path.iterdir()) == ["1-keep", "2"]


def test_a_damaged_checkpoint_is_named(tmp_path):
  Checkpoints(tmp_path).save(1, ARRAYS, {"best_step": None})
  largest = max((p for p in tmp_path.rglob("*") if p.is_file()), key=lambda p: p.stat().st_size)
  largest.write_bytes(largest.read_bytes()[:100])
  with pytest.raises(UserError, match="Cannot read the checkpoint"):
    Checkpoints(tmp_path).load(1, ARRAYS)


def test_a_newer_format_is_refused(tmp_path):
  (tmp_path / "config.json").write_text('{"format_version": 2}')
  with pytest.raises(UserError, match="format version 2"):
    Workdir(tmp_path).read_config("train")


def test_a_signal_waits_while_state_is_changing():
  request, before, reached = StopRequest(), signal.getsignal(signal.SIGTERM), []
  with pytest.raises(Stopped), request.listening():
    signal.raise_signal(signal.SIGTERM)
    reached.append("the end of the update")
    with request.interruptible():
      reached.append("the next rollout")
  assert reached == ["the end of the update"] and signal.getsignal(signal.SIGTERM) == before
