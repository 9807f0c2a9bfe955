"""Every way of training, on images and on conversations."""

import copy
import dataclasses

import jax
import numpy as np
import optax
import pytest
from PIL import Image

import rl4reason
from rl4reason import Example, UserError
from rl4reason.collecting.traces import Traces
from rl4reason.learner.batch import make_batch, token_weights
from rl4reason.models.scratch import scratch_model
from rl4reason.models.vision.feature_cache import FeatureCache
from rl4reason.rollouts.groups import Group, Rollout, TokenSource
from rl4reason.runtime import settings, threads
from rl4reason.sampling.conversation import replayed
from rl4reason.sampling.prompts import Prompter
from tests import seeing, tiny

COLOURS = [
  Example("", str(n), str(n), images=[Image.new("RGB", (8, 8), x)])
  for n, x in enumerate(("red", "lime", "blue"))
]


def colours(**changes):
  """Only the image tells the answer."""
  config = tiny.config(model__scratch__image_size=16, model__scratch__patch_size=8, **changes)
  config.data.train = COLOURS
  # Other pictures of the same colours, since a held-out question is not trained on.
  larger = [dataclasses.replace(x, images=[x.images[0].resized((20, 20))]) for x in COLOURS]
  config.data.eval = larger
  return config


def mazes(**changes):
  config = rl4reason.load_config("vilasr_tiny")
  settings.override(config, {"mesh.fsdp": 1, "steps": 2, "evaluation.problems": 4} | changes)
  return config


@pytest.fixture(scope="module")
def traces():
  config = mazes()
  tokenizer = scratch_model(config.model.scratch, tiny.mesh(), jax.random.key(0)).tokenizer
  prompter = Prompter(tokenizer, config.prompt, config.environment)
  examples = dataclasses.replace(config.data.train, count=1, slips=1.0)()
  return examples[0], prompter, Traces(examples, prompter, 1000, None).get(0)


def test_only_the_experts_turns_are_imitated(traces):
  example, prompter, trace = traces
  opening = copy.deepcopy(prompter.environment).reset(example)
  group = prompter.opened(example, opening, [trace.row(trace.tokens)], ())
  (row,) = make_batch(
    [group], rl4reason.Objective(), rl4reason.Luffy().imitation(), [[1]]
  ).sequences
  turns = [*(turn.text for turn in example.earlier_turns), example.solution]
  assert prompter.tokenizer.decode(row.rollout.tokens[row.token_index]) == "".join(
    f"{x}</s>" for x in turns
  )
  assert len(row.rollout.images) == len(turns)


def test_a_hint_never_ends_in_a_reply_and_its_turns_are_played_again(traces):
  example, prompter, trace = traces
  source = trace.row(trace.tokens).source
  lengths = {len(trace.hint(n)) for n in range(len(trace.tokens))}
  assert len(lengths) > 20 and TokenSource.OBSERVATION not in source[sorted(lengths)]
  second = np.flatnonzero(np.diff(source) > 0)[1]  # The place of the second turn's stop token.
  row = trace.row(trace.hint(second + 3)).then(
    Rollout.given([trace.tokens[-1]], TokenSource.POLICY)
  )
  answered = threads.wait_for(replayed(prompter, example, row, 60))
  assert answered.turns == trace.row(trace.tokens).turns[:2]
  assert answered.tokens.tolist() == trace.tokens[: len(answered.tokens)].tolist()


def test_a_trace_of_several_turns_needs_its_replies(tmp_path):
  with pytest.raises(UserError, match="Set an environment"):
    rl4reason.train(mazes(environment=None), tmp_path)
  with pytest.raises(UserError, match="early, at turn 2"):
    rl4reason.train(mazes(**{"environment.max_turns": 2}), tmp_path)


def test_rejection_sampling_is_the_mean_likelihood_of_what_is_kept():
  rows = tuple(Rollout.given([3] * n, TokenSource.POLICY) for n in (1, 2, 3))
  scored = tiny.scored([Group(np.array([1]), rows)], [[1.0, 0, 1]])
  batch = make_batch(scored, rl4reason.Objective.named("rejection"))
  pairs = zip(batch.sequences, token_weights(batch, None), strict=True)
  assert [(x.advantages * weights).tolist() for x, (weights, _) in pairs] == [
    [0.25],
    [],
    [0.25] * 3,
  ]


@pytest.mark.slow
@pytest.mark.parametrize("lora_rank", [0, 2])
def test_ones_own_loss_and_optimiser_train_on_images_and_resume(tmp_path, lora_rank):
  own = {"objective__loss": lambda x: -x.advantages * x.logprobs, "model__lora_rank": lora_rank}
  own |= {"objective__advantage": lambda r: r - 0.5, "optimizer__transform": optax.contrib.muon}
  for folder, steps in [("whole", 2), ("parts", 1), ("parts", 2)]:
    rl4reason.train(colours(steps=steps, **own), tmp_path / folder)
  rows = tiny.metrics(tmp_path / "whole")
  assert rows == tiny.metrics(tmp_path / "parts") and all(row["grad_norm"] > 0 for row in rows)


