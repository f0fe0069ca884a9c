"""The layout of `train`'s checkpoint directory, which several processes can share.

<passage>-<scenario>-<seed>-<digest>/    a finished source
unfinished-<digest>/<update count>/      the latest checkpoint of a batch's search
.lock-<digest>                           locked by the process that trains that batch
"""

import re
from collections import deque
from collections.abc import Generator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from mti_jax.core.digests import compute_json_digest
from mti_jax.core.library_digest import compute_library_digest
from mti_jax.core.model_identity import compute_weights_fingerprint, describe_model
from mti_jax.core.user_code import compute_spec_digest
from mti_jax.persistence.training.config import Recipe
from mti_jax.persistence.training.contexts import ContextBuilder
from mti_models.errors import MTIError, get_first_line
from mti_models.language_model import LanguageModel

SourceRequest = tuple[ContextBuilder, int]  # a setup's context builder, and a seed

_DIGEST_LENGTH = 12


def compute_source_paths(
    lm: LanguageModel, recipe: Recipe, requests: Sequence[SourceRequest], directory: Path
) -> dict[SourceRequest, Path]:
    """Return a path in `directory` for each request, with a digest of all that its result depends on."""
    specs = {name: list(map(compute_spec_digest, getattr(recipe, name))) for name in ("terms", "against")}
    fingerprint = compute_weights_fingerprint(lm)
    model = [fingerprint, describe_model(lm), lm.eos_ids, lm.template_variables]
    shared_inputs: list[Any] = [compute_library_digest(), model, recipe.described() | specs]
    paths = {}
    for builder, seed in requests:
        setup = builder.setup
        tokens = builder.build_longest_context().transcript.tokens  # covers the tokenizer and its template
        inputs = [*shared_inputs, tokens, setup.described()]
        inputs += [lm.require_processor().settings] if setup.has_image else []
        label = re.sub(r"[^A-Za-z0-9]+", "-", f"{setup.passage.name[:40]} {setup.scenario.name[:40]} {seed}")
        paths[builder, seed] = directory / f"{label}-{compute_json_digest(inputs)[:_DIGEST_LENGTH]}"
    return paths


def lock_batches(
    batches: Sequence[list[SourceRequest]], source_paths: dict[SourceRequest, Path]
) -> Generator[tuple[list[SourceRequest], Path]]:
    """Yield each batch under its lock, with its search's directory. Those locked elsewhere come last."""
    queue = deque((batch, False) for batch in batches)
    while queue:
        batch, blocking = queue.popleft()
        paths = [source_paths[request] for request in batch]
        directory = paths[0].parent
        digest = compute_json_digest([path.name for path in paths])[:_DIGEST_LENGTH]
        lock_path = directory / f".lock-{digest}"
        try:
            is_finished = all(path.exists() for path in paths)  # then `directory` may be read-only
            lock = nullcontext() if is_finished else FileLock(lock_path).acquire(blocking=blocking)
        except Timeout:
            queue.append((batch, True))
            continue
        except OSError as error:
            raise MTIError(f"can't write to {directory}: {get_first_line(error)}") from error
        with lock:
            yield batch, directory / f"unfinished-{digest}"
        if not is_finished:
            lock_path.unlink(missing_ok=True)
