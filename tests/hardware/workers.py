"""A worker that reads its device's memory counters."""

from functools import partial

import torch
from torch.profiler import ProfilerActivity, profile

from mindspeed_rl_port.devices import compiled_forms
from mindspeed_rl_port.devices.compiled import Compiled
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

    def kernels_of_compiled_forms(self):
        """What the profiler sees of one call of each graph that has been compiled."""
        found = []
        for form in (form for form in vars(compiled_forms).values() if isinstance(form, Compiled)):
            for key in form.graphs:
                zeros = partial(torch.zeros, device=self.device.place)
                inputs = [zeros(() if rest is None else (999, *rest), dtype=dtype) for dtype, rest in key]
                with profile(activities=[ProfilerActivity.CUDA]) as profiler:
                    form(*inputs)
                    self._module.synchronize()
                events = [event.name for event in profiler.events() if event.device_type.name == "CUDA"]
                found.append((form.function.__name__, [name for name in events if name.startswith("triton")]))
        return found

    def freed_by_release(self):
        torch.empty(1 << 28, dtype=torch.uint8, device=self.device.place)
        before = self._module.memory_reserved()
        self.device.release_memory()
        return before - self._module.memory_reserved()


class WithLinearAttention(ProbeWorker):
    """None of its three forms may have given way to the plain one."""

    def __init__(self, *args):
        super().__init__(*args)
        fused = self.engines["actor"].fused
        assert fused.delta_convolution and fused.delta_rule and fused.delta_norm, self.notices()
