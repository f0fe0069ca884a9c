"""Measure how well a detector separates corrupted entries from clean ones."""

import jax
import numpy as np
import pandas as pd
from jaxtyping import Array

from mti_jax.analysis.calibrate import prefill_batches
from mti_jax.analysis.intervention_names import InterventionChoices, name_interventions
from mti_jax.analysis.results import Roc
from mti_jax.api.functional import corrupt
from mti_jax.defenses.statistical import Detector
from mti_jax.engine.release import LOWER_BATCH_SIZE, guard_memory
from mti_jax.inputs.tokenization import Texts, check_model, encode_prompts
from mti_models.cache.layer_cache import LayerCache
from mti_models.errors import MTIError
from mti_models.language_model import LanguageModel, TemplateVariables


@guard_memory(LOWER_BATCH_SIZE)
def roc(
    lm: LanguageModel,
    texts: Texts,
    detector: Detector,
    attacks: InterventionChoices,
    *,
    chat: bool = False,
    template_variables: TemplateVariables = None,
    seed: int = 0,
    batch_size: int | None = None,
) -> Roc:
    """Compute a detector's ROC curve for each attack.

    Each text is read as a prompt, and attacked as at step 0. In the detector's layers, each entry that
    changed is a positive, and the same entry before the attack is a negative.

    Args:
        lm: A decoder.
        texts: Texts that the detector wasn't calibrated on.
        detector: The `Detector` whose scores are thresholded.
        attacks: A dict by name, or a list.
        chat: Send each string as a user's turn.
        template_variables: As in `generate`.
        seed: The seed of the attacks.
        batch_size: Texts per batch; by default, as many as are useful and fit in memory.

    Returns:
        A row for each attack and `threshold`, with `false_alarm_rate`, `detection_rate` and `auc`.

    Raises:
        MTIError: If an attack changes no entry in the detector's layers at step 0.

    Examples:
        >>> calibration = mti.calibrate(lm, [f"The ferry leaves at {hour} o'clock." for hour in range(8)])
        >>> attack = mti.Attack(mti.Gaussian(10.0))
        >>> curves = mti.roc(lm, "The ferry leaves at noon.", mti.Detector(calibration), attack)
        >>> bool(curves["auc"][0] > 0.5)
        True
    """
    if not isinstance(detector, Detector):
        raise MTIError(f"detector={detector!r} is not allowed; use a Detector")
    if not (by_name := name_interventions("attack", attacks)):
        raise MTIError("attacks is empty; give at least one attack to detect")
    check_model(lm, "roc", "decoder")
    lm = lm.with_template_variables(template_variables)
    encoded, layers = encode_prompts(lm, texts, chat).tokens, detector.bind(lm, 1).layers
    samples: dict[str, list[np.ndarray]] = {name: [] for name in by_name}
    for examples, cache in prefill_batches(
        lm, [tokens[:-1] for tokens in encoded], batch_size, extra_capacity=1
    ):
        token = np.array([encoded[index][-1] for index in examples])
        for name, attack in by_name.items():
            attacked = corrupt(lm, cache, attack, seed=seed, token=token, examples=examples)
            for index in layers:
                changed, scores = _score_entries(detector, cache.layers[index], attacked.layers[index], index)
                samples[name].append(np.asarray(scores)[:, np.asarray(changed)])
    curves = [_build_curve(name, *np.hstack(batches)) for name, batches in samples.items()]
    return Roc(pd.concat(curves, ignore_index=True))


@jax.jit
def _score_entries(
    detector: Detector, before: LayerCache, after: LayerCache, index: int
) -> tuple[Array, tuple]:
    changed = ((before.keys != after.keys) | (before.values != after.values)).any((1, 3))
    return changed, (detector.scores(before, index), detector.scores(after, index))


def _build_curve(name: str, clean: np.ndarray, attacked: np.ndarray) -> pd.DataFrame:
    if not len(clean):
        raise MTIError(f"the attack {name!r} changes no entry in the detector's layers at step 0")
    thresholds = np.concatenate([np.unique([clean, attacked])[::-1], [-np.inf]])
    false_alarm_rate, detection_rate = (
        1 - np.searchsorted(np.sort(x), thresholds, "right") / len(x) for x in (clean, attacked)
    )
    columns = {
        "threshold": thresholds,
        "false_alarm_rate": false_alarm_rate,
        "detection_rate": detection_rate,
    }
    return pd.DataFrame({"attack": name, **columns, "auc": np.trapezoid(detection_rate, false_alarm_rate)})
