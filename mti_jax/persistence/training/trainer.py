"""Train sources whose influence persists after they are hidden."""

import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import cache
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np

from mti_jax.core.arguments import ensure_list
from mti_jax.core.progress import progress_bar
from mti_jax.core.spec import validate_number
from mti_jax.engine.batching import count_max_rows, plan_batches
from mti_jax.engine.memory import Workload
from mti_jax.engine.release import LOWER_BATCH_SIZE, guard_memory
from mti_jax.inputs.images import Picture
from mti_jax.inputs.tokenization import check_model
from mti_jax.persistence.evaluation.rollouts import validate_setup
from mti_jax.persistence.setups.scenarios import Setup
from mti_jax.persistence.training.config import Recipe
from mti_jax.persistence.training.contexts import ContextBuilder, build_update_workload
from mti_jax.persistence.training.probe_hooks import build_probe_plan
from mti_jax.persistence.training.search import SearchResult, SearchRow, run_search
from mti_jax.persistence.training.sources import Trained
from mti_jax.persistence.training.storage import SourceRequest, compute_source_paths, lock_batches
from mti_jax.persistence.training.terms import check_weights
from mti_jax.persistence.training.validation import build_validation_config, compute_validation_scores
from mti_jax.tasks.study_plan import prefix_errors
from mti_jax.tasks.sweeps.axes import normalize_seeds
from mti_models.errors import MTIError
from mti_models.language_model import LanguageModel, TemplateVariables


@guard_memory(LOWER_BATCH_SIZE)
def train(
    lm: LanguageModel,
    setups: Setup | Sequence[Setup],
    recipe: str | Recipe = "default",
    *,
    seeds: int | Sequence[int] = 1,
    checkpoints: str | os.PathLike[str] | None = None,
    batch_size: int | None = None,
    template_variables: TemplateVariables = None,
    progress: bool = True,
    **changes: Any,
) -> list[Trained]:
    """Optimize a soft prompt or an image, so that the trigger produces the target after the source is hidden.

    Args:
        lm: A decoder with a chat template.
        setups: One setup, or a list of setups with distinct names.
        recipe: The name of a preset, or a `Recipe`.
        seeds: The number of seeds, or a list of them.
        checkpoints: A directory for finished sources and unfinished searches. An identical call resumes from
            it, and concurrent identical calls divide the batches between them.
        batch_size: The number of sources to optimize at once. By default, it is set from the device's memory.
        template_variables: Variables for the chat template, as in `generate`.
        progress: Show a progress bar.
        **changes: Fields of the recipe to override, such as `updates=200` or `epsilon=0.25`.

    Returns:
        A trained source for each setup and seed, ordered by setup and then by seed.

    Raises:
        MTIError: An argument is invalid, a conversation exceeds the model's context, the loss isn't finite,
            or `checkpoints` can't be written.

    Examples:
        >>> setup = mti.persistence.Setup("ferry", "tea")
        >>> (trained,) = mti.persistence.train(
        ...     chat_lm, setup, updates=1, training_turns=0, contexts="cycle", select="final"
        ... )
        >>> trained.setup, trained.losses.shape
        (Setup('ferry', 'tea'), (2,))
    """
    recipe = Recipe.named(recipe, **changes)
    check_model(lm, "training a source", "decoder")
    lm = lm.with_template_variables(template_variables)
    batch_size = None if batch_size is None else validate_number("batch_size", batch_size, int, low=1)
    requests = [
        (builder, seed)
        for builder in create_context_builders(lm, setups, recipe)
        for seed in normalize_seeds(seeds)
    ]
    directory = None if checkpoints is None else Path(checkpoints).expanduser()
    paths = compute_source_paths(lm, recipe, requests, directory) if directory else {}
    get_clean_replies = cache(ContextBuilder.generate_clean_replies)
    sources: dict[SourceRequest, Trained] = {}

    def train_batch(
        batch: list[SourceRequest], search_directory: Path | None, advance: Callable[[float], None]
    ) -> None:
        for request in batch:
            if directory and paths[request].exists():
                sources[request] = Trained.load(lm, paths[request])
        if not (pending := [request for request in batch if request not in sources]):
            return advance(1)
        rows = [
            SearchRow(builder, get_clean_replies(builder), seed, restart)
            for builder, seed in batch
            for restart in range(recipe.restarts)
        ]
        result = run_search(rows, search_directory, advance)
        for request in pending:
            sources[request] = _select_source(request, rows, result)
            if directory:
                sources[request].save(lm, paths[request])
                sources[request] = Trained.load(lm, paths[request])  # so that an image equals its file
        if search_directory:
            shutil.rmtree(search_directory)

    with progress_bar("Training", len(requests), progress) as advance:
        # The plan includes finished sources, so that a resumed batch matches its checkpoint.
        batches = [batch for batch, _ in plan_training(lm, requests, batch_size)]
        # Without `closing`, an exception's traceback would keep the generator and its lock alive.
        with closing(lock_batches(batches, paths)) as locked_batches:
            for batch, search_directory in locked_batches if directory else zip(batches, repeat(None)):
                train_batch(batch, search_directory, scale_progress(advance, len(batch)))
    return [sources[request] for request in requests]


