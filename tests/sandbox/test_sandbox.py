import os
import shutil
import socket
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from rl4reason import Example, ProgramAnswer, Response, UserError
from rl4reason.sandbox import programs
from rl4reason.sandbox.programs import Sandbox

isolated = pytest.mark.skipif(
  not programs.sandbox_prefix([]), reason="bubblewrap does not run here"
)
PATIENT = {"seconds": 20.0}  # For programs that end by themselves, on a busy machine.


@isolated
@pytest.mark.parametrize(
  ("source", "status", "output"),
  [
    ("print(6 * 7)", "ok", "42\n"),
    ("1 / 0", "failed", "ZeroDivisionError"),
    ("x = bytearray(2**31)", "failed", "MemoryError"),
    ("while True: print('x' * 999)", "too_much_output", "x" * 999),
    ("import os; os.fork()", "failed", "BlockingIOError"),
    ("import subprocess; subprocess.run('true')", "failed", "BlockingIOError"),
    ("import threading; threading.Thread().start()", "failed", "can't start new thread"),
    ("open('/tmp/x', 'wb', 0).writelines([bytes(2**16)] * 9)", "failed", "File too large"),
    ("import sysconfig; open(sysconfig.get_path('purelib') + '/x', 'w')", "failed", "Read-only"),
    ("open('/x', 'w')", "failed", "Read-only"),
    ("import resource as r; r.setrlimit(r.RLIMIT_AS, (-1, -1))", "failed", "ValueError"),
    ("input()", "failed", "EOFError"),
  ],
)
def test_a_program_keeps_to_its_limits(source, status, output):
  run = Sandbox(**PATIENT).run(source)
  assert run.status == status and output in run.output and len(run.output) <= 2**16


@isolated
@pytest.mark.parametrize("source", ["while True: pass", "import time; time.sleep(3600)"])
def test_a_program_that_runs_on_is_killed(source):
  assert Sandbox(seconds=0.3).run(source).status == "timeout"


def reach(box, tmp_path, monkeypatch):
  """Whether a program gets at our file, at our server on loopback, and at our environment."""
  monkeypatch.setenv("A_KEY", "secret")
  (tmp_path / "mine").touch()
  with socket.create_server(("127.0.0.1", 0)) as server:
    sources = [
      f"open({str(tmp_path / 'mine')!r})",
      f"import socket; socket.create_connection({server.getsockname()})",
      "import os; os.environ['A_KEY']",
    ]
    return [box.run(source).status == "ok" for source in sources]


@isolated
def test_a_program_reaches_nothing_of_ours(tmp_path, monkeypatch):
  assert reach(Sandbox(**PATIENT), tmp_path, monkeypatch) == [False] * 3


def test_without_isolation_it_refuses_unless_allowed(tmp_path, monkeypatch):
  monkeypatch.setattr(programs.shutil, "which", lambda name: None)
  with pytest.raises(UserError, match="allow_unisolated"):
    ProgramAnswer().can_grade(Example("?", "1"))
  with pytest.raises(UserError, match="bubblewrap"):
    Sandbox().run(f"open({str(tmp_path / 'ran')!r}, 'w')")
  assert not (tmp_path / "ran").exists()
  box = Sandbox(allow_unisolated=True, **PATIENT)
  assert reach(box, tmp_path, monkeypatch) == [True, True, False]
  assert sys.platform != "linux" or box.run("import os; os.fork()").status == "failed"


@isolated
@pytest.mark.parametrize(
  ("response", "reward"),
  [
    ('def solution():\n    """How many?"""\n    result = 36/2\n    return result', 1),
    ("    return 1/0", 0),
    ("    return 17", 0.2),
    ("    print(18, end='')\n    return 'eggs'", 0),
    ("    return float('nan')", 0),
    ("    return math.sqrt(324)\n\nThat is all!", 1),
    ("Here:\n```python\ndef solution(): return sympy.Rational(36, 2)\n```", 1),
    ("no program \x00 \ud800", 0),
  ],
)
def test_a_program_is_graded_by_what_it_returns(response, reward):
  terms = ProgramAnswer(sandbox=Sandbox(**PATIENT))(Example("?", "18"), Response(response))
  assert sum(terms.values()) == reward


@isolated
def test_a_program_that_times_out_is_counted_apart():
  grade = ProgramAnswer(sandbox=Sandbox(0.3))(Example("?", "18"), Response("  while 1: pass"))
  assert (grade["correct"], grade["correct"].status) == (0, "timeout")


@isolated
def test_a_repeated_program_runs_once_unless_it_timed_out(monkeypatch):
  runs, run = [], Sandbox.run
  monkeypatch.setattr(Sandbox, "run", lambda *args: runs.append(args) or run(*args))
  program = Response("  return 9_000 + 1")
  hurried, patient = ProgramAnswer(0, Sandbox(1e-4)), ProgramAnswer(0, Sandbox(**PATIENT))
  for _ in range(2):
    assert hurried(Example("?", "9001"), program)["correct"].status == "timeout"
  assert [patient(Example("?", gold), program)["correct"] for gold in ("9001", "9")] == [1, 0]
  assert len(runs) == 3


@isolated
def test_a_project_around_its_virtual_environment_is_not_mounted(tmp_path):
  venv.create(tmp_path, symlinks=True)
  (tmp_path / ".env").write_text("KEY=1")
  (tmp_path / "lib/answers.csv").write_text("1")
  paths = [str(tmp_path / name) for name in ("pyvenv.cfg", ".env", "lib/answers.csv")]
  program = (
    f"import os, sqlite3; print(*map(os.path.exists, {[*paths, '/usr/src', '/usr/include']}))"
  )
  script = f"from rl4reason.sandbox.programs import *; print(Sandbox(20).run({program!r}).output)"
  found = subprocess.check_output(
    [tmp_path / "bin/python", "-c", script], cwd=Path(programs.__file__).parents[2]
  )
  assert found.split() == [b"True", *[b"False"] * 4]


def stand_in_for_bubblewrap(folder, monkeypatch, script):
  (folder / "bwrap").write_text(f"#!/bin/sh\n{script}\n")
  (folder / "bwrap").chmod(0o755)
  monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")


@isolated
def test_a_bubblewrap_without_the_size_option_still_isolates(tmp_path, monkeypatch):
  real = shutil.which("bwrap")
  script = f"""case " $* " in
    " --help ") {real} --help | grep -v -e --size; exit;;
    *" --size "*) echo 'bwrap: Unknown option --size' >&2; exit 1;;
  esac
  exec {real} "$@" """
  stand_in_for_bubblewrap(tmp_path, monkeypatch, script)
  assert reach(Sandbox(**PATIENT), tmp_path, monkeypatch) == [False] * 3


def test_a_blocked_bubblewrap_is_quoted_with_the_cause(tmp_path, monkeypatch):
  script = "echo 'bwrap: setting up uid map: Permission denied' >&2; exit 1"
  stand_in_for_bubblewrap(tmp_path, monkeypatch, script)
  (restriction := tmp_path / "restriction").write_text("1\n")
  monkeypatch.setattr(programs, "_APPARMOR", restriction)
  with pytest.raises(UserError, match=r"uid map: Permission denied.*AppArmor"):
    Sandbox().run("")
