"""A random layout in which one adapter's gradient nearly cancels over the batch.

There transformers in fp32 is 1.4e-4 from its own fp64, so only the latter can judge the layout.
"""

import pytest

from tests.soak.random_layouts import draw_forest
from tests.support.tiny import assert_matches, model_folder

MODEL = {"num_attention_heads": 4, "num_key_value_heads": 4, "hidden_size": 16, "num_hidden_layers": 4}
MODEL |= {"vocab_size": 128, "tie_word_embeddings": True, "pad_token_id": None}
MODEL |= {"q_lora_rank": 12, "first_k_dense_replace": 0, "v_head_dim": 14}
LAYOUT = {"dp": 2, "tp": 2, "pp": 2, "sp": True, "num_layers_per_virtual_pipeline_stage": 1}
LORA = {"lora_target_modules": "kv_a_proj_with_mqa,up_proj", "lora_r": 1, "lora_alpha": 2}


@pytest.mark.slow
def test_the_references_own_rounding_is_not_counted():
    assert_matches(
        model_folder("glm4_moe_lite", **MODEL),
        groups=[(1, [1]), (2, [16, 2, 3])],
        episodes=draw_forest(290, MODEL["vocab_size"], first_group=2),
        rl={"max_prompt_length": 24, "max_packing_token_size": 50},
        sampling={"max_tokens": 16, "temperature": 1.0},
        micro_batch_size=None,
        **LAYOUT,
        **LORA,
    )
