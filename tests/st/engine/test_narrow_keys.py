"""Two random layouts whose delta nets had keys of 6 channels, where no fp32 code gives gradients to 1e-4.

In both, a head's output nearly vanishes on an early token, and the gated norm magnifies its rounding.
"""

import copy

import numpy as np
import pytest
import torch

from mindspeed_rl_port.verify import compare
from mindspeed_rl_port.verify.errors import FP32_TOLERANCE, WHOLE_TOLERANCE, gradient_errors
from mindspeed_rl_port.verify.reference import Reference
from tests.soak.random_layouts import draw_forest
from tests.support.episodes import around_a_chunk
from tests.support.tiny import make_config, model_folder, run_comparison

pytestmark = pytest.mark.slow

NARROW = {"linear_key_head_dim": 6}
_BOTH = {
    "num_hidden_layers": 4,
    "tie_word_embeddings": True,
    "linear_num_value_heads": 12,
    "linear_conv_kernel_dim": 2,
}
_RL = {"max_prompt_length": 24, "share_prompt": False, "use_dynamic_bsz": True}
# By seed: the family, its fields, the layout and the groups.
CASES = {
    1001: (
        "qwen3_next",
        {"num_attention_heads": 6, "num_key_value_heads": 6, "hidden_size": 24, "vocab_size": 61}
        | {"full_attention_interval": 4, "norm_topk_prob": False, "mlp_only_layers": [0]},
        {"dp": 2, "cp": 3, "ep": 2, "micro_batch_size": 1, "rl": _RL | {"routing_replay": True}},
        [(23, [2, 1]), (1, [5, 1]), (1, [1, 11, 1, 16]), (23, [16, 1, 9]), (1, [2])],
    ),
    1045: (
        "qwen3_5_text",
        {"num_attention_heads": 4, "num_key_value_heads": 4, "hidden_size": 16, "vocab_size": 5}
        | {"full_attention_interval": 3, "pad_token_id": 3},
        {"tp": 2, "cp": 2, "algo": "ulysses", "micro_batch_size": 2}
        | {"rl": _RL | {"use_remove_padding": False, "max_packing_token_size": 100}},
        [(21, [11]), (23, [9, 16, 1]), (1, [16])],
    ),
}


def checks_of(seed, **changes):
    family, fields, layout, groups = CASES[seed]
    vocab_size = fields["vocab_size"]
    episodes = draw_forest(seed, vocab_size, first_group=len(groups))
    episodes += around_a_chunk(np.random.default_rng(seed), vocab_size, group=99)
    folder = model_folder(family, **_BOTH, **fields, **changes)
    config = make_config(folder, sampling={"temperature": 1.0}, **layout)
    return run_comparison(config, groups, episodes=episodes)


def fp32_error(exact, samples, rl, seed):
    """transformers' worst gradient in fp32. One error may be small by luck, so seeds vary the rounding."""
    plain, generator = copy.deepcopy(exact), torch.Generator().manual_seed(seed)
    plain.in_fp64 = False
    for weight in plain.model.parameters() if seed else ():
        weight.data += 2**-24 * weight.data * torch.randn(weight.shape, generator=generator)
    Reference.backward(plain, samples, rl)
    return max(gradient_errors(plain.gradients(), exact.gradients()).values())


@pytest.mark.parametrize("seed", CASES)
def test_with_narrow_keys_transformers_is_as_far_from_fp64_as_we_are(monkeypatch, seed):
    theirs = []

    class AlsoInFp32(Reference):
        def backward(self, samples, rl):
            loss = super().backward(samples, rl)
            theirs.append(max(fp32_error(self, samples, rl, rounding) for rounding in range(4)))
            return loss

    monkeypatch.setattr(compare, "Reference", AlsoInFp32)
    errors = {check.name: check.error for check in checks_of(seed, **NARROW)}
    print(theirs, [error for name, error in errors.items() if "first replica" in name])
    assert max(theirs) > FP32_TOLERANCE
    for update, error in enumerate(theirs, 1):
        for replica in ("first", "last"):
            ours = errors[f"update {update}: gradients, {replica} replica"]
            assert ours <= max(WHOLE_TOLERANCE * error, FP32_TOLERANCE)


@pytest.mark.parametrize("seed", CASES)
@pytest.mark.parametrize(
    "changes",
    # The second keeps every weight, and gives key width * sqrt(eps) its published value.
    [{}, NARROW | {"rms_norm_eps": 1e-6 * (128 / 6) ** 2}],
    ids=["published keys", "narrow keys and a larger epsilon"],
)
def test_they_match_once_the_norm_magnifies_no_more_than_in_a_published_model(seed, changes):
    checks = checks_of(seed, **changes)
    print(max(check.error for check in checks))
    assert not [check for check in checks if not check.passed]
