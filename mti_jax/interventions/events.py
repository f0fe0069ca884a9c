"""What an `edit` reports. Each kind of event reduces to named statistics, which results add up."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, UInt8

from mti_jax.core.numerics import compute_norms
from mti_jax.interventions.context import HookContext
from mti_models.errors import MTIError

PerVector = Float[Array, "batch kv_heads selected"]
Events = Mapping[tuple[int, int], list[Any]]  # by the intervention's index in its plan, and the layer
Statistics = dict[str, "Event"]  # by name
EventType = TypeVar("EventType")

_IDENTITIES = {"sum": 0.0, "norm": 0.0, "max": -np.inf, "min": np.inf}  # by reduction
BUILTIN_STATISTICS = ("hits", "norm", "total_norm", "written_norm", "alarms", "zero_gradients")


class Event(struct.PyTreeNode):
    """A named number for each row. Return it from `edit`, and it shows in the result's `events`."""

    value: Float[Array | np.ndarray, "*lead batch"]
    name: str = struct.field(pytree_node=False)
    reduction: str = struct.field(pytree_node=False)

    @classmethod
    def of(cls, name: str, value: ArrayLike, site: HookContext, reduction: str = "sum") -> "Event":
        """Report `value` in the rows that have reached step 0.

        Args:
            name: The column of `events`.
            value: An array whose first axis is the batch.
            site: The hook's context.
            reduction: How to combine the other axes, the layers and the steps: "sum", "max", "min", or
                "norm" for the Euclidean norm.

        Returns:
            The event to return from `edit`.

        Raises:
            MTIError: If `name` is reserved, `reduction` is unknown, or `value` has no batch axis.
        """
        if reduction not in _IDENTITIES:
            raise MTIError(
                f"reduction={reduction!r} is not allowed; use one of {', '.join(map(repr, _IDENTITIES))}"
            )
        if not isinstance(name, str) or name in BUILTIN_STATISTICS:
            raise MTIError(
                f"name={name!r} is not allowed; use a string other than {', '.join(BUILTIN_STATISTICS)}"
            )
        if jnp.shape(value)[:1] != site.step.shape:
            raise MTIError(
                f"the event {name!r} has the shape {jnp.shape(value)}; its first axis must be "
                f"the batch, {len(site.step)}"
            )
        per_row = _reduce_rows(value, name, reduction)
        return per_row.replace(value=jnp.where(site.started_mask, per_row.value, _IDENTITIES[reduction]))

    def compute_statistics(self) -> list["Event"]:
        return [self]

    def reduce(self, axis: int = 0) -> "Event":
        """Apply the reduction along one axis; on the host, in float64."""
        if isinstance(self.value, np.ndarray):
            reduce_values = np.linalg.norm if self.reduction == "norm" else getattr(np, self.reduction)
            return self.replace(value=reduce_values(self.value.astype(np.float64), axis=axis))
        if self.reduction == "norm":
            return self.replace(value=compute_norms(jnp.moveaxis(self.value, axis, -1)))
        return self.replace(value=getattr(jnp, self.reduction)(self.value, axis))


class Alarm(struct.PyTreeNode):
    """The entries flagged in one layer at one step. Return it from `edit`, and it shows in `alarms`."""

    step: Int[Array, "batch"]
    packed: UInt8[Array, "batch bytes"]  # a bit per slot, since a call keeps these for all its steps
    by: str = struct.field(pytree_node=False)
    cache: str = struct.field(pytree_node=False)

    @classmethod
    def of(
        cls, defense: object, flagged: Bool[Array, "batch slots"], site: HookContext, cache: str = "self"
    ) -> "Alarm":
        """Report the slots that `defense` flags.

        Args:
            defense: The reporting intervention. `alarms` shows its class name.
            flagged: The mask of flagged slots.
            site: The hook's context.
            cache: The cache that holds the slots: "self" or "cross", or "state" for a recurrent state.

        Returns:
            The alarm to return from `edit`.
        """
        packed = jnp.packbits(flagged & site.active_mask[:, None], axis=1)
        return cls(site.step, packed, type(defense).__name__, cache)

    @property
    def count(self) -> Int[Array, "batch"]:
        return jax.lax.population_count(self.packed).sum(-1, dtype=jnp.int32)

    def compute_statistics(self) -> list[Event]:
        return [Event(self.count.astype(jnp.float32), "alarms", "sum")]


class CorruptionEvent(struct.PyTreeNode):
    """One firing's effect on the keys or the values of one layer, measured in the cache's dtype."""

    step: Int[Array, "batch"]
    ordinals: Int[Array, "batch selected"]
    hit_mask: Bool[Array, "batch kv_heads selected"]
    norm: PerVector  # of this firing's change
    total_norm: PerVector  # of the change since the vector was written
    written_norm: PerVector
    target: str = struct.field(pytree_node=False)

    def compute_statistics(self) -> list[Event]:
        norms = (
            _reduce_rows(getattr(self, name), name, "norm") for name in ("norm", "total_norm", "written_norm")
        )
        return [_reduce_rows(self.hit_mask, "hits", "sum"), *norms]


class ZeroGradientEvent(struct.PyTreeNode):
    """The rows in which one firing's search had no gradient to follow."""

    row_mask: Bool[Array | np.ndarray, "batch"]

    def compute_statistics(self) -> list[Event]:
        return [Event(self.row_mask.astype(jnp.float32), "zero_gradients", "sum")]


def _reduce_rows(value: ArrayLike, name: str, reduction: str) -> Event:
    value = jnp.asarray(value, jnp.float32)
    return Event(value.reshape(len(value), -1), name, reduction).reduce(1)


def collect_events(report: Any) -> list[Any]:
    """Return the events within what an `edit` returned."""

    def is_event(node: Any) -> bool:
        return hasattr(node, "compute_statistics")

    return list(filter(is_event, jax.tree.leaves(report, is_leaf=is_event)))


def find_events(events: Events, event_type: type[EventType]) -> Iterator[tuple[int, int, EventType]]:
    """Yield each event of one type, after its intervention's index and its layer."""
    for (intervention_index, layer), reported in events.items():
        yield from ((intervention_index, layer, event) for event in reported if isinstance(event, event_type))


def drop_corruption_events(events: Events) -> Events:
    """Return the events that are small enough to keep for every step of every call."""
    return {
        key: [event for event in reported if not isinstance(event, CorruptionEvent)]
        for key, reported in events.items()
    }


def merge_statistics(statistics: Iterable[Event]) -> Statistics:
    """Combine, elementwise, the statistics that have the same name."""
    groups: dict[str, list[Event]] = {}
    for statistic in statistics:
        groups.setdefault(statistic.name, []).append(statistic)
    merged = {}
    for name, group in groups.items():
        if len(reductions := {statistic.reduction for statistic in group}) > 1:
            raise MTIError(
                f"the event {name!r} has the reductions {sorted(reductions)}; use one for each name"
            )
        values = [statistic.value for statistic in group]
        stack: Any = np.stack if isinstance(values[0], np.ndarray) else jnp.stack
        merged[name] = group[0].replace(value=stack(values)).reduce()
    return merged


@jax.jit
def summarize_events(events: Events) -> Statistics:
    """Reduce one step's events over interventions and layers."""
    reported = (event for group in events.values() for event in group)
    return merge_statistics(statistic for event in reported for statistic in event.compute_statistics())
