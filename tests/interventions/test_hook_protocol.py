"""What hooks receive and may return, and what the engine derives from them."""

from dataclasses import replace
from typing import Literal, Optional

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import mti_jax as mti
from mti_jax.interventions.base import derive_traits
from support import tiny_models

TEXTS = tiny_models.sample_tokens(9, 5, 7)


class CountVisible(mti.Intervention):
    scale: float = mti.number(default=1)

    local = True

    def edit(self, state, layer, site):
        counts = self.scale * site.visible(layer).sum(1)
        reductions = ("sum", "max", "min", "norm")
        return state, layer, [mti.Event.of(f"visible_{name}", counts, site, name) for name in reductions]


def compute_expected_events(counts, layer_count):
    counts = np.repeat(counts, layer_count)
    return {"max": counts.max(), "min": counts.min(), "norm": np.linalg.norm(counts), "sum": counts.sum()}


@pytest.mark.parametrize("extra_defenses", [[], [mti.Intervention()]], ids=["layer-major", "step by step"])
def test_events_are_reduced_over_the_layers_and_steps_of_each_text(lm, extra_defenses):
    events = mti.score(
        lm, TEXTS, defense=[CountVisible(layers=[0, 2]), *extra_defenses], prompt=[5, 6, 7]
    ).events
    for example, text in enumerate(TEXTS):
        for name, expected in compute_expected_events(2 + np.arange(len(text)), 2).items():
            assert events.loc[example, f"visible_{name}"] == pytest.approx(expected)


def test_events_reach_generations_and_sweeps(lm):
    generation = mti.generate(lm, TEXTS, defense=CountVisible(layers=[1]), max_new_tokens=3, eos_ids=[])
    assert generation.events["visible_sum"].tolist() == [3 * len(text) for text in TEXTS]
    results = mti.sweep(lm, TEXTS, defense=CountVisible(layers=[1]), over={"scale": [1, 2]})
    assert results["visible_max"].values[:, 0].tolist() == [[7, 3, 5], [14, 6, 10]]
    assert mti.generate(lm, TEXTS, max_new_tokens=3).events.shape == (3, 0)


def test_hooks_see_the_query_and_the_attention_of_the_previous_step(lm, oracle):
    class ReportWeights(mti.Intervention):
        local = True

        def edit(self, state, layer, site):
            scores = jnp.einsum("bd,bsd->bs", site.query[:, 0, 0], layer.keys[:, 0]) * layer.config.scale
            events = {"score_gap": scores[:, 1] - scores[:, 0], "first_weight": layer.attention[:, 0]}
            return state, layer, [mti.Event.of(name, value, site) for name, value in events.items()]

    events = mti.generate(lm, TEXTS[0], defense=ReportWeights(layers=[1]), max_new_tokens=1).events
    weights = oracle(torch.tensor(TEXTS[:1]), output_attentions=True).attentions[1][0].detach().numpy()
    assert events["score_gap"][0] == pytest.approx(np.log(weights[0, -1, 1] / weights[0, -1, 0]), abs=1e-4)
    assert events["first_weight"][0] == pytest.approx(weights[:, -2, 0].mean(), abs=1e-5)


def test_a_subclass_that_overrides_a_hook_loses_the_guarantees_of_its_base():
    class Renamed(mti.Attack):
        pass

    class Observing(mti.Attack):
        def observe(self, state, entries, site):
            return state

    for cls, is_trusted in [(mti.Attack, True), (Renamed, True), (Observing, False)]:
        traits = derive_traits(cls(mti.Gaussian(1), mode="transient"))
        assert (traits.reports_every_change, traits.reads_attention) == (is_trusted, not is_trusted)
        assert traits.edit_kind == "transient"
    assert not derive_traits(mti.DropoutMask()).reads_attention


