"""Examples as the fields of a preprocessed data set, and back."""

import unicodedata
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from mindspeed_rl_port.data.cells import EmptyError
from mindspeed_rl_port.data.examples import Demonstration, Ids, Pair, Prompt, Tokenizer
from mindspeed_rl_port.data.indexed import Fields
from mindspeed_rl_port.errors import UserError

IGNORED = -100  # the label of a token that carries no loss
PAIR_FIELDS = ("chosen_input_ids", "chosen_labels", "rejected_input_ids", "rejected_labels")
SEQUENCE_FIELDS = ("input_ids", "attention_mask", "labels")


class FieldFormat:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = max(tokenizer.get_vocab().values()) + 1

    def check_filled(self, row: Fields, needs_label: bool) -> None:
        if any(name.endswith("input_ids") and not len(ids) for name, ids in row.items()):
            raise EmptyError("the row has no tokens. Remove it, and preprocess again.")
        if needs_label and ("labels" not in row or not self._text(self._ids(row, "labels")).strip()):
            raise EmptyError("found no label. Preprocess with `dataset_additional_keys: [labels]`.")

    def prompt(self, row: Fields, needs_label: bool) -> Prompt:
        """Every field but the prompt's own is tokenised text."""
        ids = self._ids(row, "input_ids")
        if IGNORED in row.get("labels", ()):
            raise UserError("this is SFT data. For RL, preprocess with R1AlpacaStyleInstructionHandler.")
        self.check_filled(row, needs_label)
        unused = ("input_ids", "attention_mask")
        texts = {name: self._text(self._ids(row, name)) for name in row if name not in unused}
        return Prompt(ids, self._text(ids), texts.get("labels", ""), texts)

    def demonstration(self, row: Fields, side: str = "") -> Demonstration:
        ids, labels = self._ids(row, f"{side}input_ids"), row.get(f"{side}labels", np.empty(0, np.int32))
        scored = labels != IGNORED
        if len(labels) != len(ids) or not scored.any() or scored[0] or (labels != ids)[scored].any():
            raise UserError(
                f"{side}labels must be {IGNORED} for the prompt, then repeat the response's ids. "
                "Preprocess with AlpacaStyleInstructionHandler for SFT, "
                "or AlpacaStylePairwiseHandler for DPO."
            )
        return Demonstration.of(ids, scored)

    def pair(self, row: Fields) -> Pair:
        chosen, rejected = (self.demonstration(row, side) for side in ("chosen_", "rejected_"))
        are_single_replies = chosen.scored.all() and rejected.scored.all()
        if not are_single_replies or not np.array_equal(chosen.prompt, rejected.prompt):
            raise UserError("chosen and rejected must be one prompt, each with one reply. Remove the row.")
        return Pair(chosen.prompt, chosen.response, rejected.response)

    def prompt_fields(self, prompt: Prompt, texts: Mapping[str, str]) -> Fields:
        fields = {"input_ids": prompt.ids, "attention_mask": np.ones_like(prompt.ids)}
        for name, text in texts.items():
            ids = self._tokenizer.encode(text.encode(errors="replace").decode(), add_special_tokens=False)
            fields[name] = np.array(ids, np.int32)
            if len({unicodedata.normalize("NFKC", t).strip() for t in (text, self._text(fields[name]))}) > 1:
                raise UserError(f"the tokenizer cannot spell {text!r:.60}. Train on the raw file instead.")
        return fields

    def _ids(self, row: Fields, name: str) -> Ids:
        if name not in row:
            raise UserError(f"there is no field {name}. The data was preprocessed for another algorithm.")
        if len(strange := row[name][(row[name] < 0) | (row[name] >= np.int64(self._vocabulary))]):
            raise UserError(
                f"{name} holds the id {strange[0]}, but the tokenizer has {self._vocabulary} ids. "
                "Preprocess the data with this model's tokenizer."
            )
        return row[name].astype(np.int32)

    def _text(self, ids: Ids) -> str:
        return str(self._tokenizer.decode(ids.tolist(), clean_up_tokenization_spaces=False))


def sequence_fields(prompt: Ids, response: Ids, scored: ArrayLike = True, side: str = "") -> dict[str, Ids]:
    ids = np.concatenate([prompt, response])
    labels = np.concatenate([np.full_like(prompt, IGNORED), np.where(scored, response, IGNORED)])
    return {f"{side}input_ids": ids, f"{side}attention_mask": np.ones_like(ids), f"{side}labels": labels}
