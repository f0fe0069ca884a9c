"""The protocol that attacks and defenses share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypeVar

import jax
from jaxtyping import Array, Float

from mti_jax.core.spec import Spec, normalize_indices, static
from mti_jax.core.user_code import call_pure_method
from mti_jax.interventions.context import CacheChange, Footprint, HookContext, SequenceBounds
from mti_jax.interventions.lookahead import Layers, Lookahead
from mti_models.cache.layer_cache import KeyValues, LayerCache
from mti_models.cache.recurrent_state import NO_ENTRIES_REASON
from mti_models.config import LayerConfig, TransformerConfig
from mti_models.errors import MTIError
from mti_models.language_model import LanguageModel
from mti_models.ops.attention_types import AttentionInputs

Method = TypeVar("Method", bound=Callable[..., Any])
Target = Literal["keys", "values", "both"]
LayerKind = Literal["attention", "recurrent", "any"]
EditedLayers = tuple[dict[int, Any], Layers, dict[int, Any]]  # states, layers and events, each by layer

_LAYER_HOOKS = ("init", "edit", "edit_layers", "accept")  # those that receive a `LayerCache`
_HOOKS = (*_LAYER_HOOKS, "read", "reweigh", "observe", "preview_edit")
_USE_SITE_KEY = (
    "draw random numbers from site.key, which has a key for each row, as in "
    "jax.vmap(jax.random.normal)(site.key), and keep what changes in the hook's state"
)
_TRAIT_FLAGS = frozenset({"transient", "on_write", "rebuilds", "part"})  # `Traits` expresses these


class Traits(NamedTuple):
    """What the engine can't derive from the hooks that an intervention overrides. The defaults are safe."""

    # "transient" edits last for one step's read. As a defense, a "storage" edit precedes the attacks.
    # A "rebuild" recomputes entries from their tokens, those of cross-attention too.
    edit_kind: Literal["persistent", "transient", "storage", "rebuild"] = "persistent"
    cache_kind: str = "self"  # the entries that `init` and `edit` receive: "self" or "cross"
    lookahead_tokens: int = 1  # how many tokens it feeds when it runs ahead through the defenses
    span_names: tuple[str, ...] = ()  # the spans that it needs in `HookContext.spans`
    reads_attention: bool = True  # whether it uses `layer.attention`, which is otherwise not computed
    reports_every_change: bool = False  # whether a run equals the clean run until its first event
    query_count: int | None = 0  # how many of the newest queries it reads in `layer.queries`; None for all
    evicts_per_head: bool = False  # whether it needs `layer.head_until`
    evicts_once: bool = False  # whether all that it does is to evict entries at step 0
    is_entrywise: bool = True  # whether `preview_edit`, if it is overridden, describes `edit`
    needs_example_key: bool = False  # whether it uses `HookContext.example_key`


