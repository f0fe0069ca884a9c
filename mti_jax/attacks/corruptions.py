"""Transformations of the selected keys and values."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Key

from mti_jax.attacks.positions import Candidates, SlotSelection
from mti_jax.attacks.selection import (
    CorruptionResult,
    SearchContext,
    Selection,
    Selections,
    Vector,
    map_selections,
)
from mti_jax.core.callables import fingerprint_function
from mti_jax.core.numerics import Vectors, compute_norms
from mti_jax.core.prng import create_key, fold_in_indices, sample_uniform
from mti_jax.core.spec import Spec, number, static
from mti_models.config import TransformerConfig
from mti_models.errors import MTIError
from mti_models.language_model import LanguageModel
from mti_models.layers.rope import rotate_pairs


class Corruption(Spec):
    """Subclass this and define `__call__` for one vector, or `apply` for the whole selection."""

    local: ClassVar[bool] = True  # each layer's change depends on that layer alone
    needs_written: ClassVar[bool] = False
    needs_example_key: ClassVar[bool] = False  # a key that is equal in all steps and layers

    def __call__(self, vector: Vector, key: Key[Array, ""]) -> Vector:
        """Return the corrupted vector, given the stored one in float32 and a PRNG key for it."""
        raise MTIError(f"{type(self).__name__} must define __call__(vector, key) or apply(selection)")

    def apply(self, selection: Selection) -> Vectors:
        """Return the corrupted vectors for one layer's selection."""
        return selection.each(self)

    def apply_jointly(self, selections: Selections, context: SearchContext | None) -> CorruptionResult:
        return CorruptionResult(map_selections(self.apply, selections))

    def restrict_slots(self, slots: SlotSelection, candidates: Candidates) -> SlotSelection:
        """Return the entries that it acts on, of the `slots` that the attack's positions select."""
        return slots

    @property
    def strength(self) -> str | None:
        """The field that `match_norm` adjusts: by default, the first `float`."""
        return next(
            (field.name for field, number_type in self._number_fields() if number_type is float), None
        )

    @property
    def horizon(self) -> int:
        """The number of tokens in its lookahead through the defenses."""
        return 1

    @property
    def attack_defaults(self) -> dict[str, Any]:
        """Its own defaults for an `Attack`'s layers, heads, positions, schedule, target and mode."""
        return {}

    def check_target(self, lm: LanguageModel, target: str) -> None:
        """Raise `MTIError` if it can't corrupt the `target` of this model. It precedes `bind_layers`."""

    def bind(self, lm: LanguageModel) -> Self:
        """Validate against the model, and resolve what depends on it."""
        return self

    def bind_layers(self, lm: LanguageModel, layers: Sequence[int]) -> "Corruption":
        """Like `bind`, for a corruption that depends on the attacked `layers`."""
        return self.bind(lm)

    def bind_sizes(self, vector_sizes: set[int]) -> Self:
        """Validate against the channel counts of the vectors that it will corrupt."""
        return self

    def check_ranges(self, starts: np.ndarray, stops: np.ndarray) -> None:
        """Raise `MTIError` if it can't act on any range [start, stop) of ordinals that a firing selects."""

    def check_run(self, config: TransformerConfig, target: str, last_firing: int) -> None:
        """Raise `MTIError` if it can't run with its last firing at the ordinal `last_firing`."""

    def check_selection(self, example_ids: Any, first_ordinal: int) -> None:
        """Raise `MTIError` if it can't act on these examples' entries from `first_ordinal` on."""


class Function(Corruption):
    """A plain `function(vector, key) -> vector`."""

    function: Callable[[Vector, Key[Array, ""]], Vector] = static()

    def __call__(self, vector: Vector, key: Key[Array, ""]) -> Vector:
        return self.function(vector, key)

    def bind_sizes(self, vector_sizes: set[int]) -> Self:
        """Fingerprint the function for vectors with these numbers of channels."""
        function, key = self.function, jax.eval_shape(lambda: create_key(0))
        for shape in sorted((size,) for size in vector_sizes):
            example_arguments = jax.ShapeDtypeStruct(shape, jnp.float32), key
            function = fingerprint_function(function, "function(vector, key)", example_arguments, shape)
        return replace(self, function=function)


def normalize_corruption(corruption: Any) -> Corruption:
    return normalize_spec("corruption", corruption, Corruption, Function, "Gaussian(0.1)")


def normalize_spec(name: str, value: Any, spec_type: type, function_wrapper: type, example: str) -> Any:
    """Return the argument `name` as a `spec_type`; a plain function is passed to `function_wrapper`."""
    if isinstance(value, spec_type):
        return value
    if isinstance(value, type) or not callable(value):
        raise MTIError(f"{name}={value!r} is not allowed; use a function, or one such as {example}")
    return function_wrapper(value)


class Gaussian(Corruption):
    """Add independent N(0, sigma^2) noise to each channel.

    Args:
        sigma: The standard deviation.
        relative: Measure `sigma` in units of the vector's RMS as the model wrote it.
    """

    sigma: float = number()
    relative: bool = False

    @property
    def needs_written(self) -> bool:  # type: ignore[override]
        return self.relative

    def apply(self, selection: Selection) -> Vectors:
        noise = selection.normal()
        if self.relative:
            assert selection.written is not None
            noise *= compute_norms(selection.written)[..., None] / noise.shape[-1] ** 0.5
        return selection.stored.astype(jnp.float32) + self.sigma * noise


