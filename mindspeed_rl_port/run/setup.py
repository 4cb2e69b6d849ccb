"""Open a run's models and tokenizer, so that a mistake in them shows before a worker starts."""

from collections.abc import Mapping

from transformers import PreTrainedTokenizerBase

from mindspeed_rl_port.config.rules.validate import validate
from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.config.schema.role import ROLES
from mindspeed_rl_port.errors import Note, UserError
from mindspeed_rl_port.weights.source import SMALL_FILES, WeightSource, describe, locate, open_source
from mindspeed_rl_port.weights.tokenizer import load_tokenizer, open_tokenizer

__all__ = ["describe_roles", "load_tokenizer", "open_sources", "open_tokenizer"]


def describe_roles(config: Config, note: Note) -> dict[str, dict[str, object]]:
    """Each role's config.json. The rules run again with the real shapes, before any big download."""
    architectures = {}
    for name, role in config.roles.items():
        architectures[name], warnings = describe(name, role)
        for warning in warnings if name != "ref" else ():
            note(warning)
    validate(config, architectures)
    return architectures


def open_sources(
    config: Config, architectures: Mapping[str, Mapping[str, object]], tokenizer: PreTrainedTokenizerBase
) -> dict[str, WeightSource]:
    sources = {
        name: open_source(name, role, architectures[name], config.run) for name, role in config.roles.items()
    }
    vocabulary = tokenizer.get_vocab()
    largest_id = max(vocabulary.values())
    if config.on_policy:  # the actor can sample ids that the tokenizer does not have
        largest_id = max(largest_id, sources["actor"].config.vocab_size - 1)
    for name, source in sources.items():
        place = f"{ROLES[name].section}.load ({source.location})"
        if source.config.vocab_size <= largest_id:
            raise UserError(
                f"{place} has {source.config.vocab_size} embeddings, but token ids go up to {largest_id}. "
                "Set tokenizer_name_or_path to the model's own tokenizer, and give all roles one vocabulary."
            )
        folder = locate(source.location, SMALL_FILES)
        if source.location != sources["actor"].location and (folder / "tokenizer_config.json").exists():
            theirs = open_tokenizer(source.location, config.generate.trust_remote_code).get_vocab()
            if any(theirs.get(token) != number for token, number in vocabulary.items()):
                raise UserError(
                    f"{place} has another tokenizer than the actor, whose token ids it is given. "
                    "Use a model of the actor's family."
                )
    return sources
