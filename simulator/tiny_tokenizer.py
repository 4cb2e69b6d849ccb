"""A character-level ChatML tokenizer, built offline, for tests with tiny models."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def save_tiny_tokenizer(folder):
    """Write a tokenizer of 100 ids (4 special, printable ASCII, newline) to `folder` and return it."""
    # Byte-level BPE without merges: for some model types AutoTokenizer rebuilds the tokenizer in
    # that form whatever was saved. The last two symbols are its spellings of space and newline.
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<unk>"]
    symbols = [*special, *map(chr, range(33, 127)), "\u0120", "\u010a"]
    backend = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, [], unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(special)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<|endoftext|>",
        eos_token="<|im_end|>",
        unk_token="<unk>",
        chat_template=CHATML,
    )
    tokenizer.save_pretrained(folder)
    return tokenizer
