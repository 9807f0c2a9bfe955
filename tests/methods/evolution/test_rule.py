import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from rl4reason import GroupReward, UserError
from rl4reason.methods.evolution import noise
from rl4reason.methods.evolution.rule import EvolutionConfig, coefficients, standard_scores
from rl4reason.models.layers.basic import Linear
from rl4reason.training.config import stage_configs
from tests import tiny

SEED = noise.seed_of(jax.random.key(0))


def path(*names):
  return tuple(map(jax.tree_util.DictKey, names))


def test_the_worked_example_of_full_es():
  config, fitness = EvolutionConfig(population=3), np.array([0.2, 0.4, 0.9])
  assert_allclose(standard_scores(fitness, config), [-1.019049, -0.339683, 1.358732], atol=1e-6)
  step = coefficients(fitness, config) @ np.array([[1, 0], [0, 1], [-1, 2]])
  assert_allclose(step, [-3.962969e-4, 3.962969e-4], rtol=1e-6)


def test_the_worked_examples_of_eggroll():
  config = EvolutionConfig(population=4, sigma=0.1, noise_rank=1, teams=2, mirrored=True)
  fitness = np.array([1, 0, 1, 1])
  assert_allclose(standard_scores(fitness, config), [1.15467, -1.15467, 0, 0], atol=1e-5)
  # sqrt(N) / N times the sum of f times the signed sigma.
  assert_allclose(coefficients(fitness, config), [0.5 * 2 * 1.15467 * 0.1, 0], atol=1e-5)
  directions, distances = config.noise_of(np.arange(2))
  delta = {"a": np.tile([[3.0, 0, -1]], (2, 1, 1)), "b": distances[:, None, None] * [[1], [2]]}
  variables = {"params": {"weight": np.zeros((2, 3))}, "lora": delta}
  shifted = Linear(2, ("mlp", "embed")).apply(variables, jnp.ones((2, 3)))
  assert directions.tolist() == [0, 0]
  assert_allclose(shifted, [[0.2, 0.4], [-0.2, -0.4]], rtol=1e-6)


def test_equal_fitness_gives_no_step_and_ranks_ignore_an_outlier():
  assert not coefficients(np.full(7, 0.1), EvolutionConfig(population=7)).any()
  ranked = EvolutionConfig(population=4, rank_shaping=True)
  expected = standard_scores(np.array([1.5, 0, 3, 1.5]), EvolutionConfig(population=4))
  assert_allclose(standard_scores(np.array([0.2, 0.1, 1e6, 0.2]), ranked), expected)


def test_noise_is_normal_and_independent_of_all_other_noise():
  other = noise.seed_of(jax.random.key(1))
  cases = [(SEED, 0, "gate", 0), (other, 0, "gate", 0), (SEED, 1, "gate", 0), (SEED, 0, "up", 0)]
  cases += [(SEED, 0, "gate", 1), (SEED, 0, "gate", noise.OUTSIDE)]
  draws = np.array([noise.normal(s, n, path(name), i, (40_000,)) for s, n, name, i in cases])
  assert_allclose(np.cov(draws), np.eye(len(cases)), atol=0.025)
  assert_allclose([draws.mean(), (draws**4).mean()], [0, 3], atol=0.05)


@pytest.mark.parametrize(
  "options", [{}, {"noise_rank": 2, "mirrored": True}, {"rank_shaping": True, "teams": 4}], ids=str
)
def test_the_update_follows_the_gradient_of_a_quadratic(options):
  config, rng = EvolutionConfig(population=2000, **options), np.random.default_rng(0)
  start, target = rng.normal(size=(2, 2, 4, 3)).astype(np.float32)

  def direction(n, layer):
    inputs = SEED, n, path("q", "weight"), layer, (4, 3)
    if not config.noise_rank:
      return noise.normal(*inputs)
    pair = noise.factors(*inputs, config.noise_rank)
    return pair["b"] @ pair["a"]

  directions, distances = config.noise_of(np.arange(config.population))
  stacks = jax.jit(jax.vmap(jax.vmap(direction, (None, 0)), (0, None)))(directions, np.arange(2))
  members = start + distances[:, None, None, None] * np.asarray(stacks, float)
  steps = coefficients(-((members - target) ** 2).sum((1, 2, 3)), config)
  weights = {"layers": {"q": {"weight": jnp.array(start)}}}
  layout = (weights["layers"]["q"]["weight"].sharding,)
  moved = noise.apply_update(weights, SEED, steps, config.noise_rank, layout)["layers"]["q"][
    "weight"
  ]
  # Standard scores make the step a unit gradient times alpha.
  found, gradient = (moved - start).ravel() / config.step_size(), (target - start).ravel()
  assert np.linalg.norm(found - gradient / np.linalg.norm(gradient)) < 0.2


@pytest.mark.parametrize(
  ("changes", "message"),
  [
    ({"es__population": 1}, "es.population must be .*at least 2"),
    ({"es__teams": 3}, "must divide both"),
    ({"es__teams": 16, "es__population": 16}, "at least 2 to compare"),
    ({"es__mirrored": True, "es__population": 5}, "an even number"),
    ({"es__noise_rank": 1, "model__lora_rank": 2}, "which LoRA freezes"),
    ({"reward": GroupReward(max)}, "cannot use a GroupReward"),
    *(({"guide": name}, "Set guide to none or r3") for name in ("adaback", "bread", "luffy")),
    ({"evaluation__k": 4, "data__eval": None}, "evaluation.k needs data.eval"),
  ],
)
def test_what_has_no_meaning_is_refused(changes, message):
  with pytest.raises(UserError, match=message):
    stage_configs(tiny.config(method="es", **changes))
