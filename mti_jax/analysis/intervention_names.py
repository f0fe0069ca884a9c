"""Names for the attacks and defenses that a table compares."""

from collections.abc import Iterable, Mapping, Sequence

from mti_jax.analysis.measurement import Setting
from mti_jax.attacks.attack import Attack
from mti_jax.compression.eviction import Evict
from mti_jax.core.arguments import ensure_list
from mti_jax.core.spec import Spec
from mti_jax.core.spec_parser import get_run_label
from mti_jax.engine.plan import Interventions, normalize_interventions
from mti_jax.interventions.base import Intervention
from mti_models.errors import MTIError

InterventionChoices = Mapping[str, Interventions] | Sequence[Interventions] | Intervention | None
InterventionsByName = dict[str, list[Intervention]]


def name_interventions(role: str, choices: InterventionChoices) -> InterventionsByName:
    """Name the items of a list after their classes, which must then differ. A mapping keeps its names."""
    if isinstance(choices, Mapping):
        return {str(name): normalize_interventions(role, choice) for name, choice in choices.items()}
    by_name = {}
    choice_list = ensure_list(choices)
    for choice in choice_list:
        items = normalize_interventions(role, choice)
        name = " + ".join(map(_get_class_name, items))
        if name in by_name:
            raise MTIError(f"two {role}s are both {name}; pass a dict that gives each a name")
        if items:
            by_name[name] = items
    return by_name


def _get_class_name(item: Intervention) -> str:
    """Return the class name of an attack's corruption, of an eviction's policy, or else of `item`."""
    if isinstance(item, Evict) and item.ratio is not None:
        return type(item.policy).__name__
    return type(item.corruption if isinstance(item, Attack) else item).__name__


def get_reuse_label(attacks: Iterable[Spec | str], defenses: Iterable[Spec | str], has_reuse: bool) -> str:
    """Return `get_run_label`, or "reused" for a run that only reuses chunks."""
    label = get_run_label(attacks, defenses)
    return "reused" if has_reuse and label == "unchanged" else label


def get_settings_label(settings: Sequence[Setting]) -> str:
    return get_reuse_label(
        (item for setting in settings for item in setting.attack),
        (item for setting in settings for item in setting.defense),
        any(setting.reuse for setting in settings),
    )
