"""A loop of public calls takes `train`'s steps, and what would be wrong in one is refused."""

import dataclasses

import jax
import numpy as np
import optax
import pytest

import rl4reason
from rl4reason import Example, Objective, OptimizerConfig, SamplingConfig, UserError
from rl4reason.models.scratch import ScratchConfig, scratch_model
from tests import tiny

EXAMPLES = [Example(str(n), str(n)) for n in range(4)]


def own_loop(config):
  """Yields each step's metrics."""
  config = rl4reason.resolve_config(config)
  model = rl4reason.init_model(config.model, config.mesh, jax.random.key(config.seed))
  stream = rl4reason.ExampleStream(rl4reason.training_examples(config, model), config.seed)
  optimizer, imitation = rl4reason.make_optimizer(config.optimizer), config.guide.imitation()
  learner = rl4reason.make_learner(
    model, config.objective, optimizer, imitation=imitation, micro_batch_tokens=768
  )
  state = learner.init(model)
  names = ("guide", "prompts_per_step", "sampling", "prompt")
  options = {name: getattr(config, name) for name in names} | {"n": config.samples_per_prompt}
  for step in range(config.steps):
    key, policy = rl4reason.step_key(config.seed, step), learner.model(state)
    scored = rl4reason.collect(
      policy, stream, config.reward, config.objective, step=step, key=key, **options
    )
    updates = []
    for part in learner.prepare(state, learner.make_batch(scored)).split(config.mini_batches):
      state, metrics = learner.train_step(state, part)
      updates.append(metrics)
    yield scored.metrics | rl4reason.merge_metrics(updates)


@pytest.mark.parametrize(
  "changes",
  [
    {"objective": "ppo", "objective__kl": 0.05, "mini_batches": 2},
    {"objective": "dapo", "objective__overlong_buffer": 2},
    {"objective": "luffy", "guide": "luffy"},
    {"method": "sft"},
  ],
  ids=["ppo", "dapo", "luffy", "sft"],
)
def test_a_public_loop_gives_the_metrics_of_train(tmp_path, changes):
  config = tiny.config(steps=3, seed=5, data__eval=None, **changes)
  rl4reason.train(config, tmp_path)
  for logged, own in zip(tiny.metrics(tmp_path), own_loop(config), strict=True):
    del logged["step"], logged["learning_rate"]
    assert logged["grad_norm"] > 0
    assert {name: own[name] for name in logged} == pytest.approx(logged, rel=1e-4, abs=1e-6)


def sample(model, seed=0, temperature=1.0, **options):
  sampling, key = SamplingConfig(4, temperature), jax.random.key(seed)
  return rl4reason.rollout(model, EXAMPLES, n=4, key=key, sampling=sampling, **options)


def odd(example, response):
  return response.tokens[-1] % 2


def start(model, objective="grpo", optimizer=None):
  objective = Objective.named(objective) if isinstance(objective, str) else objective
  learner = rl4reason.make_learner(model, objective, optimizer or optax.sgd(0.05))
  return learner, learner.init(model)


def test_an_unprepared_batch_from_older_weights_is_refused_and_nothing_is_lost(model):
  learner, state = start(model)
  batch = learner.make_batch(rl4reason.score(odd, sample(model)))
  prepared = learner.prepare(state, batch)
  state, _ = learner.train_step(state, batch)
  with pytest.raises(UserError, match=r"sampled by other weights.*learner.prepare"):
    learner.train_step(state, batch)
  with pytest.raises(UserError, match="sampled by other weights"):
    learner.train_epochs(state, batch, epochs=2)
  # Preparing late falls back on the sampler's log-probabilities, never on the new weights'.
  late = learner.grads(state, learner.prepare(state, batch))
  tiny.assert_trees_close(late, learner.grads(state, prepared), 1e-3)
  assert learner.train_step(state, prepared)[1]["clipped"] > 0


def test_sampling_from_the_starting_model_by_mistake_is_refused(model):
  learner, state = start(model)
  state, _ = learner.train_step(state, learner.make_batch(rl4reason.score(odd, sample(model))))
  with pytest.raises(UserError, match="sampled by other weights"):
    learner.train_step(state, learner.make_batch(rl4reason.score(odd, sample(model, seed=1))))


def test_a_second_update_without_a_ratio_is_refused(model):
  learner, state = start(model, "rloo")
  batch = learner.make_batch(rl4reason.score(odd, sample(model)))
  with pytest.raises(UserError, match="reinforce has no importance ratio"):
    learner.train_epochs(state, batch, epochs=2)


def test_a_donated_state_is_named_as_the_cause(model, tmp_path):
  learner, state = start(model)
  policy, batch = learner.model(state), learner.make_batch(rl4reason.score(odd, sample(model)))
  learner.train_step(state, batch)
  for call in (
    lambda: learner.train_step(state, batch),
    lambda: sample(policy),
    lambda: rl4reason.export(policy, tmp_path / "out"),
  ):
    with pytest.raises(UserError, match="were donated to train_step"):
      call()


