"""Like the real one, it acts on import, and leaves Tensor.type() and torch.device alone."""

from simulator.as_cuda import redirect

redirect()
