import dataclasses
import itertools
import json

import jax
import numpy as np
import pytest
from PIL import Image

import rl4reason
from examples import matwm_loop, own_environment
from rl4reason import UserError
from rl4reason.evaluation.reporting.curves import panels_for
from rl4reason.evaluation.reporting.runs import read_experiments
from rl4reason.experiments.kinds import check, plan
from rl4reason.experiments.shipped import shipped_configs
from rl4reason.matwm.forecasts import Forecaster
from rl4reason.matwm.replay import Steps
from rl4reason.runtime import settings
from tests import teams, tiny

SHIPPED = [name for name in shipped_configs() if name.startswith("matwm_")]
WRAPS = {
  "replay__capacity": 136,
  "evaluation__every": 2,
  "evaluation__episodes": 2,
  "keep_every": 1,
}


def stored(workdir):
  from orbax.checkpoint import v1 as ocp

  path = max(workdir.glob("checkpoints/*/arrays"), key=lambda x: int(x.parent.name))
  return jax.device_get(ocp.load_checkpointables(path))


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
  rl4reason.train(teams.config(**WRAPS), workdir := tmp_path_factory.mktemp("team"))
  return workdir


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Sharding info not provided")
def test_a_resumed_run_ends_in_the_same_state_with_the_same_replay(finished, tmp_path):
  rl4reason.train(teams.config(**WRAPS, steps=1, logging__pictures=False), tmp_path)
  rl4reason.train(teams.config(**WRAPS), tmp_path)
  assert tiny.metrics(tmp_path) == tiny.metrics(finished)
  assert stored(finished).keys() == {"weights", "optimizer", "replay", "play"}
  jax.tree.map(np.testing.assert_array_equal, stored(tmp_path), stored(finished))
  for name in ("results.json", "evaluations.jsonl"):
    assert (tmp_path / name).read_text() == (finished / name).read_text()


def test_a_workdir_holds_the_whole_record(finished, tmp_path):
  results = json.loads((finished / "results.json").read_text())
  assert (results["steps"], results["env_steps"], results["episodes"]) == (3, 128 + 3 * 8, 5)
  assert all(a <= results[name] <= b for name, (a, b) in results["intervals"].items())
  assert all(row["grad_norm"] > 0 < row["grad_norm_agents"] for row in tiny.metrics(finished))
  assert {path.name for path in (finished / "checkpoints").iterdir()} == {"1", "2", "3"}
  assert Image.open(finished / "team.gif").n_frames > 1
  assert all(np.std(Image.open(finished / name)) > 0 for name in ("imagined.png", "reward.png"))
  rl4reason.report([finished], tmp_path / "page.html")
  assert f"<td>{results['return']:z.3f}</td>" in (tmp_path / "page.html").read_text()
  titles = [x.title for x in panels_for(read_experiments([finished]))]
  assert "Horizon return (dashed: imagined)" in titles
  with pytest.raises(UserError, match="workdir of `matwm`"):
    rl4reason.load_model(finished)
  with pytest.raises(UserError, match=r"replay\.decay: 0.9998 -> 1"):
    rl4reason.train(teams.config(**WRAPS, replay__decay=1.0), finished)


def test_the_real_return_sums_one_episodes_rewards_and_the_imagined_one_reads_none(finished):
  team, count = rl4reason.load_team(finished), 400
  config, spec = team.networks.config, team.networks.spec
  steps = jax.device_get(Steps.zeros(spec, count))
  steps = steps.replace(legal=~steps.legal, continues=~steps.continues, rewards=steps.rewards + 2)
  forecaster, key = Forecaster(team.networks), jax.random.key(0)
  whole = forecaster(team.weights, steps, key)
  discounts = config.actor_critic.discount ** np.arange(config.imagination.horizon)
  assert whole.returns["real_return"] == pytest.approx(2 * discounts.sum())
  other = forecaster(team.weights, steps.replace(rewards=-steps.rewards), key)
  assert other.returns["imagined_return"] == whole.returns["imagined_return"]
  planted = other.real.copy()
  planted[1, :, 2] -= 0.5
  (row,) = dataclasses.replace(other, imagined=planted).by_action({"own": [0], "enemies": [1, 2]})
  assert (row["action"], row["share"], row["real_reward"]) == (0, 1, -2)
  assert (row["health_error_own"], row["health_error_enemies"]) == (0, 0.25)
  # A time limit after every step leaves one reward in each.
  cut = forecaster(team.weights, steps.replace(episodes=np.arange(count, dtype=np.int32)), key)
  assert cut.returns["real_return"] == 2
  assert abs(cut.returns["imagined_return"]) < abs(whole.returns["imagined_return"])


