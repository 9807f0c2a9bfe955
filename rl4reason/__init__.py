"""Teach language models to reason with reinforcement learning, in JAX.

The names in __init__.pyi are the public API; every submodule is private. They are imported on first
use, so that the command line can answer without loading JAX.
"""

import lazy_loader

__version__ = "0.1.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
