"""Attention for a training pass whose probe is read under interventions, as in `measure`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from mti_jax.conversations.validation import get_token_limit
from mti_jax.engine.plan import BatchMetadata, Plan, StepCounts
from mti_jax.engine.teacher_forcing import SequenceHooks
from mti_jax.interventions.base import Intervention
from mti_models.cache.indexing import gather_vectors, scatter_vectors
from mti_models.cache.token_batch import TokenBatch
from mti_models.errors import MTIError
from mti_models.language_model import LanguageModel
from mti_models.layers.token_mixer import LayerOptions, MixResult


def build_probe_plan(lm: LanguageModel, interventions: Sequence[Intervention]) -> Plan:
    """Bind `interventions` as a conversation's defense. Raise `MTIError` unless `ProbeHooks` can run them."""
    limit = get_token_limit(lm)
    plan = Plan.build(lm, None, interventions, 0, StepCounts(limit, limit))
    for intervention, bound in zip(interventions, plan.interventions, strict=True):
        reasons = {
            "needs the whole model at each step": not bound.intervention.local,
            "acts before the probe": bound.intervention.during_prompt,
            "reads recorded queries": bound.traits.query_count != 0,
            "selects a span by name": bool(bound.traits.span_names),
        }
        if reason := next((reason for reason, applies in reasons.items() if applies), None):
            raise MTIError(
                f"against={intervention!r} is not allowed, since it {reason}; use an intervention such as "
                "Quantize(4), DropoutMask(0.1) or Attack(Gaussian(0.1))"
            )
    return plan


class ProbeHooks(struct.PyTreeNode):
    """`LayerHooks` for the tokens [history] [probe], which directly follow the slots of the state.

    The history attends in one masked pass, and is stored. The engine's hooks then take a step for each of
    the probe's tokens, so step 0 feeds the first.
    """

    plan: Plan  # from `Plan.select_layer`
    metadata: BatchMetadata  # its `prompt_ends` are the ordinals at which the probes start
    step_count: int = struct.field(pytree_node=False)  # at least the token count of the longest probe

    def __call__(
        self,
        mixer: Any,
        projections: Any,
        token_batch: TokenBatch,
        state: Any,
        options: LayerOptions,
        hook_state: None,
    ) -> MixResult:
        until = jnp.concatenate([state.until, token_batch.until], axis=1)  # type: ignore[list-item]
        layer = replace(state.grow_capacity(until.shape[1]), until=until)
        token_batch, starts = token_batch._replace(until=None), self.metadata.prompt_ends[:, None]
        history_mask = token_batch.token_mask & (token_batch.ordinals < starts)
        history_batch = token_batch._replace(token_mask=history_mask)
        history = mixer.mix(projections, history_batch, layer, options._replace(write=True))

        indices = starts - token_batch.ordinals[:, :1] + jnp.arange(self.step_count)[None]
        rows, is_token = jnp.arange(len(indices))[:, None], indices < token_batch.token_counts[:, None]
        probe_batch = jax.tree.map(
            lambda field: field.at[rows, indices].get(mode="clip") if field.ndim > 1 else field, token_batch
        )._replace(token_mask=is_token)
        probe_projections = jax.tree.map(lambda heads: gather_vectors(heads, indices), projections)
        hooks = SequenceHooks(self.plan, self.metadata, trace=False)
        probe = hooks(mixer, probe_projections, probe_batch, history.state, options, None)
        return MixResult(scatter_vectors(history.output, indices, probe.output), state, {})
