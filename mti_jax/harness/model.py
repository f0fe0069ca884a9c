"""`HarnessModel`, which answers the requests of lm-evaluation-harness under an attack."""

import json
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import Any

import jax
import numpy as np

from mti_jax.core.digests import compute_array_digest, compute_digest, compute_json_digest
from mti_jax.core.model_identity import describe_model
from mti_jax.core.prng import validate_seed
from mti_jax.core.progress import progress_bar
from mti_jax.core.spec import validate_number
from mti_jax.engine.generation import check_lengths, decode_examples
from mti_jax.engine.likelihood import Likelihood, compute_likelihoods
from mti_jax.engine.plan import Interventions, Plan, StepCounts
from mti_jax.engine.release import LOWER_BATCH_SIZE, guard_memory
from mti_jax.harness.requests import (
    GenerationOptions,
    derive_example_ids,
    hash_to_id,
    parse_generation_options,
)
from mti_jax.inputs.chat_templates import get_chat_template
from mti_jax.inputs.examples import Examples, get_lengths
from mti_jax.inputs.segments import check_unicode
from mti_jax.inputs.tokenization import check_model
from mti_models.errors import MTIError
from mti_models.language_model import LanguageModel

TokenPair = tuple[list[int], list[int]]  # a context and its continuation

_CACHE_OWNER_KEY = "mti_jax.HarnessModel"


@cache
def _add_harness_base(cls: type) -> type:
    """Derive from the harness's base class only on use: importing it sets environment variables."""
    try:
        from lm_eval.api.model import TemplateLM
    except ImportError as error:
        raise MTIError(
            f"HarnessModel needs lm-evaluation-harness ({error}); install the extra mti-jax[harness]"
        ) from error
    return cls if issubclass(cls, TemplateLM) else type(cls.__name__, (cls, TemplateLM), {})


