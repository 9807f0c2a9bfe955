"""Which model a run starts from, and which of its weights are trained."""

import dataclasses

from rl4reason.models.layers.quantised import Format
from rl4reason.models.precision import Dtype
from rl4reason.models.scratch import ScratchConfig
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.files import PathLike
from rl4reason.runtime.settings import Count, Natural, Positive
from rl4reason.workdirs.checkpoints import Which


@dataclasses.dataclass(slots=True)
class ModelConfig:
  """The model to load or create, its precision, and the weights to train."""

  path: PathLike | None = None  # A hub name, a folder or a workdir. None starts from `scratch`.
  checkpoint: Which = "latest"  # The checkpoint to start from, if `path` is a workdir.
  dtype: Dtype = "auto"  # The dtype of matrix products. The trained weights are always float32.
  # Recompute each layer in the backward pass, to save memory. With None, `train` does so if needed.
  remat: bool | None = None
  lora_rank: Natural = 0  # 0 trains all weights.
  lora_alpha: Positive = 16.0
  quantise: Format | None = None  # Stores a frozen base's matrices in 8 or 4 bits. It needs LoRA.
  freeze_encoder: bool = False  # Leave the image encoder and its connector untrained.
  image_tokens: Count | None = None  # The most tokens per image. None keeps the model's limit.
  scratch: ScratchConfig = dataclasses.field(default_factory=ScratchConfig)

  def check(self) -> None:
    """Refuses settings that do not go together."""
    if self.quantise and not self.lora_rank:
      raise UserError("model.quantise freezes the weights, so it needs a model.lora_rank above 0.")

  @property
  def keeps_base(self) -> bool:
    """Whether some weights are frozen, and so are stored with the base model, not checkpointed."""
    return self.lora_rank > 0 or self.freeze_encoder
