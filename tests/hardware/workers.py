"""A worker that reads its device's memory counters."""

import torch

from mindspeed_rl_port.verify.probe import ProbeWorker


def peak_since(kind):
    """A function that waits for the device, and gives the most that tensors made from now on have taken."""
    module = torch.get_device_module(kind)
    before = module.memory_allocated()
    module.reset_peak_memory_stats()

    def peak():
        module.synchronize()
        return module.max_memory_allocated() - before

    return peak


class Gauged(ProbeWorker):
    def __init__(self, config, sources, device, *others):
        self._module = torch.get_device_module(device)
        self._module.synchronize()  # the counters exist once the driver has started
        self._before, self.peak = self._module.memory_allocated(), peak_since(device)
        super().__init__(config, sources, device, *others)

    def allocated(self):
        return self._module.memory_allocated() - self._before

    def freed_by_release(self):
        torch.empty(1 << 28, dtype=torch.uint8, device=self.device.place)
        before = self._module.memory_reserved()
        self.device.release_memory()
        return before - self._module.memory_reserved()
