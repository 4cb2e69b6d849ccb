"""Which token completes a stop string, against decoding every prefix; and the keys that name stops."""

import random

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

from mindspeed_rl_port.config.load import config_from_dict, load_config
from mindspeed_rl_port.config.rules.validate import notices, validate
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.rollout.stops import StopStrings, TokenText
from tests.support.stopping import length_at_first_stop

WORDS = [
    "</answer>",
    "</answer>.\n",
    "\n\n",
    " Q",
    "Q:",
    " .",
    " ",
    "答案",
    "。",
    "é",
    "🙂",
    "<|end|>",
    "a",
    "ab",
]
KEY = "generate_config.sampling_config"


def byte_level():
    """As Qwen's and Llama 3's. Its merges join parts of different characters."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=285, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(["".join(random.Random(0).choices(WORDS, k=300)), "。答。é。🙂" * 3], trainer)
    backend.add_special_tokens(["<|end|>"])
    return PreTrainedTokenizerFast(tokenizer_object=backend)


def byte_fallback():
    """As Llama 2's, whose decoder drops a text's first space."""
    symbols = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁Qab:.", "▁Q", "ab"]
    vocabulary = {symbol: number for number, symbol in enumerate(symbols)}
    backend = Tokenizer(models.BPE(vocabulary, [("▁", "Q"), ("a", "b")], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    backend.decoder = decoders.Sequence(steps)
    backend.add_special_tokens(["<|end|>"])
    return PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.mark.parametrize("make", [byte_level, byte_fallback, ByT5Tokenizer])
def test_the_first_prefix_that_holds_a_string_ends_the_response_wherever_it_was_paused(make):
    tokenizer, draw = make(), random.Random(0)
    text = TokenText(tokenizer)
    for _ in range(300):
        reply = "".join(draw.choices(WORDS, k=14))
        strings = [reply[draw.randrange(len(reply)) :][: draw.randint(1, 12)] for _ in range(2)]
        ids = tokenizer.encode(reply, add_special_tokens=False)
        expected = length_at_first_stop(tokenizer, ids, strings)
        paused = draw.randrange(expected or len(ids))
        watch = StopStrings(strings, text, ids[:paused])
        ends = (n + 1 for n in range(paused, len(ids)) if watch.completed_by(ids[n]))
        assert next(ends, None) == expected, (reply, strings)


def test_ids_that_have_no_text_do_not_part_a_string():
    tokenizer = ByT5Tokenizer()
    a, b = tokenizer.encode("ab", add_special_tokens=False)
    watch = StopStrings(["ab"], TokenText(tokenizer), [a, *[9999] * 20])
    assert [watch.completed_by(token) for token in (9999, b)] == [False, True]


@pytest.mark.parametrize(
    ("written", "strings"),
    [
        ("</answer>", ("</answer>",)),
        ("Well, then", ("Well, then",)),
        ('"\\n\\n"', ("\n\n",)),
        (
            '["\\nQ:", " ", "1.", "no", "1e3", "####", 7, "。"]',
            ("\nQ:", " ", "1.", "no", "1e3", "####", "7", "。"),
        ),
        ("[]", ()),
        ("null", ()),
        ('""', ()),
    ],
)
def test_stop_strings_are_read_and_stored_as_they_were_written(tmp_path, written, strings):
    config = load_config("grpo_smollm2_135m_cpu", overrides=[f"{KEY}.stop={written}"])
    (tmp_path / "config.yaml").write_text(config.to_yaml(), encoding="utf-8")
    for loaded in (config, load_config(str(tmp_path / "config.yaml"))):
        assert loaded.generate.sampling_config.stop == strings


def with_sampling(**keys):
    sections = {"megatron_training": {"model": "qwen25_7b"}, "rl_config": {"n_samples_per_prompt": 2}}
    return config_from_dict(sections | {"generate_config": {"sampling_config": keys}})


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({"stop": ["a", ""]}, "no empty string"),
        ({"stop": [1.0]}, "in double quotes"),
        ({"stop": [{"Question": None}]}, "in double quotes"),
        ({"stop": False}, "in double quotes"),
        ({"stop_token_ids": [-1]}, "stop_token_ids"),
        ({"stop_token_ids": ["<|im_end|>"]}, "stop_token_ids"),
        ({"stop_token_ids": [5, 152064]}, "has no token 152064"),
    ],
)
def test_a_stop_that_cannot_work_is_refused(keys, problem):
    with pytest.raises(UserError, match=problem):
        validate(with_sampling(**keys))


def test_a_line_break_in_single_quotes_is_pointed_out():
    validate(with_sampling(stop_token_ids=152063))
    assert notices(with_sampling(stop=["\n\n", r"\newline"])) == []
    (notice,) = notices(with_sampling(stop=r"\nQuestion:"))
    assert "only inside double quotes" in notice
