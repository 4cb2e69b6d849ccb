"""Expert maps: reading both formats, and making one from token counts."""

import json
import random
import subprocess
import sys

import pytest

from mindspeed_rl_port.commands import eplb
from mindspeed_rl_port.config.expert_map import read_expert_map
from mindspeed_rl_port.config.load import config_from_dict, load_config
from mindspeed_rl_port.config.rules.validate import validate
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.rollout.balance import imbalance, place_experts
from tests.support.paths import FIXTURES, ROOT

THEIRS = (FIXTURES / "expert_map.json").read_text()
ROWS = [[3, 0, 1, 2, 3, 1], [1, 2, 0, 0, 3, 2]]
TARGET = {"num_logical_experts": 4, "num_redundant_experts": 2, "physical_to_logical_map": ROWS}
ASCENDS = {"version": 1, "ep_size": 2, "target": TARGET}
MODEL = {
    "model_type": "deepseek_v3",
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "n_routed_experts": 4,
}


def written(tmp_path, content, encoding="utf-8"):
    path = tmp_path / "map.json"
    path.write_text(content if isinstance(content, str) else json.dumps(content), encoding)
    return str(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("content", [THEIRS, ASCENDS, ASCENDS | {"draft": TARGET}])
def test_both_formats_give_the_placement_that_vllm_ascend_reads(tmp_path, content, encoding):
    assert read_expert_map(written(tmp_path, content, encoding)).for_vllm_ascend() == ASCENDS


def test_layers_and_devices_go_by_their_ids(tmp_path):
    fields = json.loads(THEIRS)
    fields["layer_list"].reverse()
    fields["layer_list"][0]["device_list"].reverse()
    assert read_expert_map(written(tmp_path, fields)).for_mindspeed_rl() == json.loads(THEIRS)


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ("{", "as an expert map: Expecting property name"),
        ("[]", "neither MindSpeed-RL's `layer_list` nor vllm-ascend's `target`"),
        ('{"0": {"0": 7}}', "neither"),
        ('{"moe_layer_count": 58, "layer_list": []}', "layer_list should have 58 entries, and has 0"),
        (THEIRS.replace('"layer_id": 1', '"layer_id": 0'), "no entry with layer_id 1"),
        (THEIRS.replace('"device_count": 2', '"device_count": 3'), "layer 0 should have 3 entries"),
        (THEIRS.replace("[3, 0, 1]", "[3, 0, 0]"), "layer 0, device 0 holds expert 0 more than once"),
        (THEIRS.replace("[0, 3, 2]", "[0, 3]"), "layer 1, device 1 holds 2 experts"),
        (THEIRS.replace("[0, 3, 2]", "[0, 1, 2]"), "layer 1 lacks expert 3"),
        (THEIRS.replace("[0, 3, 2]", "[0, 3, 9999999999]"), "layer 0 lacks expert 4"),
        (THEIRS.replace("[0, 3, 2]", "[0, 3, -1]"), "layer_list.1.device_list.1.device_expert.2"),
        (ASCENDS | {"version": 2}, "version"),
        (ASCENDS | {"ep_size": 4}, "6 slots do not divide by ep_size=4"),
        (ASCENDS | {"target": TARGET | {"num_redundant_experts": 0}}, "layer 0 has 6 slots, not 4"),
        (
            ASCENDS | {"target": TARGET | {"num_logical_experts": 6, "num_redundant_experts": 0}},
            "places 4 experts, but num_logical_experts is 6",
        ),
    ],
)
def test_a_bad_map_is_refused_with_its_place(tmp_path, content, problem):
    with pytest.raises(UserError, match=f"expert_map_path=.*map.json.*{problem}.*eplb_generate_map_ds"):
        read_expert_map(written(tmp_path, content))


def validate_map(path, ranks=2, **model):
    generate = {"backend": "vllm", "infer_expert_parallel_size": ranks, "expert_map_path": path}
    config = config_from_dict(
        {
            "rl_config": {"actor_resource": {"num_npus": 4}, "n_samples_per_prompt": 2},
            "generate_config": generate,
        }
    )
    validate(config, {"actor": MODEL | model})


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"ranks": 4}, "on 2 devices, and a vLLM engine has 4"),
        ({"first_k_dense_replace": 0}, "2 layers of 4 experts, and the model has 3 layers of 4"),
        ({"n_routed_experts": 6}, "2 layers of 4 experts, and the model has 2 layers of 6"),
    ],
)
def test_a_map_must_fit_the_model_and_the_layout(tmp_path, changes, problem):
    validate_map(written(tmp_path, THEIRS))
    with pytest.raises(UserError, match=problem):
        validate_map(written(tmp_path, THEIRS), **changes)


