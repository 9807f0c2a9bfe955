"""A config's own advantage, loss and optax transformation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import rl4reason
from rl4reason import Objective, OptimizerConfig, UserError
from tests import tiny

CUBE = {"mesh__data": 2, "mesh__fsdp": 2, "mesh__tensor": 2}


def centred(rewards):
  return rewards - rewards.mean()


def unclipped(x):
  ratio = jnp.exp(x.logprobs - x.old_logprobs)
  return -x.advantages * ratio, {"ratio": ratio, "entropy": x.entropy.sum() / x.mask.sum()}


def config(**changes):
  return tiny.config(**{"steps": 2, "data__eval": None} | changes)


@pytest.mark.parametrize(
  "changes",
  [
    {"guide": "luffy", "mini_batches": 2},
    *tiny.slow({"guide": "luffy", "model__lora_rank": 2, "mini_batches": 2}),
    *tiny.slow(CUBE, {"guide": "r3"}, {"guide": "adaback"}, {"guide": "bread"}),
  ],
  ids=str,
)
def test_ones_own_parts_take_the_steps_of_the_built_in_ones_and_resume(tmp_path, changes):
  rl4reason.train(config(objective="luffy", **changes), tmp_path / "built_in")
  own = {"objective": Objective(centred, unclipped, "constant"), "optimizer__transform": optax.adam}
  for steps in (1, 2):
    rl4reason.train(config(steps=steps, **own, **changes), tmp_path / "own")
  for ours, theirs in zip(
    *map(tiny.metrics, (tmp_path / "own", tmp_path / "built_in")), strict=True
  ):
    assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=1e-3) and ours["grad_norm"]
    assert ours["reward"] == theirs["reward"] and "clipped" not in ours
    assert ours["loss/ratio"] == pytest.approx(1, abs=0.1)
    assert ours["loss/entropy"] == pytest.approx(ours["entropy"], rel=0.05)


@pytest.mark.parametrize("transform", [optax.contrib.muon, *tiny.slow(optax.lion, optax.adafactor)])
def test_an_optax_optimiser_trains_on_eight_devices_and_resumes_exactly(tmp_path, transform):
  for folder, steps in [("whole", 3), ("parts", 1), ("parts", 3)]:
    changes = {"steps": steps, "optimizer__transform": transform, "optimizer__warmup_steps": 2}
    rl4reason.train(config(**changes, **CUBE), tmp_path / folder)
  assert tiny.metrics(tmp_path / "parts") == tiny.metrics(tmp_path / "whole")
  parts, whole = (rl4reason.load_model(tmp_path / x) for x in ("parts", "whole"))
  start = rl4reason.init_model(config().model, whole.mesh)
  assert parts.version == whole.version != start.version


@pytest.mark.slow
@pytest.mark.parametrize(
  ("transform", "rate"), [(optax.lion, 1e-3), (optax.adafactor, 5e-2), (optax.contrib.muon, 7e-3)]
)
def test_an_optax_optimiser_learns_on_eight_devices(tmp_path, transform, rate):
  shipped = rl4reason.load_config("grpo_tiny")
  shipped.optimizer.transform, shipped.optimizer.learning_rate = transform, rate
  results = rl4reason.train(shipped, tmp_path)
  assert results["accuracy_after"] > results["accuracy_before"] + 0.3


@pytest.mark.parametrize("transform", [optax.lion, optax.adafactor, optax.contrib.muon])
def test_an_optimisers_state_is_sharded_as_the_weights_are(transform):
  model = tiny.model(tiny.mesh(1, 4, 2))
  state = rl4reason.make_learner(model, Objective(), transform(1e-3)).init(model)
  matrices = [x for x in jax.tree.leaves(state.opt_state) if x.ndim > 1]
  assert len(matrices) == 2 + 7 * model.decoder.arch.layers
  assert all(x.ndim == 2 and x.addressable_data(0).size == x.size // 8 for x in matrices)


def test_muon_orthogonalises_each_layers_matrices(model):
  learner = rl4reason.make_learner(model, Objective(), optax.contrib.muon(1.0))
  state, batch = learner.init(model), learner.make_batch(tiny.scored(*tiny.ragged_groups()))
  grads = learner.grads(state, batch)["params"]["layers"]
  state, _ = learner.train_step(state, batch)
  moved = jax.tree.map(np.subtract, state.params["params"], model.variables["params"])["layers"]
  for layer in range(model.decoder.arch.layers):
    own = {name: grads[name]["weight"][layer] for name in ("up", "mlp_norm")}
    muon = optax.contrib.muon(1.0)
    wanted, _ = jax.jit(muon.update)(own, muon.init(own), jax.tree.map(jnp.zeros_like, own))
    tiny.assert_trees_close({name: moved[name]["weight"][layer] for name in own}, wanted, 1e-3)


@pytest.mark.parametrize(
  ("changes", "message"),
  [
    ({"objective__loss": lambda x: x.logprobs.mean()}, "a loss for each token"),
    (
      {"objective__loss": lambda x: (x.logprobs, {"m": x.entropy.mean()})},
      "loss/m would change with",
    ),
    (
      {"objective__loss": lambda x: (x.logprobs, {"m": x.entropy.sum(-1)})},
      "loss/m must be a scalar",
    ),
    ({"objective__loss": lambda x: x.log_probs}, "loss function raised AttributeError"),
    ({"objective": Objective(loss=unclipped, shaping=0.1)}, "built-in losses only"),
    ({"objective__loss": "cispo", "mini_batches": 1}, "CISPO's ratio is always 1"),
    ({"objective__advantage": 3}, "objective.advantage must be one of .* or a function"),
    ({"optimizer__transform": optax.lion(1e-3)}, "optimizer.transform must be a function"),
    ({"optimizer__transform": lambda rate: rate}, "must return an optax transformation"),
    ({"optimizer__transform": lambda: optax.sgd(1)}, "optimiser raised TypeError"),
    ({"optimizer": OptimizerConfig(weight_decay=0.1, transform=optax.lion)}, "weight_decay is a"),
  ],
)
def test_a_faulty_part_is_refused_before_the_workdir_is_bound(tmp_path, changes, message):
  with pytest.raises(UserError, match=message):
    rl4reason.train(config(**changes), tmp_path)
  assert not (tmp_path / "config.json").exists()


def test_an_edited_part_needs_consent_unless_it_has_just_failed(tmp_path):
  def train(steps, scale, **changes):
    def advantage(rewards):
      return centred(rewards) * scale

    return rl4reason.train(config(steps=steps, objective__advantage=advantage, **changes), tmp_path)

  with pytest.raises(UserError, match="must return one finite number for each reward"):
    train(1, np.nan)
  train(1, 1.0)
  with pytest.raises(UserError, match=r"add --config.allow_edits=objective\.advantage"):
    train(2, 2.0)
  results = train(2, 2.0, allow_edits="objective.advantage")
  assert [(x["input"], x["at"]) for x in results["edits"]][-1] == ("objective.advantage", 1)


def test_other_arguments_of_a_transformation_do_not_resume(tmp_path):
  rl4reason.train(
    config(steps=0, optimizer__transform=functools.partial(optax.lion, b1=0.8)), tmp_path
  )
  with pytest.raises(UserError, match=r"optimizer.transform.b1: 0.8 -> 0.7"):
    rl4reason.train(config(optimizer__transform=functools.partial(optax.lion, b1=0.7)), tmp_path)
