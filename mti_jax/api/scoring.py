"""Teacher-forced scoring, against the clean run."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from mti_jax.api.eviction_view import EvictionView, TracedEvictions
from mti_jax.core.spec import validate_number
from mti_jax.core.spec_parser import get_run_label
from mti_jax.engine.plan import Interventions, Plan, normalize_interventions
from mti_jax.engine.release import LOWER_BATCH_SIZE, guard_memory
from mti_jax.engine.scoring import score_plans
from mti_jax.inputs.cached_prompts import encode_cached_texts
from mti_jax.inputs.tokenization import Texts, check_model, encode_scored_texts
from mti_jax.interventions.event_tables import EventLog
from mti_jax.metrics.metric import CACHE_BYTES
from mti_jax.metrics.text_metrics import compute_text_metrics
from mti_models.cache.model_cache import Cache
from mti_models.errors import MTIError, suggest_alternatives
from mti_models.html_tables import render_html_table
from mti_models.language_model import LanguageModel, TemplateVariables

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes


_AXIS_LABELS = {
    "kl": "KL(clean || {}), nats",
    "logprobs": "log-probability, nats",
    "entropy": "entropy, nats",
}
_HTML_COLUMNS = [
    "kl",
    "perplexity",
    "clean_perplexity",
    "top1_agreement",
    "relative_norm",
    "alarms",
    "nonfinite",
]


@dataclass(frozen=True, repr=False)
class Scores(TracedEvictions):
    """The result of `score`: for each text, one value per scored token.

    Attributes:
        tokens: The ids of the scored tokens.
        logprobs: Their log-probabilities under the attack.
        clean_logprobs: Their log-probabilities in the clean run.
        kl: KL(clean || attacked), in nats.
        entropy: The entropy of the attacked prediction, in nats.
        clean_entropy: The entropy of the clean prediction, in nats.
        trace: A table of every change to the cache, if `trace=True`.
    """

    tokens: list[list[int]]
    logprobs: list[np.ndarray]
    clean_logprobs: list[np.ndarray]
    kl: list[np.ndarray]
    entropy: list[np.ndarray]
    clean_entropy: list[np.ndarray]
    _text_metrics: list[dict[str, float]]
    _log: EventLog
    _tokenizer: Any
    _run_label: str
    trace: "pd.DataFrame | None" = None
    _eviction_view: EvictionView | None = None

    @cached_property
    def alarms(self) -> "pd.DataFrame":
        """A row for each entry that a defense flagged: example, step, defense, layer, position and cache."""
        return self._log.build_alarm_table()

    @cached_property
    def events(self) -> "pd.DataFrame":
        """A row for each example, and a column for each name of an `Event` that a hook returned."""
        return self._log.build_event_table()

    @property
    def metrics(self) -> "pd.DataFrame":
        """A row for each text, with the same metrics that a sweep returns."""
        import pandas as pd  # slow to import

        return pd.DataFrame(self._text_metrics).rename_axis("example")

    def plot(self, metric: str = "kl", *, example: int = 0, ax: "Axes | None" = None) -> "Axes":
        """Plot one text's metric, token by token.

        Args:
            metric: "kl", "logprobs" or "entropy".
            example: The index of the text.
            ax: The axes to draw on; by default, those of a new figure.

        Returns:
            The axes.

        Raises:
            MTIError: If `metric` is unknown or `example` is out of range.
        """
        from mti_jax.plotting.charts import plot_token_series

        if metric not in _AXIS_LABELS:
            raise MTIError(f"can't plot metric={metric!r}; {suggest_alternatives(metric, _AXIS_LABELS)}")
        example = validate_number("example", example, int, high=len(self.tokens) - 1)
        runs = ({} if metric == "kl" else {"clean": f"clean_{metric}"}) | {self._run_label: metric}
        token_texts = (
            [self._tokenizer.decode([token]) for token in self.tokens[example]] if self._tokenizer else []
        )
        series = {run: getattr(self, name)[example] for run, name in runs.items()}
        return plot_token_series(series, token_texts, _AXIS_LABELS[metric].format(self._run_label), ax)

    def _repr_html_(self) -> str:
        return render_html_table(repr(self), self.metrics[_HTML_COLUMNS]) + self._render_evictions()

    def __repr__(self) -> str:
        kl = np.concatenate(self.kl)
        return f"Scores({len(self.tokens)} texts, {len(kl)} tokens, mean KL {kl.mean():.4g})"


@guard_memory(LOWER_BATCH_SIZE)
def score(
    lm: LanguageModel,
    texts: Texts,
    attack: Interventions = None,
    *,
    defense: Interventions = None,
    prompt: Texts | None = None,
    chat: bool = False,
    template_variables: TemplateVariables = None,
    images: Any = None,
    cache: Cache | None = None,
    seed: int = 0,
    examples: int | Sequence[int] | None = None,
    batch_size: int | None = None,
    trace: bool = False,
) -> Scores:
    """Feed each text to a clean and an attacked run, and compare their next-token predictions.

    Args:
        lm: A decoder or an encoder-decoder.
        texts: Strings or lists of token ids. Without `prompt`, every token after the first is scored.
        attack: An intervention, a list of interventions, or None.
        defense: An intervention, a list of interventions, or None.
        prompt: One prompt for all texts, or one per text. It is prefilled clean, and every token of the text
            is scored. Strings are concatenated without a separator, so a text usually starts with a space.
            In an encoder-decoder, the prompt is the encoder's input.
        chat: Render `prompt` as a user turn, and score the text as the reply.
        template_variables: As in `generate`.
        images: As in `generate`. They are part of the prompt, or the whole prompt if `prompt` is None.
        cache: As in `generate`. Its tokens precede `prompt`, and the clean run starts from it too.
        seed: The seed of the interventions' random streams.
        examples: As in `generate`. Give the choices of one question the same id.
        batch_size: The number of texts per batch. By default, it is derived from the available memory.
        trace: Also record tables of every change to the cache, and of the evictions.

    Returns:
        `Scores`, with per-token arrays and a table of per-text metrics.

    Raises:
        MTIError: If an argument is invalid, a text has no token to score or exceeds the context length, the
            attack would never fire, or a batch doesn't fit in memory.

    Examples:
        >>> attack = mti.Attack(mti.Gaussian(1.0), layers=[3])
        >>> scores = mti.score(lm, " left at dawn", attack, prompt="The ferry")
        >>> scores.kl[0].shape, bool(scores.kl[0].mean() > 0)
        ((3,), True)
    """
    check_model(lm, "scoring", "decoder", "encoder-decoder")
    lm = lm.with_template_variables(template_variables)
    if cache is None:
        inputs = encode_scored_texts(lm, texts, prompt, chat, images).with_ids(examples)
    else:
        inputs = encode_cached_texts(lm, cache, texts, prompt, chat, images).with_ids(examples)
    plan = Plan.build_validated(lm, attack, defense, seed, inputs.get_bounds())
    cache_bytes = plan.count_cache_bytes(
        lm, inputs.lengths - 1, inputs.source_lengths, inputs.prompt_ends, inputs.spans
    )
    results = sorted(score_plans(lm, inputs, [plan], batch_size, trace), key=lambda result: result.example)
    log, text_metrics = EventLog(), []
    for result, byte_count in zip(results, cache_bytes, strict=True):
        log.extend(result.log)
        metrics = compute_text_metrics(result.clean, result.attacked, result.statistics)
        text_metrics.append(metrics | {CACHE_BYTES.name: float(byte_count)})
    return Scores(
        tokens=[tokens[end + 1 :] for tokens, end in zip(inputs.tokens, inputs.prompt_ends, strict=True)],
        logprobs=[np.asarray(result.attacked.logprobs) for result in results],
        clean_logprobs=[np.asarray(result.clean.logprobs) for result in results],
        kl=[np.asarray(result.attacked.kl) for result in results],
        entropy=[np.asarray(result.attacked.entropy) for result in results],
        clean_entropy=[np.asarray(result.clean.entropy) for result in results],
        _text_metrics=text_metrics,
        _tokenizer=lm.tokenizer,
        _run_label=get_run_label(
            normalize_interventions("attack", attack), normalize_interventions("defense", defense)
        ),
        _log=log,
        trace=log.build_trace_table() if trace else None,
        _eviction_view=EvictionView.from_log(lm, inputs.tokens, log) if trace else None,
    )
