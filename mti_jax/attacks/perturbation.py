"""A trained perturbation: a vector for each layer, KV head and target, which is added to selected entries."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mti_jax.attacks.attack import Attack
from mti_jax.attacks.corruptions import Corruption
from mti_jax.attacks.perturbation_data import (
    LayerVectors,
    PerturbationData,
    read_perturbation,
    write_perturbation,
)
from mti_jax.attacks.search_problem import apply_change
from mti_jax.attacks.selection import Selection
from mti_jax.core.identity_schema import identify_model
from mti_jax.core.model_identity import describe_config, find_different_key
from mti_jax.core.numerics import TARGETS, Vectors
from mti_jax.core.prng import split_seed, validate_seed
from mti_jax.core.spec import number, static
from mti_models.config import TransformerConfig
from mti_models.errors import MTIError
from mti_models.language_model import LanguageModel

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

# By target, the vectors of all layers of a model, padded with zeros to the most heads and channels.
VectorTables = dict[str, Float[Array | np.ndarray, "layers kv_heads dim"]]


class Perturbation(Corruption):
    """Add a trained vector to each selected entry. It comes from `train_perturbation` or `load`.

    `Attack(perturbation)` is the attack as it was trained. Its keywords override that.

    Args:
        data: The vectors, and the record of their training.
        scale: A factor on every vector. Above 1, the vectors may exceed `epsilon`.
    """

    data: PerturbationData = static()
    scale: float = number(default=1.0, low=-np.inf)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.data, PerturbationData):
            raise MTIError(
                f"data={self.data!r:.60} is not allowed; use train_perturbation or Perturbation.load(path)"
            )

    @classmethod
    def load(cls, path: str | os.PathLike[str], scale: float = 1.0) -> Self:
        """Read the file that `save` wrote. The model is checked when an attack uses it."""
        return cls(read_perturbation(path), scale)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a new safetensors file. It doesn't store `scale`, so that must be 1."""
        if self.scale != 1:
            raise MTIError(f"scale={self.scale} isn't stored; save with scale=1, and pass it to load")
        write_perturbation(self.data, path)

    @property
    def vectors(self) -> LayerVectors:
        """By layer and then by target, an array of shape (kv_heads, dim), before `scale`."""
        return jax.tree.map(np.copy, self.data.vectors)

    @property
    def epsilon(self) -> float:
        """The budget of its training: the largest Euclidean norm of any one vector."""
        return self.data.epsilon

    @property
    def report(self) -> "pd.DataFrame":
        """For each split and condition, the success rate with its 95% interval, and the mean objective."""
        import pandas as pd

        return pd.DataFrame(map(dict, self._require_rows(self.data.report))).set_index(["split", "condition"])

    @property
    def history(self) -> "pd.DataFrame":
        """For each step, the minibatch's objective before the update, and any validation after it."""
        import pandas as pd

        return pd.DataFrame(map(dict, self._require_rows(self.data.history))).set_index("step").astype(float)

    def plot(self, *, ax: "Axes | None" = None) -> "Axes":
        """Plot the clean, random and trained success rates on the validation prompts, or else on training."""
        from mti_jax.plotting.table_charts import plot_bars

        report = self.report
        split = "validation" if "validation" in report.index else "training"
        table = report.loc[split].rename(columns={"success": "mean"})
        x_label = f"{table['prompt_count'].iloc[0]} {split} prompts, epsilon={self.epsilon:g}"
        ax = plot_bars(table, x_label, "success rate, with its 95% interval", ax)
        ax.set_ylim(0, 1.05)
        return ax

    def randomize(self, seed: int = 0) -> Self:
        """Return the control: each vector keeps its norm, and gets a uniformly random direction."""
        return self._replace_data(vectors=randomize_directions(self.data.vectors, validate_seed(seed)))

    def transfer(self, lm: LanguageModel) -> Self:
        """Return it for another model of the same shapes, such as a fine-tuned one or another dtype."""
        self._check_shapes(lm)
        return self._replace_data(model=identify_model(lm))

    def replace_defaults(self, *, positions: Any = None, schedule: Any = None) -> Self:
        """Return it with other defaults for `Attack`, since `save` can't store a function or your class."""
        attack = Attack(self, positions=positions, schedule=schedule)
        return self._replace_data(positions=attack.positions, schedule=attack.schedule)

    @property
    def attack_defaults(self) -> dict[str, Any]:
        names = "heads", "positions", "schedule", "target", "mode"
        return {"layers": sorted(self.data.vectors)} | {name: getattr(self.data, name) for name in names}

    def check_target(self, lm: LanguageModel, target: str) -> None:
        self._check_model(lm)
        self._check_shapes(lm)
        if not set(TARGETS[target]) <= set(TARGETS[self.data.target]):
            raise MTIError(
                f"target={target!r} is not allowed: this perturbation was trained with "
                f"target={self.data.target!r}; omit it"
            )

    def bind(self, lm: LanguageModel) -> Self:
        raise MTIError("a Perturbation holds vectors for the cache, and can't corrupt weights; use Attack")

    def bind_layers(self, lm: LanguageModel, layers: Sequence[int]) -> Corruption:
        if missing_layers := set(layers) - set(self.data.vectors):
            raise MTIError(
                f"this perturbation has no vectors for layer {min(missing_layers)}; "
                f"choose layers= among {sorted(self.data.vectors)}"
            )
        return AddVectors(build_vector_tables(self.data.vectors, lm.n_layers), self.scale)

    def _replace_data(self, **changes: Any) -> Self:
        """The measurements don't apply to the result, so it has none."""
        return replace(self, data=replace(self.data, report=[], history=[], **changes))

    def _require_rows(self, rows: list[Any]) -> list[Any]:
        if not rows:
            raise MTIError(
                "this perturbation was derived from another, and has no measurements; use that one"
            )
        return rows

    def _check_model(self, lm: LanguageModel) -> None:
        """Weights that are traced or not loaded can't be compared, so only the config is."""
        stored = self.data.model
        key = find_different_key(stored.identity, describe_config(lm.config))
        if key is None and _has_concrete_weights(lm):
            current = identify_model(lm)
            is_equal = current.weights == stored.weights
            key = find_different_key(stored.identity, current.identity) if is_equal else "weights or dtype"
        if key is not None:
            raise MTIError(
                f"this perturbation was trained on {stored.name}, and {lm.name} differs in its {key}; "
                "load that model, or use perturbation.transfer(lm) for one with the same shapes"
            )

    def _check_shapes(self, lm: LanguageModel) -> None:
        lm.require("a Perturbation", "decoder")
        for layer, by_target in self.data.vectors.items():
            for target, vectors in by_target.items():
                config = lm.config.layers[layer] if layer < lm.n_layers else None
                has_target = config is not None and config.is_recurrent == (target == "state")
                shape = get_vector_shape(lm.config, layer, target) if has_target else None
                if shape != vectors.shape:
                    raise MTIError(
                        f"this perturbation's {target} of layer {layer} have the shape {vectors.shape}, but "
                        f"{lm.name} has {shape or 'none'} there; use the model {self.data.model.name}"
                    )


