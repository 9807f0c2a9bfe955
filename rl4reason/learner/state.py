"""The arrays that training changes, and the names under which a checkpoint stores them."""

import dataclasses

import flax.struct
import jax
import optax

from rl4reason.devices.mesh import Tree
from rl4reason.models.decoder import Variables
from rl4reason.models.model import Model


@flax.struct.dataclass
class TrainState:
  """Everything that one update hands to the next, as a pytree.

  Attributes:
    step: the number of calls to `train_step` since `init`.
    params: the trained float32 arrays: the weights under "params" or the adapters under "lora",
      and PPO's value head under "critic".
    opt_state: the optimiser's state. Evolution strategies have none.
    frozen: the variable collections that are not trained. They are shared, never copied.
    reference: the trained collection as it was at `init`, if the objective has a KL term.
  """

  step: int
  params: Variables
  opt_state: optax.OptState
  frozen: Variables
  reference: Tree = None

  @classmethod
  def of_weights(cls, model: Model) -> "TrainState":
    """Returns a state that holds the model's own arrays, and no optimiser."""
    frozen, name = dict(model.variables), model.trained_collection
    return cls(0, {name: frozen.pop(name)}, None, frozen)

  @property
  def collection(self) -> str:
    """The name of the model's variable collection that is trained."""
    return "lora" if "lora" in self.params else "params"

  @property
  def variables(self) -> Variables:
    """The policy's variables, as the decoder takes them."""
    return self.frozen | {self.collection: self.params[self.collection]}


def to_checkpoint(state: TrainState) -> dict[str, Tree]:
  """Returns the trees that a checkpoint stores. Their names are part of the stored format."""
  trees = {
    "weights": state.params[state.collection],
    "critic": state.params.get("critic"),
    "optimizer": state.opt_state if _is_adam(state) else _named_leaves(state.opt_state),
    "reference": state.reference,
  }
  return {name: tree for name, tree in trees.items() if jax.tree.leaves(tree)}


def from_checkpoint(like: TrainState, trees: dict[str, Tree]) -> TrainState:
  """Returns `like` with the arrays of `trees`, which have the form that `to_checkpoint` gives."""
  params = {like.collection: trees["weights"]}
  if "critic" in trees:
    params["critic"] = trees["critic"]
  if _is_adam(like):
    opt_state = trees["optimizer"]
  else:
    leaves = [trees["optimizer"][name] for name in _named_leaves(like.opt_state)]
    opt_state = jax.tree.unflatten(jax.tree.structure(like.opt_state), leaves)
  return dataclasses.replace(
    like, params=params, opt_state=opt_state, reference=trees.get("reference")
  )


def _is_adam(state: TrainState) -> bool:
  return isinstance(state.opt_state, optax.ScaleByAdamState)


def _named_leaves(tree: Tree) -> dict[str, jax.Array]:
  """Flattens an optimiser's state, which may have empty or custom nodes that Orbax cannot store."""
  leaves = jax.tree.leaves_with_path(tree)
  return {"_" + jax.tree_util.keystr(path, simple=True, separator="_"): x for path, x in leaves}
