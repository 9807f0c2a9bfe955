import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from rl4reason import CorrectAnswer, Example, Response, UserError
from rl4reason.rewards.pool import GraderPool
from rl4reason.rewards.scoring import score_group
from rl4reason.sandbox.programs import sandbox_prefix

MODULE, ROOT = "tests.rewards.graders", Path(__file__).parents[2]


@pytest.fixture
def pool(request):
  """Only a test that waits for a time-out has a limit that a busy machine could reach."""
  pool = GraderPool(
    MODULE, seconds=2 if "spin" in request.node.name or "thread" in request.node.name else 60
  )
  yield pool
  pool.close()


@pytest.mark.parametrize(
  ("function", "status"),
  [("spin", "timeout"), ("fail", "error"), ("crash", "error"), ("hoard", "error")],
)
def test_a_fault_is_reported_and_the_next_call_works(pool, function, status):
  if function == "hoard" and sys.platform != "linux":
    pytest.skip("only Linux limits a process's memory")
  assert pool.call(function)[0] == status
  assert pool.call("echo", "é\n") == ("ok", "é\n")


def test_any_thread_gets_its_own_reply(pool):
  with ThreadPoolExecutor(8) as threads:
    slow = threads.submit(pool.call, "spin")
    replies = list(threads.map(lambda n: pool.call("echo", n)[1], range(200)))
  assert replies == list(range(200)) and slow.result()[0] == "timeout"


def test_a_worker_that_was_killed_is_replaced(pool):
  pool.call("echo", 1)
  (worker,) = pool._idle
  worker.kill()
  worker.wait()
  assert pool.call("echo", 2) == ("ok", 2)


def test_a_worker_sees_no_keys(pool, monkeypatch):
  monkeypatch.setenv("OPENAI_API_KEY", "secret")
  status, environment = pool.call("environment")
  assert status == "ok" and "PATH" in environment and "secret" not in environment.values()


def test_a_grader_that_cannot_start_is_never_a_zero():
  with pytest.raises(UserError, match="No module named 'nowhere'"):
    GraderPool("nowhere").call("echo")


def test_time_outs_are_counted_apart_from_wrong_answers():
  endless = r"\boxed{\sum_{k=1}^{90000000} \sin(k^2)}"
  responses = list(map(Response, [endless, r"\boxed{2}", r"\boxed{1}"]))
  scores = score_group(CorrectAnswer(), Example("?", "1"), responses)
  assert (scores.total.tolist(), scores.timeouts, scores.errors) == ([0, 0, 1], 1, 0)


def test_a_sandboxed_worker_cannot_write(pool, tmp_path):
  if not (sandbox := sandbox_prefix([str(ROOT), str(tmp_path)])):
    pytest.skip("bubblewrap is not available")
  boxed = GraderPool(MODULE, sandbox=sandbox)
  status, cause = boxed.call("touch", str(tmp_path / "x"))
  boxed.close()
  assert status == "error" and "Read-only" in cause and not list(tmp_path.iterdir())
  assert pool.call("touch", str(tmp_path / "x")) == ("ok", True)
