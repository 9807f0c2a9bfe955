"""A stage of SFT that ends on its loss."""

import logging

import numpy as np
import pytest

import rl4reason
from rl4reason import Stage, UserError
from rl4reason.evaluation.comparable import defining_settings, short_stages
from rl4reason.runtime.files import read_json
from rl4reason.training.host_state import LOSS_WINDOW
from tests import tiny

UNTIL = 0.9


def recipe(steps, until_loss=UNTIL):
  warm_up = {"method": "sft", "until_loss": until_loss, "optimizer.learning_rate": 1e-3}
  stages = [Stage("warm_up", warm_up), Stage("more", {"method": "sft"}, 1)]
  return tiny.config(steps=steps, stages=stages, checkpoint_every=55, data__eval=None)


def test_a_stage_ends_when_its_mean_loss_first_is_low_and_resumes_to_the_same_step(tmp_path):
  rl4reason.train(recipe(300), whole := tmp_path / "whole")
  rows = tiny.metrics(whole)
  losses = [row["loss"] for row in rows if row["stage"] == "warm_up"]
  means = np.convolve(losses, np.ones(LOSS_WINDOW) / LOSS_WINDOW, "valid")
  assert 55 < len(losses) < 55 + LOSS_WINDOW and rows[-1]["stage"] == "more"
  assert means[-1] < UNTIL <= means[:-1].min()
  assert not short_stages(read_json(whole / "config.json"), rows)

  first = recipe(55)
  first.stages = first.stages[:1]
  rl4reason.train(first, tmp_path / "first")
  rl4reason.train(recipe(300), tmp_path / "rest", fork=tmp_path / "first")
  assert tiny.metrics(tmp_path / "rest") == rows


def test_a_loss_that_is_never_reached_is_reported(tmp_path, caplog):
  with caplog.at_level(logging.WARNING):
    rl4reason.train(recipe(2, until_loss=0.01), tmp_path)
  assert "after 2 steps, and has not reached until_loss=0.01" in caplog.text


def test_rl_cannot_end_on_its_loss(tmp_path):
  with pytest.raises(UserError, match="until_loss needs method=sft"):
    rl4reason.train(tiny.config(until_loss=0.5), tmp_path)


def test_a_run_that_stored_no_such_key_is_a_seed_of_the_same_method():
  assert defining_settings({"steps": 4, "until_loss": None}) == defining_settings({"steps": 4})
