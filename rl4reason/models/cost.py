"""How much arithmetic a decoder needs. A multiply and an add count as two operations."""

from rl4reason.models.architecture import Architecture


def layer_weights(arch: Architecture) -> int:
  """Entries of the matrices of all layers."""
  heads = 2 * (arch.heads + arch.kv_heads) * arch.head_width
  return arch.layers * arch.width * (heads + 3 * arch.mlp_width)


def forward_flops(arch: Architecture, tokens: int, seen: int, predicted: int) -> float:
  """To read `tokens` that see `seen` keys between them, and to take `predicted` rows of logits."""
  attention = 2 * arch.layers * arch.heads * arch.head_width
  head = arch.vocab_size * arch.width
  return 2.0 * (tokens * layer_weights(arch) + seen * attention + predicted * head)


def tokens_worth(arch: Architecture, flops: float) -> int:
  """The power of two of tokens whose forward pass takes at least `flops`."""
  return 1 << int(flops / forward_flops(arch, 1, 0, 1)).bit_length()
