"""`msrl doctor`: this machine's versions and devices, and their kernels against plain maths."""

import platform
from collections.abc import Sequence
from importlib import metadata

from mindspeed_rl_port.commands import parser_of
from mindspeed_rl_port.config.schema.role import RoleConfig
from mindspeed_rl_port.errors import RunError, UserError

PACKAGES = "torch megatron-core transformers ray transformer-engine fla-core torch-npu vllm vllm-ascend"
EVERY_FUSION = RoleConfig().with_keys(
    use_fused_rmsnorm=True, use_fused_swiglu=True, use_fused_rotary_pos_emb=True, moe_grouped_gemm=True
)


def main(argv: Sequence[str]) -> int:
    parser = parser_of("doctor", allow_abbrev=True)
    parser.add_argument("--device", type=str.lower, choices=("auto", "cpu", "cuda", "npu"), default="auto")
    requested = parser.parse_args(argv).device
    _row("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    for package in PACKAGES.split():
        versions = (found.version for found in metadata.distributions(name=package))
        _row(package, next(versions, "not installed"))
    print()
    try:
        return _examine(requested)
    except (ImportError, OSError, RuntimeError) as error:  # a vendor's library can break `import torch`
        _row("FAILED", f"{type(error).__name__}: {error}")
        return 1


def _examine(requested: str) -> int:
    import torch

    from mindspeed_rl_port.devices.delta_fla import tuning_notices
    from mindspeed_rl_port.devices.flash3 import try_flash_3
    from mindspeed_rl_port.devices.fused_check import Widths, check_fused, names_of, with_optional
    from mindspeed_rl_port.devices.kernel_check import check_kernel
    from mindspeed_rl_port.devices.select import PLATFORMS, activate, choose_device

    for kind, module in PLATFORMS.items():
        if reason := module.why_absent():
            _row(kind, f"none: {reason}")
        elif kind == "cpu":
            _row(kind, f"{torch.get_num_threads()} thread(s), {torch.backends.cpu.get_cpu_capability()}")
        else:
            devices = torch.get_device_module(kind)
            for index in range(devices.device_count()):
                found = devices.get_device_properties(index)
                _row(f"{kind}:{index}", f"{found.name}, {found.total_memory / 2**30:.0f} GiB")
    if requested != "auto" and PLATFORMS[requested].why_absent():
        raise UserError(f"--device {requested}: {PLATFORMS[requested].why_absent()}. See docs/devices.md.")

    device = activate(kind := choose_device(requested))
    print(f"\nKernels on {device.place}, against plain maths:")
    for notice in (*try_flash_3(device.kernel, device.place), *tuning_notices(kind, [EVERY_FUSION])):
        _row("", notice)
    failed = False
    for name, dtype in (("bf16", torch.bfloat16), ("fp32", torch.float32)):
        try:
            check_kernel(device.kernel, device.place, dtype)
            check_kernel(device.kernel, device.place, dtype, windows=True)
            fused, optional = device.fused(EVERY_FUSION), device.optional(EVERY_FUSION)
            check_fused(fused, device.place, dtype)
            fused, notices = with_optional(fused, optional, device.place, dtype, Widths())
            _row(name, f"ok: {', '.join(['attention', 'windows', *names_of(fused)])}")
            for notice in notices:
                _row("", notice)
        except (RunError, UserError, RuntimeError) as error:
            failed = True
            _row(name, f"FAILED: {error}")
    return int(failed)


def _row(name: str, text: str) -> None:
    print(f"{name:<20}{text}", flush=True)
