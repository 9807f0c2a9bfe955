import dataclasses
import json

import pytest

import rl4reason
from rl4reason import CorrectAnswer, Dataset, EvalConfig, Example, UserError
from rl4reason.models.model import write_folder
from rl4reason.rollouts.config import PromptConfig, SamplingConfig
from rl4reason.runtime.defaults import auto
from rl4reason.sampling import local
from rl4reason.workdirs.jsonl import read_rows
from tests import tiny


def generator(model, **changes):
  return local.LocalGenerator(model, PromptConfig(), SamplingConfig(4, **changes))


def texts(stream):
  return [[response.text for response in group] for group in stream]


def test_many_samples_are_independent_and_the_same_for_any_number_of_rows(model):
  first, second = texts(generator(model, max_rows=32).generate([Example("1", "")] * 2, 255, 0))
  assert (len(first), len(second)) == (255, 255)
  assert first != second and first[:32] != first[32:64]
  assert texts(generator(model, max_rows=30).generate([Example("1", "")], 255, 0)) == [first]


def test_draws_do_not_depend_on_where_a_run_resumed(model):
  questions = [Example(text, "") for text in ("1", "22", "3" * 3000, "4", "55")]
  whole = texts(generator(model, max_rows=32).generate(questions, 32, 0))
  assert list(map(len, whole)) == [32, 32, 0, 32, 32]
  assert texts(generator(model, max_rows=32).generate(questions, 32, 0, 1)) == whole[1:]
  assert texts(generator(model, max_rows=32).generate(questions, 32, 1)) != whole


def test_an_evaluation_resumes_regrades_and_notices_new_weights(model, tmp_path):
  write_folder(model, tmp_path / "model")
  config = EvalConfig(tmp_path / "model", [Dataset("echo:test", limit=8)], k=4)
  config.reward, config.sampling.max_new_tokens = CorrectAnswer("last-number"), 4
  workdir, stored = tmp_path / "eval", tmp_path / "eval/responses.jsonl"
  results = rl4reason.evaluate(config, workdir)
  assert json.loads((workdir / "results.json").read_text()) == results
  assert [len(row["responses"]) for row in read_rows(stored)] == [4] * 8

  whole = stored.read_bytes()
  stored.write_bytes(whole[:50])
  assert rl4reason.evaluate(config, workdir) == results and stored.read_bytes() == whole
  config.reward = CorrectAnswer("boxed")
  assert rl4reason.evaluate(config, workdir)["no_answer"] == 1 > results["no_answer"]

  with pytest.raises(UserError, match="a workdir of `eval`"):
    rl4reason.load_model(workdir)
  write_folder(tiny.model(seed=1), tmp_path / "model")
  with pytest.raises(UserError, match="weights have changed"):
    rl4reason.evaluate(config, workdir)


def test_one_long_prompt_lowers_only_its_own_limit(model):
  short = model.with_decoder(arch=dataclasses.replace(model.decoder.arch, context=32))
  endless = SamplingConfig(20, ignore_stop_tokens=True)
  questions = [Example("1", ""), Example("2" * 12, ""), Example("3" * 26, "")]
  groups = local.LocalGenerator(short, PromptConfig(), endless).generate(questions, 1, 0)
  assert [len(response.tokens) for (response,) in groups] == [20, 17, 3]


def test_a_limit_that_nobody_chose_grows_until_the_responses_end(model):
  def drawn(limit):
    sampling = SamplingConfig(limit)
    return next(
      local.LocalGenerator(model, PromptConfig(), sampling).generate([Example("1", "")], 8, 0)
    )

  cut, grown = drawn(4), drawn(auto(4))
  assert [x.tokens[:4].tolist() for x in grown] == [x.tokens.tolist() for x in cut]
  assert "length" in [x.finish for x in cut]
  assert all(x.finish == "stop_token" or len(x.tokens) == 4 * 32 for x in grown)
