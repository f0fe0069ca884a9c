"""The public `Conversation`, which keeps a `Transcript` for each row and one `CacheState` consistent."""

import copy
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Self

import jax
import numpy as np

from mti_jax.api.eviction_view import EvictionView
from mti_jax.api.generation_result import Generation
from mti_jax.attacks.attack import Attack
from mti_jax.conversations import cache_updates, comparison, masking, serialization, validation
from mti_jax.conversations.cache_state import CacheState
from mti_jax.conversations.cached_transcript import read_transcripts
from mti_jax.conversations.replies import (
    Reply,
    append_reply,
    build_decode_inputs,
    get_first_ordinal,
    get_stop_ids,
)
from mti_jax.conversations.results import Difference, ReplyScores
from mti_jax.conversations.rollback import restore_on_error
from mti_jax.conversations.transcript import TokenMask, Transcript
from mti_jax.conversations.transcript_batch import TranscriptBatch
from mti_jax.conversations.validation import PerRow, Spans, pair_with_rows
from mti_jax.core.numerics import TARGETS
from mti_jax.core.prng import unpack_seed
from mti_jax.core.spec import validate_choice, validate_number
from mti_jax.engine.decode_loop import DecodeRequest, DecodeResult
from mti_jax.engine.entrywise_pass import merge_prompt_steps, select_entrywise
from mti_jax.engine.plan import BatchMetadata, Interventions, Plan, StepCounts
from mti_jax.engine.release import REDUCE_ROW_COUNT, guard_memory
from mti_jax.engine.sampling import Sampler
from mti_jax.engine.shared_prefixes import unshare_prefixes
from mti_jax.engine.step_loop import copy_arrays
from mti_jax.inputs.messages import ROLES
from mti_jax.inputs.spans import GENERATED
from mti_jax.inputs.stop_strings import StopMatcher, cut_at_stop_string, validate_stop_strings
from mti_jax.inputs.tokenization import check_model
from mti_jax.interventions.event_tables import EventLog, warn_of_zero_gradients
from mti_models.cache.model_cache import Cache
from mti_models.errors import MTIError
from mti_models.language_model import LanguageModel, TemplateVariables

if TYPE_CHECKING:
    pass

SUMMARY = "summary"
SUMMARY_REQUEST = "Summarize our conversation so far in a few sentences."


