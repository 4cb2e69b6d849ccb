"""Rehearse a cluster preset on the simulated device: at full size, on shapes alone, beside `msrl plan`.

    python -m benchmarks.rehearsal PRESET [section.key=value ...]
    python -m benchmarks.rehearsal --all

These are counts in a simulation. They say nothing of time, of fragmentation or of a kernel's scratch space.
"""

import argparse
import json
import sys
from collections.abc import Sequence
from typing import Any

from benchmarks.rehearsed_rank import Counts, Process
from mindspeed_rl_port.cluster.forked import ForkedGroup
from mindspeed_rl_port.config.files import PRESETS
from mindspeed_rl_port.config.groups import layouts_may_differ
from mindspeed_rl_port.config.hardware import GIB, find_hardware
from mindspeed_rl_port.config.load import load_config
from mindspeed_rl_port.config.rules.validate import validate
from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.families import shape_of
from mindspeed_rl_port.memory.disk import disk_needs
from mindspeed_rl_port.memory.estimate import estimate
from mindspeed_rl_port.run.architectures import architectures_of
from mindspeed_rl_port.run.quiet import quiet_libraries

CLUSTER_PRESETS = sorted(path.stem for path in PRESETS.glob("*.yaml") if not path.stem.endswith("_cpu"))
TOLERANCE = 0.1


def rehearse(preset: str, overrides: Sequence[str] = (), config_dir: str | None = None) -> dict[str, Any]:
    config = load_config(preset, config_dir, overrides)
    architectures = architectures_of(config)
    validate(config, architectures, require_inputs=False)
    _check_rehearsable(config)
    shapes = {name: shape_of(fields) for name, fields in architectures.items()}
    plan = estimate(config, shapes, find_hardware(config.run.hardware))

    stages = config.actor.layout.pipeline_model_parallel_size
    span = config.actor.layout.num_ranks // stages
    ranks = sorted({0, plan.fullest_rank["update"], span * (stages - 1)})
    counted = {rank: _in_a_new_process(config, architectures, rank) for rank in ranks}

    def row(title: str, values: Sequence[float], planned: float | None = None, digits: int = 1) -> None:
        cells = [f"{value:,.{digits}f}" for value in (*values, *([] if planned is None else [planned]))]
        print(f"  {title:<26}" + "".join(f"{cell:>12}" for cell in cells))

    def peaks(phase: str) -> list[float]:
        return [(counts.peaks[phase] + counts.communicator_bytes) / GIB for counts in counted.values()]

    print(f"{preset} on {config.actor.layout.num_ranks} simulated {config.run.device} device(s)")
    print(" " * 28 + "".join(f"{title:>12}" for title in (*(f"stage {r // span}" for r in ranks), "plan")))
    for phase in counted[0].peaks:
        row(f"{phase}, GiB", peaks(phase), plan.total(phase) / GIB if phase in plan.phases else None)
    buffers = [counts.communicator_bytes / GIB for counts in counted.values()]
    row("communicators in these", buffers, plan.phases["update"].get("communicators", 0) / GIB)
    row("pinned on the host, GiB", [counts.pinned / GIB for counts in counted.values()], plan.host / GIB)
    checkpoints = [counts.checkpoint / GIB for counts in counted.values()]
    row("a whole checkpoint, GiB", checkpoints, disk_needs(config, shapes).checkpoint / GIB)
    for name, digits in {
        "tokens": 0,
        "kernels": 0,
        "product_tflop": 1,
        "other_gb": 1,
        "host_waits": 0,
    }.items():
        row(f"micro-batch: {name}", [counts.micro_batch[name] for counts in counted.values()], None, digits)

    # The last stage has the head. Where there are several, each figure is the largest of them.
    return {
        "preset": preset,
        "peak_gib": round(max(peaks("update")), 2),
        "planned_gib": round(plan.total("update") / GIB, 2),
        **{
            name: round(max(counts.micro_batch[name] for counts in counted.values()), 1)
            for name in ("tokens", "kernels", "other_gb", "host_waits")
        },
    }


def _check_rehearsable(config: Config) -> None:
    if config.run.device not in ("cuda", "npu"):
        raise UserError("A rehearsal needs megatron_training.device=cuda or npu.")
    if layouts_may_differ(config) or not (config.rl.use_integrated_worker or len(config.roles) == 1):
        raise UserError("A rehearsal follows one process, so every role needs the actor's layout and ranks.")
    if config.separate_devices:
        raise UserError("A rehearsal follows one process. Rehearse without rl_config.rollout_resource.")
    if config.on_policy and not config.may_use_vllm:
        raise UserError("The built-in sampler needs values. Rehearse with generate_config.backend=vllm.")


def _in_a_new_process(config: Config, architectures: dict[str, dict[str, Any]], rank: int) -> Counts:
    with ForkedGroup(Process, 1) as process:
        counts: Counts = process.call_all("rehearse", config, architectures, rank)[0]
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("preset", nargs="?")
    parser.add_argument("overrides", nargs="*", metavar="section.key=value")
    parser.add_argument("--config-dir", metavar="DIR", help="a folder to search before the presets")
    parser.add_argument("--all", action="store_true", help="every cluster preset")
    args = parser.parse_intermixed_args()
    if args.all == bool(args.preset):
        parser.error("give a preset, or --all")
    quiet_libraries()
    missed = []
    for preset in CLUSTER_PRESETS if args.all else [args.preset]:
        try:
            result = rehearse(preset, args.overrides, args.config_dir)
        except UserError as error:
            parser.exit(2, f"Error: {error}\n")
        print(json.dumps(result), flush=True)
        if abs(result["peak_gib"] / result["planned_gib"] - 1) > TOLERANCE:
            missed.append(preset)
    if args.all and missed:
        print(f"The count is over {TOLERANCE:.0%} from the plan for: {', '.join(missed)}.", file=sys.stderr)
    return int(args.all and bool(missed))


if __name__ == "__main__":
    sys.exit(main())
