"""TextArena's GuessTheNumber as an OpenEnv server. The argument is a listening socket's number."""

import os
import socket
import sys
import threading
from typing import Any

os.environ.update(GRADIO_ANALYTICS_ENABLED="False", FASTMCP_CHECK_FOR_UPDATES="off")

import uvicorn
from openenv.core import env_server as openenv
from textarena.envs.GuessTheNumber.env import GuessTheNumberEnv

_SEEDING = threading.Lock()  # TextArena draws from Python's one global generator.


class Move(openenv.Action):
  message: str


class Messages(openenv.Observation):
  text: str
  won: bool = False


class Game(openenv.Environment):
  """The game with its own rules, messages and rewards."""

  SUPPORTS_CONCURRENT_SESSIONS = True
  state = openenv.State()

  def reset(self, seed: Any = None, low: int = 1, high: int = 20, guesses: int = 5) -> Messages:
    self._game = GuessTheNumberEnv(low, high, guesses - 1)  # It allows one more than its limit.
    with _SEEDING:
      self._game.reset(1, seed)
    return self._messages()

  def step(self, action: Move) -> Messages:
    done, _ = self._game.step(action.message)
    reward = self._game.state.rewards[0] if done else 0
    return self._messages(done=done, reward=reward, won=reward == 1)

  def _messages(self, **outcome: Any) -> Messages:
    _, said = self._game.get_observation()
    return Messages(text="\n".join(text for sender, text, _ in said if sender != 0), **outcome)


if __name__ == "__main__":
  app = openenv.create_fastapi_app(Game, Move, Messages, max_concurrent_envs=256)
  server = uvicorn.Server(uvicorn.Config(app, log_level="critical"))
  server.run([socket.socket(fileno=int(sys.argv[1]))])
