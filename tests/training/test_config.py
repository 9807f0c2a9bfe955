import dataclasses
import functools
import json

import pytest

import rl4reason
from rl4reason import Objective, Stage, UserError
from rl4reason.experiments.shipped import shipped_configs
from rl4reason.runtime import settings
from rl4reason.training.config import stage_configs
from tests import tiny

CHAT = [{"role": "system", "content": "Think."}, {"role": "user", "content": "1 + 1?"}]
LANGUAGE_CONFIGS = [name for name in shipped_configs() if not name.startswith("matwm_")]
ROW = {"prompt": CHAT, "level": 3, "answer": "Add.\n1 + 1 = <<1+1=2>>2\n#### 2"}


def test_flags_are_read_as_their_fields_types():
  config = tiny.config(
    steps="7",
    objective__clip_high="0.5",
    objective="dapo",
    objective__dual_clip="none",
    model__remat="true",
    model__path="123",
    optimizer__learning_rate="1e-4",
    sampling__stop="</answer>",
    reward__answer_format="####",
  )
  settings.check(config)
  assert config.objective == Objective.named("dapo", clip_high=0.5, dual_clip=None)
  assert (config.steps, config.model.remat, config.model.path) == (7, True, "123")
  assert (config.optimizer.learning_rate, config.sampling.stop) == (1e-4, ("</answer>",))
  assert config.reward.answer_format == "####"
  assert tiny.config(sampling__stop='["a", "\\n"]').sampling.stop == ["a", "\n"]


@pytest.mark.parametrize(
  ("changes", "message"),
  [
    ({"stepz": 1}, "no key 'stepz'. Did you mean 'steps'"),
    ({"optimiser__b1": 1}, "Did you mean 'optimizer'"),
    ({"steps": "ten"}, "steps must be a whole number, at least 0, not 'ten'"),
    ({"steps": 2.5}, "steps must be a whole number"),
    ({"epochs": True}, "epochs must be a whole number"),
    ({"optimizer__learning_rate": float("nan")}, "learning_rate must be a finite number"),
    ({"sampling__top_p": "1.5"}, "sampling.top_p must be .* at most 1"),
    ({"sampling__temperature": 0}, "greedy samples"),
    ({"model__dtype": "float64"}, "one of auto, float32, bfloat16"),
    ({"reward": "exact"}, "There is no reward 'exact'"),
    ({"reward": 1}, "reward must be a function"),
    ({"data__train": None}, "data.train is not set"),
    ({"data__train": "missing.jsonl"}, "no file or folder missing.jsonl"),
    ({"data__train": lambda: ["text"]}, "must hold dicts, or Examples"),
    ({"mini_batches": 3}, "must divide"),
    ({"objective": "rloo", "epochs": 2}, "one update per rollout"),
    ({"optimizer__schedule": "cosine"}, "needs optimizer.decay_steps"),
    ({"mesh__fsdp": 16}, "does not fit the 8 device"),
    ({"mesh__fsdp": -1, "mesh__data": 3}, "does not fit the 8 device"),
    ({"mesh__fsdp": -1, "mesh__data": -1}, "Only one"),
    ({"sampling__max_new_tokens": 5000}, "context of 2048"),
    ({"stages": [Stage("a"), Stage("a")]}, "distinct"),
    ({"stages": [Stage("a", {"model.lora_rank": 2})]}, "cannot change model.lora_rank"),
    ({"stages": [Stage("a"), Stage("b", {"epochs": 0})]}, "epochs must be"),
  ],
)
def test_a_bad_config_is_refused_before_anything_is_written(tmp_path, changes, message):
  with pytest.raises(UserError, match=message):
    rl4reason.train(tiny.config(**changes), tmp_path)
  assert [path.name for path in tmp_path.iterdir()] in ([], [".lock"])


@pytest.mark.parametrize("name", LANGUAGE_CONFIGS)
def test_a_shipped_config_is_valid(name):
  assert stage_configs(rl4reason.load_config(name))


@pytest.mark.slow
@pytest.mark.parametrize("name", LANGUAGE_CONFIGS)
def test_a_shipped_config_runs_in_a_shrunken_form(tmp_path, name):
  config = rl4reason.load_config(name)
  config.model.path, config.steps, config.evaluation.problems = None, 1, 2
  config.sampling.max_new_tokens, config.mesh.fsdp, config.mesh.tensor = 4, 1, 1
  config.prompts_per_step, config.model.scratch.context = 4, 4096
  config.es.population, config.es.teams, config.evaluation.sampling.max_new_tokens = 2, 1, 4
  config.stages = [dataclasses.replace(x, changes=_shrunken(x.changes)) for x in config.stages]
  if isinstance(config.data.train, rl4reason.NuScenes):
    config.data.train = rl4reason.Roads(count=4, pixels=32)
    config.data.eval = rl4reason.Roads("test", count=4, pixels=32)
  if config.model.image_tokens:  # A real vision model's.
    config.model.image_tokens, config.model.scratch.image_size = None, 32
    config.sampling.max_turn_tokens, config.sampling.max_observation_tokens = None, 64
  for key in ("train", "eval"):
    # A held-out question is not trained on, so the two files differ.
    row = ROW | {"prompt": [*CHAT[:-1], CHAT[-1] | {"content": f"{key}: 1 + 1?"}]}
    row["answer"] = (getattr(config.reward, "after", None) or "") + row["answer"]
    (tmp_path / f"{key}.jsonl").write_text(f"{json.dumps(row)}\n" * 2)
    source = getattr(config.data, key)
    path = getattr(source, "path", str(source))
    if ("/" in path or path.startswith("tfds:")) and not callable(source):
      settings.override(config, {f"data.{key}.path": str(tmp_path / f"{key}.jsonl")})
      getattr(config.data, key).split = None
  assert rl4reason.train(config, tmp_path / "run")["steps"] == max(1, len(config.stages))


def _shrunken(changes):
  return {key: x for key, x in changes.items() if key not in ("prompts_per_step", "data.train")}


@pytest.mark.parametrize(
  ("text", "message"),
  [
    ("def get_config(:", "SyntaxError"),
    ("x = 1", "must define get_config"),
    ("import rl4reason\ndef get_config():\n  rl4reason.Config().stepz = 3", "line 3: .*stepz"),
  ],
)
def test_a_broken_config_file_is_explained(tmp_path, text, message):
  (tmp_path / "mine.py").write_text(text)
  with pytest.raises(UserError, match=message):
    rl4reason.load_config(tmp_path / "mine.py")


def test_a_config_file_may_come_from_windows_and_import_its_neighbours(tmp_path):
  (tmp_path / "my_steps.py").write_text("STEPS = 3")
  text = (
    "import my_steps, rl4reason\r\ndef get_config():\r\n  return rl4reason.Config(my_steps.STEPS)"
  )
  (tmp_path / "mine.py").write_bytes(text.encode("utf-8-sig"))
  assert rl4reason.load_config(tmp_path / "mine.py").steps == 3


def test_a_data_sets_keys_can_be_set_on_its_path():
  config = tiny.config(data__train__where="level=3-5", data__train="a.csv", data__train__limit="9")
  assert config.data.train == rl4reason.Dataset("a.csv", where="level=3-5", limit=9)


def test_a_rewards_arguments_are_part_of_the_config():
  def reward(example, response, bonus):
    return bonus

  described = settings.describe(functools.partial(reward, bonus=2))
  assert described == {"function": "reward", "args": [], "bonus": 2}