class Intervention(Spec):
    """The base class of attacks and defenses. Every hook is pure, and does nothing by default.

    A step calls `edit`, `read`, `reweigh` and `observe`, in that order, on each of `layers`; before step 0
    only `observe` has an effect. State is kept per layer, and its arrays have the batch as their first axis.

    Args:
        layers: The layer indices, from 0. By default, all of its `layer_kind`.
        during_prompt: Count steps from the prompt's first token instead of its last.
    """

    layers: Any = static(default=None, kw_only=True)  # from 0; None means all
    during_prompt: bool = static(default=False, kw_only=True)

    index_axes: ClassVar[Mapping[str, str]] = {}  # by sweep axis, the field that it sets to a single index

    def __post_init__(self) -> None:
        super().__post_init__()
        layers = normalize_indices("layer", self.layers)
        if any(isinstance(index, jax.core.Tracer) for index in layers or ()):
            raise MTIError("layers can't be traced; loop over them, or sweep over the axis 'layer'")
        self.set_fields(layers=layers and tuple(sorted(set(layers))))

    @property
    def local(self) -> bool:
        """Whether each layer's hooks need only that layer. Known tokens then run much faster."""
        return False

    @property
    def guards_prompt(self) -> bool:
        """Whether it also edits before step 0, in a call that steps through the prompt."""
        return False

    @property
    def layer_kind(self) -> LayerKind:
        """The layers that its hooks can handle. In a recurrent one, they receive a `RecurrentState`."""
        return "attention"

    @property
    def traits(self) -> Traits:
        return Traits()

    def bind(self, lm: LanguageModel, steps: int) -> Self:
        """Validate against the model, and resolve what depends on it, for at most `steps` steps."""
        if lm.config.kind == "encoder":
            raise MTIError(f"{type(self).__name__} acts on a cache, but {lm.name} is an encoder and has none")
        return self._resolve_layers(lm, self.layer_kind)

    def check_run(self, config: TransformerConfig, extent: SequenceBounds) -> None:
        """Raise `MTIError` if it makes no sense for examples with these bounds."""

    def init(self, layer: LayerCache, recording: bool) -> Any:
        """Return the state for one layer, given its entries so far."""
        return None

    def edit(self, state: Any, layer: LayerCache, site: HookContext) -> tuple[Any, LayerCache, Any]:
        """Change one layer's stored entries. Return the state, the layer, and None or any events."""
        return state, layer, None

    def edit_layers(
        self,
        states: dict[int, Any],
        layers: Layers,
        sites: Mapping[int, HookContext],
        lookahead: Lookahead | None,
    ) -> EditedLayers:
        """Call `edit` on every layer. Override it to use the model; `lookahead` is None only if `local`."""
        edits = {index: self.edit(states[index], layers[index], sites[index]) for index in layers}
        for result in edits.values():
            check_result_count(self, "edit", result, ("state", "layer", "events"))
        return transpose_edits(edits)

    def preview_edit(self, state: Any, entries: KeyValues) -> KeyValues:
        """Return all of a layer's entries as `edit` will leave them, without changing any state.

        Override it if the intervention is `local`, and its `edit` changes each entry once, at the first step
        that finds it, as a function of that entry alone and without events. With `during_prompt=True`,
        a prompt then takes one pass.
        """
        return entries

    def accept(self, state: Any, change: CacheChange) -> Any:
        """See what another intervention, as a defense, has just done to the stored entries."""
        return state

    def read(self, state: Any, read: AttentionInputs, site: HookContext) -> tuple[Any, AttentionInputs]:
        """Change the keys, values or mask for this read only. They include the fed token's entry."""
        return state, read

    def reweigh(
        self,
        state: Any,
        weights: Float[Array, "batch heads 1 slots"],
        read: AttentionInputs,
        site: HookContext,
    ) -> tuple[Any, Array]:
        """Change the attention weights that were computed from `read`."""
        return state, weights

    def observe(self, state: Any, entries: KeyValues, site: HookContext) -> Any:
        """See the entry that this step writes, or the `RecurrentState` that it leaves."""
        return state

    def footprint(self, target: str, config: LayerConfig, so_far: Footprint) -> Footprint:
        """Return how a server would store the "keys" or "values" of such a layer under it.

        Use `so_far.compress_vectors` and `so_far.limit_entries`. The result sets `cache_bytes`.
        """
        return so_far

    def _resolve_layers(self, lm: LanguageModel, layer_kind: LayerKind = "any") -> Self:
        if self.layers and self.layers[-1] >= lm.n_layers:
            raise MTIError(
                f"layer {self.layers[-1]} is out of range; {lm.name} has layers 0 to {lm.n_layers - 1}"
            )
        return replace(self, layers=select_layers(lm, self.layers, layer_kind, self._describe_target()))

    def _describe_target(self) -> str:
        return f"{type(self).__name__} acts on {self.layer_kind} layers"


def select_layers(
    lm: LanguageModel, layers: Sequence[int] | None, layer_kind: LayerKind, reason: str
) -> list[int]:
    """Return `layers`, by default all of `layer_kind`. Raise `MTIError` with `reason` for another kind."""
    if not (allowed := find_layers(lm.config, layer_kind)):
        raise MTIError(f"{reason}, but {lm.name} has no {layer_kind} layers")
    if others := set(layers or ()) - set(allowed):
        actual = "an attention layer" if layer_kind == "recurrent" else f"recurrent: {NO_ENTRIES_REASON}"
        raise MTIError(
            f"{reason}, but layer {min(others)} of {lm.name} is {actual}; choose layers= among {allowed}"
        )
    return list(layers or allowed)