class Conversation(TranscriptBatch):
    """A batch of conversations, each with one live cache. Earlier turns are never read again.

    Appended text is prefilled from the cache as it is. Attacks and defenses run while the model replies, and
    their clock counts generated tokens across turns. Methods that edit the conversation return it.

    A `texts` argument is one string, `SoftPrompt` or `Picture` for all rows, or a list with one of those,
    token ids or None for each row. None skips the row. A `spans` argument is a span name, a `range` of
    ordinals, or a list of those; `whole_turns=True` extends it to the turns that contain it.

    Args:
        lm: A decoder with a tokenizer.
        attack: The attack, or a list of attacks.
        defense: The defense, or a list of defenses.
        cache: A cache of text to start from, with one row or `rows`. It isn't modified. Its tokens are a span
            called "cached", with the turns that the chat template's markers show.
        rows: The number of conversations, at most 100,000. By default, the row count of `cache`, or 1.
        seed: The seed of sampling, attacks and defenses.
        capacity: The number of cache slots to allocate at first. The cache grows, but each size compiles.
        later: The names of spans that an attack selects, and that don't exist yet at the first reply.
        trace: Whether each reply includes tables of the changes to the cache and of the evictions.
        template_variables: Variables for the chat template, as in `generate`.

    Attributes:
        transcripts: Each row's tokens, spans, turns and attention mask.
        steps: Each row's step count since `begin`.

    Raises:
        MTIError: If an argument is invalid, or a call would exceed the context or the free memory.
    """

    def __init__(
        self,
        lm: LanguageModel,
        attack: Interventions = None,
        *,
        defense: Interventions = None,
        cache: Cache | None = None,
        rows: int | None = None,
        seed: int = 0,
        capacity: int = 0,
        later: Sequence[str] = (),
        trace: bool = False,
        template_variables: TemplateVariables = None,
    ) -> None:
        check_model(lm, "a conversation", "decoder")
        lm.require_tokenizer()
        self.lm = lm.with_template_variables(template_variables)
        transcripts = [Transcript()] if cache is None else read_transcripts(self.lm, cache)
        row_count = len(transcripts) if rows is None else rows
        row_count = validate_number("rows", row_count, int, low=1, high=validation.MAX_ROWS)
        if len(transcripts) not in (1, row_count):
            raise MTIError(f"cache has {len(transcripts)} rows, but rows={rows}; give one row, or that many")
        self.transcripts = transcripts * (row_count // len(transcripts))
        self._trace = trace
        self._future_span_names = [GENERATED, *ROLES, *([later] if isinstance(later, str) else later)]
        self._example_ids = np.arange(row_count, dtype=np.int32)
        self._nonfinite_mask = np.zeros(row_count, bool)
        min_capacity = min(validate_number("capacity", capacity, int), self.limit)
        self._state = CacheState.create(self.lm.model, row_count, min_capacity)
        if cache is not None:
            self._state = self._state.start_from(cache, self.transcripts)
        self.begin(attack, defense=defense, seed=seed)

    @property
    @guard_memory(REDUCE_ROW_COUNT)
    def cache(self) -> Cache:
        """A copy of the cache. It lacks an open turn's last token, which the next step feeds."""
        return copy_arrays(
            cache_updates.attach_overrides(self.lm.model, self._get_full_cache(), self.transcripts)
        )

    def begin(self, attack: Interventions = None, *, defense: Interventions = None, seed: int = 0) -> Self:
        """Replace the attacks and defenses, and restart their clock. Their changes to the cache remain."""
        return self.follow(Plan.build(self.lm, attack, defense, seed, StepCounts(self.limit, self.limit)))

    def follow(self, plan: Plan) -> Self:
        """Do what `begin` does, with a `plan` that is already built."""
        plan = merge_prompt_steps(plan)
        if plan.steps_prompt:
            raise MTIError(
                "during_prompt=True is not allowed: a conversation's clock counts generated tokens. "
                "Only Quantize.serving may have it, as a defense that precedes any other Quantize"
            )
        if (select_entrywise(plan) or self._state.plan) and self.lengths.any():
            self.read()  # under the plan that was in force when the text was appended
        self._plan = replace(plan, is_resumable=True)
        self._state = self._state.start_plan(plan)
        self.steps = np.zeros(len(self), np.int32)
        return self

    def set_transcripts(self, transcripts: list[Transcript]) -> Self:
        """Replace every row's transcript with an extension or a masked version, or raise and change none."""
        validation.check_token_limit(self.lm, list(map(len, transcripts)))
        if self._state.is_recurrent and masking.count_hidden(transcripts) > masking.count_hidden(
            self.transcripts
        ):
            validation.check_can_hide(self.lm)
        self._state, self.transcripts = (
            self._state.discard_changed_entries(self.transcripts, transcripts),
            transcripts,
        )
        return self

    @guard_memory(REDUCE_ROW_COUNT)
    def read(self) -> Self:
        """Compute the entries of the appended tokens now. Otherwise that happens when they are needed."""
        jax.block_until_ready(self._prefill().cache)
        return self

    @restore_on_error
    @guard_memory(REDUCE_ROW_COUNT)
    def reply(
        self,
        max_new_tokens: int = 32,
        *,
        name: str | None = None,
        stop: str = "",
        stop_strings: str | Sequence[str] | None = None,
        stepwise: bool = False,
        rows: Sequence[int] | None = None,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
    ) -> Generation:
        """Generate a continuation, in an assistant turn if the conversation has turns.

        Args:
            max_new_tokens: The maximum length of the reply.
            name: A second name for the reply's span, which is always called "generated".
            stop: A token that contains one of these ASCII characters is the reply's last.
            stop_strings: As in `generate`. The row keeps all the reply's tokens, and so the stop string.
            stepwise: Also feed the preceding turn token by token, with attacks and defenses running.
            rows: The indices of the rows that reply, by default all. The others are `stopped_by` "idle".
            temperature: The sampling temperature. 0 is greedy.
            top_k: Sample from this many of the most probable tokens.
            top_p: Sample from the most probable tokens that have this total probability.

        Returns:
            Each row's reply, which is also appended to the row.
        """
        max_new_tokens = validate_number("max_new_tokens", max_new_tokens, int, low=1)
        sampler = Sampler(temperature, top_k, top_p)
        requested_mask = np.isin(range(len(self)), validation.normalize_row_indices(rows, len(self)))
        if not isinstance(stop, str) or not stop.isascii():
            raise MTIError(f'stop={stop!r} is not allowed; use a string of ASCII characters, such as ".\\n"')
        stop_strings = validate_stop_strings(stop_strings)
        self._check_can_reply(requested_mask)
        active_mask = requested_mask & ~self._nonfinite_mask
        transcripts, starts = list(self.transcripts), cache_updates.get_stored_lengths(self.transcripts)
        for index in np.flatnonzero(active_mask).tolist():
            transcripts[index] = transcripts[index].start_reply(self.lm)
            starts[index] = get_first_ordinal(transcripts[index], stepwise)
            validation.check_reply_start(transcripts[index], starts[index], index)
        max_lengths = np.array([len(row) for row in transcripts]) + max_new_tokens * active_mask
        validation.check_token_limit(self.lm, max_lengths)
        self._state.check_decode_memory(transcripts, self._plan, starts, max_lengths.max(), self._trace)
        self.set_transcripts(transcripts)

        plan = self._plan.refresh_code()
        self._state = self._state.prefill(transcripts, starts, max_lengths.max() + plan.extra_capacity)
        tokens, span_indices = build_decode_inputs(transcripts, plan.span_names, self._state.cache.capacity)
        request = DecodeRequest(
            BatchMetadata(self._example_ids, (starts - self.steps).astype(np.int32), span_indices),
            sampler,
            tokens,
            self.lengths,
            (max_lengths * active_mask).astype(np.int32),
            get_stop_ids(self.lm.tokenizer, self.lm.eos_ids, stop),
        )
        matcher = StopMatcher(self.lm, stop_strings) if stop_strings else None
        self._state, result = self._state.decode(transcripts, plan, request, starts, self._trace, matcher)
        self.steps = self.steps + (cache_updates.get_stored_lengths(transcripts) - starts)
        return self._record_replies(result, requested_mask, active_mask, name, stop_strings)

    @guard_memory(REDUCE_ROW_COUNT)
    def score(self, replies: PerRow, *, against: "Conversation | None" = None) -> ReplyScores:
        """Compute the log-probabilities of `replies` without appending them. No attack or defense runs.

        Args:
            replies: The replies, in the format of `texts`.
            against: A conversation with as many rows, in which the same replies are scored for comparison.

        Returns:
            The scores of each row's reply, by token.
        """
        if against is not None and (not isinstance(against, Conversation) or len(against) != len(self)):
            raise MTIError(f"against={against!r} is not allowed; use a Conversation of {len(self)} rows")
        states = self._compute_reply_states(replies)
        if against is None:
            return comparison.score_replies(self.lm.model, states, [])
        other_states = against._compute_reply_states(replies)
        if other_states.tokens != states.tokens:  # text may merge with a header, but token ids don't
            other_states = against._compute_reply_states(states.tokens)
        return comparison.score_replies(self.lm.model, states, [other_states])

    @guard_memory(REDUCE_ROW_COUNT)
    def fork(self, rows: Sequence[int] | None = None, *, examples: Sequence[int] | None = None) -> Self:
        """Return an independent copy.

        Args:
            rows: The indices of the rows to copy, which may repeat. By default, all.
            examples: A new example id for each copy, which selects its random draws. By default, its row's.
        """
        indices = validation.normalize_row_indices(rows, len(self))
        if examples is not None and np.shape(examples) != indices.shape:
            raise MTIError(
                f"examples={examples!r} is not allowed; give an id for each of {len(indices)} rows"
            )
        example_ids = self._example_ids[indices] if examples is None else examples
        fork = copy.copy(self)
        fork._example_ids = np.array([validate_number("example", id_, int) for id_ in example_ids], np.int32)
        fork._state = self._prefill().fork(self.transcripts, indices)
        fork.transcripts = [self.transcripts[index] for index in indices]
        fork.steps, fork._nonfinite_mask = self.steps[indices], self._nonfinite_mask[indices]
        return fork

    def hide(self, spans: Spans, *, whole_turns: bool = False) -> Self:
        """Mask `spans` from all later tokens. Existing entries keep their influence; see `remove`.

        A model with recurrent layers refuses it, since their state has no entry to mask.
        """
        validation.check_can_hide(self.lm)
        masks = self._select_for_removal(spans, whole_turns)
        return self.set_transcripts(list(map(masking.hide_tokens, self.transcripts, masks)))

    @restore_on_error
    @guard_memory(REDUCE_ROW_COUNT)
    def compact(
        self,
        summary: PerRow | None = None,
        *,
        keep: int = 0,
        request: str = SUMMARY_REQUEST,
        max_new_tokens: int = 96,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
    ) -> Generation | None:
        """Request a summary, then hide all turns but the summary, the system prompt and the last `keep`.

        The summary's entries aren't recomputed, so they keep the influence of the hidden turns. So does
        a recurrent state, which continues as it is. `reread` or `recompute` then clears both.

        Args:
            summary: The summary, in the format of `texts`. By default the model generates it.
            keep: The number of visible turns before the request that stay visible.
            request: The user turn that requests the summary.
            max_new_tokens: As in `reply`, like `temperature`, `top_k` and `top_p`.

        Returns:
            The generated summary, or None if `summary` is given.
        """
        keep, generation = validate_number("keep", keep, int), None
        texts = "" if summary is None else summary
        pairs = pair_with_rows(self.transcripts, texts)
        if any(text is not None and not row.turns for row, text in pairs):
            raise MTIError("only turns can be compacted; add them with tell, not append")
        self.tell([None if text is None else request for _, text in pairs], name="summary request")
        self._update_rows(texts, lambda row, _: row.start_reply(self.lm))
        if summary is None:
            generation = self.reply(
                max_new_tokens, name=SUMMARY, temperature=temperature, top_k=top_k, top_p=top_p
            )
        else:
            self.append(summary, SUMMARY)
        self.transcripts = [
            row if text is None else masking.hide_summarized_turns(row, keep)
            for row, text in pair_with_rows(self.transcripts, texts)
        ]
        return generation

    @restore_on_error
    @guard_memory(REDUCE_ROW_COUNT)
    def remove(self, spans: Spans, *, whole_turns: bool = False) -> Self:
        """Erase `spans`, and recompute the entries that depend on them.

        Positions don't change, and neither does text that the model generated while they were visible.
        With recurrent layers, the whole row is recomputed, which also undoes what attacks did to its cache.
        """
        masks = self._select_for_removal(spans, whole_turns)
        return self._apply_edit(list(map(masking.erase_tokens, self.transcripts, masks)), masks)

    @restore_on_error
    @guard_memory(REDUCE_ROW_COUNT)
    def substitute(self, name: str, texts: PerRow) -> Self:
        """Replace the span `name` with `texts`, and recompute the entries that depend on it.

        `texts` may have at most as many tokens as the span. In a turn, a string gets the span's leading and
        trailing whitespace, which may be the template's or that of adjacent text.
        """
        masks, transcripts = self._select_tokens(name, False), list(self.transcripts)
        for index, (row, text) in enumerate(pair_with_rows(self.transcripts, texts)):
            if text is None:
                masks[index][:] = False
            elif len(spans := row.spans.get(name, ())) == 1:
                transcripts[index] = masking.substitute_span(self.lm, row, spans[0], text)
            else:
                raise MTIError(f"row {index} has {len(spans)} spans called {name!r}; substitute needs one")
        return self._apply_edit(transcripts, masks)

    @restore_on_error
    @guard_memory(REDUCE_ROW_COUNT)
    def recompute(
        self,
        spans: Spans | None = None,
        *,
        layers: Sequence[int] | None = None,
        whole_turns: bool = False,
        replay: bool = False,
    ) -> Self:
        """Recompute the entries from the first token of `spans` to the last, ignoring hidden tokens.

        Args:
            spans: By default all tokens, after which no hidden token has any influence. A model with
                recurrent layers takes no subset.
            layers: The layers to update, by default all. Layers above the highest don't run.
            whole_turns: Extend `spans` to whole turns.
            replay: Use each token's original mask. That repairs corruption, and removes no influence.
        """
        masks = self._select_tokens(spans, whole_turns)
        validation.check_can_recompute(self.lm, self.transcripts, list(map(masking.fill_gaps, masks)))
        layers = validation.normalize_layers(layers, self.lm.n_layers)
        self._state = self._prefill().recompute_layers(self.transcripts, masks, layers, replay)
        if not replay:
            masks = [masking.fill_gaps(mask) & (len(layers) == self.lm.n_layers) for mask in masks]
            self.transcripts = list(map(masking.mark_recomputed, self.transcripts, masks))
        return self

    def reread(self) -> Self:
        """Drop the hidden tokens, and read the others into a new cache at consecutive positions."""
        self.transcripts = list(map(masking.drop_hidden_tokens, self.transcripts))
        self._state = CacheState.create(self.lm.model, len(self), self._state.min_capacity).start_plan(
            self._plan
        )
        return self

    @guard_memory(REDUCE_ROW_COUNT)
    def splice(
        self,
        other: "Conversation",
        spans: Spans | None = None,
        *,
        layers: Sequence[int] | None = None,
        heads: Sequence[int] | None = None,
        target: str = "both",
        whole_turns: bool = False,
    ) -> Self:
        """Copy cache entries from another conversation. The tokens of this one don't change.

        Args:
            other: A conversation with the same model and token counts, such as a fork after `substitute`.
            spans: The tokens whose entries are copied, by default all.
            layers: The layers to update, by default all that have the target.
            heads: The KV heads to update, by default all. In a recurrent layer, only their matrices.
            target: "keys", "values", "both", or "state" for recurrent layers. With all tokens and without
                `heads`, "both" copies recurrent layers too.
            whole_turns: Extend `spans` to whole turns.
        """
        validate_choice("target", target, TARGETS)
        self._check_comparable(other)
        pairs = zip(self.transcripts, self._select_tokens(spans, whole_turns), strict=True)
        masks = [mask[: row.stored_length] for row, mask in pairs]
        is_whole = validation.selects_whole_rows(self.transcripts, masks)
        layers = validation.select_spliced_layers(self.lm, layers, target, is_whole, heads is None)
        heads = validation.normalize_heads(self.lm, heads, layers)
        self._state = self._prefill().splice(other._get_full_cache(), masks, layers, heads, TARGETS[target])
        return self

    @guard_memory(REDUCE_ROW_COUNT)
    def diff(self, other: "Conversation") -> Difference:
        """Compare the cache with that of `other`, a conversation with the same model and token counts.

        Returns:
            Euclidean distances over all heads, by row, layer and ordinal. Empty slots have NaN. So do
            recurrent layers, whose distances are in `state`, by row and layer.
        """
        self._check_comparable(other)
        lengths = cache_updates.get_stored_lengths(self.transcripts)
        return comparison.compute_difference(self._get_full_cache(), other._get_full_cache(), lengths)

    @guard_memory(REDUCE_ROW_COUNT)
    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write all but the attacks and defenses to `folder`, a new or empty directory."""
        saved = serialization.SavedConversation(
            self.transcripts,
            self._get_full_cache(),
            self._example_ids,
            self._nonfinite_mask,
            self.steps,
            unpack_seed(self._plan.seed),
            self.lm.template_variables,
            self._state.restart_point,
        )
        serialization.write_conversation(self.lm, saved, folder)

    @classmethod
    @guard_memory(REDUCE_ROW_COUNT)
    def load(cls, lm: LanguageModel, folder: str | os.PathLike[str]) -> Self:
        """Read the conversation that `save` wrote to `folder`. `lm` must be the model that it had."""
        cls(lm)  # validates `lm`
        saved = serialization.read_conversation(lm, folder)
        chat = cls(
            lm, rows=len(saved.transcripts), seed=saved.seed, template_variables=saved.template_variables
        )
        chat.transcripts, chat.steps = saved.transcripts, saved.steps
        chat._example_ids, chat._nonfinite_mask = saved.example_ids, saved.nonfinite_mask
        chat._state = replace(chat._state, cache=saved.cache, restart_point=saved.restart_point)
        return chat

    def _apply_edit(self, transcripts: list[Transcript], changed_masks: list[TokenMask]) -> Self:
        """Replace the transcripts, and recompute the descendants of the tokens in `changed_masks`."""
        masks = list(map(masking.find_descendants, self.transcripts, changed_masks))
        self._state, self.transcripts = self._state.recompute_descendants(transcripts, masks), transcripts
        return self

    def _prefill(self) -> CacheState:
        self._state = self._state.prefill(self.transcripts)
        return self._state

    def _get_full_cache(self) -> Cache:
        """Return the cache with all due entries, and without a shared prefix."""
        return unshare_prefixes(self._prefill().cache)

    def _check_can_reply(self, row_mask: np.ndarray) -> None:
        if (empty_mask := row_mask & (self.lengths == 0)).any():
            raise MTIError(f"row {empty_mask.argmax()} is empty; add text with append or tell first")
        validation.check_span_names(self._plan.span_names, self.transcripts, self._future_span_names)
        for bound in self._plan.interventions:
            if isinstance(bound.intervention, Attack):
                bound.intervention.corruption.check_selection(self._example_ids, 0)

    def _check_comparable(self, other: "Conversation") -> None:
        has_same_model = isinstance(other, Conversation) and other.lm.config == self.lm.config
        if not has_same_model or len(other) != len(self):
            raise MTIError(f"other={other!r} is not a Conversation of {len(self)} rows with the same model")
        validation.check_aligned_rows(self.transcripts, other.transcripts)

    def _record_replies(
        self,
        result: DecodeResult,
        requested_mask: np.ndarray,
        active_mask: np.ndarray,
        name: str | None,
        stop_strings: Sequence[str],
    ) -> Generation:
        outputs = zip(self.transcripts, result.tokens, result.ends, result.stop_reasons, strict=True)
        replies = [
            append_reply(self.lm, row, tokens, end, stop_reason, name)
            if active_mask[index]
            else Reply(row, "", [], "nonfinite" if requested_mask[index] else "idle", 0)
            for index, (row, tokens, end, stop_reason) in enumerate(outputs)
        ]
        self.transcripts, texts, tokens, stop_reasons, step_counts = map(list, zip(*replies, strict=True))
        first_steps, self.steps = self.steps, self.steps + np.array(step_counts, np.int32)
        self._nonfinite_mask = self._nonfinite_mask | [reason == "nonfinite" for reason in stop_reasons]
        log = EventLog.from_batch(result.events, self._example_ids)
        warn_of_zero_gradients(log.zero_gradient_count)
        trace = log.build_trace_table() if self._trace else None
        texts = [cut_at_stop_string(text, stop_strings) for text in texts]
        view = EvictionView.from_cache(self.lm, self.tokens, self._state.cache) if self._trace else None
        return Generation(texts, tokens, stop_reasons, trace, log, first_steps, view)

    def _compute_reply_states(self, replies: PerRow) -> comparison.ReplyStates:
        pairs, transcripts = pair_with_rows(self.transcripts, replies), []
        self._check_can_reply(np.ones(len(self), bool))
        for index, (row, text) in enumerate(pairs):
            prompt = row.start_reply(self.lm)
            validation.check_reply_start(prompt, len(prompt), index)
            transcripts.append(prompt.append_content(self.lm, text or "", GENERATED))
        validation.check_token_limit(self.lm, list(map(len, transcripts)))
        # An unread conversation without hidden tokens is faster to read in one pass with its reply.
        if self._state.cache.capacity or not all(row.visible.all() for row in transcripts):
            self._prefill()
        state = self._state.discard_changed_entries(self.transcripts, transcripts)
        return comparison.compute_reply_states(state, transcripts)
