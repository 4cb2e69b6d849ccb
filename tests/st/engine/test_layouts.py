"""The promise: under every layout, every gradient is that of transformers running each turn alone."""

import numpy as np
import pytest

from mindspeed_rl_port.verify.forest import forest_batch
from tests.support.episodes import around_a_chunk
from tests.support.layout_cases import (
    CASES,
    QUICK,
    SHAPES,
    TABLE,
    is_possible,
    pairs,
    possible_pairs,
    settings,
    support_page,
)
from tests.support.tiny import GROUPS, VOCAB, assert_matches, model_folder

FOREST = forest_batch(VOCAB, first_group=len(GROUPS))


@pytest.mark.parametrize(
    "case",
    [c if c in QUICK else pytest.param(c, marks=pytest.mark.slow) for c in CASES],
    ids=lambda case: "-".join(v for v in case.values() if v != "-"),
)
def test_layout(case):
    tied = CASES.index(case) % 2 == 0
    folder = model_folder(case["family"], num_hidden_layers=4, tie_word_embeddings=tied)
    rng, has_delta = np.random.default_rng(CASES.index(case)), SHAPES[case["family"]].delta
    longer = around_a_chunk(rng, VOCAB, group=99) if has_delta else []
    assert_matches(folder, episodes=FOREST + longer, **settings(case))


def test_the_cases_hold_every_pair_of_settings():
    assert all(map(is_possible, CASES))
    assert set().union(*map(pairs, CASES)) == possible_pairs()


def test_the_support_table_is_current():
    assert TABLE.read_text() == support_page(), "run `python -m tests.support.layout_cases`"


@pytest.mark.parametrize("family", ["llama", "qwen2"])
@pytest.mark.parametrize("sizes", [{}, {"tp": 2, "sp": True, "cp": 2}], ids=["one-rank", "tp2-sp-cp2"])
def test_default_settings(family, sizes):
    assert_matches(model_folder(family), episodes=FOREST, **sizes)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "tp", "cp"),
    [(28, 4, 1, 8), (9, 3, 1, 2), (4, 2, 1, 4), (6, 3, 1, 2), (4, 2, 2, 4)],
)
def test_ulysses_takes_any_head_count(heads, kv_heads, tp, cp):
    folder = model_folder(num_attention_heads=heads, num_key_value_heads=kv_heads, hidden_size=4 * heads)
    assert_matches(folder, updates=1, tp=tp, cp=cp, algo="ulysses")


@pytest.mark.parametrize(
    "sizes",
    [
        {"cp": 6, "algo": "hybrid", "ulysses_degree_in_cp": 3},
        {"cp": 2, "attention_mask_type": "general"},
        {"pp": 3, "num_layer_list": "1,0,3"},
        {"pp": 3, "noop_layers": "0,5"},
        {"pp": 4, "noop_layers": "0,3,6,7", "num_layers_per_virtual_pipeline_stage": 1},
        {"tp": 2, "sp": True, "recompute_activation_function": True},
    ],
    ids=lambda sizes: "-".join(f"{key}={value}" for key, value in sizes.items()),
)
def test_rarer_settings(sizes):
    assert_matches(model_folder(num_hidden_layers=4, tie_word_embeddings=True), episodes=FOREST, **sizes)
