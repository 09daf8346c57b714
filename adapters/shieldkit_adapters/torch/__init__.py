"""Safety inside a network: the differentiable projection, and masked logits."""

from shieldkit_adapters.torch.logits import mask_logits
from shieldkit_adapters.torch.projection import Projection

__all__ = ["Projection", "mask_logits"]
