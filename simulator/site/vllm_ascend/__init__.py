"""What vllm-ascend 0.35 adds to the vLLM stand-in, as on an A3: HCCL's buffer limit, and expert balancing."""

import json
import math
import os
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

Placement = dict[int, list[int]]


def is_active() -> bool:
    return os.environ.get("MSRL_SIMULATE") == "npu"


def check_engine(options: dict[str, Any], config: PreTrainedConfig, placement: Placement) -> None:
    """What stops the real engine before its first request."""
    assert options["additional_config"]["weight_nz_mode"] == 0, "NZ weights can neither wake nor reload"
    if options.get("enable_sleep_mode"):
        assert "expandable_segments:True" not in os.environ.get("PYTORCH_NPU_ALLOC_CONF", "")
    tp = options["tensor_parallel_size"]
    if not (placement and options["enable_expert_parallel"] and tp * options["data_parallel_size"] > 1):
        return
    # The profiling run dispatches a full batch of decoded tokens, with room for all at every expert.
    rows = options["max_num_seqs"] or 256
    if not options["enforce_eager"]:  # the largest graph then sets that size
        rows = max(
            options.get("compilation_config", {}).get("cudagraph_capture_sizes") or [min(2 * rows, 512)]
        )
        assert not options.get("enable_lora"), "its all-to-all waits for the host, which a capture cannot"
    tokens = min(math.ceil(rows / tp), 512)
    slots = len(next(iter(placement.values())))
    row = 2 * config.hidden_size
    sent, returned = 512 * math.ceil((32 * math.ceil(row / 32) + 64) / 512), 512 * math.ceil(row / 512)
    needed = 2 * tokens * (slots * sent + config.num_experts_per_tok * returned)
    given = int(os.environ.get("HCCL_BUFFSIZE", "200"))
    if needed > given << 20:
        raise RuntimeError(f"HCCL_BUFFSIZE is too SMALL: needs {needed / 2**20:.0f} MB, has {given} MB")


def steps_until_first_move(options: dict[str, Any]) -> float:
    if _balancing(options).get("mode") != "dynamic":
        return math.inf
    return options.get("eplb_config", {}).get("step_interval", 3000) // 4


def initial_placement(options: dict[str, Any], linear: Placement) -> Placement:
    """A static map, which is read as strictly as vllm-ascend reads it."""
    if _balancing(options).get("mode") != "static" or options["load_format"] == "dummy":
        return linear
    path = _balancing(options)["expert_placement_path"]
    assert path.endswith(".json")
    snapshot = json.loads(Path(path).read_text(encoding="utf-8"))
    assert snapshot.keys() == {"version", "ep_size", "target"} and snapshot["version"] == 1
    ranks, target = snapshot["ep_size"], snapshot["target"]
    assert ranks == options["tensor_parallel_size"] * options["data_parallel_size"]
    assert target.keys() == {"num_logical_experts", "num_redundant_experts", "physical_to_logical_map"}
    assert target["num_redundant_experts"] == options["eplb_config"]["num_redundant_experts"]
    placement = dict(zip(linear, target["physical_to_logical_map"], strict=True))
    share, left_over = divmod(target["num_logical_experts"] + target["num_redundant_experts"], ranks)
    for layer, row in placement.items():
        assert target["num_logical_experts"] == len(linear[layer]) and set(row) == set(linear[layer])
        assert not left_over and len(row) == share * ranks
        assert all(len(set(row[start : start + share])) == share for start in range(0, len(row), share))
    return placement


def _balancing(options: dict[str, Any]) -> dict[str, Any]:
    settings = options["additional_config"].get("eplb_config", {})
    if not options.get("enable_eplb"):
        assert settings.get("mode") != "static", "a static map needs enable_eplb"
        return {}
    assert options["enable_expert_parallel"]
    return {"mode": "dynamic", **settings}