def test_rl_learns_what_only_the_image_tells(tmp_path):
  results = rl4reason.train(colours(steps=30), tmp_path)
  assert results["accuracy_before"] < 0.5 and results["accuracy_after"] == 1
  assert max(row["logprob_gap"] for row in tiny.metrics(tmp_path)) < 1e-4
  assert (tmp_path / "rollouts.html").read_text().count("<img") == 3


def test_a_frozen_encoder_sees_each_image_once_and_gives_the_same_gradient():
  config = colours(model__freeze_encoder=True)
  model = rl4reason.init_model(config.model, config.mesh)
  groups = rl4reason.rollout(model, COLOURS, n=2, key=jax.random.key(0), sampling=config.sampling)

  def gradient(model):
    learner = rl4reason.make_learner(model, config.objective, optax.sgd(1), micro_batch_tokens=128)
    return learner.grads(learner.init(model), learner.make_batch(groups, [[1, -0.5]] * 3))

  cached, plain = gradient(model), gradient(dataclasses.replace(model, feature_cache=None))
  assert model.feature_cache.encoded_tiles == 3 and optax.tree.norm(plain) > 0
  jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), cached, plain)

  # Other weights make it start again, and a cache with no room keeps nothing.
  other = model.with_variables(frozen=jax.tree.map(lambda x: 2 * x, model.variables["frozen"]))
  full = dataclasses.replace(model, feature_cache=FeatureCache(max_bytes=0))
  for x in (other, other, full, full):
    rl4reason.rollout(x, COLOURS, n=2, key=jax.random.key(0), sampling=config.sampling)
  assert (other.feature_cache.encoded_tiles, full.feature_cache.encoded_tiles) == (6, 6)


@pytest.mark.slow
@pytest.mark.parametrize("family", seeing.FAMILIES)
@pytest.mark.parametrize(("rank", "frozen"), [(0, False), (0, True), (2, False), (2, True)])
def test_the_encoder_changes_unless_it_is_frozen(tmp_path, family, rank, frozen):
  base = seeing.save_random(tmp_path / "base", family)
  config = colours(method="sft", steps=1, model__lora_rank=rank, model__freeze_encoder=frozen)
  config.model.path, config.data.eval = base, None
  for config.steps in (1, 2):
    rl4reason.train(config, tmp_path / "run")
  before, after = (
    rl4reason.load_model(x, tiny.mesh()).variables["params"] for x in (base, tmp_path / "run")
  )
  same = jax.tree.map(np.array_equal, before, after)
  assert jax.tree.all(same["vision"]) == frozen and not jax.tree.all(same["layers"])


@pytest.mark.slow
@pytest.mark.parametrize(
  "changes",
  [
    {"guide": "luffy"},
    {"guide": "r3"},
    {"guide": "adaback"},
    {"guide": "bread", "guide.placement": "answer", "guide.episodes": 2},
    {"objective": "ppo", "objective.kl": 0.1},
    {"method": "es", "es.population": 4, "es.teams": 1},
    {"method": "es", "es.population": 4, "es.teams": 1, "es.noise_rank": 1},
  ],
  ids=str,
)
def test_every_method_trains_on_conversations_with_images(tmp_path, changes):
  config = mazes(**{"stages": (), "data.eval": None} | changes)
  if config.method == "es":  # An untrained model's greedy answers are seldom right.
    config.reward = lambda example, response: len(response.text) / 100
  rl4reason.train(config, tmp_path)
  rows = tiny.metrics(tmp_path)
  assert max(row.get("grad_norm", row.get("fitness_std")) for row in rows) > 0
  assert max(row.get("logprob_gap", 0) for row in rows) < 1e-4
  assert all(row.get("reward_expert", 2) == 2 for row in rows)


@pytest.mark.slow
def test_the_recipe_resumes_exactly_on_another_mesh_and_exports(run, tmp_path):
  whole = rl4reason.train(mazes(), tmp_path / "whole")
  assert list(whole["stages"]) == ["cold_start", "rejection", "rl"]
  expected = tiny.metrics(tmp_path / "whole")
  assert {row["stage"] for row in expected if row["grad_norm"] > 0} == set(whole["stages"])
  rl4reason.train(mazes(max_generated_tokens=1), tmp_path / "parts")
  rl4reason.train(mazes(**{"mesh.data": 2, "mesh.fsdp": 2, "mesh.tensor": 2}), tmp_path / "parts")
  for ours, theirs in zip(tiny.metrics(tmp_path / "parts"), expected, strict=True):
    assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=1e-2)

  rl4reason.export(tmp_path / "whole", tmp_path / "export")
  model, image = rl4reason.load_model(tmp_path / "whole", tiny.mesh()), seeing.noise(48, 48)
  group = Prompter(model.tokenizer, mazes().prompt).start(Example("1", "", images=[image]))
  expected = seeing.their_logits(tmp_path / "export", group.prompt, [image])
  np.testing.assert_allclose(
    seeing.our_logits(model, group.prompt, group.images), expected, atol=1e-4
  )
  image.save(tmp_path / "a.png")
  flags = f"--model-path={tmp_path}/export", "--prompt=1", "--max-tokens=2"
  assert run("generate", *flags, f"--image={tmp_path}/a.png")[0] == 0
  assert "no image file" in run("generate", *flags, f"--image={tmp_path}/b.png")[2]