def test_the_eplb_preset_counts_tokens_and_refuses_to_move_experts():
    name = "grpo_deepseek_r1_671b_A3_eplb"
    config = load_config(name, overrides=["megatron_training.save=elsewhere"])
    validate(config)
    assert config.generate.expert_counts_path == "elsewhere/expert_counts"
    with pytest.raises(UserError, match=r"wrong slots(.|\n)*expert_counts_path.*expert_map_path"):
        validate(load_config(name, overrides=["generate_config.eplb_token_collects=true"]))


def test_a_worked_placement():
    """Groups weigh 100, 20, 60 and 40. Experts 0 and 4 are the busiest of their nodes."""
    loads = [90, 10, 12, 8, 50, 10, 22, 18]
    placement = place_experts(loads, slots=12, groups=4, nodes=2, devices=4)
    assert placement == [[0, 1, 2], [0, 2, 3], [4, 6, 7], [4, 5, 6]]
    assert imbalance(loads, placement) == pytest.approx((45 + 10 + 6) / 55)


def test_any_loads_give_a_valid_placement_with_each_group_on_one_node():
    draw = random.Random(0)
    for _ in range(400):
        nodes, per_node, size = draw.randint(1, 3), draw.randint(1, 4), draw.randint(1, 4)
        groups, devices = nodes * draw.randint(1, 3), nodes * per_node
        experts = groups * size
        share = draw.randint(-(-experts // devices), experts // nodes)
        loads = [draw.choice([0, 1, 1, 7, draw.randint(0, 100), 10**12]) for _ in range(experts)]
        placement = place_experts(loads, share * devices, groups, nodes, devices)
        assert (
            [len(set(held)) for held in placement] == [len(held) for held in placement] == [share] * devices
        )
        assert {expert for held in placement for expert in held} == set(range(experts))
        homes = {(expert // size, rank // per_node) for rank, held in enumerate(placement) for expert in held}
        assert len(homes) == groups


def flags(folder, **changes):
    sizes = {"num_replicas": 6, "num_groups": 1, "num_nodes": 1, "num_gpus": 2}
    given = {"json_folder": folder, "output_path": folder / "map.json", **sizes, **changes}
    return [text for name, value in given.items() for text in (f"--{name}", str(value))]


@pytest.fixture
def counts(tmp_path):
    """Expert 3 is so busy that it would take every spare slot, and meet itself on a device."""
    (tmp_path / "eplb_token_collects_0.json").write_text('{"0": {"0": 9, "1": 2, "2": 1, "3": 500}}')
    (tmp_path / "eplb_token_collects_1.json").write_text('{"0": {"1": 8, "3": 500}, "1": {"2": 4, "0": 2}}')
    return tmp_path


def test_the_script_sums_the_counts_and_may_be_run_again_in_their_folder(counts):
    for _ in range(2):
        command = [sys.executable, ROOT / "cli" / "eplb_generate_map_ds.py", *flags(counts)]
        said = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        layers = json.loads((counts / "map.json").read_text())["layer_list"]
        held = [[device["device_expert"] for device in layer["device_list"]] for layer in layers]
        assert held == [[[0, 1, 3], [1, 2, 3]], [[0, 1, 2], [0, 2, 3]]]
        assert "1.00 times the mean load, against 1.65 without a map" in said
    assert read_expert_map(str(counts / "map.json")).layers == held


def test_nodes_that_cannot_share_the_groups_are_said(counts, capsys):
    eplb.main(flags(counts, num_nodes=2, num_groups=3, output_path=counts / "new" / "map.json"))
    assert "2 nodes cannot share 3 groups" in capsys.readouterr().out
    assert read_expert_map(str(counts / "new" / "map.json")).slots == 6


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"num_gpus": 0}, "--num_gpus should be 1 or more"),
        ({"num_groups": 3}, "should divide the 4 experts"),
        ({"num_groups": 4, "num_nodes": 4}, "--num_nodes 4 should divide --num_gpus 2"),
        *(({"num_replicas": slots}, "multiple of --num_gpus 2 from 4 to 8") for slots in (2, 5, 10)),
        ({"json_folder": "no/such"}, "is not a folder"),
        ({"json_folder": ROOT / "cli"}, "has no .json file that counts any token"),
        ({"output_path": ROOT / "cli"}, "Cannot write --output_path"),
    ],
)
def test_bad_flags_are_refused(counts, changes, problem):
    with pytest.raises(UserError, match=problem):
        eplb.main(flags(counts, **changes))


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("cut.json", '{"0": {"1"', "cut.json: Expecting"),
        ("negative.json", '{"0": {"1": -4}}', "negative.json: at 0.1"),
        ("other.json", '{"name": "x"}', "other.json: at name"),
        ("map.json", '{"0": {"1": 4}}', "holds token counts"),
    ],
)
def test_a_bad_file_of_counts_is_named_and_kept(counts, name, content, problem):
    (counts / name).write_text(content)
    with pytest.raises(UserError, match=problem):
        eplb.main(flags(counts))
    assert (counts / name).read_text() == content
