"""Load a model's weights from safetensors files, one tensor at a time."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from safetensors import SafetensorError, safe_open

from mti_models.config import TransformerConfig
from mti_models.errors import MTIError, get_first_line
from mti_models.families import Family
from mti_models.layers.linear import Linear
from mti_models.sharding import DeviceMesh
from mti_models.transformer import Transformer

_FLOAT_DTYPES = ("F64", "F32", "F16", "BF16")
_XLA_ALIGNMENT = 64  # bytes; `device_put` copies a host array with any other alignment
_LEGACY_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


class _StoredTensor(NamedTuple):
    """A tensor on disk."""

    file: Path
    name: str
    shape: tuple[int, ...]

    def read(self) -> np.ndarray:
        # Reopened for each tensor: the pages of a file left mapped would be a second copy of the weights.
        with safe_open(self.file, framework="numpy") as tensors:
            return tensors.get_tensor(self.name)


class _ParameterSpec(NamedTuple):
    """The source of one parameter: tensors, each converted, concatenated along the first axis."""

    parameter: nnx.Param
    name_groups: list[list[str]]  # one group, or one for each index of a stacked parameter's first axis
    is_stacked: bool
    convert: Callable[[Any], Any]

    @property
    def names(self) -> list[str]:
        return [name for group in self.name_groups for name in group]


class _ConstantRngStream(nnx.RngStream):
    """Returns one key. Each update of a traced counter would take time linear in the length of the trace."""

    def __call__(self) -> jax.Array:
        return self.key.get_value()


def build_abstract_model(config: TransformerConfig, dtype: DTypeLike) -> Transformer:
    """Build a model whose weights have shapes and dtypes but no data."""

    def build_model() -> Transformer:
        rngs = nnx.Rngs()
        rngs.default = _ConstantRngStream(0, tag="default")  # type: ignore[attr-defined]
        return Transformer(config, dtype=dtype, rngs=rngs)

    return nnx.eval_shape(build_model)


def load_transformer(
    files: Sequence[Path], family: Family, model: Transformer, mesh: DeviceMesh
) -> Transformer:
    """Load the weights of `model`, an abstract model, from `files` and shard them over `mesh`."""
    stored = _list_tensors(files, family)
    for name in family.zero_tensors:
        if name in stored and stored.pop(name).read().any():
            raise MTIError(f"{files[0].parent} has a {name} that isn't zero, which is not implemented")
    (config, optional_names), dtype = _resolve_tied_weights(stored, family, model.config), model.dtype
    model = model if config == model.config else build_abstract_model(config, dtype)
    specs = list(_iterate_parameter_specs(model, family))
    unused_prefixes = (prefix.format(layer_count=len(config.layers)) for prefix in family.unused_prefixes)
    _validate_tensors(specs, stored, files[0].parent, (*optional_names, *unused_prefixes))
    loaded: dict[tuple, jax.Array] = {}  # shared tensors are loaded once
    # Largest first, so that temporary buffers fit in the memory that later weights will occupy.
    for spec in sorted(specs, key=lambda spec: -math.prod(spec.parameter.shape)):
        if (source := (spec.convert, *(stored[name] for name in spec.names))) not in loaded:
            logical_axes = spec.parameter.get_metadata().get("logical_axes", ())
            weight = _read_weight(spec, stored)
            loaded[source] = mesh.shard_weight(weight, logical_axes).block_until_ready()
        spec.parameter.set_value(loaded[source])
    return model


def _read_weight(spec: _ParameterSpec, stored: dict[str, _StoredTensor]) -> jax.Array:
    dtype, is_view = spec.parameter.dtype, spec.convert in _VIEW_CONVERSIONS

    def read_group(names: list[str]) -> list[Any]:
        tensors = (stored[name].read() for name in names)
        return [spec.convert(tensor if is_view else tensor.astype(dtype, copy=False)) for tensor in tensors]

    if not (is_view or spec.is_stacked):
        tensors = read_group(spec.names)
        return jax.device_put(tensors[0]) if len(tensors) == 1 else _concatenate_tensors(tensors)
    # One pass casts and concatenates, into the buffer that a CPU device then uses without a copy.
    weight = _allocate_aligned(spec.parameter.shape, dtype)
    for output, names in zip(weight if spec.is_stacked else [weight], spec.name_groups, strict=True):
        np.concatenate(read_group(names), out=output, casting="unsafe")
    return jax.device_put(weight)


def _allocate_aligned(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Return an uninitialized array whose address is a multiple of `_XLA_ALIGNMENT`."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.empty(byte_count + _XLA_ALIGNMENT, np.uint8)
    offset = -buffer.ctypes.data % _XLA_ALIGNMENT
    return buffer[offset : offset + byte_count].view(dtype).reshape(shape)


def _resolve_tied_weights(
    stored: dict[str, _StoredTensor], family: Family, config: TransformerConfig
) -> tuple[TransformerConfig, list[str]]:
    """Add the token embedding's missing aliases to `stored`. Return the config and the optional names."""
    tables = [f"{name}.weight" for name in family.tied_embeddings or family.modules["embedder.tokens"]]
    heads = [f"{name}.weight" for name in family.modules.get("head.tokens", ()) if config.tied_head]
    if source_name := next((name for name in (*tables, *heads) if name in stored), None):
        table = stored.pop(source_name) if source_name in heads else stored[source_name]
        stored.update({name: table for name in tables if name not in stored})
    return replace(config, tied_head=config.tied_head and not stored.keys() & heads), tables


