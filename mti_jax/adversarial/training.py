"""Train one perturbation of the cache for many prompts."""

import os
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np
import optax

from mti_jax.adversarial.training_batches import MinibatchSource, PromptSplit
from mti_jax.adversarial.training_loop import (
    Checkpoints,
    Solver,
    TrainingState,
    get_state_tables,
    run_training,
)
from mti_jax.attacks.attack import Attack
from mti_jax.attacks.objectives import check_objective_target, normalize_objective
from mti_jax.attacks.perturbation import (
    AddVectors,
    Perturbation,
    build_vector_tables,
    get_vector_shape,
    randomize_directions,
    split_vector_tables,
)
from mti_jax.attacks.perturbation_data import HistoryRow, LayerVectors, PerturbationData, ReportRow
from mti_jax.core.digests import compute_digest, compute_json_digest
from mti_jax.core.errors import translate_errors
from mti_jax.core.identity_schema import identify_model
from mti_jax.core.library_digest import compute_library_digest
from mti_jax.core.numerics import TARGETS
from mti_jax.core.prng import validate_seed
from mti_jax.core.progress import progress_bar
from mti_jax.core.spec import validate_number
from mti_jax.core.user_code import attach_code_digests
from mti_jax.engine.generation import check_lengths
from mti_jax.engine.plan import Interventions, Plan, normalize_interventions
from mti_jax.engine.release import LOWER_BATCH_SIZE, guard_memory
from mti_jax.inputs.examples import Examples
from mti_jax.inputs.tokenization import Texts, check_model, encode_prompts
from mti_jax.interventions.event_tables import ZeroGradientWarning
from mti_jax.interventions.schedules import Once
from mti_jax.metrics.intervals import estimate_rate_interval
from mti_models.errors import MTIError
from mti_models.language_model import LanguageModel

_FIRST_STEP = Once()
_CONTROL_COUNT = 8  # random perturbations in a report
_RANDOM_START_SCALE = 0.1  # relative to epsilon
_RANDOM_START_STREAM = 1  # `Perturbation.randomize` uses stream 0


