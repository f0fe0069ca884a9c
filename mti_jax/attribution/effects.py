"""Attribute a prediction to cache entries, by replacing them with another prompt's or with zeros."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from mti_jax.attribution.axes import AXIS_NAMES, EffectAxes
from mti_jax.attribution.cache_effects import CacheEffects
from mti_jax.attribution.effect_metric import EffectMetric, compute_next_logprobs
from mti_jax.attribution.gradients import Quadrature, compute_gradient_effects
from mti_jax.attribution.inputs import encode_attributed_prompts, encode_counterfactuals, encode_single_tokens
from mti_jax.attribution.patching import PatchedStep, compute_patch_effects
from mti_jax.core.padding import round_up_length
from mti_jax.core.progress import progress_bar
from mti_jax.core.spec import validate_choice, validate_number
from mti_jax.engine.batching import Batch, plan_batches
from mti_jax.engine.memory import Workload
from mti_jax.engine.metric_evaluation import run_metric
from mti_jax.engine.prefill import prefill_prompts
from mti_jax.engine.release import LOWER_BATCH_SIZE, guard_memory
from mti_jax.inputs.detokenization import decode_token_texts
from mti_jax.inputs.examples import Examples, count_common_prefix
from mti_jax.inputs.tokenization import Texts, check_model
from mti_jax.metrics.logprob_metrics import LogprobMetric, MetricFunction, bind_metric
from mti_models.errors import MTIError
from mti_models.language_model import LanguageModel, TemplateVariables
from mti_models.transformer import Transformer

Method = Literal["patch", "gradient", "integrated_gradients"]
SingleTokens = str | int | Sequence[str | int]

_DEFAULT_STEPS, _MAX_STEPS = 32, 1024
# Integrated gradients warn if their sum misses the total effect by more than both of these.
_RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE = 0.05, 0.01


@guard_memory(LOWER_BATCH_SIZE)
def attribute_cache(
    lm: LanguageModel,
    prompts: Texts,
    target: SingleTokens | None = None,
    counterfactual: Texts | None = None,
    *,
    method: Method = "patch",
    by: str | Sequence[str] = ("layer", "head"),
    layers: Sequence[int] | None = None,
    distractor: SingleTokens | None = None,
    metric: MetricFunction | None = None,
    steps: int | None = None,
    chat: bool = False,
    template_variables: TemplateVariables = None,
    batch_size: int | None = None,
    progress: bool = True,
) -> CacheEffects:
    """Measure how much the next token's log-probability depends on each part of the cache.

    An effect is the change in that number when some entries are replaced by the counterfactual's, or by zeros
    without one. So a negative effect marks entries that support `target`. The entries are those stored before
    step 0: of all of a prompt's tokens but the last.

    Args:
        lm: A decoder.
        prompts: As in `generate`.
        target: A string of one token or a token id, or a list with one for each prompt. By default, each
            prompt's most likely next token.
        counterfactual: One text, or one for each prompt, with as many tokens as that prompt.
        method: "patch" runs each replacement, and is exact. "gradient" estimates all effects to first order
            from one backward pass. "integrated_gradients" divides the effect of replacing everything.
        by: The axes of the result: any of "layer", "head" (a KV head), "position" and "target" (keys or
            values). An effect covers all entries along the others.
        layers: The layers whose entries are replaced. By default, all.
        distractor: A second token, given as `target` is. The metric is then the target's logit minus its.
        metric: A `function(clean, attacked)` to use instead, as in `sweep`. It takes log-probabilities of the
            shape (1, vocabulary), and may declare `tokens`, the target's id, and `example`.
        steps: The number of points at which "integrated_gradients" takes the gradient. By default, 32.
        chat: As in `generate`.
        template_variables: As in `generate`.
        batch_size: Prompts per batch; by default, as many as are useful and fit in memory.
        progress: Show a progress bar, in a terminal or a notebook.

    Returns:
        An `xarray.DataArray` with the axis "example" and those in `by`, which is NaN past a prompt's end
        and for a head that a layer lacks, and infinite where the metric isn't finite. Its coordinates are
        each example's `target_token`, `clean_value` of the metric and `total_effect` of replacing everything,
        and each position's `token` and `counterfactual_token`.

    Raises:
        MTIError: If an argument is invalid, `target` is several tokens, a counterfactual's token count
            differs from its prompt's, or a layer lacks an axis in `by`.

    Examples:
        >>> effects = mti.attribute_cache(lm, "The tide came", " in", "The rain came")
        >>> dict(effects.sizes)
        {'example': 1, 'layer': 6, 'head': 12}
    """
    check_model(lm, "attribute_cache", "decoder")
    lm, axes = lm.with_template_variables(template_variables), EffectAxes.build(lm, by, layers)
    quadrature, examples = _build_quadrature(method, steps), encode_attributed_prompts(lm, prompts, chat)
    if metric is not None and not callable(metric):
        raise MTIError(f"metric={metric!r:.80} must be a function(clean, attacked) of log-probabilities")
    if metric is not None and distractor is not None:
        raise MTIError("metric and distractor were both passed; pass at most one")
    name = getattr(metric, "__name__", "metric").replace("<lambda>", "metric")
    attribution = _Attribution(
        lm.model.flatten_parts(),
        examples,
        None if counterfactual is None else encode_counterfactuals(lm, counterfactual, examples, chat),
        None if target is None else encode_single_tokens(lm, "target", target, len(examples)),
        None if distractor is None else encode_single_tokens(lm, "distractor", distractor, len(examples)),
        None if metric is None else bind_metric(name, metric, lm.config.vocab_size, [1]),
        axes,
        quadrature,
    )
    with np.errstate(invalid="ignore"):  # a metric may be infinite
        results = attribution.run_batches(batch_size, progress)
        if method == "integrated_gradients":
            _check_completeness(results)
    description = name if metric else "log-probability" if distractor is None else "logit difference"
    attributes = {"long_name": f"change in {description}", "method": method}
    return _label_results(lm, attribution, results).assign_attrs(attributes)


class _Results(NamedTuple):
    effects: Float[np.ndarray, "rows targets layers heads positions"]
    clean_values: Float[np.ndarray, "rows"]
    total_effects: Float[np.ndarray, "rows"]
    target_ids: Int[np.ndarray, "rows"]


@dataclass(frozen=True)
class _Attribution:
    """The validated arguments of one call."""

    model: Transformer
    examples: Examples
    counterfactuals: Examples | None
    target_ids: np.ndarray | None
    distractor_ids: np.ndarray | None
    user_metric: LogprobMetric | None
    axes: EffectAxes
    quadrature: Quadrature | None  # None for exact patching

    def run_batches(self, batch_size: int | None, show_progress: bool) -> _Results:
        entry_counts, count = self.examples.prompt_ends, len(self.examples)
        capacity = round_up_length(entry_counts.max())
        workload = Workload(
            "patch" if self.quadrature is None else "differentiate",
            capacity,
            prompt_tokens=capacity,
            setting_count=len(
                self.quadrature.points if self.quadrature else self.axes.list_patches(range(capacity))
            ),
            cache_copies=1,  # the donor
        )
        effects = np.zeros(self.axes.compute_shape(count, entry_counts.max()), np.float32)
        clean_values, total_effects = np.zeros((2, count), np.float32)
        results = _Results(effects, clean_values, total_effects, np.zeros(count, np.int32))
        batches = plan_batches(self.model, entry_counts, workload, batch_size)
        with progress_bar("Attributing", len(batches), show_progress, delay_seconds=1) as advance:
            for batch in batches:
                batch_effects, *columns = (x[: len(batch.indices)] for x in self._run_batch(batch, advance))
                position_count = min(effects.shape[-1], batch_effects.shape[-1])
                effects[batch.indices, ..., :position_count] = batch_effects[..., :position_count]
                for column, values in zip(results[1:], columns, strict=True):
                    column[batch.indices] = values
        return results

    def _run_batch(self, batch: Batch, advance: Callable[[float], None]) -> _Results:
        rows, stack_size = batch.padded_indices, batch.workload.setting_count
        step = self._prefill_step(rows)
        logprobs = compute_next_logprobs(self.model.unembedding, step.endpoints[-1])
        metric = self._bind_metric(rows, logprobs[0])
        clean_values, donor_values = np.asarray(metric.evaluate_logprobs(logprobs))
        if self.quadrature is None:
            # The entries of a prefix that a prompt shares with its counterfactual are equal.
            starts = np.zeros(len(rows), int)
            if self.counterfactuals is not None:
                pairs = self.examples[rows].tokens, self.counterfactuals[rows].tokens
                starts[:] = list(map(count_common_prefix, *pairs))
            positions = range(starts.min(), self.examples.prompt_ends[rows].max())
            effects = compute_patch_effects(
                step, metric, clean_values, self.axes, positions, stack_size, advance
            )
            if "position" in self.axes.names:
                np.copyto(effects, 0, where=np.arange(positions.stop) < starts.reshape(-1, 1, 1, 1, 1))
        else:
            effects = compute_gradient_effects(step, metric, self.quadrature, self.axes, stack_size, advance)
        return _Results(effects, clean_values, donor_values - clean_values, np.asarray(metric.target_ids))

    def _prefill_step(self, rows: np.ndarray) -> PatchedStep:
        examples = self.examples[rows]
        sizes = examples.prompt_ends, round_up_length(examples.prompt_ends.max())
        cache = prefill_prompts(self.model, examples, *sizes)
        if self.counterfactuals is None:
            arrays = jax.tree.map(jnp.zeros_like, cache.get_arrays())
        else:
            arrays = prefill_prompts(self.model, self.counterfactuals[rows], *sizes).get_arrays()
        for index, layer_arrays in enumerate(arrays):
            if index not in self.axes.head_counts:
                layer_arrays.clear()
            if "head" in self.axes.names:  # a recurrent layer's heads share its channels
                layer_arrays.pop("convolution_tail", None)
        token = np.array([tokens[-1] for tokens in examples.tokens], np.int32)
        return PatchedStep.build(self.model, cache, cache.replace_arrays(arrays), token)

    def _bind_metric(self, rows: np.ndarray, clean: Float[Any, "batch vocab"]) -> EffectMetric:
        target_ids: Any = np.asarray(clean).argmax(1) if self.target_ids is None else self.target_ids[rows]
        distractor_ids: Any = None if self.distractor_ids is None else self.distractor_ids[rows]
        indices: Any = rows.astype(np.int32)
        if self.user_metric is None:
            return EffectMetric(target_ids, distractor_ids, indices, clean, None)
        operands = clean[None], clean[None], np.ones((1, len(rows)), bool), target_ids, indices
        run_metric(self.user_metric, operands, 1, len(rows))  # raises for an index out of range
        return EffectMetric(target_ids, None, indices, clean, self.user_metric.programs[1])


def _build_quadrature(method: Method, steps: int | None) -> Quadrature | None:
    validate_choice("method", method, get_args(Method))
    if method == "integrated_gradients":
        point_count = _DEFAULT_STEPS if steps is None else validate_number("steps", steps, int, 1, _MAX_STEPS)
        return Quadrature.create_gauss_legendre(point_count)
    if steps is not None:
        raise MTIError(f'steps={steps!r} has no effect with method={method!r}; use "integrated_gradients"')
    return Quadrature.create_clean_point() if method == "gradient" else None


def _check_completeness(results: _Results) -> None:
    sums, totals = results.effects.sum((1, 2, 3, 4)), results.total_effects
    tolerances = np.maximum(_RELATIVE_TOLERANCE * np.abs(totals), _ABSOLUTE_TOLERANCE)
    if len(indices := np.flatnonzero(np.abs(sums - totals) > tolerances)):
        warnings.warn(
            f"the integrated gradients of example {indices[0]} sum to {sums[indices[0]]:.3g}, but its total "
            f"effect is {totals[indices[0]]:.3g}; raise steps= (16-bit rounding and a change of experts also "
            'cause this), or use method="patch"',
            stacklevel=4,
        )


def _label_results(lm: LanguageModel, attribution: _Attribution, results: _Results) -> CacheEffects:
    axes, entry_counts = attribution.axes, attribution.examples.prompt_ends
    effects = np.where(np.isnan(results.effects), np.inf, results.effects)  # NaN means that there is no entry
    continuations = zip(attribution.examples.tokens, results.target_ids.tolist(), strict=True)
    target_texts = [decode_token_texts(lm, [prompt[-1], target])[1] for prompt, target in continuations]
    coordinates: dict[str, Any] = {
        "example": np.arange(len(effects)),
        **axes.build_coordinates(entry_counts.max()),
        "target_token": ("example", target_texts),
        "clean_value": ("example", results.clean_values),
        "total_effect": ("example", results.total_effects),
    }
    if {"layer", "head"} <= set(axes.names):
        for layer_index, head_count in enumerate(axes.head_counts.values()):
            effects[:, :, layer_index, head_count:] = np.nan
    if "position" in axes.names:
        np.copyto(
            effects, np.nan, where=np.arange(entry_counts.max()) >= entry_counts.reshape(-1, 1, 1, 1, 1)
        )
        texts = {"token": attribution.examples, "counterfactual_token": attribution.counterfactuals}
        for name, examples in texts.items():
            if examples is not None:
                coordinates[name] = ("example", "position"), _decode_stored_tokens(lm, examples)
    labelled = CacheEffects(effects, dims=("example", *AXIS_NAMES), name="effect")
    labelled = labelled.squeeze([name for name in AXIS_NAMES if name not in axes.names])
    return labelled.transpose("example", *axes.names).assign_coords(coordinates)


def _decode_stored_tokens(lm: LanguageModel, examples: Examples) -> np.ndarray:
    texts = np.full((len(examples), examples.prompt_ends.max()), "", object)
    for row, tokens in zip(texts, examples.tokens, strict=True):
        row[: len(tokens) - 1] = decode_token_texts(lm, tokens[:-1])
    return texts