def test_a_loaded_team_acts_within_its_masks(finished):
  team, seen = rl4reason.load_team(finished, greedy=False), np.zeros(10)
  moves = [team.act({"agent_1": seen}, {"agent_1": [1, 0, 1]}) for _ in range(30)]
  assert {tuple(move.items()) for move in moves} == {(("agent_1", 0),), (("agent_1", 2),)}
  for wrong, message in [([seen], "agents' names"), ({"agent_0": np.zeros(11)}, "up to 10 finite")]:
    with pytest.raises(UserError, match=message):
      team.act(wrong)


@pytest.mark.parametrize("devices", [1, pytest.param(8, marks=pytest.mark.slow)])
def test_a_loop_from_public_names_gives_the_metrics_of_train(finished, devices):
  _, history = matwm_loop.main(teams.config(**WRAPS, mesh__fsdp=devices))
  for ours, theirs in zip(history, tiny.metrics(finished), strict=True):
    assert ours == pytest.approx({name: theirs[name] for name in ours}, rel=2e-3, abs=1e-6)
  assert {"loss", "loss_actor", "return"} <= history[-1].keys()


def test_a_team_imagines_from_what_it_remembers_and_then_acts_as_it_imagined(finished):
  team = rl4reason.load_team(finished)
  seen = {name: np.eye(10)[[n, 9]].sum(0) for n, name in enumerate(team.agents)}
  fresh = team.imagine(seen, 4)
  assert fresh.observations["agent_0"].shape == (4, 10) and fresh.rewards["agent_1"].shape == (4,)
  assert [list(x) for x in fresh.teammate_actions.values()] == [["agent_1"], ["agent_0"]]
  assert team.act(seen) == {name: x[0] for name, x in fresh.actions.items()}
  later = team.imagine(seen, 4, dict.fromkeys(seen, (0, 0, 1)))
  assert [x[0] for x in later.actions.values()] == [2, 2]
  assert not np.allclose(team.imagine(seen, 4).continues["agent_0"], fresh.continues["agent_0"])
  with pytest.raises(UserError, match="from 1 to 5"):
    team.imagine(seen, 6)


def test_eval_plays_a_saved_team(run, finished):
  status, out, err = run("eval", f"--model-path={finished}", "--episodes=7", "--checkpoint=2")
  assert status == 0, err
  found = json.loads(out)
  assert found["episodes"] == 7 and 0 <= found["win_rate"] <= 1
  assert "--k has no meaning" in run("eval", f"--model-path={finished}", "--k=2")[2]


def test_the_example_environment_is_learned_and_needs_its_config_for_eval(run, tmp_path):
  flags = f"--config={own_environment.__file__}", "--config.mesh.fsdp=1"
  assert run("train", *flags, f"--workdir={tmp_path}")[0] == 0
  assert "--config" in run("eval", f"--model-path={tmp_path}")[2]
  assert json.loads(run("eval", f"--model-path={tmp_path}", flags[0])[1])["win_rate"] > 0.8


@pytest.mark.parametrize(
  ("changes", "message"),
  [
    ({"env_steps_per_update": 3}, "must divide"),
    ({"imagination__horizon": 6}, "below replay.window=8"),
    ({"random_env_steps": 20}, "Raise random_env_steps to 72"),
    ({"replay__capacity": 100}, "cannot exceed"),
    ({"world__heads": 3}, "multiple of twice"),
    ({"world__optimizer__schedule": "linear"}, "world.optimizer.decay_steps"),
    ({"env__image_size": 50}, "multiple of 16"),
    ({"env__options": {"agents": 0}}, "at least 1"),
  ],
)
def test_a_bad_config_is_refused_before_anything_is_written(tmp_path, changes, message):
  with pytest.raises(UserError, match=message):
    rl4reason.train(teams.config(**changes), tmp_path)
  assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", SHIPPED)
def test_a_shipped_config_is_valid(name):
  check(config := rl4reason.load_config(name))
  assert isinstance(config, rl4reason.MatwmConfig)


