"""The keys that choose a role's kernels."""

from typing import Literal

from mindspeed_rl_port.config.schema.fields import Section


class DeviceSettings(Section):
    """Keys that hold for a whole process."""

    npu_deterministic: bool = False  # on every device, despite its name


class KernelSettings(DeviceSettings):
    transformer_impl: Literal["auto", "local", "transformer_engine"] = "auto"
    use_fused_rmsnorm: bool = False
    use_fused_swiglu: bool = False
    use_fused_rotary_pos_emb: bool = False
    moe_grouped_gemm: bool = False
