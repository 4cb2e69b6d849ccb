import pytest

from mindspeed_rl_port.config.load import config_from_dict
from mindspeed_rl_port.config.rules.validate import validate
from mindspeed_rl_port.errors import UserError

TP, EP = "infer_tensor_parallel_size", "infer_expert_parallel_size"


def check(model="qwen3_30b_a3b", rl=(), **generate):
    rl = {"n_samples_per_prompt": 4, "actor_resource": {"num_npus": 4}, "routing_replay": True, **dict(rl)}
    sections = {"actor_config": {"model": model}, "generate_config": {"backend": "vllm", **generate}}
    validate(config_from_dict(sections | {"rl_config": rl}, "grpo"))


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"model": "qwen25_7b"}, "The model has no experts"),
        ({TP: 2, EP: 2}, f"{TP}=1 and {EP}=4"),
        ({"enable_prefix_caching": False}, "enable_prefix_caching=true"),
        ({EP: 4, "expert_map_path": "map.json"}, "remove generate_config.expert_map_path"),
        ({EP: 4, "expert_counts_path": "counts", "enforce_eager": True}, "count in a run without"),
    ],
)
def test_what_cannot_give_routes_is_refused(settings, named):
    with pytest.raises(
        UserError, match=rf"(?s)rl_config.routing_replay = true.*{named}|{named}.*routing_replay"
    ):
        check(**settings)
    check(rl={"routing_replay": False}, **settings)


def test_the_fixes_are_accepted():
    check(**{EP: 4})
    check(rl={"rollout_resource": {"num_npus": 4}}, **{TP: 4})
    check(backend="builtin", enable_prefix_caching=False)
