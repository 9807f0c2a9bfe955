"""`python -m rl4reason`."""

import sys

from rl4reason.cli.main import main

if __name__ == "__main__":
  sys.exit(main())
