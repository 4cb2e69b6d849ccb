"""Opens a model's tokenizer, in the controller or on a rank."""

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.weights.source import SMALL_FILES, locate


def load_tokenizer(config: Config) -> PreTrainedTokenizerBase:
    return open_tokenizer(config.actor.tokenizer_name_or_path, config.generate.trust_remote_code)


def open_tokenizer(location: str, trusted: bool) -> PreTrainedTokenizerBase:
    folder = locate(location, (*SMALL_FILES, "*.py") if trusted else SMALL_FILES)
    fix = "Set tokenizer_name_or_path to a folder or hub id that has one."
    # Given only a config.json, transformers makes up a tokenizer with an empty vocabulary.
    if not any(folder.glob("tokenizer*")) and not any(folder.glob("vocab.*")):
        raise UserError(f"{location} has no tokenizer. {fix}")
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trusted)
    except Exception as error:  # each tokenizer back end raises its own types
        raise UserError(f"Cannot load a tokenizer from {location}: {error}. {fix}") from error
    if not tokenizer.encode("a", add_special_tokens=False):  # as it does given only tokenizer_config.json
        raise UserError(f"{location} has no tokenizer: its vocabulary is missing. {fix}")
    return tokenizer
