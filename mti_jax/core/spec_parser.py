"""Parse attacks, defenses and sweep axes from Python syntax, without evaluating it."""

import ast
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

import mti_jax
from mti_jax.core.arguments import ensure_list
from mti_jax.core.limits import collect_values
from mti_jax.core.spec import Spec
from mti_models.errors import MTIError

_LOAD_PERTURBATION = "Perturbation.load"  # the one name that reads a file

# The exports of `mti_jax` that a command or an experiment file may construct. They load on first use.
CORRUPTIONS = (
    "Gaussian",
    "Zeroing",
    "Rotation",
    "SignFlip",
    "Permutation",
    "BitFlip",
    "Optimized",
    "Patch",
    *("ZeroedBlocks", "StaleBlocks", "SwappedBlocks", "ForeignBlocks"),
    "Perturbation",
    _LOAD_PERTURBATION,
)
OBJECTIVES = ("TargetToken", "TargetText", "AttentionDivergence", "OutputDivergence")
POSITIONS = ("All", "Last", "Random", "MostAttended", "Span", "Named")
SCHEDULES = ("Every", "Once")
CALIBRATED = ("NormClip", "Detector")
POLICIES = (
    *("StreamingLLM", "SnapKV", "H2O", "TOVA", "KeyNorm", "KeyDiff", "ExpectedAttention"),
    *("PyramidKV", "AdaKV", "KVzip"),
)
LOSSY_CACHES = ("Quantize", "Quantize.serving", "Quantize.kivi", "Quantize.rotated", "Evict")
DEFENSES = (
    *("Checksum", "Recompute", *CALIBRATED, "CacheReset", "DropoutMask", "AttentionSmoothing"),
    *LOSSY_CACHES,
)
REPAIR_POLICIES = ("NoRepair", "EPIC", "CacheBlend", "RandomRepair", "FullRepair")
ATTACKS = ("Attack", "WeightAttack")
# What the arguments of each name may construct. The default is `OBJECTIVES`.
_NESTED_NAMES = {
    **dict.fromkeys(ATTACKS, (*CORRUPTIONS, *POSITIONS, *SCHEDULES)),
    **dict.fromkeys(("Evict", *POLICIES), POLICIES),
}

Plugins = Mapping[str, Any]  # the classes and functions that plugins define, by name
PerturbationLoader = Callable[..., Spec]  # replaces `Perturbation.load`, to restrict the files that it reads


class _Scope(NamedTuple):
    plugins: Plugins
    replaced_factories: Mapping[str, Callable[..., Spec]]  # by the name of an export


def parse_attacks(text: str, plugins: Plugins, load_perturbation: PerturbationLoader) -> list[Any]:
    """Build one of `ATTACKS`, or return a plugin's list. A corruption alone is wrapped in `Attack`."""
    specs = parse_spec(text, (*ATTACKS, *CORRUPTIONS), plugins=plugins, load_perturbation=load_perturbation)
    return [
        spec if isinstance(spec, mti_jax.Intervention) else mti_jax.Attack(spec)
        for spec in ensure_list(specs)
    ]


def parse_defenses(text: str, calibrate: Callable[[], Any], plugins: Plugins | None = None) -> list[Any]:
    """Build one of `DEFENSES`, or return a plugin's list. One of `CALIBRATED` gets `calibrate()` first."""
    arguments = [calibrate()] if needs_calibration(text) else []
    specs = ensure_list(parse_spec(text, DEFENSES, *arguments, plugins=plugins))
    if not all(isinstance(spec, mti_jax.Intervention) for spec in specs):
        raise MTIError(f"{text!r} is not a defense; use a subclass of Intervention")
    return specs


def get_run_label(attacks: Iterable[Spec | str], defenses: Iterable[Spec | str]) -> str:
    """Return the word for a run with these interventions, or their Python syntax, beside "clean"."""

    def get_name(item: Spec | str) -> str:
        return item.partition("(")[0].strip() if isinstance(item, str) else type(item).__name__

    attack_names = set(map(get_name, attacks))
    if attack_names.difference(DEFENSES):
        return "attacked"
    if names := attack_names.union(map(get_name, defenses)):
        return "compressed" if names.issubset(LOSSY_CACHES) else "defended"
    return "unchanged"


