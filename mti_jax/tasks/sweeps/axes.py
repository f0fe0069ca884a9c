"""Sweep axes: from their names and values to the attacks and defenses of each setting."""

import itertools
import math
import reprlib
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from mti_jax.analysis.measurement import Setting
from mti_jax.core.limits import MAX_VALUE_COUNT, collect_values, validate_setting_count
from mti_jax.core.prng import validate_seed
from mti_jax.core.spec import validate_number
from mti_jax.engine.plan import Interventions, normalize_interventions
from mti_jax.interventions.base import Intervention
from mti_models.errors import MTIError

InterventionsByRole = dict[str, list[Any]]  # under "attack" and "defense", and any policy under "reuse"
FieldPath = tuple[str, ...]  # such as ("attack", "0", "schedule", "n")

_WILDCARD = "*"


def build_settings_grid(
    attack: Interventions,
    defense: Interventions,
    over: Any,
    seeds: Any,
    taken: Collection[str] = (),
    reuse: Any = None,
) -> tuple[dict[str, list], list[Setting]]:
    """Return each axis's values, and every combination of them. Names in `taken` are reserved."""
    interventions: InterventionsByRole = {
        "attack": normalize_interventions("attack", attack),
        "defense": normalize_interventions("defense", defense),
        "reuse": [] if reuse is None else [_validate_reuse(reuse)],
    }
    axes = _normalize_axes(over, seeds, taken)
    fields = {name: _resolve_axis(name, interventions) for name in axes if name != "seed"}
    _check_disjoint(fields, interventions)
    validate_setting_count("the sweep", math.prod(map(len, axes.values())))
    points = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    changes = [{path: point[name] for name, paths in fields.items() for path in paths} for point in points]
    # Assigning every setting first pads the interventions to the largest, so that all share one shape.
    interventions = reduce(_assign_fields, changes, interventions)
    assigned = (_assign_fields(interventions, change) for change in changes)
    return axes, [
        Setting(point, roles["attack"], roles["defense"], *roles["reuse"])
        for point, roles in zip(points, assigned, strict=True)
    ]


def _validate_reuse(policy: Any) -> Any:
    from mti_jax.reuse.policies import RepairPolicy  # a sweep without reuse doesn't load it

    if not isinstance(policy, RepairPolicy):
        raise MTIError(f"reuse={policy!r:.80} is not allowed; use a repair policy, such as CacheBlend(0.15)")
    return policy


def normalize_seeds(seeds: Any) -> list[int]:
    """Return the seeds that `seeds` lists, or that many counting from 0."""
    if not _is_collection(seeds):
        return list(range(validate_number("seeds", seeds, int, 1, MAX_VALUE_COUNT)))
    values = [validate_seed(seed) for seed in collect_values("seeds", seeds)]
    if not values or len(set(values)) < len(values):
        raise MTIError(f"seeds={reprlib.repr(values)} is not allowed; give how many, or list each once")
    return values


def _normalize_axes(over: Any, seeds: Any, taken: Collection[str]) -> dict[str, list]:
    """Return each axis's values, with the seed last."""
    if not isinstance(over, Mapping | None):
        raise MTIError(f'over={over!r} is not allowed; use a dict such as {{"sigma": [0.1, 1.0]}}')
    axes, seed_values = dict(over or {}), normalize_seeds(seeds)
    if "seed" in axes and (np.iterable(seeds) or seed_values != [0]):
        raise MTIError('seeds= and over["seed"] both give the seeds; keep one')
    axes["seed"] = axes.pop("seed", seed_values)
    for name, axis in axes.items():
        description = f"the sweep axis {name!r}"
        values = collect_values(description, axis) if _is_collection(axis) else []
        if not values or any(value is None or _is_collection(value) for value in values):
            raise MTIError(f"{description} has the values {reprlib.repr(axis)}; give a list of numbers")
        if name in taken:
            raise MTIError(
                f"results already use the name {name!r}; put an owner before it, as in 'attack.{name}'"
            )
        axes[name] = [
            validate_seed(value) if name == "seed" else np.asarray(value).item() for value in values
        ]
        if len(set(axes[name])) < len(values):
            raise MTIError(f"{description} repeats a value in {reprlib.repr(axes[name])}; give each once")
    return axes


def _is_collection(value: Any) -> bool:
    return np.iterable(value) and not isinstance(value, str)