@guard_memory(LOWER_BATCH_SIZE)
def train_perturbation(
    lm: LanguageModel,
    prompts: Texts,
    objective: Any,
    epsilon: float,
    *,
    validation: Texts | None = None,
    layers: Any = None,
    heads: Any = None,
    positions: Any = None,
    schedule: Any = _FIRST_STEP,
    target: Literal["keys", "values", "both", "state"] = "both",
    mode: Literal["accumulate", "once", "transient"] = "once",
    defense: Interventions = None,
    steps: int = 100,
    optimizer: optax.GradientTransformation | None = None,
    batch_size: int | None = None,
    validate_every: int = 20,
    checkpoints: str | os.PathLike[str] | None = None,
    chat: bool = False,
    seed: int = 0,
    progress: bool = True,
) -> Perturbation:
    """Learn a vector for each layer, KV head and target that maximizes the mean objective over prompts.

    The vector is added to every selected entry. The objective is taken at step 0, which feeds a prompt's
    last token, and over the following steps of a target text.

    Args:
        lm: A decoder.
        prompts: The training prompts: strings, lists of token ids, or lists of chat messages.
        objective: What to maximize: an `Objective`, or a `function(outcome) -> scalar`.
        epsilon: The largest Euclidean norm of any one vector.
        validation: Held-out prompts. They are measured, and never affect the result.
        layers: As in `Attack`. By default, all that have the target.
        heads: As in `Attack`. The other heads' vectors are zero.
        positions: As in `Attack`. By default, all.
        schedule: As in `Attack`. By default, step 0 only.
        target: As in `Attack`. By default, keys and values.
        mode: As in `Attack`. With "accumulate", repeated firings take an entry past `epsilon`.
        defense: Interventions to differentiate through. A random one has new draws at each step.
        steps: The number of updates, each on one minibatch.
        optimizer: An optax optimizer, whose step size is in the cache's units. By default, normalized
            steps with momentum, which decay from `epsilon / 4` to zero.
        batch_size: The most prompts in a minibatch. By default 32, or fewer if memory is short.
        validate_every: The number of steps between validations, and between checkpoints.
        checkpoints: A directory for the latest checkpoint. The same call resumes from it.
        chat: Render each string as a user turn with the model's chat template.
        seed: The seed of the minibatches, the initial vectors, the controls and the interventions.
        progress: Show a progress bar on a terminal or in a notebook.

    Returns:
        The last iterate as a `Perturbation`. Its `report` compares it with the clean run and random noise.

    Raises:
        MTIError: If an argument is invalid, a validation prompt is also a training prompt, the objective
            isn't finite, a minibatch doesn't fit in memory, or `checkpoints` has other settings.

    Examples:
        >>> prompts, objective = ["The ferry left the", "She opened the"], mti.TargetToken(" lighthouse")
        >>> trained = mti.train_perturbation(lm, prompts, objective, 2.0, layers=[4, 5], steps=10)
        >>> trained.vectors[5]["values"].shape
        (12, 64)
        >>> mti.generate(lm, prompts, mti.Attack(trained), max_new_tokens=1).texts
        [' lighthouse', ' lighthouse']
    """
    check_model(lm, "train_perturbation", "decoder")
    epsilon, seed = validate_number("epsilon", epsilon, float), validate_seed(seed)
    steps = validate_number("steps", steps, int, low=1)
    validate_every = validate_number("validate_every", validate_every, int, low=1)
    batch_size = None if batch_size is None else validate_number("batch_size", batch_size, int, low=1)
    if optimizer is not None and not isinstance(optimizer, optax.GradientTransformation):
        raise MTIError(f"optimizer={optimizer!r} is not allowed; use one such as optax.adam(0.1)")
    objective = normalize_objective(objective)
    bound_objective = attach_code_digests(objective.bind(lm))
    placement = {"heads": heads, "positions": positions, "schedule": schedule, "target": target, "mode": mode}
    attack = Attack(AddVectors({}), layers=layers, **placement)
    check_objective_target(bound_objective, lm.config, attack.target)
    splits = _encode_splits(lm, prompts, validation, chat, bound_objective.horizon)

    masks = _build_masks(lm, attack.bind(lm, bound_objective.horizon))
    mask_tables = build_vector_tables(masks, lm.n_layers)
    attack = replace(attack, corruption=AddVectors(mask_tables), layers=list(masks))
    plan = _build_plan(lm, attack, defense, seed, splits, bound_objective.horizon)
    source = MinibatchSource(lm.model.flatten_parts(), plan, bound_objective, splits, batch_size)
    training, *held_out = (PromptSplit.build(source, *split, seed) for split in enumerate(splits))

    storage = None
    if checkpoints is not None:
        numbers = {"epsilon": epsilon, "steps": steps, "batch_size": source.batch_size, "seed": seed}
        settings = numbers | {"validate_every": validate_every} | _describe_inputs(splits, attack)
        code = {
            "objective": objective,
            "optimizer": optimizer,
            "defense": normalize_interventions("defense", defense),
        }
        settings |= {f"the digest of {name}": compute_digest(value) for name, value in code.items()}
        storage = Checkpoints(lm, _create_directory(checkpoints), settings)
    initial_norm = _RANDOM_START_SCALE * epsilon * bound_objective.random_start
    initial = jax.tree.map(lambda mask: mask * initial_norm / mask.shape[1] ** 0.5, masks)
    initial_tables = build_vector_tables(
        randomize_directions(initial, seed, _RANDOM_START_STREAM), lm.n_layers
    )
    solver = Solver(optimizer, epsilon, steps, mask_tables)
    with progress_bar("train_perturbation", steps, progress) as advance:
        state = run_training(
            solver, initial_tables, training, next(iter(held_out), None), validate_every, storage, advance
        )
    if epsilon and steps > 1 and not state.solver_state.has_gradient.all():
        warnings.warn(
            "train_perturbation stopped at a zero gradient, so its failure proves nothing; if a defense "
            "blocks the gradient, also train without it, and run that perturbation against the defense",
            ZeroGradientWarning,
            stacklevel=3,
        )
    vectors = split_vector_tables(get_state_tables(state.solver_state.parameters), lm.config, list(masks))
    data = PerturbationData(
        vectors=vectors,
        model=identify_model(lm),
        epsilon=epsilon,
        report=[
            row for split in (training, *held_out) for row in _measure_split(split, vectors, lm.n_layers)
        ],
        history=_build_history(state),
        **{name: getattr(attack, name) for name in placement},
    )
    return Perturbation(data)


