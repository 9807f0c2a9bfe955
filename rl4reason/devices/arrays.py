"""The type of the arrays in pytrees, and the letters that name their axes everywhere.

B  the leading axis, which is split over the data shards: packs, or the shards themselves
G  rollouts of a group, or the rows that a shard samples at once
T  tokens of a sequence or of a pack
N  sequences in a pack
M  tokens of a sequence that have a loss
L  layers
D  the model's width
V  the vocabulary

In attention:

K  key-value heads
R  query heads that share one key-value head
H  the width of a head
S  keys that are attended to, such as those of a page of the KV cache
P  pages in a shard's pool
Q  queries in one block of a blocked kernel
C  pages in a list of reads
W  rows that one such read serves
U  tokens of one sequence of a pack, padded to a common length
A  axes of a position, in multimodal RoPE

In the image encoder:

I  image tiles of a data shard
J  tokens of a tile
P  patches that are merged into one token
F  pixel values of a patch

A pack is several sequences in one row of tokens, with each shared prefix stored once. A row is one
sequence of a batch.
A size that matters in only one place is spelt out, as in [out, in], and K x R is a product.
"""

import jax
import numpy as np

# A pytree is built on the host from NumPy arrays, and holds JAX arrays once it is on the devices.
Array = jax.Array | np.ndarray