class Zeroing(Corruption):
    """Zero whole vectors. A zero key still gets attention: its score is 0.

    Args:
        rate: The probability that a vector is zeroed.
    """

    rate: float = number(default=1.0, high=1)

    def __call__(self, vector: Vector, key: Key[Array, ""]) -> Vector:
        return jnp.where(_sample_bernoulli(key, self.rate, ()), 0, vector)


class SignFlip(Corruption):
    """Negate random channels.

    Args:
        rate: The probability that a channel is negated.
    """

    rate: float = number(default=1.0, high=1)

    def __call__(self, vector: Vector, key: Key[Array, ""]) -> Vector:
        return jnp.where(_sample_bernoulli(key, self.rate, vector.shape), -vector, vector)


class Rotation(Corruption):
    """Rotate every pair of channels by `degrees`, which moves a vector by 2 sin(degrees / 2) of its norm.

    The pairs are the layer's RoPE pairs; channels without RoPE pair as (i, i + half) among themselves.
    A pair (a, b) becomes (a cos - b sin, a sin + b cos).

    Args:
        degrees: The rotation angle. For the opposite direction, use 360 minus the angle.
    """

    degrees: float = number()

    def apply(self, selection: Selection) -> Vectors:
        angle = jnp.deg2rad(self.degrees)
        rotate = partial(rotate_pairs, cos=jnp.cos(angle), sin=jnp.sin(angle))
        rotary, others = jnp.split(selection.stored.astype(jnp.float32), [selection.rotary_dim], axis=-1)
        return jnp.concatenate(
            [rotate(rotary, interleaved=selection.is_interleaved), rotate(others)], axis=-1
        )


class Permutation(Corruption):
    """Shuffle the selected vectors within each head.

    Args:
        rate: The probability that a vector is included in the shuffle.
    """

    rate: float = number(default=1.0, high=1)

    def apply(self, selection: Selection) -> Vectors:
        is_included = selection.mask & (sample_uniform(fold_in_indices(selection.keys, 0)) < self.rate)
        # The k-th included vector gets the k-th in random order, independently of excluded ones and padding.
        ordinal_order = jnp.argsort(jnp.where(is_included, selection.ordinals[:, None], jnp.inf))
        random_order = jnp.argsort(
            jnp.where(is_included, sample_uniform(fold_in_indices(selection.keys, 1)), jnp.inf)
        )
        source_indices = jnp.take_along_axis(random_order, jnp.argsort(ordinal_order), axis=-1)
        return jnp.take_along_axis(selection.stored, source_indices[..., None], axis=2)


class BitFlip(Corruption):
    """Flip one bit of random stored numbers.

    Args:
        rate: The probability that a number is changed.
        bit: The bit index, from the least significant, so the last is the sign. By default, it is sampled
            for each flip.
    """

    rate: float = number(high=1)
    bit: int | None = number(default=None, high=31)

    def bind(self, lm: LanguageModel) -> Self:
        return self._check_bit(lm.model.dtype)

    def bind_layers(self, lm: LanguageModel, layers: Sequence[int]) -> Self:
        is_state = all(lm.config.layers[index].is_recurrent for index in layers)  # which is always float32
        return self._check_bit(jnp.dtype(jnp.float32)) if is_state else self.bind(lm)

    def _check_bit(self, dtype: jnp.dtype) -> Self:
        bit_count = jnp.finfo(dtype).bits
        if isinstance(self.bit, int) and self.bit >= bit_count:
            raise MTIError(f"bit={self.bit} is out of range; {dtype} has bits 0 to {bit_count - 1}")
        return self

    def apply(self, selection: Selection) -> Vectors:
        bit_count = jnp.finfo(selection.stored.dtype).bits
        word_dtype = jnp.dtype(f"uint{bit_count}")

        def sample_flip_mask(vector: Vector, key: Key[Array, ""]) -> Array:
            flip_key, bit_key = jax.random.split(key)
            bit: Any = self.bit
            if bit is None:
                bit = jax.random.randint(bit_key, vector.shape, 0, bit_count, jnp.int32)
            bit_mask = word_dtype.type(1) << jnp.asarray(bit).astype(word_dtype)
            return jnp.where(_sample_bernoulli(flip_key, self.rate, vector.shape), bit_mask, 0)

        flip_masks = selection.each(sample_flip_mask)
        flipped = (selection.stored.view(word_dtype) ^ flip_masks).view(selection.stored.dtype)
        return jnp.where(flip_masks > 0, flipped, selection.stored)  # a bit view would cut every gradient


def _sample_bernoulli(key: Key[Array, ""], rate: float, shape: tuple[int, ...]) -> Array:
    # The default mode can't resolve probabilities below 2^-23, and hardware error rates are lower.
    return jax.random.bernoulli(key, jnp.asarray(rate, jnp.float32), shape, mode="high")