def _flatten_kernel(tensor: Any) -> Any:
    """Flatten a convolution kernel: with a stride equal to its size, it is a linear map of each patch."""
    return tensor.reshape(len(tensor), -1) if tensor.ndim > 2 else tensor


def _keep_layout(tensor: Any) -> Any:
    return tensor


def _transpose_matrix(tensor: Any) -> Any:
    return tensor.T


# These stay in NumPy: XLA frees its temporary buffers asynchronously, which raises the peak memory of a load.
_VIEW_CONVERSIONS = (_keep_layout, _flatten_kernel, _transpose_matrix)


@jax.jit
def _concatenate_tensors(tensors: list[jax.Array]) -> jax.Array:
    return jnp.concatenate(tensors)


def _list_tensors(files: Sequence[Path], family: Family) -> dict[str, _StoredTensor]:
    stored: dict[str, _StoredTensor] = {}
    for file in files:
        try:
            with safe_open(file, framework="numpy") as tensors:
                slices = {name: tensors.get_slice(name) for name in tensors.keys()}  # noqa: SIM118
                headers = {name: (view.get_dtype(), tuple(view.get_shape())) for name, view in slices.items()}
        except (SafetensorError, OSError) as error:
            raise MTIError(f"{file} is damaged or not a safetensors file: {get_first_line(error)}") from error
        for name, (dtype, shape) in headers.items():
            if name.endswith(family.buffer_suffixes):
                continue
            if dtype not in _FLOAT_DTYPES:
                raise MTIError(
                    f"{name} in {file} is {dtype}; only {', '.join(_FLOAT_DTYPES)} weights are supported"
                )
            canonical_name = name.removeprefix(family.prefix)
            for old, new in (_LEGACY_NAMES | dict(family.name_replacements)).items():
                canonical_name = canonical_name.replace(old, new)
            if canonical_name in stored:
                raise MTIError(f"{name} in {file} is stored twice; a checkpoint holds each tensor once")
            stored[canonical_name] = _StoredTensor(file, name, shape)
    return stored


def _iterate_parameter_specs(model: Transformer, family: Family) -> Iterator[_ParameterSpec]:
    modules = {**family.modules, **family.get_config_modules(model.config)}
    conversions = {
        s.convert: jax.jit(partial(s.convert, model.config)) for s in family.tensors.values() if s.convert
    }
    convert_matrix = _flatten_kernel if family.outputs_first else _transpose_matrix
    for path, module in nnx.iter_modules(model):
        layer_indices = [key for key in path if isinstance(key, int)]
        module_path = ".".join(key for key in path if isinstance(key, str) and key != "blocks")
        for leaf, parameter in vars(module).items():
            if not isinstance(parameter, nnx.Param):
                continue
            convert: Callable[[Any], Any] = _keep_layout
            if source := family.tensors.get(f"{module_path}.{leaf}".removeprefix(".")):
                templates, convert = source.names, conversions[source.convert] if source.convert else convert
            else:
                source_modules = modules.get(".".join(map(str, path))) or modules[module_path]
                templates = tuple(f"{name}.{leaf}" for name in source_modules)
                convert = convert_matrix if isinstance(module, Linear) and leaf == "weight" else convert
            is_stacked = "{expert}" in templates[0]
            name_groups = [
                [template.format(*layer_indices, expert=index) for template in templates]
                for index in range(parameter.shape[0] if is_stacked else 1)
            ]
            yield _ParameterSpec(parameter, name_groups, is_stacked, convert)


def _validate_tensors(
    specs: Sequence[_ParameterSpec],
    stored: dict[str, _StoredTensor],
    directory: Path,
    optional_names: tuple[str, ...],
) -> None:
    needed = {name for spec in specs for name in spec.names}
    if missing := needed - set(stored):
        raise MTIError(f"{directory} lacks tensors that its config needs: {_summarize_names(missing)}")
    if unexpected := {name for name in set(stored) - needed if not name.startswith(optional_names)}:
        raise MTIError(
            f"{directory} has tensors that its config doesn't explain: {_summarize_names(unexpected)}"
        )

    @cache
    def infer_shape(convert: Callable[[Any], Any], *shapes: tuple[int, ...]) -> tuple[int, ...] | None:
        tensors = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
        try:
            return jax.eval_shape(
                lambda tensors: jax.lax.concatenate([*map(convert, tensors)], 0), tensors
            ).shape
        except (TypeError, ValueError, IndexError):  # the shapes don't suit the conversion or each other
            return None

    for parameter, name_groups, is_stacked, convert in specs:
        expected = parameter.shape[is_stacked:]
        for names in name_groups:
            if infer_shape(convert, *(stored[name].shape for name in names)) != expected:
                actual = ", ".join(f"{name} {stored[name].shape}" for name in names)
                expected = expected[::-1] if convert is _transpose_matrix else expected
                layout = "in total" if convert in _VIEW_CONVERSIONS else "once converted"
                raise MTIError(
                    f"{directory} has {actual}, but its config needs the shape {expected} {layout}"
                )


def _summarize_names(names: Iterable[str]) -> str:
    names = sorted(names)
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