@pytest.mark.slow
def test_the_tiny_config_learns_and_its_loaded_team_wins(run, tmp_path):
  status, out, _ = run(
    "train", "--config=matwm_tiny", "--config.mesh.fsdp=1", "--workdir", tmp_path
  )
  results = json.loads((tmp_path / "results.json").read_text())
  assert status == 0 and f"win rate {results['win_rate']:.1%}" in out and results["win_rate"] > 0.8
  errors = results["prediction_error"]
  assert errors["imagined"][0] < errors["repeated"][0]
  team, cells, closer = rl4reason.load_team(tmp_path), np.eye(5), []
  for cell, mark in itertools.permutations(range(5), 2):
    team.reset()
    seen, legal = np.r_[cells[cell], cells[mark]], [cell > 0, True, cell < 4]
    moves = team.act(dict.fromkeys(team.agents, seen), dict.fromkeys(team.agents, legal))
    closer += [move - 1 == np.sign(mark - cell) for move in moves.values()]
  assert np.mean(closer) > 0.75


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [{"fsdp": 8}, {"data": 2, "fsdp": 2, "tensor": 2}])
def test_eight_devices_resume_one_and_give_its_metrics(finished, tmp_path, mesh):
  alone = rl4reason.train(teams.config(**WRAPS, steps=1), tmp_path)
  config = teams.config(**WRAPS, **{f"mesh__{axis}": size for axis, size in mesh.items()})
  results = rl4reason.train(config, tmp_path)
  # The first layers of the actors and critics read 67 numbers, so no axis can split their inputs.
  unsplit = 2 * 4 * (2 * 32 * 67)
  sizes = [x["param_bytes_per_device"] - unsplit for x in (results, alone)]
  assert sizes[0] < sizes[1] / 2
  assert tiny.metrics(tmp_path) == [pytest.approx(x, rel=2e-3) for x in tiny.metrics(finished)]


@pytest.mark.slow
def test_a_warm_step_compiles_nothing():
  learner = rl4reason.make_team_learner(teams.config())
  state, _ = learner.train_step(learner.init(), 0)
  with jax.no_tracing():
    assert learner.train_step(state, 1)[1]["grad_norm"] > 0


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Sharding info not provided")
@pytest.mark.parametrize("devices", [1, 8])
def test_a_pettingzoo_game_trains_and_resumes_in_a_new_episode(tmp_path, devices):
  changes = {"env__name": teams.Relay, "env_steps_per_step": 6, "mesh__fsdp": devices}
  rl4reason.train(teams.config(**changes, steps=1), tmp_path)
  results = rl4reason.train(teams.config(**changes, steps=2), tmp_path)
  assert (results["return"], results["win_rate"]) == (3, None)
  episodes = stored(tmp_path)["replay"]["steps"]["episodes"][128:140]
  assert np.unique(episodes, return_counts=True)[1].tolist() == [4, 2, 4, 2]
  assert rl4reason.load_team(tmp_path).act(teams.Relay().reset()[0])["long"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", [x for x in SHIPPED if not x.endswith(("smac", "pot", "tiny"))])
def test_a_shipped_config_runs_in_a_shrunken_form(tmp_path, name):
  config, small = rl4reason.load_config(name), teams.config(steps=1, evaluation__final_episodes=1)
  small.env, small.actor_critic.shared = config.env, config.actor_critic.shared
  small.world.pixel_loss = config.world.pixel_loss
  settings.override(small, {"env.image_size": 16, "world.channels": 2, "imagination.batch": 1})
  assert rl4reason.train(small, tmp_path)["steps"] == 1
  assert tiny.metrics(tmp_path)[0]["grad_norm"] > 0


@pytest.mark.slow
def test_a_plan_counts_a_replay_that_is_split_over_the_devices():
  found = plan(teams.config(mesh__fsdp=8), jax.devices())
  assert found["fits"] and found["concurrent_rows"] == 64
  assert found["arrays"]["replay"]["bytes"] == 1024 // 8 * (2 * (40 + 3 + 4 + 4) + 1 + 4) + 4


def test_values_that_outgrow_their_bins_stop_the_run(tmp_path, monkeypatch):
  step = rl4reason.TeamLearner.train_step

  def saturated(learner, *args):
    state, metrics = step(learner, *args)
    return state, metrics | {"value": np.expm1(learner.bin_limit)}

  monkeypatch.setattr(rl4reason.TeamLearner, "train_step", saturated)
  with pytest.raises(rl4reason.UserError, match="step 1, values have outgrown their bins"):
    rl4reason.train(teams.config(), tmp_path)
