"""Free generation under attack."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mti_jax.api.eviction_view import EvictionView
from mti_jax.api.generation_result import Generation
from mti_jax.core.spec import validate_number
from mti_jax.engine.generation import Outputs, check_lengths, decode_examples
from mti_jax.engine.plan import Interventions, Plan
from mti_jax.engine.release import LOWER_BATCH_SIZE, guard_memory
from mti_jax.engine.sampling import Sampler
from mti_jax.inputs.cached_prompts import encode_cached_prompts
from mti_jax.inputs.detokenization import decode_continuation
from mti_jax.inputs.examples import Examples
from mti_jax.inputs.stop_strings import cut_at_stop_string, validate_stop_strings
from mti_jax.inputs.tokenization import Texts, check_model, encode_prompts
from mti_jax.interventions.event_tables import EventLog
from mti_models.cache.model_cache import Cache
from mti_models.language_model import LanguageModel, TemplateVariables


@guard_memory(LOWER_BATCH_SIZE)
def generate(
    lm: LanguageModel,
    prompts: Texts,
    attack: Interventions = None,
    *,
    defense: Interventions = None,
    max_new_tokens: int = 32,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    chat: bool = False,
    template_variables: TemplateVariables = None,
    images: Any = None,
    cache: Cache | None = None,
    eos_ids: int | Sequence[int] | None = None,
    stop_strings: str | Sequence[str] | None = None,
    seed: int = 0,
    examples: int | Sequence[int] | None = None,
    batch_size: int | None = None,
    trace: bool = False,
) -> Generation:
    """Continue each prompt while `attack` corrupts the cache.

    Args:
        lm: A decoder or an encoder-decoder.
        prompts: Strings, lists of token ids, or lists of chat messages. In an encoder-decoder, they are the
            encoder's input.
        attack: An intervention, a list of interventions, or None.
        defense: An intervention, a list of interventions, or None.
        max_new_tokens: The maximum number of tokens to generate per prompt.
        temperature: The sampling temperature; 0 selects greedy decoding.
        top_k: Sample only from this many most probable tokens.
        top_p: Sample only from the most probable tokens whose total probability reaches this value.
        chat: Render each string as a user turn with the model's chat template.
        template_variables: Variables for the chat template, such as `{"enable_thinking": True}`.
        images: For a vision model: one image for all prompts, or a directory or list with one item per
            prompt. An item is a path, a Pillow image, an array, a list of those, or None. A single prompt is
            repeated for each item.
        cache: A decoder's cache to start from, with one row or one per prompt. It isn't modified. Prompts
            follow its tokens, and may be empty; a chat prompt is instead the whole conversation.
        eos_ids: Token ids that end a row; by default the model's. `[]` disables early stopping.
        stop_strings: A row ends as soon as its new text contains one of these strings. Its text is cut
            before the string, and its tokens end with the one that completed it.
        seed: The seed of sampling and of the interventions' random streams.
        examples: The id that selects each row's random draws, or one id for all rows. By default, the row's
            index. Rows with equal ids share their draws. The result's tables still hold row indices.
        batch_size: The number of prompts per batch. By default, it is derived from the available memory.
        trace: Also record tables of every change to the cache, and of the evictions.

    Returns:
        A `Generation` with each prompt's new tokens, their text and the stop reason.

    Raises:
        MTIError: If an argument is invalid, a prompt plus `max_new_tokens` exceeds the context length, the
            attack would never fire, or a batch doesn't fit in memory.

    Examples:
        >>> mti.generate(lm, "One, two, three,", max_new_tokens=4).texts
        [' four, five,']
        >>> mti.generate(lm, "One, two, three,", stop_strings=["ve,"]).texts
        [' four, fi']
        >>> attack = mti.Attack(mti.Gaussian(5.0), layers=[3])
        >>> mti.generate(lm, "One, two, three,", attack, defense=mti.Checksum(), max_new_tokens=4).texts
        [' four, five,']
    """
    return generate_for_settings(
        lm,
        prompts,
        [(attack, defense)],
        Sampler(temperature, top_k, top_p),
        max_new_tokens=max_new_tokens,
        chat=chat,
        template_variables=template_variables,
        images=images,
        cache=cache,
        eos_ids=eos_ids,
        stop_strings=stop_strings,
        seed=seed,
        example_ids=examples,
        batch_size=batch_size,
        trace=trace,
    )[0]


def generate_for_settings(
    lm: LanguageModel,
    prompts: Texts,
    settings: Sequence[tuple[Interventions, Interventions]],
    sampler: Sampler,
    *,
    max_new_tokens: int,
    chat: bool,
    template_variables: TemplateVariables = None,
    images: Any,
    cache: Cache | None = None,
    eos_ids: int | Sequence[int] | None = None,
    stop_strings: str | Sequence[str] | None = None,
    seed: int,
    example_ids: int | Sequence[int] | None = None,
    batch_size: int | None,
    trace: bool,
) -> list[Generation]:
    """Run `generate` for each (attack, defense) pair in `settings`. They share each batch's prefill."""
    check_model(lm, "generate", "decoder", "encoder-decoder")
    lm = lm.with_template_variables(template_variables)
    max_new_tokens = validate_number("max_new_tokens", max_new_tokens, int, low=1)
    stop_strings = validate_stop_strings(stop_strings)
    if cache is None:
        examples = encode_prompts(lm, prompts, chat, images).with_ids(example_ids)
    else:
        examples = encode_cached_prompts(lm, cache, prompts, chat, images).with_ids(example_ids)
    stop_ids = np.ravel(lm.eos_ids if eos_ids is None else eos_ids)
    if eos_ids is not None and len(stop_ids):
        lm.check_tokens(stop_ids, "eos_ids")
    check_lengths(lm, examples.lengths, max_new_tokens)
    plans = [Plan.build_validated(lm, *pair, seed, examples.get_bounds(max_new_tokens)) for pair in settings]
    outputs: list[Outputs] = [{} for _ in plans]
    logs = [EventLog() for _ in plans]
    for batch in decode_examples(
        lm, examples, plans, max_new_tokens, stop_ids, batch_size, sampler, trace, stop_strings=stop_strings
    ):
        outputs[batch.setting] |= batch.outputs
        logs[batch.setting].extend(batch.log)
    return [
        _build_generation(lm, examples, *pair, trace, stop_strings)
        for pair in zip(outputs, logs, strict=True)
    ]


def _build_generation(
    lm: LanguageModel,
    examples: Examples,
    outputs: Outputs,
    log: EventLog,
    trace: bool,
    stop_strings: Sequence[str],
) -> Generation:
    new_tokens = [outputs[index][0] for index in range(len(examples))]
    stop_reasons = [outputs[index][1] for index in range(len(examples))]
    pairs = list(zip(examples.tokens, new_tokens, strict=True))
    texts = None
    if lm.tokenizer is not None:
        texts = [cut_at_stop_string(decode_continuation(lm, *pair), stop_strings) for pair in pairs]
    if not trace:
        return Generation(texts, new_tokens, stop_reasons, None, log)
    view = EvictionView.from_log(lm, [[*prompt, *tokens] for prompt, tokens in pairs], log)
    return Generation(texts, new_tokens, stop_reasons, log.build_trace_table(), log, _eviction_view=view)
