"""A mixture of experts, in which each token passes through a few of many MLPs and none is dropped.

Axis letters are those of `devices/arrays.py`.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from rl4reason.devices.mesh import RULES, per_shard
from rl4reason.models.architecture import Experts
from rl4reason.models.layers.basic import PROJECTED, weight_of
from rl4reason.models.layers.grouped import grouped_product
from rl4reason.models.precision import saved
from rl4reason.models.products import project

# A variable collection. If it is mutable, a mixture records its choices [B, G, T, active] there.
# Otherwise it takes those that the collection holds, and chooses for itself where they are -1.
ROUTING = "routing"

_INIT = nn.initializers.lecun_normal(in_axis=-1, out_axis=-2, batch_axis=0)


class Mixture(nn.Module):
  """Routes each token to its likeliest experts, and sums their outputs by their probabilities."""

  experts: Experts

  @nn.compact
  def __call__(self, x: jax.Array) -> jax.Array:
    """Maps activations [B, G, T, D] to float32 outputs of the same shape."""
    count, hidden, width = self.experts.count, self.experts.width, x.shape[-1]
    router: Any = self.param("router", nn.initializers.normal(width**-0.5), (count, width))
    # Logits are float32, since a rounded one would often tie with another.
    probabilities = jax.nn.softmax(saved(project(x, router, jnp.float32), PROJECTED))
    shares, chosen = jax.lax.top_k(probabilities, self.experts.active)
    if self.has_variable(ROUTING, "chosen"):
      given: Any = self.get_variable(ROUTING, "chosen")
      chosen = jnp.where(given < 0, chosen, given)
      shares = jnp.take_along_axis(probabilities, chosen, -1)
    elif self.is_mutable_collection(ROUTING) and not self.is_initializing():
      self.put_variable(ROUTING, "chosen", chosen)
    if self.experts.renormalise:
      shares /= shares.sum(-1, keepdims=True)
    inward, outward = ("expert", "mlp", "embed"), ("expert", "embed", "mlp")
    gate = _Matrices((count, hidden, width), inward, name="gate")(x)
    up = _Matrices((count, hidden, width), inward, name="up")(x)
    down = _Matrices((count, width, hidden), outward, name="down")(x)

    def mix_shard(x: jax.Array, routes: Any, gate_up: Any, down: jax.Array) -> jax.Array:
      """Runs this device's experts on the tokens of all the devices along the expert axis."""
      (shares, chosen), (gate, up) = routes, gate_up
      if is_split := len(down) < count:
        x, shares, chosen = jax.lax.all_gather((x, shares, chosen), RULES["expert"], tiled=True)
        chosen -= len(down) * jax.lax.axis_index(RULES["expert"])
      y = _mix(x, shares, chosen, gate, up, down)
      if is_split:
        y = jax.lax.psum_scatter(y, RULES["expert"], tiled=True)
      return jax.lax.psum(y, RULES["mlp"]) if down.shape[-1] < hidden else y

    tokens = (x, ["batch"]), ((shares, chosen), ["batch"])
    return per_shard(mix_shard, *tokens, ((gate, up), inward[:2]), (down, ("expert", None, "mlp")))


class _Matrices(nn.Module):
  shape: tuple[int, int, int]
  axes: tuple[str, str, str]

  @nn.compact
  def __call__(self, x: jax.Array) -> jax.Array:
    return weight_of(self, nn.with_partitioning(_INIT, self.axes), self.shape, x)


def _mix(
  x: jax.Array,
  shares: jax.Array,
  chosen: jax.Array,
  gate: jax.Array,
  up: jax.Array,
  down: jax.Array,
) -> jax.Array:
  """Returns the weighted sum [..., D] of the `chosen` [..., active] experts among these."""
  active, chosen = chosen.shape[-1], chosen.ravel()
  chosen = jnp.where((chosen >= 0) & (chosen < len(gate)), chosen, len(gate))
  order, sizes = jnp.argsort(chosen), jnp.bincount(chosen, length=len(gate))
  rows = x.reshape(-1, x.shape[-1])[order // active]
  gates, ups = (saved(grouped_product(rows, w, sizes), PROJECTED) for w in (gate, up))
  hidden = nn.silu(gates.astype(jnp.float32)) * ups * shares.ravel()[order, None]
  outputs = grouped_product(hidden.astype(x.dtype), down, sizes)
  places = jnp.argsort(order).reshape(-1, active)
  total: Any = sum(outputs[places[:, i]].astype(jnp.float32) for i in range(active))
  return total.reshape(x.shape)
