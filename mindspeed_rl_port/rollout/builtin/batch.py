"""The responses that the built-in sampler is writing. A row that finishes makes room for the next at once."""

from collections import deque
from collections.abc import Collection, Container, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, count
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.memory.rollout import builtin_cache_samples, sample_cache_bytes
from mindspeed_rl_port.memory.working_sizes import MOST_ROWS
from mindspeed_rl_port.packing.sample import Floats, Ints, common_length
from mindspeed_rl_port.rollout.backend import DECODING_STEPS, Assignment, Progress
from mindspeed_rl_port.rollout.builtin.cache import CacheSize, GroupCache, Span
from mindspeed_rl_port.rollout.builtin.choose import choose_tokens
from mindspeed_rl_port.rollout.builtin.delta_states import DeltaStates, LastStates
from mindspeed_rl_port.rollout.builtin.history import History
from mindspeed_rl_port.rollout.builtin.lean_model import LeanModel
from mindspeed_rl_port.rollout.builtin.routes import RowRoutes
from mindspeed_rl_port.rollout.stops import Stops, StopStrings
from mindspeed_rl_port.rollout.turns import Request

FIRST_ANSWER_LENGTH = 64  # in the cache, which doubles it as answers grow
WORTH_A_PASS = 32  # contexts that share so many new tokens take turns, so that one computes them for all


class _Waiting(NamedTuple):
    assignment: Assignment
    prompt: Ints  # the start of its context that goes into a slot, which other rows may share

    @property
    def key(self) -> bytes:
        return self.prompt.tobytes()


@dataclass
class _Prefill:
    """Fills a slot, or the start of a row."""

    ids: Ints  # of the whole span
    span: Span
    episode: int | None
    prompt: "_Prefill | None" = None  # of a row
    hidden: Tensor | None = None  # after the last of the ids, once they have run
    routes: Ints | None = None  # of all the ids, under routing_replay

    @property
    def first_position(self) -> int:
        return self.span.prompt_length if self.span.answer_length else 0

    def complete_routes(self, computed: Ints) -> None:
        """They follow its prompt's, which may come from the same pass, and any that the history gave."""
        parts = (self.prompt.routes if self.prompt else None, self.routes, computed)
        self.routes = np.concatenate([part for part in parts if part is not None])


@dataclass
class _Row:
    assignment: Assignment
    uniforms: Floats  # one for each token that the response may have
    prompt: Span
    start: _Prefill | None  # gives the row's first hidden state. Decoding gives the others
    stop_strings: StopStrings | None
    progress: Progress = field(default_factory=Progress)
    routes: RowRoutes | None = None  # under routing_replay, once it has started
    withdrawn: bool = False

    @property
    def length(self) -> int:
        return len(self.assignment.sampled) + len(self.progress.ids)

    @property
    def lead(self) -> int:
        """The tokens of its context that follow its prompt. They are the first in its row."""
        return len(self.assignment.request.context) - self.prompt.prompt_length

    @property
    def is_over(self) -> bool:
        return self.progress.finished or self.withdrawn


