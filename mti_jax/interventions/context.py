"""The arguments that hooks receive."""

import reprlib
from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from jaxtyping import Array, Bool, Float, Int, Key
from numpy.typing import ArrayLike

from mti_jax.core.prng import fold_in_indices
from mti_models.cache.layer_cache import LayerCache
from mti_models.cache.token_batch import TokenBatch
from mti_models.errors import MTIError, suggest_alternatives

if TYPE_CHECKING:
    from mti_jax.interventions.base import Intervention

Spans = Mapping[str, Sequence[range]]  # by name, the ordinals of each span with that name


def build_unknown_span_error(name: str, known_names: Collection[str]) -> MTIError:
    hint = "only images, a Conversation and a task's prompts have named spans"
    return MTIError(
        f"no span is called {name!r}; {suggest_alternatives(name, known_names) if known_names else hint}"
    )


class SequenceBounds(NamedTuple):
    """The range of ordinals that each of a call's examples covers."""

    first: np.ndarray  # the ordinal of the token fed at step 0
    last: np.ndarray  # the ordinal of the last token fed
    source_lengths: np.ndarray  # how many tokens an encoder reads; 0 without one
    examples: np.ndarray  # indices in the caller's input
    spans: Mapping[str, Spans] = MappingProxyType({})  # at their widest, under "self" and "cross"


class HookContext(NamedTuple):
    """The layer, step and rows for which a hook runs. Hooks call it `site`."""

    layer: Int[Array, ""]
    step: Int[Array, "batch"]  # per row; negative while the prompt is fed
    feed: TokenBatch  # the one token being fed
    active_mask: Bool[Array, "batch"]  # false for padding and for rows that have ended
    stream: Key[Array, "batch"]
    example: Int[Array, "batch"]  # indices in the caller's input
    spans: Mapping[str, Int[Array, "batch ordinals"]]  # by name, the index of an entry's span; -1 for none
    # The fed token's query. It is None in an edit that precedes the step, as in a plan that isn't local,
    # and in a recurrent layer. In a latent layer, its channels are those of the keys, then of the values.
    query: Float[Array, "batch heads 1 dim"] | None = None
    # Like `key`, but equal in all steps and layers. It is None unless `Traits.needs_example_key` is set.
    example_key: Key[Array, "batch"] | None = None

    @property
    def key(self) -> Key[Array, "batch"]:
        """Depends on the seed, the intervention, the example, the step and the layer, and on nothing else."""
        return fold_in_indices(self.stream, self.layer)

    @property
    def started_mask(self) -> Bool[Array, "batch"]:
        """The active rows that have reached step 0."""
        return self.active_mask & (self.step >= 0)

    def visible(self, layer: LayerCache) -> Bool[Array, "batch slots"]:
        """Return the stored entries that this step's query can read; none in rows that haven't started."""
        return layer.visible(self.feed.ordinals)[:, 0] & self.started_mask[:, None]

    def compute_head_mask(self, layer: LayerCache) -> Bool[Array, "batch kv_heads slots"]:
        """Return `visible` for each KV head, without the entries that were evicted from that head."""
        return layer.compute_head_mask(self.feed.ordinals) & self.started_mask[:, None, None]


class CacheChange(NamedTuple):
    """The effect of a defense's `edit` on one layer."""

    before: LayerCache
    after: LayerCache
    by: "Intervention"

    def select_kind(self, cache_kind: str) -> "CacheChange":
        """Return the effect on the "self" or the "cross" entries."""
        return CacheChange(self.before.select_kind(cache_kind), self.after.select_kind(cache_kind), self.by)

    def replaces_field(self, name: str) -> bool:
        """Return False if the edit passed the field through, which is known while tracing."""
        return getattr(self.before, name) is not getattr(self.after, name)

    def find_changed_vectors(self, target: str) -> Bool[Array, "batch kv_heads slots"]:
        return (getattr(self.before, target) != getattr(self.after, target)).any(-1)


class Footprint(NamedTuple):
    """How one head's keys, or its values, would be stored at each text's last step.

    `Intervention.footprint` receives one, and returns it changed by `compress_vectors` or `limit_entries`.
    Counts are NumPy arrays with an element for each text.

    Attributes:
        written: The entries that have been written.
        kept: The entries that are still held, averaged over heads.
        exact: How many of the newest entries keep the cache's dtype.
        rounded_bytes: The size of each other vector, with its share of any scales.
        dim: The channels of a vector.
        layer: The layer's index.
        prompt_ends: The entries that were stored at step 0.
        spans: Each text's named spans, if there are any.

    Examples:
        >>> class HalfPrecision(mti.Intervention):
        ...     def footprint(self, target, config, so_far):
        ...         return so_far.compress_vectors(2 * so_far.dim)
        >>> exact, half = (mti.score(lm, "The tide came in", defense=d) for d in (None, HalfPrecision()))
        >>> float(half.metrics["cache_bytes"][0] / exact.metrics["cache_bytes"][0])
        0.5
    """

    written: np.ndarray
    kept: Any
    exact: Any
    rounded_bytes: Any
    dim: int
    layer: int = 0
    prompt_ends: np.ndarray | int = 0
    spans: Sequence[Spans] | None = None

    def compress_vectors(self, vector_bytes: ArrayLike, exact_count: ArrayLike = 0) -> Self:
        """Declare that a vector takes `vector_bytes`, except in the newest `exact_count` entries."""
        self.check_amount("vector_bytes", vector_bytes)
        self.check_amount("exact_count", exact_count)
        return self._replace(exact=np.asarray(exact_count), rounded_bytes=np.asarray(vector_bytes))

    def limit_entries(self, count: ArrayLike) -> Self:
        """Declare that at most `count` entries are held."""
        self.check_amount("count", count)
        return self._replace(kept=np.minimum(self.kept, count))

    def count_bytes(self, exact_vector_bytes: int) -> np.ndarray:
        """Return each text's total, given the size of a vector in the cache's dtype."""
        exact_count = np.minimum(self.exact, self.kept)
        return exact_count * exact_vector_bytes + (self.kept - exact_count) * self.rounded_bytes

    def check_amount(self, name: str, value: Any) -> None:
        """Raise `MTIError` unless `value` is a count or a size, for all texts or for each."""
        try:
            array = np.broadcast_to(value, self.written.shape)
        except ValueError:
            array = np.array(None)
        if array.dtype.kind not in "iuf" or not (np.isfinite(array) & (array >= 0)).all():
            raise MTIError(
                f"{name}={reprlib.repr(value)} is not allowed; use a finite number of at least 0, "
                f"or an array of such numbers with the shape of so_far.written, {self.written.shape}"
            )
