"""Each file of examples/ runs, is short, and uses only public names."""

import functools
import itertools
import re
from pathlib import Path

import jax
import numpy as np
import pytest

import rl4reason
from examples import distillation, grpo_loop, pass_at_k_advantage, ppo_mini_batches
from tests import tiny

FILES = sorted(Path(grpo_loop.__file__).parent.glob("[a-z]*.py"))


@pytest.fixture(autouse=True)
def one_device_and_small_packs(monkeypatch):
  first, make_learner = jax.devices()[:1], rl4reason.make_learner
  monkeypatch.setitem(
    vars(rl4reason), "make_learner", functools.partial(make_learner, micro_batch_tokens=768)
  )
  monkeypatch.setattr(jax, "devices", lambda: first)


def printed(output, name):
  return list(map(float, re.findall(rf"{name} (-?[\d.]+)", output)))


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_it_is_short_and_uses_public_names(path):
  text = path.read_text()
  assert text.count("\n") < 60 and "from rl4reason." not in text
  assert set(re.findall(r"rl4reason\.(\w+)", text)) <= set(rl4reason.__all__)


def test_the_grpo_loop_learns_and_its_model_can_teach_another(tmp_path, capsys, monkeypatch):
  grpo_loop.main(tmp_path / "teacher", steps=25)
  rewards = printed(capsys.readouterr().out, "reward")
  assert np.mean(rewards[-5:]) > 1.5 * np.mean(rewards[:5])

  monkeypatch.setitem(distillation.sample.keywords, "prompt", None)  # These have a chat template.
  grpo_loop.main(tmp_path / "student", steps=0)
  kl = distillation.main((tmp_path / "teacher", tmp_path / "student"), "echo", 10, 5e-3)
  assert 0 < kl[10][0] < 0.9 * kl[0][0]


def test_ppo_moves_away_from_its_reference(capsys):
  ppo_mini_batches.main(steps=3)
  kl = printed(capsys.readouterr().out, "kl")
  assert len(kl) == 3 and kl[2] > 2 * kl[0] > 0


@pytest.mark.slow
def test_ppo_learns(capsys):
  ppo_mini_batches.main(steps=25)
  rewards = printed(capsys.readouterr().out, "reward")
  assert np.mean(rewards[-3:]) > np.mean(rewards[:3]) + 0.2


@pytest.mark.parametrize("right", range(7))
def test_the_pass_at_k_advantage_is_that_of_every_subset(right):
  rewards, subsets = 1.0 * (np.arange(6) < right), list(itertools.combinations(range(6), 3))
  solved = np.array([rewards[list(subset)].max() for subset in subsets])
  standardised = (solved - solved.mean()) / (solved.std() or 1)
  wanted = [standardised[[i in subset for subset in subsets]].mean() for i in range(6)]
  assert pass_at_k_advantage.pass_at_k_advantage(rewards, 3) == pytest.approx(wanted)


def test_the_pass_at_k_config_trains_otherwise_than_grpo(tmp_path):
  for name in ("grpo_tiny", pass_at_k_advantage.__file__):
    config = rl4reason.load_config(name)
    config.steps, config.data.eval = 1, None
    rl4reason.train(config, tmp_path / Path(name).stem)
  (grpo,), (ours,) = (tiny.metrics(tmp_path / x) for x in ("grpo_tiny", "pass_at_k_advantage"))
  assert ours["reward"] == grpo["reward"] and 0 < ours["grad_norm"] != grpo["grad_norm"]