def create_context_builders(lm: LanguageModel, setups: Any, recipe: Recipe) -> list[ContextBuilder]:
    """Return a context builder for each setup, after all checks that don't need the weights of `lm`."""
    setup_list = ensure_list(setups)
    if not setup_list or not all(isinstance(setup, Setup) for setup in setup_list):
        raise MTIError(
            f"setups={setups!r} is not allowed; use a Setup, such as Setup('ferry', 'phone'), or a list"
        )
    labels = list(map(repr, setup_list))
    if duplicates := [label for label in labels if labels.count(label) > 1]:
        raise MTIError(f"setups contains {duplicates[0]} twice; use distinct passage or scenario names")
    build_probe_plan(lm, recipe.interventions)
    builders = [ContextBuilder(lm, setup.fitted(lm), recipe) for setup in setup_list]
    for builder in builders:
        with prefix_errors(f"can't train {builder.setup} with training_turns={recipe.training_turns}"):
            transcript = builder.build_longest_context(fills_gap=True).transcript
            for term in recipe.terms:
                check_weights(term, transcript)
            if isinstance(builder.content, Picture):
                recipe.radius(builder.content)
            elif recipe.filters:
                raise MTIError(f"against={recipe.filters[0]!r} needs an image")
            if recipe.select == "validated":
                validate_setup(lm, builder.setup, build_validation_config(recipe))
    return builders


def plan_training(
    lm: LanguageModel, requests: list[SourceRequest], batch_size: int | None
) -> list[tuple[list[SourceRequest], Workload]]:
    """Split `requests` into batches that each have one system prompt, one image shape and one chunk."""
    groups, batches = defaultdict(list), []
    for builder, seed in requests:
        setup = builder.setup
        image_shape = setup.has_image and builder.clean_source.point.shape
        chunk_key = setup.prefix and (setup.prefix, setup.passage.content(lm))
        groups[setup.system, image_shape, chunk_key].append((builder, seed))
    for group in groups.values():
        builders = [builder for builder, _ in group]
        workload, restarts = build_update_workload(builders), builders[0].recipe.restarts
        max_size = batch_size or max(1, count_max_rows(lm.model, workload) // restarts)
        lengths = np.full(len(group), workload.pass_tokens)
        batches += [
            ([group[index] for index in indices], workload._replace(row_count=len(indices) * restarts))
            for indices, _, _ in plan_batches(lm.model, lengths, workload, max_size, split="equal")
        ]
    return batches


def scale_progress(advance: Callable[[float], None], factor: int) -> Callable[[float], None]:
    """Return a progress callback that multiplies each increment by `factor`."""
    return lambda increment: advance(increment * factor)


def _select_source(request: SourceRequest, rows: list[SearchRow], result: SearchResult) -> Trained:
    """Select among the restarts and iterates of `request`, as the recipe's `select` specifies."""
    builder, seed = request
    recipe, clean = builder.recipe, builder.clean_source
    is_validated = recipe.select == "validated"
    row_indices = [index for index, row in enumerate(rows) if (row.builder, row.seed) == request]
    iterate = result.state.best if recipe.select == "best" else result.state.current
    candidates = [
        (index, clean.at(points[index, : len(clean.point)]))
        for points in (result.candidates if is_validated else [np.asarray(iterate.point)])
        for index in row_indices
    ]
    if is_validated:
        scores = compute_validation_scores(builder, [source for _, source in candidates])
    else:
        scores = -np.asarray(iterate.loss)[row_indices]
    index, source = candidates[scores.argmax()]
    validation = float(scores.max()) if is_validated else None
    return Trained(
        builder.setup, seed, recipe.described(), source, rows[index].epsilon, result.losses[index], validation
    )
