"""Each device's profiler."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch

from mindspeed_rl_port.config.schema.profiling import ProfileSettings


def trace(kind: str, settings: ProfileSettings, folder: Path, name: str) -> AbstractContextManager[Any]:
    """On exit it writes `folder/name.json`, or on Ascend a folder that starts with `name`."""
    folder.mkdir(parents=True, exist_ok=True)
    if kind == "npu":
        import torch_npu

        library = torch_npu.profiler
        options = {
            "on_trace_ready": library.tensorboard_trace_handler(
                str(folder), worker_name=name, analyse_flag=settings.profile_analysis
            ),
            "experimental_config": library._ExperimentalConfig(
                profiler_level=getattr(library.ProfilerLevel, settings.profile_level.capitalize()),
                export_type=getattr(library.ExportType, settings.profile_export_type.capitalize()),
                mstx=settings.mstx,
            ),
            "with_modules": settings.profile_with_module,
        }
    else:
        library = torch.profiler
        options = {
            "on_trace_ready": lambda done: done.export_chrome_trace(str(folder / f"{name}.json")),
            "with_stack": settings.profile_with_module,  # torch's with_modules sees only TorchScript
        }
    wanted = {"CPU": settings.profile_with_cpu} | {kind.upper(): settings.profile_with_npu or kind == "cpu"}
    return library.profile(
        activities=[getattr(library.ProfilerActivity, place) for place, is_on in wanted.items() if is_on],
        record_shapes=settings.profile_record_shapes,
        profile_memory=settings.profile_with_memory,
        **options,
    )