@pytest.mark.parametrize("objective", [Objective.named("dapo"), Objective(overlong_buffer=2)])
def test_dapos_settings_need_groups_from_collect(model, objective):
  learner, _ = start(model, objective)
  options = {"n": 4, "key": jax.random.key(0), "sampling": SamplingConfig(4)}
  for scored in (
    rl4reason.score(odd, sample(model)),
    rl4reason.collect(model, EXAMPLES, odd, Objective(), **options),
  ):
    with pytest.raises(UserError, match="did not come from `collect` with that objective"):
      learner.make_batch(scored)


def test_an_expert_row_needs_an_imitation(model):
  prefixes = [[[5, 6, model.tokenizer.end_id], (), (), ()]] * 4
  scored = rl4reason.score(odd, sample(model, prefixes=prefixes))
  with pytest.raises(UserError, match=r"expert row.*imitation="):
    start(model)[0].make_batch(scored)


@pytest.mark.parametrize(
  ("call", "message"),
  [
    (lambda x, model: x.make_batch(sample(model)), "what `score` or `collect` returns"),
    (lambda x, model: x.make_batch(sample(model), [[1] * 4]), "4 groups, but advantages for 1"),
    (lambda x, model: x.make_batch(sample(model), [[1] * 3] * 4), "4 responses needs as many"),
    (lambda x, model: x.make_batch(sample(model), np.ones((4, 4, 9))), r"shape \(9,\)"),
    (lambda x, model: x.make_batch(sample(model), [[np.nan] * 4] * 4), "NaN or infinite"),
    (lambda x, model: x.make_batch(rl4reason.score(odd, sample(model, 0, 0.0))), "Greedy"),
    (
      lambda x, model: x.make_batch(rl4reason.score(odd, sample(model) + sample(model, 0, 0.5))),
      "share one temperature",
    ),
    (lambda x, model: sample(model, prefixes=[[()]] * 4), "must hold n=4 lists"),
    (lambda x, model: sample(model, prefixes=[["1"] * 4] * 4), "model.tokenizer.encode"),
    (lambda x, model: rl4reason.rollout(model, ["1"], n=1, key=None), "list of rl4reason.Example"),
    (lambda x, model: start(model, optimizer=optax.adam), "must be an optax transformation"),
    (lambda x, model: x.train_step(None, None, learning_rate=1.0), "from make_optimizer"),
  ],
)
def test_bad_arguments_are_named(model, call, message):
  with pytest.raises(UserError, match=message):
    call(start(model)[0], model)


def test_a_schedule_needs_its_rate_and_follows_it(model):
  config = OptimizerConfig(0.5, warmup_steps=10, max_grad_norm=None, transform=optax.sgd)
  learner, state = start(model, optimizer=rl4reason.make_optimizer(config))
  batch = learner.make_batch(rl4reason.score(odd, sample(model)))
  with pytest.raises(UserError, match="has a schedule"):
    learner.train_step(state, batch)
  grads = learner.grads(state, batch)["params"]
  state, _ = learner.train_step(state, batch, learning_rate=config.rate_at(1))
  moved = jax.tree.map(
    lambda a, b: (a - b) / 0.1, model.variables["params"], state.params["params"]
  )
  tiny.assert_trees_close(moved, grads, 1e-3)


def test_a_teacher_with_another_vocabulary_is_refused(model):
  config = ScratchConfig(width=32, heads=4, alphabet="abcdefghij ")
  teacher = scratch_model(config, model.mesh, jax.random.key(0))
  with pytest.raises(UserError, match="another vocabulary"):
    rl4reason.logprobs(teacher, sample(model))


def test_groups_keep_the_settings_that_sampled_them(model):
  sampling = SamplingConfig(4, 0.5)
  groups = rl4reason.rollout(model, EXAMPLES, n=4, key=jax.random.key(0), sampling=sampling)
  sampling.temperature = 2.0
  assert groups[1].sampling.temperature == 0.5 and groups[1].example is EXAMPLES[1]
  for group, found in zip(groups, rl4reason.logprobs(model, groups), strict=True):
    for row, logprobs in zip(group.rollouts, found, strict=True):
      np.testing.assert_allclose(logprobs, row.logprobs, atol=1e-4)


def test_an_exported_lora_model_is_the_trained_policy(tmp_path):
  config = dataclasses.replace(tiny.config().model, lora_rank=2)
  model = rl4reason.init_model(config, tiny.mesh())
  learner, state = start(model, optimizer=optax.sgd(1.0))
  groups = sample(model)
  state, _ = learner.train_step(state, learner.make_batch(rl4reason.score(odd, groups)))
  rl4reason.export(learner.model(state), tmp_path / "out")
  before, trained, loaded = (
    np.concatenate(rl4reason.logprobs(x, groups)[0])
    for x in (model, learner.model(state), rl4reason.load_model(tmp_path / "out", tiny.mesh()))
  )
  assert loaded == pytest.approx(trained, abs=1e-4) and loaded != pytest.approx(before, abs=1e-3)
