import pytest

from rl4reason import ReasoningGym, Response, UserError
from rl4reason.rewards.pool import GraderPool
from rl4reason.sandbox.programs import sandbox_prefix
from rl4reason.tasks import gym


def answer(text):
  return Response(f"<answer>{text}</answer>")


def test_a_data_set_is_scored_by_its_own_grader():
  task = ReasoningGym("chain_sum", {"min_digits": 3, "max_digits": 3}, train_size=20, test_size=5)
  train, test = task.train(), task.test()
  assert train == task.train() and not {e.question for e in train} & {e.question for e in test}
  assert [(task(e, answer(e.answer)), task(e, answer("x"))) for e in test] == [(1, 0)] * 5
  assert task(test[0], Response(test[0].answer)).status == "no_answer"


def test_a_grader_that_runs_answers_does_so_in_the_sandbox():
  if not sandbox_prefix([]):
    pytest.skip("bubblewrap is not available")
  task = ReasoningGym("countdown", test_size=1)
  (example,) = task.test()
  assert task(example, answer(f"({example.answer})")) == 1


def test_without_a_sandbox_answers_are_never_run(monkeypatch, tmp_path):
  bare = GraderPool("rl4reason.tasks.gym_grader")
  monkeypatch.setattr(gym, "_pool", lambda: bare)
  task = ReasoningGym("spiral_matrix", test_size=1)
  with pytest.raises(UserError, match="Install bubblewrap"):
    task(task.test()[0], answer(f"open('{tmp_path}/ran', 'w')"))
  assert not list(tmp_path.iterdir())
  bare.close()


@pytest.mark.parametrize(
  ("task", "message"),
  [
    (ReasoningGym("chain_sums"), "Did you mean 'chain_sum'"),
    (ReasoningGym("chain_sum", {"x": 1}), "refused"),
  ],
)
def test_a_mistake_is_named(task, message):
  with pytest.raises(UserError, match=message):
    task.train()