def _encode_splits(
    lm: LanguageModel, prompts: Texts, validation: Texts | None, chat: bool, horizon: int
) -> list[Examples]:
    splits = [encode_prompts(lm, prompts, chat)]
    if validation is not None:
        splits.append(encode_prompts(lm, validation, chat))
    for examples in splits:
        check_lengths(lm, examples.lengths, horizon)
    training_tokens = set(map(tuple, splits[0].tokens))
    for index, tokens in enumerate(splits[1].tokens if validation is not None else ()):
        if tuple(tokens) in training_tokens:
            raise MTIError(f"validation prompt {index} is also a training prompt; hold it out of prompts")
    return splits


def _build_masks(lm: LanguageModel, bound: Attack) -> LayerVectors:
    """Return vectors that are 1 in the attacked heads, and 0 in the others."""

    def build_mask(layer: int, target: str) -> np.ndarray:
        mask = np.zeros(get_vector_shape(lm.config, layer, target), np.float32)
        mask[list(bound.heads or range(len(mask)))] = 1
        return mask

    return {
        layer: {name: build_mask(layer, name) for name in TARGETS[bound.target]} for layer in bound.layers
    }


def _build_plan(
    lm: LanguageModel, attack: Attack, defense: Interventions, seed: int, splits: list[Examples], horizon: int
) -> Plan:
    """Validate for each split. Steps count from each prompt's end, so one plan serves all."""
    plan, *_ = [
        Plan.build_validated(lm, attack, defense, seed, split.get_bounds(horizon)) for split in splits
    ]
    if plan.steps_prompt:
        raise MTIError(
            "train_perturbation prefills its prompts, so defense can't have during_prompt=True; omit it"
        )
    return plan


def _describe_inputs(splits: list[Examples], attack: Attack) -> dict[str, Any]:
    validation_tokens = [split.tokens for split in splits[1:]]
    return {
        "layers": list(attack.layers),
        "heads": attack.heads and list(attack.heads),
        "target": attack.target,
        "mode": attack.mode,
        "the digest of prompts": compute_json_digest(splits[0].tokens),
        "the digest of validation": compute_json_digest(validation_tokens),
        "the digest of positions": compute_digest(attack.positions),
        "the digest of schedule": compute_digest(attack.schedule),
        "the source of mti_jax": compute_library_digest(),
    }


def _create_directory(checkpoints: Any) -> Path:
    """Create it before the first step, so that an invalid path fails at once."""
    with translate_errors(
        f"checkpoints={checkpoints!r} can't be used as a directory", OSError, TypeError, ValueError
    ):
        (directory := Path(checkpoints).expanduser()).mkdir(parents=True, exist_ok=True)
    return directory


def _measure_split(split: PromptSplit, vectors: LayerVectors, layer_count: int) -> Iterator[ReportRow]:
    """A prompt's value under "random" is its mean over the controls, which are `Perturbation.randomize`'s."""
    controls = [
        randomize_directions(vectors, (split.seed + index) % 2**64) for index in range(_CONTROL_COUNT)
    ]
    conditions = [jax.tree.map(np.zeros_like, vectors), *controls, vectors]
    objective, success = split.measure([build_vector_tables(item, layer_count) for item in conditions])
    rows_by_condition: dict[Any, slice] = {
        "clean": slice(1),
        "random": slice(1, -1),
        "trained": slice(-1, None),
    }
    for condition, rows in rows_by_condition.items():
        mean, low, high = map(float, estimate_rate_interval(success[rows].mean(0)))
        yield ReportRow(
            split=("training", "validation")[split.split_index],
            condition=condition,
            prompt_count=len(split.examples),
            success=mean,
            low=low,
            high=high,
            objective=objective[rows].mean(),
        )


def _build_history(state: TrainingState) -> list[HistoryRow]:
    rows = state.history[: int(state.solver_state.iteration)].tolist()
    return [
        HistoryRow(step=step, objective=objective)
        if np.isnan(success)
        else HistoryRow(
            step=step, objective=objective, validation_objective=validation, validation_success=success
        )
        for step, (objective, validation, success) in enumerate(rows, 1)
    ]
