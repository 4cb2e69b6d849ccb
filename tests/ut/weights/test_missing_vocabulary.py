"""A folder that has a tokenizer's settings but not its vocabulary."""

import json

import pytest

from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.weights.tokenizer import open_tokenizer


def test_a_tokenizer_without_its_vocabulary_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen2"}))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "Qwen2Tokenizer"}))
    with pytest.raises(UserError, match="its vocabulary is missing"):
        open_tokenizer(str(tmp_path), trusted=False)
