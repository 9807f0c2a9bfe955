"""Repeat the last digit: a task that a random model can begin to learn within a few steps."""

from rl4reason.data.example import Example


def echo(split: str) -> list[Example]:
  """Returns three-digit strings, with one in seven held out. A trace has one digit per line."""
  name, held_out = f"echo:{split}", split == "test"
  chosen = [n for n in range(1000) if (n % 7 == 0) == held_out]
  return [
    Example(f"{n:03}", str(n % 10), "\n".join(f"{n:03}"), origin=f"{name}, problem {number}")
    for number, n in enumerate(chosen, 1)
  ]
