"""Makes an expert map from files of token counts."""

import json
from collections import Counter
from pathlib import Path
from typing import Annotated

from pydantic import Field, TypeAdapter

from mindspeed_rl_port.config.expert_map import ExpertMap
from mindspeed_rl_port.config.files import reading
from mindspeed_rl_port.config.schema.values import Count
from mindspeed_rl_port.errors import Note, UserError
from mindspeed_rl_port.rollout.balance import place_experts

_Id = Annotated[int, Field(ge=0, lt=4096)]
_COUNTS = TypeAdapter(dict[_Id, dict[_Id, Count]])


def write_expert_map(
    folder: Path, output: Path, slots: int, groups: int, nodes: int, devices: int, note: Note
) -> tuple[list[list[int]], ExpertMap]:
    """Returns the tokens that were counted, by layer and expert, and the map."""
    loads = _read_counts(folder, output, note)
    if groups % nodes:
        note(f"Note: {nodes} nodes cannot share {groups} groups evenly, so experts may go to any node.")
        groups = nodes = 1
    experts = len(loads[0])
    _check_sizes(experts, slots, groups, nodes, devices)
    made = ExpertMap([place_experts(layer, slots, groups, nodes, devices) for layer in loads])
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(json.dumps(made.for_mindspeed_rl(), indent=1) + "\n")
    except OSError as error:
        raise UserError(f"Cannot write --output_path {output}: {error.strerror}.") from error

    return loads, made


def _read_counts(folder: Path, output: Path, note: Note) -> list[list[int]]:
    """By layer, then by expert."""
    if not folder.is_dir():
        raise UserError(f"--json_folder {folder} is not a folder.")
    total: Counter[tuple[int, int]] = Counter()
    for path in sorted(folder.glob("[!.]*.[jJ][sS][oO][nN]")):
        counts = _read_file(path, note)
        if counts and path.resolve() == output.resolve():
            raise UserError(f"--output_path {output} holds token counts. Give the map another name.")
        total.update({(layer, e): n for layer, experts in counts.items() for e, n in experts.items()})
    if not any(total.values()):
        raise UserError(
            f"--json_folder {folder} has no .json file that counts any token. "
            "A run with generate_config.expert_counts_path writes one."
        )
    layers, experts = (range(1 + max(ids)) for ids in zip(*total, strict=True))
    loads = [[total[layer, expert] for expert in experts] for layer in layers]
    if idle := [str(layer) for layer in layers if not any(loads[layer])]:
        note(f"Note: no token was counted in layer {', '.join(idle)}. Layers with experts count from 0.")
    return loads


def _read_file(path: Path, note: Note) -> dict[int, dict[int, int]]:
    advice = 'It should hold {"LAYER": {"EXPERT": TOKENS}}. Move other .json files out of the folder.'
    with reading(path, advice):
        fields = json.loads(path.read_bytes())
        if isinstance(fields, dict) and fields.keys() & {"layer_list", "target"}:
            note(f"Note: {path} is a map, so it is left out of the counts.")
            return {}
        return _COUNTS.validate_python(fields)


def _check_sizes(experts: int, slots: int, groups: int, nodes: int, devices: int) -> None:
    if experts % groups:
        raise UserError(f"--num_groups {groups} should divide the {experts} experts that were counted.")
    if devices % nodes:
        raise UserError(f"--num_nodes {nodes} should divide --num_gpus {devices}.")
    least, most = -(-experts // devices) * devices, experts // nodes * devices
    if slots % devices or not least <= slots <= most:
        raise UserError(
            f"--num_replicas {slots} should be a multiple of --num_gpus {devices} from {least} to {most}: "
            f"each of the {experts} experts needs a slot, and no device holds one twice."
        )