def _resolve_axis(name: str, interventions: InterventionsByRole) -> list[FieldPath]:
    """Return the fields that the axis `name` sets. A dotted name lists any of a field's parents, in order.

    The parent "*" selects that field in every attack, or in every defense, that has it.
    """
    known_paths = list(_list_field_paths(interventions))
    matches = [path for path in known_paths if _matches_name(str(name), path)]
    if name == "position":  # a user's own field of this name takes precedence
        matches = [path for path in matches if _get_assigned_path(path, interventions) == path] or matches
    is_index_axis = any(
        name == path[-1] and _get_assigned_path(path, interventions) != path for path in matches
    )
    if is_index_axis:  # an attack's "layer" is unrelated to a repair policy's
        return [path for path in matches if path[0] != "reuse"]
    if len(matches) == 1:
        return matches
    if matches and _WILDCARD in str(name).split("."):
        patterns = dict.fromkeys(".".join([role, _WILDCARD, *inner]) for role, _, *inner in matches)
        if len(patterns) > 1:
            raise MTIError(f"the sweep axis {name!r} is ambiguous; use one of {', '.join(patterns)}")
        return matches
    names = ", ".join(dict.fromkeys(_get_shortest_name(path, known_paths) for path in matches or known_paths))
    if matches:
        can_share = len({(role, *inner) for role, _, *inner in matches}) == 1
        hint = f", or {_WILDCARD}.{matches[0][-1]} for all" * can_share
        raise MTIError(f"the sweep axis {name!r} is ambiguous; use one of {names}{hint}")
    raise MTIError(
        f"unknown sweep axis {name!r}; " + (f"use {names} or seed" if known_paths else "there is no attack")
    )


def _get_assigned_path(path: FieldPath, interventions: InterventionsByRole) -> FieldPath:
    """Return `path`, with an axis such as "layer" replaced by the field that it sets."""
    role, index, name, *inner = path
    return path if inner else (role, index, _get_index_axes(interventions[role][int(index)]).get(name, name))


def _get_index_axes(spec: Any) -> Mapping[str, str]:
    return spec.index_axes if isinstance(spec, Intervention) else {}


def _check_disjoint(fields: Mapping[str, list[FieldPath]], interventions: InterventionsByRole) -> None:
    """Raise `MTIError` if two axes set one field, or if one replaces the spec whose field the other sets."""
    assigned = [(name, _get_assigned_path(path, interventions)) for name in fields for path in fields[name]]
    for (name, path), (other_name, other_path) in itertools.permutations(assigned, 2):
        if path == other_path[: len(path)]:
            raise MTIError(f"the sweep axes {name!r} and {other_name!r} set the same field; keep one")


def _assign_fields(
    interventions: InterventionsByRole, values: Mapping[FieldPath, Any]
) -> InterventionsByRole:
    """Return `interventions` with `values` assigned, validated as their constructors do."""
    return {
        role: [
            _replace_fields(item, _select_subtree((role, str(index)), values))
            for index, item in enumerate(items)
        ]
        for role, items in interventions.items()
    }


def _replace_fields(spec: Any, values: Mapping[FieldPath, Any]) -> Any:
    changes: dict[str, Any] = {}
    nested: dict[str, dict[FieldPath, Any]] = defaultdict(dict)
    for (name, *rest), value in values.items():
        if rest:
            nested[name][tuple(rest)] = value
        elif name in _get_index_axes(spec):
            changes[spec.index_axes[name]] = [value]
        else:
            changes[name] = value
    return replace(
        spec,
        **changes,
        **{name: _replace_fields(getattr(spec, name), inner) for name, inner in nested.items()},
    )


def _select_subtree(prefix: FieldPath, values: Mapping[FieldPath, Any]) -> dict[FieldPath, Any]:
    return {path[len(prefix) :]: value for path, value in values.items() if path[: len(prefix)] == prefix}


def _list_field_paths(interventions: InterventionsByRole) -> list[FieldPath]:
    return [
        (role, str(index), *path)
        for role, items in interventions.items()
        for index, item in enumerate(items)
        for path in [*item.iterate_number_paths(), *((name,) for name in _get_index_axes(item))]
    ]


def _matches_name(name: str, path: FieldPath) -> bool:
    *owners, field = name.split(".")
    remaining = iter(path[:-1])
    return field == path[-1] and all(owner in remaining for owner in owners if owner != _WILDCARD)


def _get_shortest_name(path: FieldPath, known_paths: list[FieldPath]) -> str:
    role, index, *inner, field = path
    options = [[], inner[-1:], [index], [role], [role, index], [role, index, *inner]]
    names = (".".join([*owners, field]) for owners in options)
    return next(
        (name for name in names if sum(_matches_name(name, other) for other in known_paths) == 1),
        ".".join(path),
    )
