"""The configs for public data read that data as it is published."""

import dataclasses

import pytest

import rl4reason
from rl4reason import UserError
from rl4reason.runtime import settings
from rl4reason.training.config import stage_configs
from rl4reason.training.datasets import Problems
from tests import shared, tiny


def problems_of(name, monkeypatch):
  monkeypatch.chdir(shared.path("math"))
  config = rl4reason.load_config(name)
  return Problems.read(config, stage_configs(config))


@pytest.mark.parametrize(
  ("name", "train", "benchmarks"),
  [
    ("grpo_math_7b", 7500, {"math500"}),
    ("es_math_32b", 5586, {"aime", "amc", "math", "minerva", "olympiad_bench"}),
  ],
)
def test_the_maths_configs_read_their_files(name, train, benchmarks, monkeypatch):
  problems = problems_of(name, monkeypatch)
  assert (len(problems.train[""]), set(problems.benchmarks.values())) == (train, benchmarks)


def test_svamps_traces_lose_their_docstrings_and_still_run(monkeypatch):
  problems = problems_of("svamp_programs", monkeypatch)
  examples = problems.train["sft"]
  assert (len(examples), len(problems.held_out)) == (3043, 200)
  assert not any('"""' in x.solution or "def solution" in x.solution for x in examples)
  reward = rl4reason.load_config("svamp_programs").reward
  for example in examples[::150]:
    assert reward(example, rl4reason.Response(example.solution))["correct"] == 1


def test_svamps_examples_are_shortened_and_written_as_its_test_problems_are():
  program = (
    'def solution():\n    """Ann\'s pens."""\n    num_pens = 12.0\n    pens = 1.05\n'
    "    total_pens = num_pens * pens\n    result = total_pens\n    return result"
  )
  example = rl4reason.Example("Ann's 12.0 pens cost $1.05, each. Total?", "12.6", solution=program)
  found = rl4reason.load_config("svamp_programs").data.transform(example)
  assert found.question == "ann 's 12 pens cost $ 1.05 each . total ?"
  assert found.solution == "\n    a = 12\n    b = 1.05\n    return a * b"


def test_a_transform_rewrites_the_training_examples_alone():
  config = tiny.config(data__transform=lambda x: dataclasses.replace(x, answer="!"))
  problems = Problems.read(config, stage_configs(config))
  assert {x.answer for x in problems.train[""]} == {"!"} != {x.answer for x in problems.held_out}
  config.data.transform = str
  with pytest.raises(UserError, match="must return an Example"):
    Problems.read(config, stage_configs(config))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["grpo_math_7b", "es_math_32b", "svamp_programs"])
def test_a_shrunken_step_runs_on_the_published_files(name, tmp_path, monkeypatch):
  monkeypatch.chdir(shared.path("math"))
  config = rl4reason.load_config(name)
  config.model.path, config.steps, config.evaluation.problems = None, 1, 5
  config.sampling.max_new_tokens, config.mesh.fsdp, config.mesh.tensor = 4, 1, 1
  config.prompts_per_step, config.es.population = 4, 2
  config.evaluation.k, config.evaluation.sampling.max_new_tokens = 2, 4
  settings.override(config, {"data.train.limit": 32})
  assert "pass@2" in rl4reason.train(config, tmp_path)["pass_at_k"]
