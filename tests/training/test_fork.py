import json
import shutil

import pytest

import rl4reason
from rl4reason import Stage, UserError
from rl4reason.experiments.sweep import planned_runs, stage_digests, sweep
from rl4reason.runtime import settings
from rl4reason.training.config import stage_configs
from rl4reason.workdirs.checkpoints import Checkpoints
from rl4reason.workdirs.jsonl import read_rows
from tests import tiny

RECIPE = """
import rl4reason
from tests import tiny

def get_config():
  stages = [rl4reason.Stage("cold-start", {"method": "sft"}, 2), rl4reason.Stage("rl", {}, 2)]
  return tiny.config(stages=stages, checkpoint_every=1)
"""


def config(**changes):
  defaults = {"steps": 6, "objective__kl": 0.1, "keep_every": 3, "checkpoint_every": 1}
  return tiny.config(**defaults | changes)


def checkpoints(workdir):
  return sorted(int(path.name) for path in (workdir / "checkpoints").iterdir())


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
  rl4reason.train(config(), workdir := tmp_path_factory.mktemp("fork") / "parent")
  return workdir


@pytest.fixture
def recipe(tmp_path):
  (path := tmp_path / "recipe.py").write_text(RECIPE)
  return str(path)


def test_kept_checkpoints_outlast_a_change_of_keep_every(parent, tmp_path):
  assert {3, 5, 6} <= set(checkpoints(parent)) and not {1, 2, 4} & set(checkpoints(parent))
  shutil.copytree(parent, tmp_path / "run")
  rl4reason.train(config(steps=9, keep_every=0), tmp_path / "run")
  assert {3, 6, 8, 9} <= set(checkpoints(tmp_path / "run"))


def test_a_fork_with_no_change_repeats_its_parent_and_stands_alone(parent, tmp_path):
  shutil.copytree(parent, moved := tmp_path / "parent")
  rl4reason.train(config(steps=4), tmp_path / "fork", fork=f"{moved}:3")
  shutil.rmtree(moved)
  results = rl4reason.train(config(), tmp_path / "fork", fork=f"{moved}:3")
  assert tiny.metrics(tmp_path / "fork") == tiny.metrics(parent)
  for read in (rl4reason.read_rollouts, rl4reason.read_attempts):
    assert list(read(tmp_path / "fork")) == list(read(parent))
  assert (results["fork"]["parent"], results["fork"]["step"]) == (str(moved), 3)
  (row,) = rl4reason.report([parent, tmp_path / "fork"])
  assert row["seeds"] == 1  # The copy of a run is no second seed.


def test_a_fork_with_a_new_rate_differs_only_from_that_step_on(parent, tmp_path):
  results = rl4reason.train(config(optimizer__learning_rate=0.05), tmp_path, fork=f"{parent}:3")
  ours, theirs = tiny.metrics(tmp_path), tiny.metrics(parent)
  assert ours[:3] == theirs[:3] and ours[3] == theirs[3] | {"learning_rate": 0.05}
  assert ours[4]["kl"] != theirs[4]["kl"]
  assert results["fork"]["changes"] == {"optimizer.learning_rate": [0.007, 0.05]}
  drawn = [[x["problem_id"] for x in rl4reason.read_rollouts(run)] for run in (tmp_path, parent)]
  assert drawn[0] == drawn[1]
  assert len(rl4reason.report([parent, tmp_path])) == 2


def test_a_fork_that_adds_a_kl_term_refers_to_the_starting_weights(tmp_path):
  unpenalised = config(steps=2, objective__kl=0.0, data__eval=None, keep_every=1)
  rl4reason.train(unpenalised, tmp_path / "none")
  # So small a weight changes no update, and keeps a reference from the start.
  rl4reason.train(config(steps=3, objective__kl=1e-30, data__eval=None), tmp_path / "tiny")
  assert 0 not in checkpoints(tmp_path / "none")
  rl4reason.train(config(steps=3, data__eval=None), tmp_path / "fork", fork=tmp_path / "none")
  forked, expected = (tiny.metrics(tmp_path / name)[2]["kl"] for name in ("fork", "tiny"))
  assert forked == pytest.approx(expected, rel=1e-2) and forked > 1e-4


def test_a_fork_that_is_killed_while_it_copies_is_made_again(parent, tmp_path, monkeypatch):
  with monkeypatch.context() as patch:
    patch.setattr(Checkpoints, "_write_host", lambda *args: 1 / 0)
    with pytest.raises(ZeroDivisionError):
      rl4reason.train(config(), tmp_path, fork=f"{parent}:3")
  rl4reason.train(config(), tmp_path)
  assert tiny.metrics(tmp_path) == tiny.metrics(parent)


def test_a_fork_with_another_reward_is_ranked_by_that_one(parent, tmp_path):
  changed = config(steps=4, reward=lambda example, response: -0.5)
  results = rl4reason.train(changed, tmp_path, fork=f"{parent}:3")
  rewards = {row["step"]: row["reward"] for row in read_rows(tmp_path / "evaluations.jsonl")}
  assert rewards[3] == rewards[4] == -0.5 and rewards[0] >= 0 and results["best_step"] == 3


