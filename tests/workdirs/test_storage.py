import dataclasses
import errno
import os
import signal

import jax
import jax.numpy as jnp
import pytest

from rl4reason import UserError
from rl4reason.runtime.files import replacing
from rl4reason.runtime.settings import describe
from rl4reason.runtime.signals import Stopped, StopRequest
from rl4reason.workdirs.checkpoints import Checkpoints
from rl4reason.workdirs.workdir import Workdir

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
  assert checkpoints.resumable() == 1
  with pytest.raises(UserError, match="no best checkpoint"):
    checkpoints.find("best")
  for step in (2, 3):
    checkpoints.save(step, ARRAYS, {"best_step": None})
  assert sorted(path.name for path in tmp_path.iterdir()) == ["1-keep", "2", "3"]


@pytest.mark.parametrize("pattern", ["host.json", "arrays/**/*"])
def test_a_checkpoint_that_is_cut_short_gives_way_to_the_one_before(tmp_path, caplog, pattern):
  def cut(step):
    files = [path for path in (tmp_path / str(step)).glob(pattern) if path.is_file()]
    os.truncate(max(files, key=lambda path: path.stat().st_size), 20)

  checkpoints = Checkpoints(tmp_path)
  for step, best in ((1, 1), (2, 1), (3, 3)):
    checkpoints.save(step, ARRAYS, {"best_step": best})
  cut(3)
  assert checkpoints.resumable() == 2 and "3 is damaged" in caplog.text
  with pytest.raises(UserError, match="3 is damaged"):
    checkpoints.find("latest")
  checkpoints.save(3, ARRAYS, {"best_step": 1})
  assert (checkpoints.resumable(), checkpoints.find("best")) == (3, 1)
  assert checkpoints.load(3, ARRAYS)["weights"]["w"][-1] == 4095
  for step in (1, 2, 3):
    cut(step)
  with pytest.raises(UserError, match="No older one is whole"):
    checkpoints.resumable()


def test_a_full_disk_is_told_by_its_text_and_named(tmp_path):
  with pytest.raises(OSError, match="weights") as caught, replacing(tmp_path / "weights"):
    raise ValueError("Error while serializing: No space left on device (os error 28)")
  assert caught.value.errno == errno.ENOSPC


def test_a_key_that_a_later_release_adds_does_not_lock_a_workdir(tmp_path):
  def described(*more, **values):
    part = dataclasses.make_dataclass("Part", [("size", int, 1), *more])(**values)
    whole = dataclasses.make_dataclass("SelfScoredFold", ["part", "few", "many", *more])
    return describe(whole(part, [part], [part] * 40)) | {"kind": "eval"}

  workdir, new = Workdir(tmp_path), ("added", int, 0)
  workdir.write_config(described())
  with workdir.claim(described(new), ()):
    assert Workdir.named_for(described(new), ()).path == Workdir.named_for(described(), ()).path
  for change in ({"added": 1}, {"size": 2}):
    with pytest.raises(UserError, match="another config"):
      workdir.claim(described(new, **change), ()).__enter__()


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


def test_a_checkpoint_passes_through_host_memory_a_part_at_a_time(tmp_path, monkeypatch):
  from orbax.checkpoint._src.serialization import replica_slices

  batches, transfer = [], replica_slices.transfer_arrays_to_host

  def watched(arrays, *args, **options):
    batches.append(sum(x.nbytes for x in arrays))
    return transfer(arrays, *args, **options)

  monkeypatch.setattr(replica_slices, "transfer_arrays_to_host", watched)
  monkeypatch.setattr("rl4reason.workdirs.checkpoints._BYTES_IN_FLIGHT", (1000, 1000))
  arrays = {"weights": {str(n): jax.numpy.full(100 if n else 500, n, "f") for n in range(12)}}
  Checkpoints(tmp_path).save(1, arrays, {"best_step": None})
  assert max(batches) == 2000 and sum(batches) == 6400
  assert Checkpoints(tmp_path).load(1, arrays)["weights"]["11"][0] == 11
