"""Repeat the last digit: a task that a random model can begin to learn within a few steps."""

from rl4reason.data.example import Example


def echo(split: str) -> list[Example]:
  """Three-digit strings, of which one in seven is held out. A trace has a digit a line."""
  name, held_out = f"echo:{split}", split == "test"
  chosen = [n for n in range(1000) if (n % 7 == 0) == held_out]
  return [
    Example(f"{n:03}", str(n % 10), "\n".join(f"{n:03}"), origin=f"{name}, problem {number}")
    for number, n in enumerate(chosen, 1)
  ]
