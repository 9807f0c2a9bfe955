"""Real OpenEnv servers under /text, /json and /mcp, on a socket that the test has opened."""

import socket
import sys
import time

import uvicorn
from fastapi import FastAPI
from fastmcp import FastMCP
from openenv.core import env_server as openenv

OPEN, MOST = set(), [0]


class Words(openenv.Action):
  message: str


class Amount(openenv.Action):
  amount: int


class Total(openenv.Observation):
  text: str


class Counter(openenv.Environment):
  """Ends after three steps, each of which earns 1 if it is odd."""

  SUPPORTS_CONCURRENT_SESSIONS = True
  state = openenv.State()

  def reset(self, seed=None, pause=0):
    OPEN.add(id(self))
    self.steps, self.pause, MOST[0] = 0, pause, max(MOST[0], len(OPEN))
    return Total(text=f"{seed % 4}")

  def step(self, action):
    time.sleep(self.pause)
    self.steps += 1
    amount = len(action.message) if isinstance(action, Words) else action.amount
    return Total(text=str(amount % 4), reward=amount % 2, done=self.steps == 3)

  def close(self):
    OPEN.discard(id(self))


class Adder(openenv.MCPEnvironment):
  SUPPORTS_CONCURRENT_SESSIONS = True
  state = openenv.State()

  def __init__(self):
    self.total, tools = 0, FastMCP("adder")

    @tools.tool
    def add(amount: int) -> int:
      """Adds to the total."""
      self.total += amount
      return self.total

    super().__init__(tools)

  def reset(self, **_):
    return openenv.Observation()

  def _step_impl(self, action, **_):
    raise NotImplementedError


app = FastAPI()
app.get("/sessions")(lambda: {"open": len(OPEN), "most": MOST[0]})
for path, *kinds, sessions in [
  ("/text", Counter, Words, Total, 3),
  ("/json", Counter, Amount, Total, 3),
  ("/mcp", Adder, openenv.CallToolAction, openenv.CallToolObservation, 8),
]:
  app.mount(path, openenv.create_fastapi_app(*kinds, max_concurrent_envs=sessions))

uvicorn.Server(uvicorn.Config(app, log_level="critical")).run(
  [socket.socket(fileno=int(sys.argv[1]))]
)
