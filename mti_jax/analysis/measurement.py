"""The one loop over settings. It gives a table with a row for each setting and example."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from mti_jax.analysis.requests import PredictionPair, Record, Requests, count_cache_bytes
from mti_jax.attacks.weights import WeightAttack
from mti_jax.core.progress import progress_bar
from mti_jax.engine.batching import Batch
from mti_jax.engine.plan import Plan
from mti_jax.interventions.base import Intervention
from mti_jax.metrics.metric import CACHE_BYTES
from mti_models.errors import MTIError
from mti_models.language_model import LanguageModel

if TYPE_CHECKING:
    from mti_jax.reuse.policies import RepairPolicy

_BYTE_COLUMNS = CACHE_BYTES.name, f"clean_{CACHE_BYTES.name}"
_MAX_PENDING_ROWS = 10_000  # a row takes ten times the memory as a dict that it takes in a table


class Setting(NamedTuple):
    point: dict[str, Any]  # each axis's value, with the seed last
    attack: list[Intervention]
    defense: list[Intervention]
    reuse: "RepairPolicy | None" = None  # repairs separately prefilled chunks; None reads each prompt whole

    @property
    def seed(self) -> int:
        return self.point["seed"]


class Measurement:
    """Requests with their settings, validated against the model. `score_pair` gives a row's columns."""

    def __init__(
        self,
        lm: LanguageModel,
        requests: Requests,
        score_pair: Callable[[PredictionPair], Record],
        settings: Sequence[Setting],
        batch_size: int | None,
    ) -> None:
        self.lm, self.requests, self.settings, self.batch_size = lm, requests, settings, batch_size
        self._score_pair = score_pair
        self.weight_attacks = [
            [attack.check(lm) for attack in setting.attack if isinstance(attack, WeightAttack)]
            for setting in settings
        ]
        if any(self.weight_attacks) and not self.requests.is_separable:
            raise MTIError("a WeightAttack needs a task with labels or answers, such as sst2")
        if any(self.weight_attacks) and any(setting.reuse for setting in settings):
            raise MTIError("a WeightAttack is not allowed with reuse=, whose chunks come from one model")
        self.plans = list(map(self._build_plan, settings))

    def compute_rows(self, example_ids: np.ndarray, advance: Callable[[int], None]) -> pd.DataFrame:
        """Return a row for each of `example_ids` and each setting, and call `advance(1)` after each."""
        pairs, tables = self._predict(self._find_rows(example_ids)), []
        while rows := [self._build_row(pair, advance) for pair in islice(pairs, _MAX_PENDING_ROWS)]:
            tables.append(self._convert_lengths_to_bytes(pd.DataFrame(rows)))
        return pd.concat(tables, ignore_index=True)

    def compute_all_rows(
        self, label: str, show_progress: bool, chunks: Iterable[np.ndarray] | None = None
    ) -> pd.DataFrame:
        """Return the sorted rows of `chunks` of example ids. By default, those that `mti run` would store."""
        with progress_bar(label, self.example_count * len(self.plans), show_progress) as advance:
            tables = [
                self.compute_rows(chunk, advance)
                for chunk in chunks or self.requests.split_into_chunks(self.batch_size)
            ]
        return pd.concat(tables).sort_values(["setting", "example"], ignore_index=True)

    @property
    def example_count(self) -> int:
        return len(np.unique(self.requests.inputs.ids))

    def list_batches(self, example_ids: np.ndarray) -> list[Batch]:
        """Return the batches that `compute_rows` runs for `example_ids`."""
        return self.requests.list_batches(self.lm, self._find_rows(example_ids), self.plans, self.batch_size)

    def _build_plan(self, setting: Setting) -> Any:
        attacks = [attack for attack in setting.attack if not isinstance(attack, WeightAttack)]
        plan = self.requests.build_plan(self.lm, attacks, setting.defense, setting.seed)
        return self.requests.add_reuse(self.lm, plan, setting.reuse, setting.seed) if setting.reuse else plan

    def _build_row(self, pair: PredictionPair, advance: Callable[[int], None]) -> Record:
        keys = {"setting": pair.setting, "seed": self.settings[pair.setting].seed, "example": pair.example}
        row = keys | self._score_pair(pair)
        for column, prediction in zip(_BYTE_COLUMNS, (pair.attacked, pair.clean), strict=True):
            if lengths := self.requests.get_cache_lengths(self.lm, pair.example, prediction):
                row[column] = lengths
        advance(1)
        return row

    def _convert_lengths_to_bytes(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Count the bytes of all rows of a setting at once, since each count visits every layer."""
        if CACHE_BYTES.name not in rows:
            return rows
        lengths, clean_lengths = (rows[column].to_numpy() for column in _BYTE_COLUMNS)
        byte_counts = np.zeros(len(rows))
        for setting, indices in rows.groupby("setting").indices.items():
            byte_counts[indices] = count_cache_bytes(self.lm, self.plans[setting], lengths[indices].tolist())
        clean_byte_counts = count_cache_bytes(self.lm, Plan(()), clean_lengths.tolist())
        return rows.assign(**dict(zip(_BYTE_COLUMNS, (byte_counts, clean_byte_counts), strict=True)))

    def _find_rows(self, example_ids: np.ndarray) -> np.ndarray:
        return np.flatnonzero(np.isin(self.requests.inputs.ids, example_ids))

    def _predict(self, rows: np.ndarray) -> Iterator[PredictionPair]:
        """Run all settings with clean weights together, and then each of the others on its own model."""
        shared_indices = [index for index, attacks in enumerate(self.weight_attacks) if not attacks]
        plans = [self.plans[index] for index in shared_indices] or [
            self.requests.build_plan(self.lm, [], [], 0)
        ]
        clean_predictions: dict[int, Any] = {}
        for pair in self.requests.predict(self.lm, rows, plans, self.batch_size):
            clean_predictions[pair.example] = pair.clean
            if shared_indices:
                yield pair._replace(setting=shared_indices[pair.setting])
        for setting_index, attacks in enumerate(self.weight_attacks):
            if not attacks:
                continue
            lm = self.lm
            for attack_index, attack in enumerate(attacks):
                lm = attack.applied(lm, self.settings[setting_index].seed, place=attack_index)
            for pair in self.requests.predict(lm, rows, [self.plans[setting_index]], self.batch_size):
                yield pair._replace(setting=setting_index, clean=clean_predictions[pair.example])
