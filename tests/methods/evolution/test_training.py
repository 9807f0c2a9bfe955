import json

import jax
import numpy as np
import pytest

import rl4reason
from rl4reason.methods.evolution import population
from rl4reason.runtime import settings
from rl4reason.training.plan import plan
from tests import tiny

LOW_RANK = {"es.noise_rank": 1, "es.mirrored": True, "es.teams": 2}
KINDS = [pytest.param({}, id="full"), pytest.param(LOW_RANK, id="low_rank")]


def config(**changes):
  result = rl4reason.load_config("es_tiny")
  small = {"steps": 3, "mesh.fsdp": 1, "es.population": 12, "prompts_per_step": 16}
  small |= {"model.scratch.layers": 2, "sampling.max_new_tokens": 2, "es.sigma": 0.05}
  settings.override(result, small | {"evaluation.problems": 16} | changes)
  return result


def weights(workdir):
  return jax.device_get(rl4reason.load_model(workdir).variables)


def test_a_resumed_run_ends_on_the_same_weights_and_gives_pass_at_k(tmp_path):
  rl4reason.train(config(), tmp_path / "whole")
  rl4reason.train(config(steps=1), tmp_path / "parts")
  first = weights(tmp_path / "parts")
  final = {"evaluation.k": 4, "evaluation.sampling.max_new_tokens": 2}
  results = rl4reason.train(config(**final), tmp_path / "parts")
  assert tiny.metrics(tmp_path / "parts") == tiny.metrics(tmp_path / "whole")
  last = weights(tmp_path / "parts")
  jax.tree.map(np.testing.assert_array_equal, last, weights(tmp_path / "whole"))
  assert all(jax.tree.leaves(jax.tree.map(lambda a, b: (a != b).mean() > 0.99, first, last)))

  (stored,) = (tmp_path / "parts/generations").iterdir()
  lines = stored.read_text().splitlines(keepends=True)
  assert [len(json.loads(line)["responses"]) for line in lines] == [4] * 16
  assert results["pass_at_k"]["pass@4"] > results["pass_at_k"]["pass@1"]
  stored.write_text("".join(lines[:5]) + lines[5][:20])
  assert rl4reason.train(config(**final), tmp_path / "parts") == results


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*KINDS, pytest.param({"model.lora_rank": 2}, id="lora")])
def test_eight_devices_take_the_steps_of_one(tmp_path, kind):
  meshes = {"one": {}, "eight": {"mesh.fsdp": 8}, "cube": {"mesh.data": 2, "mesh.tensor": 2}}
  meshes["cube"] |= {"mesh.fsdp": 2, "sampling.max_rows": 5}
  for name, mesh in meshes.items():
    rl4reason.train(config(**kind, **mesh), tmp_path / name)
  one, *others = (
    [tiny.without_scheduling(x) for x in tiny.metrics(tmp_path / name)] for name in meshes
  )
  assert all(row["fitness_std"] > 0 for row in one)
  for name, rows in zip(["eight", "cube"], others, strict=True):
    assert rows == [pytest.approx(row, rel=1e-4) for row in one]
    tiny.assert_trees_close(weights(tmp_path / name), weights(tmp_path / "one"), 1e-5)


@pytest.mark.parametrize(
  "kind", [{}, LOW_RANK | {"es.teams": 1, "es.sigma": 0.05, "es.alpha": 0.2}]
)
def test_es_learns(tmp_path, kind):
  shipped = rl4reason.load_config("es_tiny")
  settings.override(shipped, {"mesh.fsdp": 1} | kind)
  results = rl4reason.train(shipped, tmp_path)
  assert results["accuracy_after"] > results["accuracy_before"] + 0.3


@pytest.mark.slow
def test_es_can_be_a_stage_and_start_from_r3s_hints(tmp_path):
  stages = [rl4reason.Stage("es", {"guide": "r3"}, 2), rl4reason.Stage("sft", {"method": "sft"}, 1)]
  hinted = rl4reason.load_config("r3_tiny")
  changes = {"stages": stages, "sampling.max_new_tokens": hinted.sampling.max_new_tokens}
  rl4reason.train(config(**changes), tmp_path)
  first, _, last = tiny.metrics(tmp_path)
  assert first["revealed"] > 0 and {"reward_guided", "reward_unaided"} <= first.keys()
  assert last["stage"] == "sft" and last["grad_norm"] > 0


@pytest.mark.parametrize("kind", KINDS)
def test_every_member_is_queued_once_with_each_of_its_teams_prompts(kind):
  starts = [tiny.Group.start([1] * (1 + n % 3), [()]) for n in range(16)]
  for size in (12, 120):
    asked = config(**kind, **{"es.population": size}).es
    requests = list(population.trials(starts, asked, jax.random.key(0)))
    pairs = [(n, s) for n in range(size) for s in range(16)]
    wanted = [(n, s) for n, s in pairs if n * asked.teams // size == s * asked.teams // 16]
    assert [(request.member, request.number) for request in requests] == wanted
    assert all(request.group is starts[request.number] for request in requests)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_the_planned_memory_does_not_grow_with_the_population(kind):
  mesh = {"mesh.fsdp": 4, "mesh.tensor": 2, "data.max_prompt_tokens": 32, "sampling.max_rows": 8}
  small, large = (
    plan(config(**kind, **mesh, **{"es.population": n}), jax.devices()) for n in (256, 4096)
  )
  assert large["phases"] == pytest.approx(small["phases"], rel=0.01)
  assert "optimizer" not in large["arrays"] and large["concurrent_rows"] == 32


def test_keys_that_es_ignores_get_one_line(tmp_path, caplog):
  with caplog.at_level("INFO", "rl4reason"):
    rl4reason.train(config(steps=0, epochs=2, **{"data.eval": None}), tmp_path)
  (line,) = [x for x in caplog.messages if "ignore" in x]
  assert (
    line == "Evolution strategies ignore samples_per_prompt, epochs, micro_batch_tokens, "
    "optimizer.learning_rate."
  )
