"""With routes that no router would choose, every gradient is that of transformers under the same routes."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from mindspeed_rl_port.algorithms.losses import sft_loss
from mindspeed_rl_port.algorithms.weights import weighted
from mindspeed_rl_port.families import shape_of
from mindspeed_rl_port.models.replay import Replay
from mindspeed_rl_port.packing.routes import ROUTES, as_routes
from mindspeed_rl_port.verify.compare import ragged_batch
from mindspeed_rl_port.verify.forest import forest_batch
from tests.oracles.plain_algorithms import language_model
from tests.support.routes import WITH_EXPERTS
from tests.support.sampling import chosen_experts
from tests.support.tiny import (
    GROUPS,
    VOCAB,
    Probe,
    assert_matches,
    lora_targets,
    make_config,
    model_folder,
    run_comparison,
    running_actor,
    tiny_fields,
)

slow = pytest.mark.slow
REPLAY = {"routing_replay": True}
RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
FOREST = forest_batch(VOCAB, first_group=len(GROUPS))
ONE_BY_ONE = {"num_layers_per_virtual_pipeline_stage": 1, "micro_batch_size": 3}


def test_experts_context_and_pipeline_with_recompute():
    folder = model_folder("qwen3_moe", num_hidden_layers=4, mlp_only_layers=[1])
    assert_matches(folder, episodes=FOREST, ep=2, cp=2, pp=2, micro_batch_size=3, rl=REPLAY, **RECOMPUTE)


@slow
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("deepseek_v3", {"tp": 2, "sp": True, "pp": 2, **ONE_BY_ONE, **RECOMPUTE}),
        ("glm4_moe", {"tp": 2, "sp": True, "cp": 2, "algo": "ulysses", "ep": 2, "moe_tp_extend_ep": True}),
        (
            "qwen3_moe",
            {"dp": 2, "ep": 2, "rl": REPLAY | {"use_remove_padding": False, "share_prompt": False}},
        ),
    ],
    ids=["sp-vpp-recompute", "sp-ulysses-ep", "dp-ep-padded"],
)
def test_other_layouts(family, layout):
    assert_matches(model_folder(family, num_hidden_layers=4), episodes=FOREST, **{"rl": REPLAY} | layout)


@slow
@pytest.mark.parametrize("family", WITH_EXPERTS)
def test_every_family_with_experts(family):
    lora = (
        {"lora_target_modules": lora_targets(family, 0), "lora_r": 2}
        if WITH_EXPERTS.index(family) % 2
        else {}
    )
    assert_matches(model_folder(family), episodes=FOREST, updates=1, rl=REPLAY, **lora)


@slow
def test_bf16_is_compared_with_the_models_own_number_of_experts():
    checks = run_comparison(make_config(model_folder("qwen3_moe"), run={"bf16": True}, rl=REPLAY), updates=1)
    assert not [check for check in checks if not check.passed]


class OneRowLate(Probe):
    def __init__(self, *args):
        start = Replay.__init__
        Replay.__init__ = lambda replay, routes, is_real: start(replay, routes.roll(1, 0), is_real)
        super().__init__(*args)


@slow
def test_the_comparison_catches_routes_that_are_one_token_late():
    config = make_config(model_folder("qwen3_moe"), rl=REPLAY)
    checks = run_comparison(config, groups=((8, (9,)),), worker=OneRowLate, updates=1)
    assert max(check.error for check in checks if "gradients" in check.name) > 0.1


@pytest.mark.parametrize(
    "layout", [{"pp": 2, **RECOMPUTE}, pytest.param({"tp": 2, "sp": True, "cp": 2, "dp": 2}, marks=slow)]
)
def test_the_shares_of_differing_routes_count_each_scored_token_once(layout):
    """Only the last layer's routes are changed, so every router still has its usual input."""
    folder, shape = model_folder("qwen3_moe"), shape_of(tiny_fields("qwen3_moe"))
    model, samples, changed = language_model(folder), [], []
    for sample in ragged_batch(GROUPS, VOCAB):
        ids = np.concatenate([sample.prompt, sample.response])[:-1]
        with torch.no_grad(), chosen_experts(model) as chosen:
            model(torch.tensor(ids)[None])
        routes, is_changed = torch.stack(chosen, dim=1).numpy(), ids % 3 == 0
        routes[is_changed, -1] = (routes[is_changed, -1] + 1) % shape.experts
        samples.append(replace(sample, inputs={ROUTES: as_routes(routes, shape.experts)}))
        changed += list(is_changed[len(sample.prompt) - 1 :])
    with running_actor(make_config(folder, rl=REPLAY, micro_batch_size=3, **layout)) as actor:
        metrics = actor.backward(weighted(samples, token_level=True), sft_loss)
    assert 0.1 < np.mean(changed) == pytest.approx(metrics["routing/differing_tokens"], rel=1e-5)
    assert np.mean(changed) / 2 == pytest.approx(metrics["routing/differing_layers"], rel=1e-5)