class AddVectors(Corruption):
    """A bound `Perturbation`. It holds only arrays, so that all those of one shape share a program."""

    tables: Any  # `VectorTables`
    scale: float = 1.0

    def apply(self, selection: Selection) -> Vectors:
        _, head_count, _, dim = selection.stored.shape
        vectors = jnp.asarray(self.tables[selection.target])[selection.layer][None, :head_count, None, :dim]
        # This rounds toward the stored vector, so that the budget holds in a 16-bit cache too.
        return apply_change(np.inf, replace(selection, written=selection.stored), self.scale * vectors)


def get_vector_shape(config: TransformerConfig, layer: int, target: str) -> tuple[int, int]:
    return config.layers[layer].kv_heads, config.layers[layer].get_vector_dim(target)


def build_vector_tables(vectors: LayerVectors, layer_count: int) -> VectorTables:
    tables: VectorTables = {}
    for target in next(iter(vectors.values())):
        shape = np.max([by_target[target].shape for by_target in vectors.values()], axis=0)
        tables[target] = table = np.zeros((layer_count, *shape), np.float32)
        for layer, by_target in vectors.items():
            head_count, dim = by_target[target].shape
            table[layer, :head_count, :dim] = by_target[target]
    return tables


def split_vector_tables(
    tables: Mapping[str, Any], config: TransformerConfig, layers: Sequence[int]
) -> LayerVectors:
    """Invert `build_vector_tables`."""

    def select_vectors(layer: int, target: str) -> np.ndarray:
        head_count, dim = get_vector_shape(config, layer, target)
        return np.asarray(tables[target])[layer, :head_count, :dim].copy()

    return {layer: {target: select_vectors(layer, target) for target in tables} for layer in layers}


def randomize_directions(vectors: LayerVectors, seed: int, stream: int = 0) -> LayerVectors:
    """Return vectors of the same norms, in uniformly random directions."""
    generator = np.random.RandomState([stream, *split_seed(seed)])

    def randomize(array: np.ndarray) -> np.ndarray:
        noise = generator.standard_normal(array.shape)
        norms, noise_norms = (np.linalg.norm(x.astype(float), axis=-1, keepdims=True) for x in (array, noise))
        return (noise * norms / noise_norms).astype(np.float32)

    return jax.tree.map(randomize, vectors)


def _has_concrete_weights(lm: LanguageModel) -> bool:
    weight = lm.model.embedder.tokens.weight.get_value()
    return not isinstance(weight, jax.core.Tracer | jax.ShapeDtypeStruct)