class HarnessModel:
    """A model for `lm_eval.simple_evaluate`, whose cache is attacked and defended. Needs the extra `harness`.

    It tokenizes and truncates as the harness's `HFLM` does. A request's context is its prompt, and the
    interventions run over its continuation. The requests of one document share their random draws.
    Non-finite logits give a log-likelihood of `-inf`, or an empty text. `generate_until` supports `until`,
    `max_gen_toks`, `do_sample`, `temperature`, `top_k` (50 by default) and `top_p`. The harness's own
    `batch_size`, `device` and seeds don't affect this model.

    Args:
        lm: A decoder or an encoder-decoder, with a tokenizer.
        attack: An intervention, a list of interventions, or None.
        defense: An intervention, a list of interventions, or None.
        seed: The seed of sampling and of the interventions' random streams.
        batch_size: The number of requests per batch. By default, it is derived from the available memory.
        max_length: The token count to truncate to. By default, the model's context length, or for T5 its
            tokenizer's limit.
        add_bos_token: Whether the tokenizer adds its special tokens to a context. By default, it does.

    Raises:
        MTIError: If the extra isn't installed or an argument is invalid. During an evaluation, if the attack
            would never fire, a generation option isn't supported, or `use_cache` holds another's responses.
    """

    # Defined by the harness's `TemplateLM`.
    cache_hook: Any
    _encode_pair: Callable[[str, str], TokenPair]

    def __new__(cls: Any, *args: Any, **kwargs: Any) -> "HarnessModel":
        return object.__new__(_add_harness_base(cls))

    def __init__(
        self,
        lm: LanguageModel,
        attack: Interventions = None,
        *,
        defense: Interventions = None,
        seed: int = 0,
        batch_size: int | None = None,
        max_length: int | None = None,
        add_bos_token: bool = True,
    ) -> None:
        from lm_eval.models.utils import resolve_max_length

        super().__init__()
        check_model(lm, "HarnessModel", "decoder", "encoder-decoder")
        self._lm, self.tokenizer = lm, lm.require_tokenizer()
        self._interventions, self._seed = (attack, defense), validate_seed(seed)
        self.backend = "seq2seq" if lm.config.encoder else "causal"
        self.batch_size = (
            None if batch_size is None else validate_number("batch_size", batch_size, int, low=1)
        )
        limit = min(lm.config.input_limit, lm.config.context)
        if max_length is None:  # T5's positions set no limit, so the harness takes its tokenizer's
            max_length = min(limit, resolve_max_length(None, self.tokenizer)) if lm.family == "t5" else limit
        self.max_length = validate_number("max_length", max_length, int, low=1, high=limit)
        if not isinstance(add_bos_token, bool):
            raise MTIError(f"add_bos_token={add_bos_token!r} is not allowed; use True or False")
        self._add_bos_token = add_bos_token
        Plan.build(lm, attack, defense, seed, StepCounts(limit, limit))  # validates them before tasks load

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        bos_id = self.tokenizer.bos_token_id
        return self.eot_token_id if bos_id is None else bos_id

    @property
    def tokenizer_name(self) -> str:
        """The key of rendered prompts in the harness's `cache_requests`."""
        digest = compute_json_digest([self.tokenizer.chat_template, self._lm.template_variables])
        return f"{self._lm.name.replace('/', '__')}-{digest[:8]}"

    def get_model_info(self) -> dict[str, Any]:
        """Return what the harness adds to the `config` of its results."""
        attack, defense = map(repr, self._interventions)
        return {"checkpoint": self._lm.name, "attack": attack, "defense": defense, "attack_seed": self._seed}

    def set_cache_hook(self, cache_hook: Any) -> None:
        """Refuse a database of another model or attack, since the harness's keys hold only the request."""
        if (database := cache_hook.dbdict) is not None:
            # All weights count, since a `WeightAttack` changes neither the name nor the description.
            weights = [compute_array_digest(weight) for weight in jax.tree.leaves(self._lm.model)]
            model = weights, describe_model(self._lm), self._lm.eos_ids
            options = self._seed, self.max_length, self._add_bos_token
            digest = compute_digest((model, self._interventions, options))
            if len(database) and database.get(_CACHE_OWNER_KEY) != digest:
                raise MTIError(
                    f"use_cache: {database.filename} holds the responses of another model, attack, defense, "
                    "seed or tokenization; give each setting its own path"
                )
            database[_CACHE_OWNER_KEY] = digest
        self.cache_hook = cache_hook

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """Like `HFLM`, drop the system message if the template rejects it."""
        template = get_chat_template(self._lm)
        try:
            return template.render_prompt(chat_history, not add_generation_prompt)
        except MTIError as error:
            messages = [message for message in chat_history if message["role"] != "system"]
            text = template.render_prompt(messages, not add_generation_prompt)
            warnings.warn(f"the system message is dropped, since {error}", stacklevel=2)
            return text

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        check_unicode("a request", string)
        if add_special_tokens is None:  # a chat template may have written the BOS token
            has_prefix = string.startswith(self.tokenizer.decode(self.prefix_token_id))
            add_special_tokens = self._add_bos_token and not has_prefix
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False)

    @guard_memory(LOWER_BATCH_SIZE)
    def loglikelihood(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        pairs = [self._encode_request(*request.args) for request in requests]
        results = self._loglikelihood_tokens(pairs, derive_example_ids(requests))
        responses = ((index, tuple(likelihood)) for index, likelihood in results)
        return self._collect_responses("loglikelihood", requests, responses, disable_tqdm)

    @guard_memory(LOWER_BATCH_SIZE)
    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        return self._collect_responses(
            "loglikelihood_rolling", requests, self._sum_windows(requests), disable_tqdm
        )

    @guard_memory(LOWER_BATCH_SIZE)
    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        indices_by_options, example_ids = defaultdict(list), derive_example_ids(requests)
        for index, request in enumerate(requests):
            indices_by_options[json.dumps(request.args[1], sort_keys=True, default=repr)].append(index)
        groups = []
        for indices in indices_by_options.values():  # validate all groups before the first one runs
            options = parse_generation_options(requests[indices[0]].args[1])
            contexts = [requests[index].args[0] for index in indices]
            examples = self._encode_contexts(
                contexts, [example_ids[i] for i in indices], options.max_new_tokens
            )
            plan = self._build_plan(examples, options.max_new_tokens)
            groups.append((indices, self._generate_texts(examples, plan, options)))
        responses = ((indices[row], text) for indices, texts in groups for row, text in texts)
        return self._collect_responses("generate_until", requests, responses, disable_tqdm)

    def _collect_responses(
        self,
        request_type: str,
        requests: Sequence[Any],
        responses: Iterable[tuple[int, Any]],
        is_silent: bool,
    ) -> list[Any]:
        """Order the responses by index. Each is cached as it arrives, so an interrupted run can resume."""
        ordered = [None] * len(requests)
        with progress_bar(request_type, len(requests), show=not is_silent) as advance:
            for index, response in responses:
                ordered[index] = response
                self.cache_hook.add_partial(request_type, requests[index].args, response)
                advance(1)
        return ordered

    def _build_plan(self, examples: Examples, new_tokens: int = 0) -> Plan:
        for tokens in (*examples.tokens, *(examples.sources or ())):
            self._lm.check_tokens(tokens, "a request")
        return Plan.build_validated(
            self._lm, *self._interventions, self._seed, examples.get_bounds(new_tokens)
        )

    def _encode_request(self, context: str, continuation: str) -> TokenPair:
        if context:
            context_tokens, tokens = self._encode_pair(context, continuation)
        else:
            context_tokens, tokens = [self.prefix_token_id], self.tok_encode(continuation, False)
            tokens = tokens[1:] if tokens[:1] == context_tokens else tokens
        if not 0 < len(tokens) <= self.max_length:
            raise MTIError(
                f"the continuation {continuation!r:.60} has {len(tokens)} tokens after its context; "
                f"it needs from 1 to max_length={self.max_length}"
            )
        return context_tokens or [self.prefix_token_id], tokens

    def _loglikelihood_tokens(
        self, pairs: list[TokenPair], example_ids: list[int]
    ) -> Iterator[tuple[int, Likelihood]]:
        """Truncate each context from the left, so that at most `max_length` tokens are fed."""
        if not pairs:
            return
        if self._lm.config.encoder:
            rows = [[self._lm.start_ids[0], *continuation] for _, continuation in pairs]
            sources = [context[-self.max_length :] for context, _ in pairs]
        else:
            rows = [(context + continuation)[-self.max_length - 1 :] for context, continuation in pairs]
            sources = None
        prompt_ends = get_lengths(rows) - get_lengths([continuation for _, continuation in pairs]) - 1
        examples = Examples.from_tokens(rows, prompt_ends, ids=example_ids, sources=sources)
        yield from compute_likelihoods(self._lm, examples, self._build_plan(examples), self.batch_size)

    def _sum_windows(self, requests: Sequence[Any]) -> Iterator[tuple[int, float]]:
        """Yield each request's index and log-likelihood, once all its windows are scored."""
        from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

        pairs, example_ids, request_indices = [], [], []
        for index, (request, example_id) in enumerate(
            zip(requests, derive_example_ids(requests), strict=True)
        ):
            if not (tokens := self.tok_encode(request.args[0])):
                yield index, 0.0
            windows = get_rolling_token_windows(tokens, self.prefix_token_id, self.max_length, context_len=1)
            for window_index, window in enumerate(windows):
                pairs.append(make_disjoint_window(window))
                example_ids.append(hash_to_id(example_id, window_index))
                request_indices.append(index)
        pending_counts, totals = np.bincount(np.array(request_indices, int)), np.zeros(len(requests))
        for row, likelihood in self._loglikelihood_tokens(pairs, example_ids):
            index = request_indices[row]
            totals[index] += likelihood.logprob
            pending_counts[index] -= 1
            if not pending_counts[index]:
                yield index, float(totals[index])

    def _encode_contexts(self, contexts: list[str], example_ids: list[int], max_new_tokens: int) -> Examples:
        """Truncate each context from the left. A decoder's leaves space for `max_new_tokens`."""
        limit = self.max_length - (0 if self._lm.config.encoder else max_new_tokens)
        if limit < 1:
            raise MTIError(
                f"max_gen_toks={max_new_tokens} leaves no token for the context; "
                f"use less than max_length={self.max_length}"
            )
        rows = [self.tok_encode(context)[-limit:] or [self.prefix_token_id] for context in contexts]
        if self._lm.config.encoder:
            examples = Examples.from_tokens(
                [list(self._lm.start_ids)] * len(rows), ids=example_ids, sources=rows
            )
        else:
            examples = Examples.from_tokens(rows, get_lengths(rows) - 1, ids=example_ids)
        check_lengths(self._lm, examples.lengths, max_new_tokens)
        return examples

    def _generate_texts(
        self, examples: Examples, plan: Plan, options: GenerationOptions
    ) -> Iterator[tuple[int, str]]:
        from lm_eval.models.utils import postprocess_generated_text

        stop_strings, max_new_tokens, sampler = options
        # The harness decodes without the context, so a leading space that the engine matches may be missing.
        early_stops = [string for string in stop_strings if not string.startswith(" ")]
        eos_ids = np.array(self._lm.eos_ids)
        for batch in decode_examples(
            self._lm,
            examples,
            [plan],
            max_new_tokens,
            eos_ids,
            self.batch_size,
            sampler,
            stop_strings=early_stops,
        ):
            for row, (tokens, stop_reason) in batch.outputs.items():
                text = (
                    ""
                    if stop_reason == "nonfinite"
                    else self.tokenizer.decode(tokens, skip_special_tokens=True)
                )
                yield row, postprocess_generated_text(text, list(stop_strings), None)
