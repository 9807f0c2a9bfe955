"""The type of the arrays in pytrees, and the letters that name their axes everywhere.

B  the leading axis, which is split over the data shards: packs, or groups in the sampler
G  rollouts of a group
T  tokens of a sequence or of a pack
N  sequences in a pack
M  tokens of a sequence that have a loss
L  layers
D  the model's width
V  the vocabulary
"""

import jax
import numpy as np

# A pytree is built on the host from NumPy arrays, and holds JAX arrays once it is on the devices.
Array = jax.Array | np.ndarray
