"""Repeat the last digit: a task that a random model can begin to learn within a few steps."""

from rl4reason.data.example import Example


def echo(*, held_out: bool) -> list[Example]:
  """Three-digit strings, of which one in seven is held out."""
  name = "echo:test" if held_out else "echo:train"
  chosen = [n for n in range(1000) if (n % 7 == 0) == held_out]
  return [
    Example(f"{n:03}", str(n % 10), str(n % 10), origin=f"{name}, problem {number}")
    for number, n in enumerate(chosen, 1)
  ]