def needs_calibration(text: str) -> bool:
    return text.partition("(")[0].strip() in CALIBRATED


def parse_spec(
    text: str,
    names: tuple[str, ...],
    *leading_arguments: Any,
    plugins: Plugins | None = None,
    load_perturbation: PerturbationLoader | None = None,
) -> Spec:
    """Build `Name(arguments)`. `Name` is in `names` or `plugins`; an argument is a literal or a spec."""
    scope = _Scope(plugins or {}, {_LOAD_PERTURBATION: load_perturbation} if load_perturbation else {})
    try:
        return _build_spec(ast.parse(text.strip(), mode="eval").body, names, scope, *leading_arguments)
    except MTIError:
        raise
    except (SyntaxError, TypeError, ValueError, RecursionError, MemoryError) as error:
        reason = (
            error if isinstance(error, TypeError) else "write a name, then numbers or quoted text in brackets"
        )
        raise MTIError(f"can't read {text!r}: {reason}") from error


def _build_spec(node: ast.expr, names: tuple[str, ...], scope: _Scope, *leading_arguments: Any) -> Spec:
    plugins, factories = scope.plugins, {**scope.replaced_factories, **scope.plugins}
    call = node if isinstance(node, ast.Call) else ast.Call(node, [], [])
    if (name := ast.unparse(call.func)) not in (*names, *plugins):
        raise MTIError(f"unknown name {name!r}; use one of {', '.join((*names, *plugins))}")
    factory = factories[name] if name in factories else attrgetter(name)(mti_jax)
    if name in plugins and not (isinstance(factory, type) and issubclass(factory, Spec)):
        if call is node:
            raise MTIError(f"{name} is not a corruption's or a defense's class; name it without brackets")
        return factory
    nested_names = (*OBJECTIVES, *POLICIES) if name in plugins else _NESTED_NAMES.get(name, OBJECTIVES)
    keywords = {
        keyword.arg or "**": _build_argument(keyword.value, nested_names, scope) for keyword in call.keywords
    }
    arguments = [_build_argument(argument, nested_names, scope) for argument in call.args]
    return factory(*leading_arguments, *arguments, **keywords)


def _build_argument(node: ast.expr, nested_names: tuple[str, ...], scope: _Scope) -> Any:
    if isinstance(node, ast.Name) and node.id in ("nan", "inf"):
        return float(node.id)  # so that the range check can name it
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "range" and not node.keywords:
        return collect_values("the range", range(*map(ast.literal_eval, node.args)))
    if isinstance(node, ast.Call | ast.Name):
        return _build_spec(node, nested_names, scope)
    return ast.literal_eval(node)


def parse_numbers(text: str, input_name: str) -> list[float]:
    """Parse comma-separated numbers. `a:b` means the integers of `range(a, b)`."""
    sequences: list[Sequence[float]] = []
    try:
        for item in text.split(","):
            start, colon, stop = item.partition(":")
            if colon and int(stop) > int(start):
                sequences.append(range(int(start), int(stop)))
            else:
                sequences.append([int(item) if item.strip().lstrip("-").isdigit() else float(item)])
    except ValueError as error:
        raise MTIError(
            f"can't read {input_name} {text!r}; write numbers such as 1,2.5 or a range such as 0:12"
        ) from error
    return collect_values(f"{input_name} {text!r:.60}", chain.from_iterable(sequences))


def parse_axes(options: list[str]) -> dict[str, list[float]]:
    """Parse sweep axes from options such as `sigma=0.1,1`."""
    axes: dict[str, list[float]] = {}
    for option in options:
        name, equals, values = (item.strip() for item in option.partition("="))
        if not equals or name in axes:
            raise MTIError(f"can't use --over {option!r}; name each axis once, as in sigma=0.1,1")
        axes[name] = parse_numbers(values, f"the axis {name}")
    return axes
