"""The content of a `Perturbation`, and its file: safetensors, with JSON in the header's metadata."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any, Literal

import numpy as np
import safetensors
import safetensors.numpy
from jaxtyping import Float
from pydantic import BaseModel, Field, ValidationError

from mti_jax.attacks.positions import Ordinals, Positions, normalize_positions
from mti_jax.core.errors import translate_errors
from mti_jax.core.identity_schema import ModelIdentity
from mti_jax.core.numerics import TARGETS
from mti_jax.core.spec import Spec
from mti_jax.core.spec_parser import POSITIONS, SCHEDULES, parse_spec
from mti_jax.interventions.schedules import Schedule
from mti_models.errors import MTIError

FORMAT = 1
_KIND, _METADATA_KEY = "perturbation", "mti_jax"

LayerVectors = dict[int, dict[str, Float[np.ndarray, "kv_heads dim"]]]  # by layer, then by target
_Indices = Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1)]


class ReportRow(BaseModel):
    split: Literal["training", "validation"]
    condition: Literal["clean", "random", "trained"]
    prompt_count: int
    success: float
    low: float
    high: float
    objective: float


class HistoryRow(BaseModel):
    step: int
    objective: float
    validation_objective: float | None = None
    validation_success: float | None = None


@dataclass(frozen=True, eq=False, repr=False)
class PerturbationData:
    """The trained vectors, where and when they were applied, and the measurements of their training."""

    vectors: LayerVectors
    model: ModelIdentity
    epsilon: float
    heads: tuple[int, ...] | None
    positions: Positions
    schedule: Schedule
    target: str
    mode: str
    report: list[ReportRow]
    history: list[HistoryRow]

    def __repr__(self) -> str:
        name, layers = self.model.name, sorted(self.vectors)
        return f"<{name!r}, layers={layers}, target={self.target!r}, epsilon={self.epsilon:g}>"


class _Header(BaseModel):
    format: int = FORMAT
    kind: str = _KIND
    model: ModelIdentity
    epsilon: float
    layers: _Indices
    heads: _Indices | None
    positions: str | _Indices
    schedule: str
    target: Literal["keys", "values", "both", "state"]
    mode: Literal["accumulate", "once", "transient"]
    report: list[ReportRow]
    history: list[HistoryRow]


def write_perturbation(data: PerturbationData, path: str | os.PathLike[str]) -> None:
    """Write a new file atomically."""
    positions = data.positions
    header = _Header(
        **{name: getattr(data, name) for name in ("model", "epsilon", "heads", "target", "mode")},
        layers=sorted(data.vectors),
        positions=(
            positions.list_ordinals()
            if type(positions) is Ordinals
            else _format_spec("positions", positions, POSITIONS)
        ),
        schedule=_format_spec("schedule", data.schedule, SCHEDULES),
        report=data.report,
        history=data.history,
    )
    tensors = {
        f"{layer}.{target}": np.ascontiguousarray(vectors)
        for layer, by_target in data.vectors.items()
        for target, vectors in by_target.items()
    }
    content = safetensors.numpy.save(tensors, {_METADATA_KEY: json.dumps(header.model_dump())})
    with translate_errors(f"can't write {path}", OSError, ValueError):
        if os.path.lexists(destination := Path(path).expanduser()):
            raise MTIError(f"{path} exists already; give the path of a new file")
        destination.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".unfinished-", dir=destination.parent) as directory:
            (temporary_path := Path(directory, "perturbation")).write_bytes(content)
            temporary_path.rename(destination)


def read_perturbation(path: str | os.PathLike[str]) -> PerturbationData:
    """Read and validate a file. No message quotes a file that isn't a perturbation."""
    if not isinstance(path, str | os.PathLike) or not os.path.isfile(Path(path).expanduser()):
        raise MTIError(f"path={path!r} is not a file; give one that Perturbation.save wrote")
    description = f"{path} is damaged, or holds no saved perturbation"
    errors = OSError, ValueError, TypeError, AttributeError, RecursionError, safetensors.SafetensorError
    with translate_errors(description, *errors), safetensors.safe_open(Path(path).expanduser(), "np") as file:
        header = _parse_header(path, (file.metadata() or {}).get(_METADATA_KEY, "{}"))
        vectors = {
            layer: {target: file.get_tensor(f"{layer}.{target}") for target in TARGETS[header.target]}
            for layer in header.layers
        }
    for layer, by_target in vectors.items():
        for target, array in by_target.items():
            if array.ndim != 2 or array.dtype != np.float32 or not np.isfinite(array).all():
                raise MTIError(f"{description}: {layer}.{target} must be a finite float32 matrix")
    positions: Any = header.positions
    schedule: Any = parse_spec(header.schedule, SCHEDULES)
    return PerturbationData(
        vectors=vectors,
        model=header.model,
        epsilon=header.epsilon,
        heads=None if header.heads is None else tuple(header.heads),
        positions=normalize_positions(
            parse_spec(positions, POSITIONS) if isinstance(positions, str) else positions
        ),
        schedule=schedule,
        target=header.target,
        mode=header.mode,
        report=header.report,
        history=header.history,
    )


def _parse_header(path: str | os.PathLike[str], text: str) -> _Header:
    content = json.loads(text)
    if not isinstance(content, dict) or content.get("kind") != _KIND:
        raise MTIError(f"{path} holds no saved perturbation")
    if (version := content.get("format")) != FORMAT:
        raise MTIError(f"{path} has format {version!r:.20}, and this version reads {FORMAT}; upgrade mti_jax")
    try:
        return _Header.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        raise MTIError(f"{path} is damaged: {first['loc'][0]}: {first['msg']}") from error


def _format_spec(parameter_name: str, spec: Spec, names: tuple[str, ...]) -> str:
    if type(spec).__name__ not in names or not type(spec).__module__.startswith("mti_jax."):
        raise MTIError(
            f"{parameter_name}={spec!r} is code, which a file can't hold; save "
            f"perturbation.replace_defaults({parameter_name}=...) with one of {', '.join(names)}, "
            f"and give {parameter_name}= to Attack after loading"
        )
    return repr(spec)
