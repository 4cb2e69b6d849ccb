"""`msrl eplb`: make an expert map from token counts."""

from collections.abc import Sequence
from pathlib import Path
from statistics import mean

from mindspeed_rl_port.commands import parser_of
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.rollout.balance import imbalance
from mindspeed_rl_port.rollout.eplb import write_expert_map

_SIZES = {
    "num_replicas": "slots in a layer on all devices: the experts, and any replicas",
    "num_groups": "groups of consecutive experts that each stay on one node: DeepSeek's n_group, else 1",
    "num_nodes": "nodes of one vLLM engine",
    "num_gpus": "devices of one vLLM engine: infer_tensor_parallel_size x infer_expert_parallel_size",
}


def main(argv: Sequence[str]) -> int:
    parser = parser_of("eplb", allow_abbrev=True)
    parser.add_argument(
        "--json_folder", required=True, type=Path, help="its .json files of counts are summed"
    )
    for name, meaning in _SIZES.items():
        parser.add_argument(f"--{name}", required=True, type=int, metavar="N", help=meaning)
    parser.add_argument("--output_path", required=True, type=Path, help="the map to write")
    args = parser.parse_args(argv)
    for name in _SIZES:
        if getattr(args, name) < 1:
            raise UserError(f"--{name} should be 1 or more, not {getattr(args, name)}.")

    folder, output = args.json_folder.expanduser(), args.output_path.expanduser()
    slots, groups, nodes, devices = (getattr(args, name) for name in _SIZES)
    loads, made = write_expert_map(folder, output, slots, groups, nodes, devices, print)
    experts = len(loads[0])
    print(f"Wrote {output}: {len(loads)} layers of {experts} experts, in {slots} slots on {devices} devices.")
    line = f"The busiest device gets {mean(map(imbalance, loads, made.layers)):.2f} times the mean load"
    if experts % devices == 0:
        share = experts // devices
        in_order = [range(start, start + share) for start in range(0, experts, share)]
        line += f", against {mean(imbalance(layer, in_order) for layer in loads):.2f} without a map"
    print(f"{line}.")
    return 0
