"""torch.compile, for the package's own fused forms: each runs uncompiled on the twins, as one kernel.

That each is one kernel is what test_each_compiled_form_is_one_kernel checks on a real device.
"""

from simulator.kernels import Kernel


def install() -> None:
    from mindspeed_rl_port.devices import compiled

    compiled.generate = lambda function: Kernel(function.__name__, function)
