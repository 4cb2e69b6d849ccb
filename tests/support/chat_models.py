"""Small tokenizers with real chat templates, and seeded random conversations for them."""

import json
import random
import re
import string
from functools import cache
from importlib.metadata import distribution

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from mindspeed_rl_port.config.load import config_from_dict
from mindspeed_rl_port.data.load import load_examples

TEMPLATES = distribution("trl").locate_file("trl/chat_templates")
BOS, EOS = "<|begin_of_text|>", "<|endoftext|>"  # a base model's EOS, with which no template ends a turn
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
WORDS = ["tide", "port", "Zürich", "海", "14:10", '"quoted"', "a\nb", "{x}", "assistant", "7"]


def real_template(name):
    return (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")


@cache
def _merges():
    """Byte-level, with merges of words and of white space, so that a wrong cut gives other ids."""
    backend = Tokenizer(models.BPE())
    split = pre_tokenizers.Split(Regex(r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+\n*|\s*\n+|\s+"), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=600, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([real_template("qwen3"), " ".join(WORDS * 50), "a\n\n" * 50], trainer)
    return backend.to_str()


def tokenizer_for(template, **settings):
    """Its special tokens are those that the template writes."""
    backend = Tokenizer.from_str(_merges())
    backend.add_special_tokens([BOS, EOS, *sorted(set(re.findall(r"<[|\uff5c][\w▁]+[|\uff5c]>", template)))])
    backend.add_tokens(TAGS)
    settings = {"bos_token": BOS, "eos_token": EOS, "chat_template": template} | settings
    return PreTrainedTokenizerFast(tokenizer_object=backend, **settings)


def sentencepiece_like(template):
    """It puts a space before the start of each text, as Llama 2's does."""
    backend = Tokenizer(
        models.BPE({symbol: i for i, symbol in enumerate("▁\n" + string.ascii_lowercase)}, [])
    )
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", chat_template=template)


def load_rows(folder, tokenizer, rows, algorithm, reading=None, **settings):
    """`rows` may also be a path. In RL they need no label."""
    if isinstance(rows, list):
        (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        rows = folder / "rows.jsonl"
    run = {"load": "model", "data_path": str(rows), "seq_length": 9000, **settings}
    rl = {"max_prompt_length": 9000, "verifier_function": ["format"]} if algorithm == "grpo" else {}
    config = config_from_dict({"megatron_training": run, "rl_config": rl}, algorithm)
    return load_examples(config, tokenizer, reading)


def learned_texts(tokenizer, example):
    """Each run of tokens that carries the loss."""
    runs = [[]]
    for token, is_scored in zip(example.response, example.scored, strict=True):
        runs[-1].append(token) if is_scored else runs.append([])
    return [tokenizer.decode(run) for run in runs if run]


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def schema(name, **kinds):
    parameters = {"type": "object", "properties": {key: {"type": kind} for key, kind in kinds.items()}}
    return {"type": "function", "function": {"name": name, "description": "Looks", "parameters": parameters}}


class Talk:
    """Draws conversations. Each part begins with a word of its own, such as `thought12x`."""

    def __init__(self, seed, most_calls=3):
        self.draw, self.most_calls, self.count = random.Random(seed), most_calls, 0

    def word(self, kind):
        self.count += 1
        return f"{kind}{self.count}x"

    def text(self, kind):
        padding = self.draw.choice(["", "", "", " ", "\n"])
        return " ".join([self.word(kind), *self.draw.sample(WORDS, self.draw.randrange(3))]) + padding

    def reply(self, calls=0):
        has_text = not calls or self.draw.random() < 0.5
        message = {"role": "assistant", "content": self.text("answer") if has_text else ""}
        form = self.draw.choice(["plain", "plain", "field", "inline"])
        if form == "field":
            message["reasoning_content"] = self.text("thought")
        elif form == "inline":
            message["content"] = f"<think>\n{self.text('thought')}\n</think>\n\n{message['content']}"
        if calls:
            message["tool_calls"] = [
                call(self.word("call"), port=self.draw.choice(WORDS)) for _ in range(calls)
            ]
        return message

    def some_calls(self):
        return self.draw.randint(1, self.most_calls) if self.most_calls and self.draw.random() < 0.4 else 0

    def prompt(self):
        """Messages that ask for a reply."""
        messages = [{"role": "system", "content": self.text("system")}] * self.draw.randrange(2)
        for turn in range(self.draw.randint(1, 3)):
            messages += [self.reply()] if turn else []
            for _ in range(self.draw.choice([1, 1, 1, 2])):
                messages.append({"role": "user", "content": self.text("question")})
            while self.draw.random() < 0.35:
                messages.append(self.reply(self.draw.randint(1, self.most_calls) if self.most_calls else 0))
                for _ in range(self.draw.randint(1, 3)):
                    messages.append({"role": "tool", "content": self.text("result")})
        return messages

    def columns(self):
        tools = {"tools": [schema(self.word("schema"), port="string")]} if self.draw.random() < 0.4 else {}
        thinking = self.draw.choice([None, None, True, False])
        return tools | ({} if thinking is None else {"chat_template_kwargs": {"enable_thinking": thinking}})