def find_layers(config: TransformerConfig, layer_kind: LayerKind) -> list[int]:
    kinds = ("recurrent" if layer.is_recurrent else "attention" for layer in config.layers)
    return [index for index, kind in enumerate(kinds) if layer_kind in (kind, "any")]


def transpose_edits(edits: Mapping[int, tuple]) -> EditedLayers:
    """Turn each layer's result of `edit` into the result of `edit_layers`."""
    states, layers, events = ({index: edit[field] for index, edit in edits.items()} for field in range(3))
    return states, layers, events


def overrides_hook(intervention: Intervention, *names: str) -> bool:
    return any(getattr(type(intervention), name) is not getattr(Intervention, name) for name in names)


def derive_traits(intervention: Intervention) -> Traits:
    """Return its traits, without the guarantees that a subclass's own hooks may have invalidated."""
    traits, classes = intervention.traits, type(intervention).__mro__
    declaring_index = next(index for index, cls in enumerate(classes) if "traits" in vars(cls))
    subclass_names = {name for cls in classes[:declaring_index] for name in vars(cls)}
    if ignored_flags := subclass_names & _TRAIT_FLAGS:
        raise MTIError(
            f"{type(intervention).__name__}.{min(ignored_flags)} would have no effect; "
            "set traits = Traits(edit_kind=..., cache_kind=...), from mti_jax.interventions.base"
        )
    if subclass_names.intersection(_HOOKS):
        traits = traits._replace(reads_attention=True, reports_every_change=False, evicts_once=False)
    return traits._replace(
        reads_attention=traits.reads_attention and overrides_hook(intervention, *_LAYER_HOOKS),
        is_entrywise=traits.is_entrywise and _can_preview_edit(intervention, traits),
    )


def _can_preview_edit(intervention: Intervention, traits: Traits) -> bool:
    """`preview_edit` must be as recent an override as any other hook, and `edit` all that acts."""
    newest = next(vars(cls) for cls in type(intervention).__mro__ if vars(cls).keys() & _HOOKS)
    return (
        "preview_edit" in newest
        and overrides_hook(intervention, "preview_edit")
        and not overrides_hook(intervention, "read", "reweigh", "observe")
        and intervention.local
        and (intervention.layer_kind, traits.cache_kind) == ("attention", "self")
        and traits.edit_kind in ("persistent", "storage")
    )


def check_result_count(intervention: Intervention, hook: str, result: Any, names: tuple[str, ...]) -> None:
    if type(result) not in (tuple, list) or len(result) != len(names):
        actual = f"{len(result)} values" if type(result) in (tuple, list) else f"a {type(result).__name__}"
        raise MTIError(
            f"{type(intervention).__name__}.{hook} must return ({', '.join(names)}), but returned {actual}"
        )


def host_scheduled(method: Method) -> Method:
    """Mark a method that needn't be compiled as a whole, since it only calls compiled functions.

    Its compilation then doesn't grow with the model's depth. It must branch with `ops.control_flow`, and
    leave unchanged the rows that are inactive or, unless `guards_prompt` is set, haven't started.
    """
    vars(method)["is_host_scheduled"] = True
    return method


def is_host_scheduled(method: Callable[..., Any]) -> bool:
    return getattr(method, "is_host_scheduled", False)


def call_hook(intervention: Intervention, hook: str, *arguments: Any) -> Any:
    """Call a hook, and check that it is pure. A `host_scheduled` one checks the code that it compiles."""
    if is_host_scheduled(method := getattr(intervention, hook)):
        return method(*arguments)
    return call_pure_method(intervention, hook, *arguments, remedy=_USE_SITE_KEY)


def call_compiled(spec: Spec, method_name: str, *arguments: Any) -> Any:
    """Call a method of `spec`, under `jit` unless it is `host_scheduled`."""
    if is_host_scheduled(method := getattr(spec, method_name)):
        return method(*arguments)
    return _call_under_jit(spec, method_name, *arguments)


_call_under_jit = jax.jit(call_pure_method, static_argnums=1)
