import pytest

from mindspeed_rl_port.config.groups import layout_of, layouts_may_differ, parallel_sizes
from mindspeed_rl_port.config.load import config_from_dict
from mindspeed_rl_port.config.rules.layout import CHUNK, PP, TP

VIRTUAL = {PP: 2, CHUNK: 2}


def role(**keys):
    return config_from_dict({}).actor.with_keys(**{"num_ranks": 4, **keys})


@pytest.mark.parametrize(
    ("first", "second", "shared"),
    [
        (({}, 8), ({}, 4), True),
        (({}, 8), ({"num_ranks": 2}, 8), False),
        (({}, 8), ({"moe_tp_extend_ep": True}, 8), True),
        (({TP: 2}, 8), ({TP: 2, "moe_tp_extend_ep": True}, 8), False),
        ((VIRTUAL, 8), (VIRTUAL, 12), False),
        ((VIRTUAL, 8), ({PP: 2, CHUNK: 3}, 12), True),
        ((VIRTUAL, 4), ({PP: 2}, 4), True),
    ],
)
def test_roles_share_a_process_where_megatrons_state_is_the_same(first, second, shared):
    assert (len({layout_of(role(**keys), layers) for keys, layers in (first, second)}) == 1) == shared


def test_no_op_layers_count_towards_the_rounds():
    assert (
        parallel_sizes(role(**VIRTUAL, noop_layers=(0, 11)), 10)["virtual_pipeline_model_parallel_size"] == 3
    )


@pytest.mark.parametrize(
    ("shared", "ref", "may_differ"),
    [(VIRTUAL, {}, False), (VIRTUAL, {"load": "deeper"}, True), ({PP: 2}, {"load": "deeper"}, False)],
)
def test_another_model_may_need_another_virtual_pipeline(shared, ref, may_differ):
    config = config_from_dict({"megatron_training": {"load": "model", **shared}, "ref_config": ref}, "dpo")
    assert layouts_may_differ(config) == may_differ
