"""Scale different attacks to the same realized size."""

import dataclasses
import math
from typing import Any

from mti_jax.api.scoring import score
from mti_jax.attacks.attack import Attack
from mti_jax.core.spec import validate_number
from mti_jax.engine.release import LOWER_BATCH_SIZE, guard_memory
from mti_jax.inputs.tokenization import Texts, normalize_examples
from mti_jax.interventions.base import Intervention
from mti_models.errors import MTIError
from mti_models.language_model import LanguageModel

_TOLERANCE = 0.02
_MAX_ITERATIONS = 16
_MAX_STEP_FACTOR = 8.0


def average_relative_norm(metrics: Any) -> float:
    """Return the mean of the column `relative_norm` over the texts that were hit, or 0 if none was."""
    is_hit = metrics["hits"] > 0
    return float(metrics["relative_norm"][is_hit].mean()) if is_hit.any() else 0


@guard_memory(LOWER_BATCH_SIZE)
def match_norm(
    lm: LanguageModel, texts: Texts, attack: Intervention, relative_norm: float, **options: Any
) -> Attack:
    """Find the strength at which an attack has a given undefended `relative_norm`, within 2%.

    Args:
        lm: A decoder or an encoder-decoder.
        texts: As in `score`.
        attack: One `Attack`. Its corruption's first `float` field is the strength, where the search starts.
        relative_norm: The target: the size of the change to a hit vector, relative to that vector.
        **options: Further arguments of `score`.

    Returns:
        `attack` with that strength.

    Raises:
        MTIError: If the corruption has no strength, or no strength gives `relative_norm`.

    Examples:
        >>> attack = mti.match_norm(lm, "The tide came in.", mti.Attack(mti.Gaussian(1.0), layers=[3]), 0.5)
        >>> round(float(mti.score(lm, "The tide came in.", attack).metrics["relative_norm"][0]), 1)
        0.5
    """
    target_norm = validate_number("relative_norm", relative_norm, float, low=1e-12)
    if not isinstance(attack, Attack) or (name := attack.corruption.strength) is None:
        raise MTIError(f"can't match the norm of {attack!r}; use one Attack whose corruption has a strength")
    texts = normalize_examples(texts, "text")
    field = next(field for field in dataclasses.fields(attack.corruption) if field.name == name)
    max_strength = field.metadata.get("range", (0, math.inf))[1]
    strength = getattr(attack.corruption, name) or min(1.0, max_strength)
    ratios: dict[float, float] = {}
    while len(ratios) < _MAX_ITERATIONS and strength not in ratios:
        candidate = dataclasses.replace(
            attack, corruption=dataclasses.replace(attack.corruption, **{name: strength})
        )
        ratios[strength] = average_relative_norm(score(lm, texts, candidate, **options).metrics) / target_norm
        if abs(ratios[strength] - 1) <= _TOLERANCE:
            return candidate
        strength = min(_choose_next_strength(ratios), max_strength)
    closest = min(ratios, key=lambda strength: abs(ratios[strength] - 1))
    raise MTIError(
        f"found no {name} at which {type(attack.corruption).__name__} has relative_norm={target_norm:g}; the "
        f"closest was {ratios[closest] * target_norm:.3g}, at {name}={closest:.3g}; "
        "ask for another norm, or give more text"
    )


def _choose_next_strength(ratios: dict[float, float]) -> float:
    """Interpolate `ratios`, each strength's norm over the target. Norms grow roughly as a power."""
    high = min((strength for strength, ratio in ratios.items() if ratio > 1), default=None)
    low = max((strength for strength in ratios if strength < (high or math.inf)), default=None)
    if low is not None and high is not None:
        below, above = (
            math.log(min(max(ratios[x], 1 / _MAX_STEP_FACTOR), _MAX_STEP_FACTOR)) for x in (low, high)
        )
        return low * (high / low) ** min(max(below / (below - above), 0.1), 0.9)
    nearest = high or low or 1
    # Overshoot after a miss, so that a norm that grows slowly is soon bracketed.
    factor = max(ratios[nearest], 1e-6) ** -min(len(ratios), 2)
    return nearest * min(max(factor, 1 / _MAX_STEP_FACTOR), _MAX_STEP_FACTOR)
