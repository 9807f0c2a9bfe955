import importlib.util
import itertools
import sys
import types

import jax
import numpy as np
import pytest
from gymnasium import spaces

from examples import own_environment
from rl4reason import UserError
from rl4reason.matwm import distributions as dist
from rl4reason.matwm import games
from rl4reason.matwm.config import EnvConfig
from rl4reason.matwm.envs import interface, make_env
from rl4reason.matwm.learner import fitted_bin_limit
from tests import teams

KEY = jax.random.key(0)


def played(name, count, player=games.at_random, **options):
  env = make_env(EnvConfig(name, options, image_size=32))
  pairs = list(itertools.islice(games.EnvRunner(env).play(player, KEY), count))
  picture = env.render(pairs[-1][0].state)
  env.close()
  return env.spec, games.stacked([turn for _, turn in pairs]), picture


@pytest.mark.parametrize("times_out", [False, True])
def test_an_agent_that_leaves_does_not_end_the_episode(times_out):
  spec, turns, picture = played(teams.Relay, 5, times_out=times_out)
  assert (spec.observation, spec.action_counts, picture) == ((2,), (2, 3), None)
  assert turns.step.observations[:, 0].tolist() == [[1, 0], [2, 0], [0, 0], [0, 0], [1, 0]]
  assert turns.step.legal[1:3].tolist() == [[[1, 1, 0], [0, 1, 1]], [[1, 0, 0], [0, 1, 1]]]
  assert turns.over.tolist() == [0, 0, 0, 1, 0] and turns.step.episodes.tolist() == [0, 0, 0, 0, 1]
  assert turns.step.continues.tolist() == [1, 1, 1, times_out, 1] and turns.earned[3] == 3


def test_dict_and_discrete_observations_become_vectors_and_wins_are_reported():
  def follow_the_light(game, _):
    return game.outcome.observations[:, :3].argmax(1)

  spec, turns, _ = played(own_environment.Doors, 8, follow_the_light)
  assert (spec.observation, spec.has_wins) == ((4,), True) and turns.won[turns.over].all()
  assert turns.step.observations[:4, 0, 3].tolist() == [1, 0.75, 0.5, 0.25]
  with pytest.raises(UserError, match=r"left does not fit its space.*7 is not from 0 to 2"):
    spec.stack({"left": {"light": 7, "time_left": [1]}}, {})


def test_nested_spaces_and_their_masks():
  inner = spaces.Tuple([spaces.Discrete(2, start=-1), spaces.MultiDiscrete([2, 3])])
  layout = interface.layout_of(spaces.Dict(a=inner, action_mask=spaces.MultiBinary(2)))
  assert interface.flatten(layout, {"a": (0, [0, 2])}).tolist() == [0, 1, 1, 0, 0, 0, 1]
  with pytest.raises(UserError, match="cannot observe a Text"):
    interface.layout_of(spaces.Dict(a=spaces.Text(5)))


def test_the_value_bins_widen_to_hold_an_environments_returns():
  config, steps = (
    teams.config(world__bin_limit=2.0),
    played(teams.Relay, 100, times_out=True)[1].step,
  )
  assert fitted_bin_limit(config, steps.replace(rewards=0.1 * steps.rewards)) == 2
  limit = fitted_bin_limit(config, steps.replace(rewards=-2.2 * steps.rewards))
  kept = dist.two_hot_mean(np.log(dist.two_hot(np.float32(-22), 63, limit) + 1e-12), limit)
  assert kept == pytest.approx(-22, rel=1e-3)


def test_a_follower_that_copies_a_clear_glimpse_wins():
  def push_what_is_seen(game, _):
    return game.outcome.observations[:, :4].argmax(1)

  _, turns, _ = played("toy:following", 60, push_what_is_seen, noise=0)
  assert turns.won[turns.over].tolist() == [True] * 10
  assert not turns.step.observations[::6, 1, :4].any()
  assert not played("toy:following", 60, push_what_is_seen, noise=1)[1].won[5::6].all()


def test_a_reward_that_is_no_number_is_named():
  with pytest.raises(UserError, match=r"rewards \[nan"):
    played(teams.Relay, 1, reward=np.nan)


@pytest.mark.slow
def test_smax_names_the_features_that_are_health():
  env = make_env(EnvConfig("smax:3m"))
  state = env.reset(KEY)[0].state
  health = np.array([9, 18, 27, 4.5, 13.5, 22.5], np.float32)  # A marine has 45 at most.
  near = state.replace(unit_health=health, unit_positions=0 * state.unit_positions + 16)
  seen = np.asarray(env._env._env.get_obs(near)["ally_0"])
  found = {name: seen[x].round(2).tolist() for name, x in env.health_features().items()}
  assert found.keys() == {"own", "allies", "enemies"}
  np.testing.assert_allclose(np.concatenate(list(found.values())), health / 45, 1e-5)