@pytest.mark.parametrize(
  ("step", "changes", "message"),
  [
    (4, {}, "no checkpoint '4'. Choose from: latest"),
    (3, {"steps": 2}, "cannot end after 2"),
    (3, {"model__lora_rank": 2}, "cannot change model.lora_rank"),
    (3, {"evaluation__problems": 8}, "cannot change evaluation.problems"),
    (3, {"objective": "ppo"}, "add or remove PPO's critic"),
    (3, {"method": "sft"}, "cannot change method"),
    (3, {"stages": [Stage("a")]}, "must have no stages"),
  ],
)
def test_a_fork_that_cannot_continue_its_parent_is_refused(
  parent, tmp_path, step, changes, message
):
  with pytest.raises(UserError, match=message):
    rl4reason.train(config(**changes), tmp_path, fork=f"{parent}:{step}")
  assert not (tmp_path / "config.json").exists()


def test_a_fork_never_takes_over_a_run(parent):
  with pytest.raises(UserError, match="already holds a run that was not forked"):
    rl4reason.train(config(), parent, fork=f"{parent}:3")


def test_a_stages_keys_are_set_from_the_command_line(recipe, tmp_path, run):
  staged = rl4reason.load_config(recipe)
  changes = {"stages.cold_start.steps": "3", "stages.rl.objective": "rloo"}
  settings.override(staged, changes | {"stages.rl.objective.kl": "0.5"})
  first, second = stage_configs(staged).values()
  assert (first.steps, second.steps, staged.objective.kl) == (3, 2, 0)
  assert (second.objective.advantage, second.objective.kl) == ("leave_one_out", 0.5)
  for key, message in [
    ("stages.sft.steps=1", "NAME is one of: cold-start, rl"),
    ("stages.rl.stepz=1", "no key 'stepz'"),
    ("stages.rl.seed=1", "all stages share it"),
    ("stages.rl.steps=9", "capped by steps=4"),
  ]:
    assert (
      message in run("train", f"--config={recipe}", f"--config.{key}", f"--workdir={tmp_path}")[2]
    )


def test_a_fork_within_a_recipe_changes_only_the_stages_to_come(recipe, tmp_path):
  def staged(**changes):
    config = rl4reason.load_config(recipe)
    settings.override(config, {"keep_every": 1, **changes})
    return config

  rl4reason.train(staged(), parent := tmp_path / "parent")
  late = staged(**{"stages.cold-start.optimizer.learning_rate": 1.0})
  for step in ("cold-start", 3):
    with pytest.raises(UserError, match="too late to change stages"):
      rl4reason.train(late, tmp_path / "late", fork=f"{parent}:{step}")
  # GSPO takes several updates a step, which must not count as a change to the finished SFT.
  rl4reason.train(staged(objective="gspo"), tmp_path / "fork", fork=f"{parent}:4")
  assert json.loads((tmp_path / "fork/config.json").read_text())["mini_batches"] == 4


def test_a_sweep_trains_a_shared_stage_once_with_the_same_results(recipe, tmp_path, monkeypatch):
  steps, collect = [], rl4reason.collect
  monkeypatch.setattr(
    "rl4reason.methods.step.collect", lambda *a, **k: steps.append(k["n"]) or collect(*a, **k)
  )
  varied = {"stages.rl.reward.tolerance": ["0.0", "0.01"]}
  runs = planned_runs([recipe], [0], varied, {})
  results = sweep(runs, tmp_path / "sweep")
  assert steps.count(1) == 2 and len(steps) == 2 + 2 * 2  # SFT has one row for each prompt.

  folder = list(runs)[-1]
  alone = rl4reason.train(runs[folder], tmp_path / "alone")
  assert tiny.metrics(tmp_path / "sweep" / folder) == tiny.metrics(tmp_path / "alone")
  assert results[folder].pop("fork")["step"] == 2
  assert json.loads(json.dumps(results[folder])) == json.loads(json.dumps(alone))
  found = Checkpoints(tmp_path / "sweep" / folder / "checkpoints")
  assert (found.find("cold-start"), found.find("rl")) == (2, 4)
  assert len(rl4reason.report([tmp_path / "sweep", tmp_path / "alone"])) == 2


@pytest.mark.parametrize(
  ("key", "values", "is_shared"),
  [
    ("objective", ["grpo", "dr_grpo"], True),
    ("guide", ["none", "r3"], True),
    ("optimizer.b1", ["0.9", "0.5"], False),
    ("sampling.max_new_tokens", ["2", "3"], False),  # The shared stage is evaluated under it.
    ("stages.cold-start.steps", ["1", "2"], False),
  ],
)
def test_a_stage_is_shared_only_if_the_varied_key_has_no_effect_on_it(
  recipe, key, values, is_shared
):
  first, second = map(stage_digests, planned_runs([recipe], [0], {key: values}, {}).values())
  assert (first["cold-start"] == second["cold-start"]) == is_shared and first["rl"] != second["rl"]


def test_a_sweep_does_not_compare_stages_of_unlike_lengths(tmp_path):
  def staged(steps, rate):
    config = tiny.config(steps=steps, optimizer__learning_rate=rate)
    config.stages = [
      rl4reason.Stage("warm", {"optimizer.learning_rate": 7e-3}),
      rl4reason.Stage("rl"),
    ]
    return config

  sweep({"a": staged(1, 1e-3)}, tmp_path)
  with pytest.raises(rl4reason.UserError, match="ended its stage 'warm' after 1 steps"):
    sweep({"b": staged(2, 1e-4), "a": staged(2, 1e-3)}, tmp_path)
  assert not (tmp_path / "b").exists()
  for name, rate in (("a", 1e-3), ("b", 1e-4)):
    rl4reason.train(staged(2, rate), tmp_path / name)
  row = rl4reason.report(tmp_path)[-1]
  assert row["difference"] is None and '{"warm": 1}' in row["protocols_differ"]