class RunningBatch:
    def __init__(self, model: LeanModel, config: Config, stops: Stops) -> None:
        self._stops = stops
        self._model, self._settings = model, config.generate
        self._cache = GroupCache(model.cache_dtype, model.shape.window)
        self._states = DeltaStates(model.shape, model.dtype, model.device)
        self._token_bytes, self._state_bytes = model.shape.cache_bytes(1, False, model.cache_dtype.itemsize)
        sample_bytes = sample_cache_bytes(config, self._token_bytes, self._state_bytes)
        self._most_rows = config.generate.max_num_seqs or MOST_ROWS
        # The cache has room for so many of the longest samples, and holds more that are short or alike.
        # It exceeds that only for a single response that needs more.
        samples = builtin_cache_samples(config, sample_bytes)
        self._cache_bytes = samples * sample_bytes
        self._history, self._last_states = (
            History(samples * config.max_sample_tokens),
            LastStates(2 * samples),
        )
        self._openings: dict[int, Ints] = {}  # each episode's first context, which its group shares
        self._tensor = partial(torch.as_tensor, device=model.device)
        self._waiting: deque[_Waiting] = deque()
        self._rows: list[_Row] = []  # in the cache's order. Those that have yet to start come last
        self._prompts: dict[bytes, _Prefill] = {}  # those in the cache, by their ids
        self._unfilled: deque[_Prefill] = deque()  # while there are any, no row comes, goes or moves

    def unfinished(self) -> dict[int, Progress]:
        waiting = {each.assignment.ticket: Progress() for each in self._waiting}
        return waiting | {row.assignment.ticket: row.progress for row in self._rows}

    @torch.inference_mode()
    def withdraw(self, tickets: Container[int], episodes: Iterable[int]) -> None:
        self._waiting = deque(each for each in self._waiting if each.assignment.ticket not in tickets)
        for row in self._rows:
            row.withdrawn |= row.assignment.ticket in tickets
        if not self._unfilled:
            self._drop_finished()
        for episode in episodes:
            self._openings.pop(episode, None)
            self._history.drop(episode)
            self._last_states.drop(episode)

    @torch.inference_mode()
    def step(
        self, assignments: Collection[Assignment], stop_ids: Iterable[int], steps: int = DECODING_STEPS
    ) -> dict[int, Progress]:
        if assignments:
            # Episodes that have begun go first, before newer ones push them out of the history.
            waiting = [*self._waiting, *(_Waiting(each, self._prompt(each.request)) for each in assignments)]
            waiting.sort(key=lambda each: not self._history.has(each.assignment.request.episode))
            self._waiting = deque(waiting)
        finished: dict[int, Progress] = {}
        prefilled = 0
        for _ in range(steps):
            if not self._unfilled:
                self._admit()
            while self._unfilled and prefilled < self._settings.max_num_batched_tokens:
                prefilled += self._prefill()
            if self._unfilled or not self._rows:
                break
            self._choose(self._hidden(), self._stops.ids(stop_ids))
            finished |= self._drop_finished()
        return finished

    def _prompt(self, request: Request) -> Ints:
        """A later turn keeps its episode's prompt, so that a group's rows still read that once."""
        context = request.context.astype(np.int32)
        if request.episode is None:
            return context
        opening = self._openings.setdefault(request.episode, context)
        shared = common_length(opening, context)
        if 2 * shared < len(opening):  # another conversation
            self._openings[request.episode] = context
            return context
        return context[:shared]

    def _admit(self) -> None:
        """Gives rows to waiting requests, in their order, and sizes the cache for the next token."""
        rows, waiting, settings = self._rows, self._waiting, self._settings
        in_use, next_key = {row.prompt.slot for row in rows}, waiting and waiting[0].key
        self._prompts = {
            key: p for key, p in self._prompts.items() if p.span.slot in in_use or key == next_key
        }
        size = CacheSize(0, 0, len(rows), max((row.lead + len(row.uniforms) for row in rows), default=0))
        size = size.covering(*(CacheSize(p.span.slot + 1, len(p.ids)) for p in self._prompts.values()))
        while waiting and len(rows) < self._most_rows:
            (assignment, ids), key = waiting[0], waiting[0].key
            request, most = assignment.request, assignment.most_tokens(settings, settings.max_model_len)
            prompt = self._prompts.get(key) or _Prefill(ids, self._free_span(ids), request.episode)
            lead = len(request.context) - len(ids)
            larger = size.covering(CacheSize(prompt.span.slot + 1, len(ids), len(rows) + 1, lead + most))
            if rows and not self._fits(larger):
                break
            size, start = larger, prompt
            if key not in self._prompts:
                self._prompts[key] = prompt
                self._unfilled.append(prompt)
            if given := lead + len(assignment.sampled):
                span = prompt.span._replace(row=len(rows), answer_length=given)
                whole = np.concatenate([request.context, assignment.sampled], dtype=np.int32)
                start = _Prefill(whole, span, request.episode, prompt)
                self._unfilled.append(start)
            uniforms = 1 - np.random.default_rng(request.seed).random(most, np.float32)
            rows.append(_Row(assignment, uniforms, prompt.span, start, self._stops.strings(assignment)))
            waiting.popleft()

        longest = max((row.lead + row.length for row in rows), default=0)
        reach = max(1 << longest.bit_length(), FIRST_ANSWER_LENGTH)
        size = size._replace(answer_length=min(size.answer_length, reach))
        roomy = size.covering(self._cache.size)  # resizing copies the cache, so it shrinks only if it must
        self._cache.resize(roomy if self._fits(roomy) else size)
        self._states.resize(self._cache.size)

    def _fits(self, size: CacheSize) -> bool:
        states = (size.slots + size.rows) * self._state_bytes
        return size.tokens * self._token_bytes + states <= self._cache_bytes

    def _free_span(self, prompt: Ints) -> Span:
        taken = {other.span.slot for other in self._prompts.values()}
        return Span(next(slot for slot in count() if slot not in taken), len(prompt))

    def _next_pass(self) -> list[tuple[_Prefill, int]]:
        """Spans, each with the first position to compute: max_num_batched_tokens at most, or one span."""
        chosen: list[tuple[_Prefill, int]] = []
        later: list[_Prefill] = []
        beginnings, empty_slots, room = set(), set(), self._settings.max_num_batched_tokens
        while self._unfilled:
            part = self._unfilled[0]
            first, beginning = part.first_position, None
            if part.episode is not None and self._states:
                # Only a row goes on from an earlier turn, and only from that turn's very end.
                end = self._last_states.known(part.episode, part.ids[: self._history.known(part.ids[:-1])])
                first = max(first, end) if part.span.answer_length else first
            elif part.episode is not None:
                first = max(first, self._history.known(part.ids[:-1]))  # the last gives the hidden state
                if first + WORTH_A_PASS < len(part.ids):
                    beginning = part.ids[: first + WORTH_A_PASS].tobytes()
            if part.span.slot in empty_slots or (beginning and beginning in beginnings):
                later.append(part)
                if not part.span.answer_length:
                    empty_slots.add(part.span.slot)
            elif chosen and len(part.ids) - first > room:
                break
            else:
                chosen.append((part, first))
                beginnings.add(beginning)
                room -= len(part.ids) - first
            self._unfilled.popleft()
        self._unfilled.extendleft(reversed(later))
        return chosen

    def _prefill(self) -> int:
        """One pass. Returns its tokens."""
        chosen, recorder = self._next_pass(), self._model.recorder
        for part, first in chosen:
            if first > part.first_position:
                kept = self._history.read(part.ids[:first], part.first_position)
                if recorder:
                    part.routes = kept.pop()[0].transpose(0, 1).numpy()
                self._cache.write(part.span, kept)
                if self._states and part.episode is not None:
                    self._last_states.copy_to(part.episode, self._states.at(part.span))
        lengths = [len(part.ids) - first for part, first in chosen]
        ids = np.concatenate([part.ids[first:] for part, first in chosen], dtype=np.int64)
        positions = np.concatenate([np.arange(first, len(part.ids)) for part, first in chosen])
        spans = [part.span for part, _ in chosen]
        attend = partial(self._cache.prefill, spans=spans, lengths=lengths)
        recur = partial(self._states.prefill, plan=self._states.plan(spans, lengths))
        hidden = self._model.hidden(self._tensor(ids)[None], self._tensor(positions)[None], attend, recur)
        lasts = hidden[0, self._tensor(list(accumulate(lengths))) - 1].split(1)
        if recorder:
            for (part, _), routes in zip(chosen, np.split(recorder.take(), np.cumsum(lengths)), strict=False):
                part.complete_routes(routes)
        for (part, _), last in zip(chosen, lasts, strict=True):
            part.hidden = last
            if part.episode in self._openings:
                self._history.keep(part.episode, part.ids, partial(self._for_history, part.span, part.routes))
        return len(ids)

    def _for_history(self, span: Span, routes: Ints | None, start: int) -> list[Tensor]:
        """Routes stay with the keys and values that they led to, and have their tokens where those do."""
        own = [] if routes is None else [torch.tensor(routes[start:]).transpose(0, 1)[None]]
        return [*self._cache.read(span, start), *own]

    def _hidden(self) -> Tensor:
        """Each row's hidden state after its newest token."""
        started = [row for row in self._rows if row.start is None]
        hidden = [row.start.hidden for row in self._rows if row.start and row.start.hidden is not None]
        if started:
            spans = [Span(*row.prompt[:2], place, row.lead + row.length) for place, row in enumerate(started)]
            ids = self._tensor([[row.progress.ids[-1]] for row in started])
            positions = self._tensor([[span.length - 1] for span in spans])
            attend = partial(self._cache.decode, grid=self._cache.grid(spans))
            recur = partial(self._states.decode, plan=self._states.plan_step(spans))
            hidden.insert(0, self._model.hidden(ids, positions, attend, recur)[:, 0])
        if self._model.recorder:
            self._keep_routes(iter(self._model.recorder.take() if started else ()))
        return torch.cat(hidden)

    def _keep_routes(self, decoded: Iterator[Ints]) -> None:
        for row in self._rows:
            if row.routes:
                row.routes.add(next(decoded))
            elif row.start and row.start.routes is not None:
                row.routes = RowRoutes(row.start.routes)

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
        for place, row in enumerate(rows):
            _, request, sampled = row.assignment
            routes = row.routes.whole() if row.routes and row.progress.finished else None
            row.progress.routes = routes if request.with_routes else None
            if row.progress.finished and request.episode in self._openings:
                ids = np.concatenate([request.context, sampled, row.progress.ids])[:-1]  # the last never ran
                span = Span(*row.prompt[:2], place, row.lead + row.length - 1)
                self._history.keep(request.episode, ids, partial(self._for_history, span, routes))
                if self._states:
                    self._last_states.keep(request.episode, ids, self._states.at(span))
        left = sum(not row.is_over for row in rows)
        holes = [place for place in range(left) if rows[place].is_over]
        movers = [place for place in range(left, len(rows)) if not rows[place].is_over]
        if holes:
            longest = max(rows[mover].lead + rows[mover].length for mover in movers)
            self._cache.move(self._tensor(movers), self._tensor(holes), longest)
            self._states.move(self._tensor(movers), self._tensor(holes))
        for hole, mover in zip(holes, movers, strict=True):
            rows[hole] = rows[mover]
        del rows[left:]
        return finished
