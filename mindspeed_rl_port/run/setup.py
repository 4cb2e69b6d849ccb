"""Open a run's models and tokenizer, so that a mistake in them shows before a worker starts."""

from collections.abc import Mapping

from transformers import PreTrainedTokenizerBase

from mindspeed_rl_port.config.rules.validate import validate
from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.config.schema.role import ROLES
from mindspeed_rl_port.data.run_data import Splits
from mindspeed_rl_port.errors import Note, UserError
from mindspeed_rl_port.families.shape import Shape
from mindspeed_rl_port.weights.locations import SMALL_FILES, locate
from mindspeed_rl_port.weights.opening import describe, open_source
from mindspeed_rl_port.weights.source import WeightSource
from mindspeed_rl_port.weights.tokenizer import load_tokenizer, open_tokenizer

__all__ = [
    "check_teacher",
    "describe_roles",
    "load_tokenizer",
    "open_sources",
    "open_tokenizer",
    "refuse_media",
]


def describe_roles(config: Config, note: Note) -> dict[str, dict[str, object]]:
    """Each role's config.json. The rules run again with the real shapes, before any big download."""
    architectures = {}
    for name, role in config.roles.items():
        architectures[name], warnings = describe(name, role)
        for warning in warnings if name != "ref" else ():
            note(warning)
    validate(config, architectures)
    return architectures


def refuse_media(examples: Splits, shape: Shape) -> None:
    """With any other model a notice will do. Whoever trains one that can see expects it to see them."""
    if shape.nested_in and examples.media:
        raise UserError(
            f"{examples.media[0]}. Images, video and audio are not supported, since only the text model of "
            f"{shape.nested_in} is trained. Remove those rows, or the column if no prompt needs it."
        )


def open_sources(
    config: Config, architectures: Mapping[str, Mapping[str, object]], tokenizer: PreTrainedTokenizerBase
) -> dict[str, WeightSource]:
    sources = {
        name: open_source(name, role, architectures[name], config.run) for name, role in config.roles.items()
    }
    if config.reference_is_actor:  # so no adapter is merged into it
        sources["ref"].notices.clear()
        _check_same_iteration(sources["actor"], sources["ref"])
    vocabulary = tokenizer.get_vocab()
    largest_id = max(vocabulary.values())
    if config.on_policy:  # the actor can sample ids that the tokenizer does not have
        largest_id = max(largest_id, sources["actor"].config.vocab_size - 1)
    for name, source in sources.items():
        place = f"{ROLES[name].section}.load ({source.location})"
        if name == "teacher":
            check_teacher(config, source, vocabulary)
            continue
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


def _check_same_iteration(actor: WeightSource, reference: WeightSource) -> None:
    """One per-rank checkpoint may hold several, so the same path need not mean the same weights."""
    if actor.per_rank and reference.per_rank and actor.per_rank[0] != reference.per_rank[0]:
        raise UserError(
            f"refer_model_iter makes the reference {reference.per_rank[0]}, so it cannot share the actor's "
            f"weights, which are {actor.per_rank[0]}. Set rl_config.share_backbone=false."
        )


def check_teacher(config: Config, source: WeightSource, actors: Mapping[str, int]) -> None:
    """It is given the actor's ids, and rates each against all of its own tokens. Padding may differ."""
    place, role = f"teacher_config.load ({source.location})", config.roles["teacher"]
    # An adapter may have been trained with another tokenizer than its base's.
    own = (each for each in (role.load, source.location) if any(locate(each, SMALL_FILES).glob("tokenizer*")))
    location = next(own, role.tokenizer_name_or_path)
    try:
        teachers = open_tokenizer(location, config.generate.trust_remote_code).get_vocab()
    except UserError as error:
        raise UserError(f"{place}: its vocabulary must be compared with the actor's. {error}") from error
    if differing := {token for token, _ in actors.items() ^ teachers.items()}:
        first = min(differing, key=lambda token: ((actors if token in actors else teachers)[token], token))
        ours, theirs = (f"id {each[first]}" if first in each else "missing" for each in (actors, teachers))
        fix = "Use a teacher that has the actor's tokenizer."
        if actors.items() <= teachers.items():
            fix += f" Or give the actor the teacher's: actor_config.tokenizer_name_or_path={location}"
        raise UserError(
            f"{place} has another vocabulary than the actor ({config.actor.tokenizer_name_or_path}), whose "
            f"token ids it is given. {len(differing):,} token(s) differ. The first is {first!r}, which is "
            f"{ours} in the actor's and {theirs} in the teacher's. {fix}"
        )
    if source.config.vocab_size <= (largest_id := max(actors.values())):
        raise UserError(
            f"{place} has {source.config.vocab_size} embeddings, but token ids go up to {largest_id}. "
            "Use a teacher that has the actor's tokenizer."
        )
    if source.drawn:
        raise UserError(f"{place} holds a tokenizer only. A teacher needs trained weights.")
