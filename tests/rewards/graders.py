"""Graders that misbehave, for the pool's workers."""

import os


def warm_up(isolated):
  print("This is no reply.")


def echo(value):
  return value


def spin():
  return 9**9**9**9  # One call into C, which no Python signal handler could interrupt.


def hoard():
  return len(bytearray(2 * 10**9))


def fail():
  raise KeyError("oops")


def crash():
  os.abort()


def environment():
  return dict(os.environ)


def touch(path):
  with open(path, "a"):
    return True
