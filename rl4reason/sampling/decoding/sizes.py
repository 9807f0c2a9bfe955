"""The sizes that the decode engine works in, which suit the devices and the model."""

import dataclasses

from rl4reason.devices.mesh import is_one_cpu
from rl4reason.models.architecture import tokens_worth
from rl4reason.models.attention.packing import power_of_two
from rl4reason.models.model import Model
from rl4reason.sampling.decoding.weights import SamplerWeights

_MAX_FUSED_LAYERS_ON_CPU = 4
_PAGES_PER_RESPONSE = 32
# Every shape is compiled, which on a CPU pays only if it spares this many FLOPs in a call.
_FLOPS_PER_DECODE_SHAPE, _FLOPS_PER_PREFILL_SHAPE = 5e8, 2e10


@dataclasses.dataclass(frozen=True)
class Tuning:
  """How the engine divides its work. This affects speed, memory and rounding only.

  Attributes:
    page_size: the tokens of a KV page.
    chunk_steps: the tokens that each row decodes before the host looks at them and refills rows.
    is_fused: whether one program runs all the layers. Otherwise each layer is a call.
    reads_whole_pool: whether decoding reads the pool in place, so that its cost follows the pool's
      size. Otherwise a loop gathers the pages in use, a few at a time.
    row_unit: the batch shrinks by multiples of this as rows finish. With None it takes only a
      few sizes, which lie far apart.
    prefill_block: a prefill reads each row's tokens in blocks of this many.
    prefill_sizes: how many blocks a small call of the prefill takes, and how many a large one.
    draft_tokens: the longest draft, unless the config chooses.
    loops_over_stacks: whether a compiled loop can read one layer out of the stacked weights without
      copying it. A GPU cannot.
    cache_bytes: the most that the pool may take on a device. None sizes it from the free memory.
  """

  page_size: int
  chunk_steps: int
  is_fused: bool
  reads_whole_pool: bool
  row_unit: int | None
  prefill_block: int
  prefill_sizes: tuple[int, int]
  draft_tokens: int = 0
  loops_over_stacks: bool = True
  cache_bytes: int | None = None

  def has_device_loop(self, weights: SamplerWeights) -> bool:
    """Returns whether one program decodes a whole chunk. Otherwise the host calls each step."""
    return self.is_fused and (self.loops_over_stacks or isinstance(weights.layers, list))


def tuning_for(model: Model, max_new_tokens: int) -> Tuning:
  """Returns the tuning for the model's devices, and for responses of up to this many tokens."""
  page_size = power_of_two(max_new_tokens // _PAGES_PER_RESPONSE)
  if (platform := model.mesh.devices.flat[0].platform) != "cpu":
    return Tuning(
      page_size=min(max(page_size, 128), 256),
      chunk_steps=16,
      is_fused=True,
      reads_whole_pool=True,
      row_unit=None,
      prefill_block=128,
      prefill_sizes=(4, 32),
      loops_over_stacks=platform == "tpu",
    )
  arch, block, blocks = model.decoder.arch, 16, 32
  # A CPU takes far longer to compile a deep model in one program than to dispatch its layers.
  is_fused = arch.layers <= _MAX_FUSED_LAYERS_ON_CPU or not is_one_cpu(model.mesh)
  fewer_blocks = max(4, tokens_worth(arch, _FLOPS_PER_PREFILL_SHAPE) // block)
  return Tuning(
    page_size=min(max(page_size, 32), 64),
    chunk_steps=8 if is_fused else 4,
    is_fused=is_fused,
    reads_whole_pool=False,
    row_unit=max(8, tokens_worth(arch, _FLOPS_PER_DECODE_SHAPE)),
    prefill_block=block,
    prefill_sizes=(min(fewer_blocks, blocks), blocks),
    # A further token of a mixture reads further experts, so it is never free.
    draft_tokens=0 if is_fused or arch.experts else 7,
  )
