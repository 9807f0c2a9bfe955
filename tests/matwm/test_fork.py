import json

import pytest

import rl4reason
from rl4reason.runtime.errors import UserError
from tests import teams, tiny


def test_a_fork_repeats_its_parent_and_refuses_what_cannot_continue(tmp_path):
  def config(**changes):
    return teams.config(keep_every=1, logging__pictures=False, **changes)

  parent, fork = tmp_path / "parent", tmp_path / "fork"
  rl4reason.train(config(), parent)
  rl4reason.train(config(steps=2), fork, fork=f"{parent}:1")
  rl4reason.train(config(), fork)
  assert tiny.metrics(fork) == tiny.metrics(parent) and len(tiny.metrics(fork)) == 3
  assert json.loads((fork / "config.json").read_text())["fork"]["changes"] == {"steps": [3, 2]}

  for changes, message in [
    ({"env_steps_per_step": 4}, "cannot change env_steps_per_step"),
    ({"replay__capacity": 777}, "cannot change the size"),
  ]:
    with pytest.raises(UserError, match=message):
      rl4reason.train(config(**changes), tmp_path / "refused", fork=parent)
  with pytest.raises(UserError, match="was not forked from"):
    rl4reason.train(config(), fork, fork=f"{parent}:2")
