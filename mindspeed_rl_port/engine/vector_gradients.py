"""The gradients of norms and biases go to Megatron's fp32 buffer together, not with a kernel each."""

import torch
from torch import Tensor, nn


class VectorGradients:
    """Not for an overlapped reduction, which must find each gradient in the buffer as soon as it is made."""

    def __init__(self) -> None:
        self._waiting: dict[Tensor, Tensor] = {}

    def collect_from(self, model: nn.Module) -> None:
        for weight in model.parameters():
            if weight.dim() == 1 and weight.requires_grad:
                weight.register_post_accumulate_grad_hook(self._take)

    def _take(self, weight: Tensor) -> None:
        """It runs before Megatron's own hook, which then finds nothing to add."""
        if weight in self._waiting:  # the next micro-batch has begun
            self.flush()
        if weight.grad is not None:
            self._waiting[weight], weight.grad = weight.grad, None

    def flush(self) -> None:
        if self._waiting:
            totals = [weight.main_grad for weight in self._waiting]  # type: ignore[attr-defined]
            widened = torch.cat(list(self._waiting.values())).float()
            torch._foreach_add_(totals, widened.split([len(total) for total in totals]))
            self._waiting.clear()
