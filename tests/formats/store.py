"""Stores a tiny workdir of every kind, with its inputs and its command, for later releases to open.

  python -m tests.formats.store tests/formats/v2.tar.xz

Run it once for each new format version, or new optional entry. An archive is never made again.
"""

import contextlib
import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np

import rl4reason
from rl4reason.cli.main import main
from tests import scene, tiny

MODEL = "steps=2 mesh.fsdp=1 model.scratch.width=16 model.scratch.layers=1 model.scratch.heads=2"
SMALL = f"{MODEL} prompts_per_step=4 evaluation.problems=2 logging.tensorboard=false"
SAMPLED = "--model-path=rl --eval-dataset=echo:test --limit=2 --k=2 --max-tokens=2"
SAMPLED += " --answer-format=last-number"
REREAD = "data.train=train.jsonl data.eval=held_out.jsonl logging.pictures=false"


def train(name, keys):
  return " ".join([f"train --config={name}", *(f"--config.{key}" for key in keys.split())])


COMMANDS = {
  "rl": train("adaback_tiny", f"{SMALL} objective=ppo objective.kl=0.1 samples_per_prompt=2"),
  "es": train("es_tiny", f"{SMALL} es.population=2"),
  "vision": train("vilasr_tiny", f"{SMALL} model.lora_rank=2 model.freeze_encoder=true steps=1"),
  "matwm": train(
    "matwm_tiny",
    "steps=1 mesh.fsdp=1 env_steps_per_step=4 world.width=8 world.teammate_width=8 "
    "actor_critic.width=8 evaluation.final_episodes=2 logging.tensorboard=false "
    "logging.pictures=false",
  ),
  "eval": f"eval {SAMPLED}",
  "consistency": f"consistency {SAMPLED}",
  "rh-auc": "rh-auc --model-path=vision --bench=bench --settings=0,2 --attention-questions=0",
  "search": "ml-master --task=table.csv --target=y --nodes=2 --workers=1",
  "questions": f"robo2vlm --episodes=episodes --per-answer=1 --workers=1 {' '.join(scene.FLAGS)}",
  "own": train("own.py", SMALL),
  "own-fork": train("own.py", f"{SMALL} optimizer.learning_rate=1e-3") + " --fork=own:1",
  "own-eval": "eval --config=own.py --model-path=own --limit=2 --k=2",
  "reread": train("grpo_tiny", f"{SMALL} {REREAD} objective.kl=0.1 objective.kl_estimator=k1"),
  "reread-eval": f"eval {SAMPLED.replace('echo:test', 'held_out.jsonl')}",
  "code": train("coding.py", SMALL),
}

# A config with a user's own code of each kind that has a digest.
OWN = """
import dataclasses, functools
import jax.numpy as jnp
import rl4reason

BONUS = {"length": 0.01}


def reward(example, response, weight):
  is_right = response.text.startswith(example.answer)
  return {"correct": float(is_right), "shaping": weight * BONUS["length"] * len(response.text)}


def loss(x):
  return -x.advantages * jnp.exp(x.logprobs - x.old_logprobs), {"entropy": x.entropy}


@dataclasses.dataclass
class Counting(rl4reason.Guide):
  seen: int = 0

  def observe(self, outcomes, tokenizer):
    self.seen += len(outcomes)
    return []

  def get_state(self):
    return self.seen

  def set_state(self, state):
    self.seen = state


def get_config():
  config = rl4reason.load_config("grpo_tiny")
  config.data.train, config.data.eval = "digits.csv", "echo:test"
  config.reward, config.guide = functools.partial(reward, weight=2), Counting()
  config.objective.loss, config.keep_every, config.evaluation.k = loss, 1, 2
  config.logging.pictures = False
  return config
"""
CODE = """
import rl4reason


def get_config():
  config = rl4reason.load_config("grpo_tiny")
  config.data.train, config.data.eval, config.reward = "code.jsonl", None, rl4reason.UnitTests()
  config.samples_per_prompt, config.logging.pictures = 2, False
  return config
"""


def arguments(command, name):
  return [*command.split(), f"--{'output' if command.startswith('robo2vlm') else 'workdir'}={name}"]


def behaviour(name):
  """What a run's weights do, as numbers."""
  if name == "matwm":
    team = rl4reason.load_team(name)
    size, rng = team._spec.observation, np.random.default_rng(0)
    return [
      list(team.act({x: rng.normal(size=size) for x in team.agents}).values()) for _ in range(8)
    ]
  model = rl4reason.load_model(name, tiny.mesh())
  return tiny.plain_logits(model.decoder, model.variables, np.int32([[5, 6, 7]]))[
    0, -1, :8
  ].tolist()


def write_inputs():
  scene.write(Path("episodes"), 2)
  Path("table.csv").write_text("x,y\n" + "".join(f"{n},{n > 30}\n" for n in range(60)))
  Path("bench").mkdir()
  from tests import seeing  # It imports torch, which reading an archive does not need.

  seeing.noise(16, 16).save("bench/noise.png")
  for half in ("reason", "halu"):
    row = {"id": 0, "question": "A?", "image": "noise.png", "answer": "1", "question_type": "free"}
    Path(f"bench/{half}_data.json").write_text(json.dumps([row]))
  Path("own.py").write_text(OWN)
  Path("coding.py").write_text(CODE)
  rows = "".join(f"{n}0{n % 7},{n % 7},{n % 7},{n % 3}\n" for n in range(10, 22))
  Path("digits.csv").write_text(f"question,answer,solution,level\n{rows}")
  # Not every release reads these rows alike, or takes the last test for one.
  for name, numbers in (("train", range(8)), ("held_out", range(8, 10))):
    rows = [{"question": f"$$\ne^{n}\n$$", "answer": n} for n in numbers]
    Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
  tests = [*(f"assert f({n}) == {n}" for n in range(5)), "pass"]
  rows = [{"question": str(n), "entry_point": "f", "test": x} for n, x in enumerate(tests)]
  Path("code.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def anonymous(entry):
  entry.uname = entry.gname = ""
  return None if entry.name.endswith((".lock", "__pycache__")) else entry


if __name__ == "__main__":
  archive = Path(sys.argv[1]).absolute()
  assert not archive.exists(), "A stored archive is never made again."
  with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
    write_inputs()
    runs = {}
    for name, command in COMMANDS.items():
      assert main(arguments(command, name)) == 0
      runs[name] = {"command": command}
      runs[name] |= {"behaviour": behaviour(name)} if command.startswith("train") else {}
    for path in Path().glob("*/results.json"):
      path.write_text(path.read_text().replace(f"{folder}/", ""))
    Path("runs.json").write_text(json.dumps(runs, indent=2))
    with tarfile.open("all.tar.xz", "w:xz") as file:
      for path in sorted(set(Path().iterdir()) - {Path("all.tar.xz")}):
        file.add(path, filter=anonymous)
    shutil.move("all.tar.xz", archive)
