"""Counts a decoder's floating-point operations. A multiply and an add count as two."""

from rl4reason.models.architecture import Architecture


def layer_weights(arch: Architecture) -> int:
  """Returns the number of parameters in the weight matrices of all the layers."""
  heads = 2 * (arch.heads + arch.kv_heads) * arch.head_width
  return arch.layers * arch.width * (heads + 3 * arch.mlp_width)


def forward_flops(arch: Architecture, tokens: int, seen: int, predicted: int) -> float:
  """Returns the FLOPs of a forward pass.

  Args:
    arch: the decoder's architecture.
    tokens: how many tokens pass through the layers.
    seen: how many keys those tokens attend to, summed over the tokens.
    predicted: how many tokens have their logits computed.
  """
  attention = 2 * arch.layers * arch.heads * arch.head_width
  head = arch.vocab_size * arch.width
  return 2.0 * (tokens * layer_weights(arch) + seen * attention + predicted * head)


def tokens_worth(arch: Architecture, flops: float) -> int:
  """Returns the smallest power of two of tokens whose forward pass takes more than `flops`."""
  return 1 << int(flops / forward_flops(arch, 1, 0, 1)).bit_length()