@pytest.mark.slow
def test_smax_ends_with_a_team_and_not_with_a_unit():
  def focus_fire(game, _):
    targets = np.asarray(game.outcome.legal)
    return np.where(
      targets[:, 5:].any(1), 5 + targets[:, 5:].argmax(1), np.where(targets[:, 1], 1, 4)
    )

  spec, turns, picture = played("smax:3m", 1500, focus_fire)
  assert (spec.size, spec.observation, spec.actions) == (3, (75,), 8) and picture.std() > 0
  assert (turns.step.continues == ~turns.over).all()
  assert (turns.step.legal[~turns.over].sum(-1) == 1).any()
  assert 0.3 < turns.won[turns.over].mean() < 0.65
  np.testing.assert_allclose(turns.earned[turns.won], 2, 1e-5)
  _, turns, _ = played("smax:3m", 3, max_steps=2)
  assert turns.over[-1] and turns.step.continues.all() and not turns.won.any()


@pytest.mark.parametrize(
  ("name", "length", "observation"),
  [("mpe:simple_spread_v3", 26, (18,)), ("pettingzoo:mpe/simple_spread-v4", 25, (18,))],
)
def test_particles_end_only_on_time(name, length, observation):
  spec, turns, picture = played(name, length)
  assert spec.observation == observation and picture.std() > 0
  assert turns.over.argmax() == length - 1 and turns.step.continues.all() and turns.earned[-1] < -5


@pytest.mark.parametrize(
  ("name", "options", "size"),
  [("cooperative_pong-v6", {}, 2), ("pistonball-v6", {"continuous": False}, 20)],
)
def test_pixels_are_scaled(name, options, size):
  _, turns, picture = played(f"pettingzoo:butterfly/{name}", 3, **options)
  seen = turns.step.observations
  assert (seen.shape, seen.dtype) == ((3, size, 32 * 32 * 3), np.uint8)
  assert (seen[0] != seen[2]).any() and picture.shape[2] == 3


@pytest.mark.skipif(not importlib.util.find_spec("meltingpot"), reason="Needs dm-meltingpot.")
def test_a_melting_pot_substrate():
  spec, turns, picture = played("meltingpot:pure_coordination_in_the_matrix__repeated", 40)
  assert spec.action_counts == (8, 8) and turns.step.observations.std(0).any() and picture.any()


class StandIn:
  """SMAC's API. Its episodes end in a win, on time, and in a crash."""

  def __init__(self, map_name, continuing_episode):
    assert map_name == "3m" and continuing_episode
    self.endings = iter([{"battle_won": True}, {"battle_won": False, "episode_limit": True}, {}])

  def get_env_info(self):
    return {"n_agents": 2, "n_actions": 3, "obs_shape": 4}

  def step(self, actions):
    assert actions[0] == 0 and actions[1] > 0 and type(actions[0]) is int
    return 2.0, True, next(self.endings)

  def get_obs(self):
    return [np.zeros(4), np.ones(4)]

  def get_avail_actions(self):
    return [[1, 0, 0], [0, 1, 1]]

  def reset(self):
    pass

  close = reset


def test_starcraft_on_a_stand_in(monkeypatch):
  with pytest.raises(UserError, match="oxwhirl/smac"):
    make_env(EnvConfig("smac:3m"))
  monkeypatch.setitem(sys.modules, "smac.env", types.SimpleNamespace(StarCraft2Env=StandIn))
  _, turns, _ = played("smac:3m", 3)
  del sys.modules["rl4reason.matwm.envs.starcraft"]
  assert turns.won.tolist() == [1, 0, 0] and turns.step.continues.tolist() == [0, 1, 1]


@pytest.mark.parametrize(
  ("name", "options", "message"),
  [
    ("3m", {}, "FAMILY:NAME"),
    ("smax:3n", {}, "no map '3n'"),
    ("smax:3m", {"wals": 1}, "refuses env.options.*wals"),
    ("smax:3m", {"action_type": "continuous"}, "one discrete action"),
    ("mpe:simple_spread", {}, "Did you mean 'simple_spread_v3'"),
    ("pettingzoo:butterfly/pistonball-v6", {}, "piston_0 has a Box.*continuous=False"),
    ("pettingzoo:butterfly/pistonball", {}, "Did you mean"),
    (dict, {}, "not a PettingZoo ParallelEnv"),
  ],
)
def test_a_wrong_environment_is_explained(name, options, message):
  with pytest.raises(UserError, match=message):
    make_env(EnvConfig(name, options))
