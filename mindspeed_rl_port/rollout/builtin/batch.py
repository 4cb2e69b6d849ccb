"""The responses that the built-in sampler is writing. A row that finishes makes room for the next at once."""

from collections import deque
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, count

import numpy as np
import torch
from torch import Tensor

from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.memory.working_sizes import CACHE_BYTES, MOST_ROWS
from mindspeed_rl_port.packing.sample import Floats, Ints
from mindspeed_rl_port.rollout.backend import DECODING_STEPS, Assignment, Progress
from mindspeed_rl_port.rollout.builtin.cache import CacheSize, GroupCache, Span
from mindspeed_rl_port.rollout.builtin.choose import choose_tokens
from mindspeed_rl_port.rollout.builtin.lean_model import LeanModel
from mindspeed_rl_port.rollout.stops import Stops, StopStrings

FIRST_ANSWER_LENGTH = 64  # in the cache, which doubles it as answers grow


@dataclass
class _Prefill:
    ids: Ints
    span: Span
    first_position: int = 0
    hidden: Tensor | None = None  # after the last of the ids, once they have run


@dataclass
class _Row:
    assignment: Assignment
    uniforms: Floats  # one for each token that the response may have
    prompt: Span
    start: _Prefill | None  # gives the row's first hidden state. Decoding gives the others
    stop_strings: StopStrings | None
    progress: Progress = field(default_factory=Progress)

    @property
    def length(self) -> int:
        return len(self.assignment.sampled) + len(self.progress.ids)


