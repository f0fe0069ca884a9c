"""Truncate the texts in a prompt until it fits a token budget."""

from collections.abc import Callable

from mti_jax.inputs.segments import tokenize_data
from mti_models.errors import MTIError
from mti_models.language_model import LanguageModel


def truncate_texts(
    lm: LanguageModel,
    texts: list[str],
    count_tokens: Callable[[list[str]], int],
    token_budget: int,
    example_id: int,
) -> list[str]:
    """Remove the ends of `texts` until `count_tokens` of their prompt is at most `token_budget`."""
    texts = list(texts)
    while (excess := count_tokens(texts) - token_budget) > 0:
        if not (text := max(texts, key=len, default="")):
            raise build_length_error(example_id, token_budget + excess, token_budget)
        # The longest text loses only its share of the excess, and the lengths are then compared again.
        token_starts = [token.start for token in tokenize_data(lm, text)] or [0]
        end = token_starts[max(0, len(token_starts) - -(-excess // len(texts)))]
        texts[texts.index(text)] = text[: min(end, len(text) - 1)].rstrip()
    return texts


def build_length_error(example_id: int, token_count: int, token_budget: int) -> MTIError:
    return MTIError(
        f"example {example_id} takes {token_count} tokens without its context, and {max(token_budget, 0)} "
        "are available; a question is never truncated, so raise max_tokens if the model allows"
    )