@pytest.mark.parametrize(
    ("hook", "function", "message"),
    [
        ("edit", lambda state, layer, site: layer, r"edit must return \(state, layer, events\)"),
        (
            "edit",
            lambda state, layer, site: (state, replace(layer, keys=layer.keys[:, :1]), None),
            r"edit returned layer.keys with the shape \(1, 1, 16, 8\); it must keep \(1, 2, 16, 8\)",
        ),
        (
            "edit",
            lambda state, layer, site: (state, replace(layer, keys=layer.keys.astype(jnp.float16)), None),
            "layer.keys with the dtype float16",
        ),
        (
            "edit",
            lambda state, layer, site: (state, layer, mti.Event.of("gap", site.step, site, "mean")),
            "reduction='mean' is not allowed",
        ),
        ("read", lambda state, read, site: (state, read._replace(mask=read.mask[:, 0])), r"read\.mask with"),
        ("reweigh", lambda state, weights, read, site: (state, weights.mean(1)), "weights with the shape"),
        ("observe", lambda state, entries, site: entries.keys, "must keep the structure"),
    ],
)
def test_a_wrong_result_of_a_hook_is_refused(lm, hook, function, message):
    faulty = type("Faulty", (mti.Intervention,), {hook: staticmethod(function), "local": True})
    with pytest.raises(mti.MTIError, match=f"Faulty.*{message}|^{message}"):
        mti.generate(lm, TEXTS[0], defense=faulty(layers=[0]), max_new_tokens=2)


def test_a_hook_that_masks_every_entry_makes_the_row_fail(lm):
    class MaskAll(mti.Intervention):
        def read(self, state, read, site):
            return state, read._replace(mask=jnp.zeros_like(read.mask))

    assert mti.generate(lm, TEXTS[0], defense=MaskAll(layers=[0]), max_new_tokens=2).nonfinite == [True]


def test_fields_are_classified_by_their_types_however_they_are_spelled():
    class Typed(mti.Intervention):
        rate: Optional[float] = None  # noqa: UP045
        count: "None | int" = None  # noqa: RUF036
        mode: Literal["a", "b"] = "a"
        label: str | None = "x"

    assert [(leaf, type(leaf)) for leaf in jax.tree.leaves(Typed(1, 2.0))] == [(1, float), (2, int)]
    assert jax.tree.leaves(Typed()) == []
    with pytest.raises(mti.MTIError, match=r"count=2\.5 is not allowed"):
        Typed(count=2.5)


def test_gradient_reaches_a_variable_that_a_function_closes_over(lm):
    def compute_divergence(scale):
        attack = mti.Attack(lambda vectors, key: vectors * scale, layers=[2])
        return mti.score_tokens(lm, jnp.array(TEXTS[:1]), attack, defense=mti.Intervention()).kl.sum()

    expected = (compute_divergence(0.51) - compute_divergence(0.49)) / 0.02
    assert jax.grad(compute_divergence)(0.5) == pytest.approx(float(expected), rel=0.01)


def test_decoding_is_reusable_after_a_compiled_function_closed_over_it(lm):
    cache = mti.prefill(lm, jnp.array(TEXTS[:1]), capacity=16)
    decoding = jax.jit(mti.begin)(lm, cache, mti.Attack(mti.Rotation(9.0), layers=[2]))
    expected = jax.jit(lambda token: mti.advance(lm, token, decoding)[0])(jnp.array([5]))
    np.testing.assert_allclose(mti.advance(lm, jnp.array([5]), decoding)[0], expected, atol=1e-5)


def test_prefill_of_one_token_records_no_cross_attention(checkpoint):
    lm = mti.load(checkpoint("t5"))
    cache = mti.prefill(lm, jnp.array([[0]]), capacity=4, source=jnp.array(TEXTS[:1]))
    assert not any(layer.cross.attention.any() for layer in cache.layers)


def test_read_hook_can_add_a_bias(lm):
    class MaskFirst(mti.Intervention):
        def read(self, state, read, site):
            return state, read._replace(mask=read.mask.at[..., 0].set(False))

    class PenalizeFirst(mti.Intervention):
        def read(self, state, read, site):
            return state, read._replace(bias=jnp.zeros(read.mask[:, None].shape).at[..., 0].set(-1e9))

    expected, actual = (
        mti.score(lm, TEXTS[0], defense=hook(layers=[1]), prompt=[5, 6, 7]).kl[0]
        for hook in (MaskFirst, PenalizeFirst)
    )
    assert np.max(expected) > 1e-4
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_attributes_that_the_engine_would_ignore_are_refused(lm):
    class Transient(mti.Intervention):
        transient = True

    class Steer(mti.Objective):
        def wanted(self, lookahead, step):
            return jnp.full((len(step), 1), 7)

    with pytest.raises(mti.MTIError, match=r"Transient\.transient would have no effect"):
        mti.score(lm, TEXTS, defense=Transient())
    with pytest.raises(mti.MTIError, match="name it get_target_ids"):
        mti.generate(lm, TEXTS[0], mti.Attack(mti.Optimized(Steer(), 1.0), layers=[2]), max_new_tokens=1)
