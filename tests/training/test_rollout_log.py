import collections
import json
import shutil

import numpy as np
import pytest

import rl4reason
from rl4reason import UserError
from rl4reason.training.rollout_log import steps_to_drop
from rl4reason.workdirs.jsonl import read_rows
from tests import tiny


def two_terms(example, response):
  return {"correct": float(example.answer in response.text), "short": -len(response.text) / 8}


def config(**changes):
  return tiny.config(**{"reward": two_terms, "evaluation__every": 2} | changes)


def by_group(rollouts):
  groups = collections.defaultdict(list)
  for row in rollouts:
    groups[row["step"], row["group"]].append(row)
  return list(groups.values())


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
  rl4reason.train(config(checkpoint_every=2), workdir := tmp_path_factory.mktemp("rollouts"))
  return workdir


def test_every_rollout_is_stored_with_its_terms_and_advantage(trained, run):
  status, out, _ = run("rollouts", f"--workdir={trained}", "--step=3")
  rows, metrics = list(map(json.loads, out.splitlines())), tiny.metrics(trained)[2]
  assert status == 0 and len(rows) == 16 * 8 and {row["step"] for row in rows} == {3}
  assert np.mean([row["reward"] for row in rows]) == pytest.approx(metrics["reward"])
  assert np.mean([row["finish"] == "length" for row in rows]) == metrics["truncated"]
  for group in by_group(rows):
    rewards = np.array([row["reward"] for row in group])
    expected = (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-6)
    np.testing.assert_allclose([row["advantage"] for row in group], expected, atol=1e-6)
    assert all(x["terms"]["short"] == -len(x["response"]) / 8 for x in group)
  assert (
    "nearest stored steps are 2, 3, 4" in run("rollouts", f"--workdir={trained}", "--step=9")[2]
  )


def test_attempts_count_every_step_whichever_are_stored(trained, tmp_path, run):
  rl4reason.train(config(logging__rollouts_every=2), tmp_path)
  assert {row["step"] for row in rl4reason.read_rollouts(tmp_path)} == {2, 4}
  problems = list(
    map(json.loads, run("rollouts", f"--workdir={tmp_path}", "--by-problem")[1].splitlines())
  )
  assert sum(problem["attempts"] for problem in problems) == 4 * 16 * 8
  for problem in problems[:5]:
    own = list(rl4reason.read_rollouts(trained, problem=problem["problem_id"]))
    assert (problem["attempts"], problem["solved"]) == (len(own), sum(x["right"] for x in own))
    assert problem["question"] == own[0]["question"]


def test_every_held_out_response_is_stored_with_its_verdict(trained):
  for evaluation in read_rows(trained / "evaluations.jsonl"):
    found = rl4reason.evaluate_stored(trained / f"held_out/{evaluation['step']}.jsonl")
    assert (found["problems"], found["pass@1"]) == (16, evaluation["accuracy"])


def test_a_killed_run_repeats_and_misses_no_step(trained, tmp_path):
  shutil.copytree(trained, killed := tmp_path / "killed")
  shutil.rmtree(killed / "checkpoints/4")  # The logs are now two steps ahead of the checkpoint.
  with (killed / "attempts.jsonl").open("a") as file:
    file.write('{"step": 5, "prob')
  rl4reason.train(config(steps=3), killed)
  assert max(row["step"] for row in rl4reason.read_rollouts(killed)) == 3
  assert not (killed / "held_out/4.jsonl").exists()
  rl4reason.train(config(), killed)
  for read in (rl4reason.read_rollouts, rl4reason.read_attempts):
    assert list(read(killed)) == list(read(trained))


def test_the_stored_steps_keep_to_their_budget_and_span_the_run(tmp_path):
  sizes = {}
  for step in range(1, 1001):
    sizes[step] = 10
    for dropped in steps_to_drop(sizes, 1, 500):
      del sizes[dropped]
    assert len(sizes) <= 50 and step in sizes
  assert np.diff([0, *sizes]).max() == 32

  rl4reason.train(config(logging__rollouts_megabytes=1e-6), tmp_path)
  assert [path.name for path in (tmp_path / "rollouts").iterdir()] == ["4.jsonl.gz"]


def test_hints_replaced_groups_and_a_critics_advantages_are_stored(tmp_path):
  rl4reason.train(tiny.config(steps=1, guide="bread"), tmp_path / "bread")
  rows = list(rl4reason.read_rollouts(tmp_path / "bread"))
  replaced = [row for row in rows if not row["trained"]]
  assert replaced and all(row["advantage"] is None for row in replaced)
  assert len(rows) - len(replaced) == 16 * 8

  r3 = rl4reason.load_config("r3_tiny")
  r3.steps, r3.mesh.fsdp, r3.data.eval = 1, 1, None
  rl4reason.train(r3, tmp_path / "r3")
  rows = list(rl4reason.read_rollouts(tmp_path / "r3"))
  hinted = [row for row in rows if row["revealed"]]
  assert hinted and all(row["response"].startswith(row["prefix"]) for row in hinted)
  problems = rl4reason.read_attempts(tmp_path / "r3")
  assert sum(x["attempts"] - x["unaided_attempts"] for x in problems) == len(hinted)
  advantages = [row["advantage"] for row in rows]
  assert min(advantages) < 0 < max(advantages)  # Rewards are never negative here.


def test_evolution_counts_every_members_attempts(tmp_path):
  es = rl4reason.load_config("es_tiny")
  es.steps, es.mesh.fsdp, es.data.eval = 1, 1, None
  rl4reason.train(es, tmp_path)
  problems = rl4reason.read_attempts(tmp_path)
  attempts, solved = (sum(x[name] for x in problems) for name in ("attempts", "solved"))
  assert attempts == es.es.population * es.prompts_per_step // es.es.teams
  assert solved / attempts == pytest.approx(tiny.metrics(tmp_path)[0]["accuracy"])


def test_sft_has_no_rollouts_and_says_so(tmp_path):
  rl4reason.train(tiny.config(steps=1, method="sft"), tmp_path)
  with pytest.raises(UserError, match="SFT samples none"):
    list(rl4reason.read_rollouts(tmp_path))