class RunningBatch:
    def __init__(self, model: LeanModel, config: Config, stops: Stops) -> None:
        self._stops = stops
        self._model, self._settings, self._cache = model, config.generate, GroupCache(model.cache_dtype)
        stated, longest = config.generate.max_num_seqs, config.max_sample_tokens
        token_values = model.shape.layers * model.shape.cached_values(1, in_vllm=False)
        sample_bytes = longest * token_values * model.cache_dtype.itemsize
        self._most_rows = stated or MOST_ROWS
        # The cache has room for so many of the longest samples, and holds more that are short or alike.
        # It exceeds that only for a single response that needs more.
        samples = stated or min(max(CACHE_BYTES // sample_bytes, 1), MOST_ROWS)
        self._cache_tokens = samples * longest
        self._tensor = partial(torch.as_tensor, device=model.device)
        self._waiting: deque[Assignment] = deque()
        self._rows: list[_Row] = []  # in the cache's order. Those that have yet to start come last
        self._prompts: dict[bytes, _Prefill] = {}  # those in the cache, by their ids
        self._unfilled: deque[_Prefill] = deque()

    def unfinished(self) -> dict[int, Progress]:
        waiting = {assignment.ticket: Progress() for assignment in self._waiting}
        return waiting | {row.assignment.ticket: row.progress for row in self._rows}

    @torch.inference_mode()
    def step(self, assignments: Iterable[Assignment], stop_ids: Iterable[int]) -> dict[int, Progress]:
        self._waiting.extend(assignments)
        finished: dict[int, Progress] = {}
        prefilled = 0
        for _ in range(DECODING_STEPS):
            self._admit()
            while self._unfilled and prefilled < self._settings.max_num_batched_tokens:
                prefilled += self._prefill()
            if self._unfilled or not self._rows:
                break
            self._choose(self._hidden(), self._stops.ids(stop_ids))
            finished |= self._drop_finished()
        return finished

    def _admit(self) -> None:
        """Gives rows to waiting requests, in their order, and sizes the cache for the next token."""
        rows, waiting, settings = self._rows, self._waiting, self._settings
        in_use, next_key = {row.prompt.slot for row in rows}, waiting and waiting[0].request.context_key
        self._prompts = {
            key: p for key, p in self._prompts.items() if p.span.slot in in_use or key == next_key
        }
        size = CacheSize(0, 0, len(rows), max((len(row.uniforms) for row in rows), default=0))
        size = size.covering(*(CacheSize(p.span.slot + 1, len(p.ids)) for p in self._prompts.values()))
        while waiting and len(rows) < self._most_rows:
            _, request, sampled = waiting[0]
            key, most = request.context_key, waiting[0].most_tokens(settings, settings.max_model_len)
            prompt = self._prompts.get(key) or _Prefill(request.context, self._free_span(request.context))
            larger = size.covering(CacheSize(prompt.span.slot + 1, len(prompt.ids), len(rows) + 1, most))
            if rows and larger.tokens > self._cache_tokens:
                break
            size, start = larger, prompt
            if key not in self._prompts:
                self._prompts[key] = prompt
                self._unfilled.append(prompt)
            if len(sampled):
                span = prompt.span._replace(row=len(rows), answer_length=len(sampled))
                start = _Prefill(sampled, span, span.prompt_length)
                self._unfilled.append(start)
            uniforms = 1 - np.random.default_rng(request.seed).random(most, np.float32)
            assignment = waiting.popleft()
            rows.append(_Row(assignment, uniforms, prompt.span, start, self._stops.strings(assignment)))

        reach = max(1 << max((row.length for row in rows), default=0).bit_length(), FIRST_ANSWER_LENGTH)
        size = size._replace(answer_length=min(size.answer_length, reach))
        roomy = size.covering(self._cache.size)  # resizing copies the cache, so it shrinks only if it must
        self._cache.resize(roomy if roomy.tokens <= self._cache_tokens else size)

    def _free_span(self, prompt: Ints) -> Span:
        taken = {other.span.slot for other in self._prompts.values()}
        return Span(next(slot for slot in count() if slot not in taken), len(prompt))

    def _prefill(self) -> int:
        """One pass, of max_num_batched_tokens at most or of one longer span. Returns its tokens."""
        ends = list(accumulate(len(part.ids) for part in self._unfilled))
        ends = [end for end in ends if end <= self._settings.max_num_batched_tokens] or ends[:1]
        parts = [self._unfilled.popleft() for _ in ends]
        ids = np.concatenate([part.ids for part in parts], dtype=np.int64)
        positions = np.concatenate([part.first_position + np.arange(len(part.ids)) for part in parts])
        attend = partial(self._cache.prefill, spans=[part.span for part in parts])
        hidden = self._model.hidden(self._tensor(ids)[None], self._tensor(positions)[None], attend)
        for part, last in zip(parts, hidden[0, self._tensor(ends) - 1].split(1), strict=True):
            part.hidden = last
        return ends[-1]

    def _hidden(self) -> Tensor:
        """Each row's hidden state after its newest token."""
        started = [row for row in self._rows if row.start is None]
        hidden = [row.start.hidden for row in self._rows if row.start and row.start.hidden is not None]
        if started:
            spans = [Span(*row.prompt[:2], place, row.length) for place, row in enumerate(started)]
            ids = self._tensor([[row.progress.ids[-1]] for row in started])
            positions = self._tensor([[span.prompt_length + span.answer_length - 1] for span in spans])
            attend = partial(self._cache.decode, grid=self._cache.grid(spans))
            hidden.insert(0, self._model.hidden(ids, positions, attend)[:, 0])
        return torch.cat(hidden)

    def _choose(self, hidden: Tensor, stop_ids: Container[int]) -> None:
        rows, sampling = self._rows, self._settings.sampling_config
        scores = self._model.logits(hidden).float().div_(sampling.temperature).log_softmax(1)
        uniforms = self._tensor(np.array([row.uniforms[row.length] for row in rows]))
        tokens = choose_tokens(scores, uniforms, sampling)
        if any(greedy := [row.assignment.request.greedy for row in rows]):
            tokens = torch.where(self._tensor(greedy), scores.argmax(1), tokens)
        log_probs = scores.gather(1, tokens[:, None])[:, 0]
        for row, token, log_prob in zip(rows, tokens.tolist(), log_probs.tolist(), strict=True):
            row.start = None
            stops = token in stop_ids or bool(row.stop_strings and row.stop_strings.completed_by(token))
            row.progress.add(token, log_prob, stops, is_last=row.length + 1 == len(row.uniforms))

    def _drop_finished(self) -> dict[int, Progress]:
        """The last rows that go on move into the places of those that have finished."""
        rows = self._rows
        finished = {row.assignment.ticket: row.progress for row in rows if row.progress.finished}
        left = len(rows) - len(finished)
        holes = [place for place in range(left) if rows[place].progress.finished]
        movers = [place for place in range(left, len(rows)) if not rows[place].progress.finished]
        if holes:
            self._cache.move(self._tensor(movers), self._tensor(holes), max(rows[i].length for i in movers))
        for hole, mover in zip(holes, movers, strict=True):
            rows[hole] = rows[mover]
        del rows[left:]
        return finished
