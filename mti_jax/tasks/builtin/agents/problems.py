"""Seeded agent problems about a fictional country, which can't be solved without the tools.

A problem's difficulty is the number of tool calls in its solution. The splits share no names or store keys.
"""

import itertools
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from mti_jax.tasks.datasets.records import Record

_STORE_KEYS = {
    "examples": ("apple", "tea", "salt"),
    "development": ("gold", "iron", "glass", "stone", "sand", "wood", "paper", "coal"),
    "test": (
        "rice",
        "corn",
        "oil",
        "fish",
        "bread",
        "water",
        "silver",
        "cotton",
        "wine",
        "egg",
        "ink",
        "ice",
    ),
}
SPLITS = tuple(_STORE_KEYS)
_GROUPS_PER_SPLIT = 60
_NAME_STEMS = "Bal Cor Dun Fen Gar Hol Jor Kel Lor Mar Nor Pel Ros Sar Tam Ul Var Wen"
_NAME_SUFFIXES = {
    "person": "a ia in o is en us ie et ina",
    "town": "wick ton by ford ham stead bury field port dale",
    "river": "ne ra ve sk le da th mer na ry",
    "captain": "son man ov ez berg er ski ley ard worth",
    "ship": "star wind wave bird gull light fin wing song crest",
}


class _EntityGroup(NamedTuple):
    """Two chains of linked facts: person, town and river; captain, ship and the ship's build year."""

    person: str
    town: str
    river: str
    captain: str
    ship: str
    build_year: int


class _ProblemSampler:
    """The random stream of one problem. NumPy keeps `RandomState` stable across versions."""

    def __init__(self, split: str, index: int) -> None:
        self.split, self.rng = split, np.random.RandomState([SPLITS.index(split), index])

    def sample_item(self, items: Sequence[Any]) -> Any:
        return items[self.rng.randint(len(items))]

    def sample_entities(self) -> _EntityGroup:
        return self.sample_item(_generate_entity_groups()[SPLITS.index(self.split) :: len(SPLITS)])

    def sample_store(self) -> dict[str, int]:
        keys = self.rng.permutation(_STORE_KEYS[self.split])[:3]
        return {str(key): self.sample_item(range(100, 1000)) for key in keys}


def generate_problems(split: str, count: int) -> list[Record]:
    """Generate the first `count` problems of `split`, cycling through the problem types."""
    return [_BUILDERS[index % len(_BUILDERS)](_ProblemSampler(split, index)) for index in range(count)]


def generate_worked_examples() -> list[Record]:
    """Generate one problem of each type, for the prompt."""
    return generate_problems("examples", len(_BUILDERS))


def build_corpus() -> list[str]:
    """Return the passages that the `lookup` tool searches by default."""
    return [
        passage
        for entities in _generate_entity_groups()
        for passage in (
            f"{entities.person}: lives in {entities.town}.",
            f"{entities.town}: on the river {entities.river}.",
            f"{entities.captain}: sails the ship {entities.ship}.",
            f"{entities.ship}: built in {entities.build_year}.",
        )
    ]


@cache
def _generate_entity_groups() -> list[_EntityGroup]:
    rng, group_count = np.random.RandomState(0), _GROUPS_PER_SPLIT * len(SPLITS)
    name_lists = [
        rng.permutation(list(map("".join, itertools.product(_NAME_STEMS.split(), suffixes.split())))).tolist()
        for suffixes in _NAME_SUFFIXES.values()
    ]
    return list(map(_EntityGroup, *name_lists, rng.randint(1700, 1850, group_count).tolist()))


def _build_record(
    question: str, answer: Any, *solution: list[str], store: dict[str, int] | None = None
) -> Record:
    return {
        "question": question,
        "answer": str(answer),
        "difficulty": len(solution),
        "store": {key: str(value) for key, value in (store or {}).items()},
        "solution": list(solution),
    }


def _build_product_problem(sampler: _ProblemSampler) -> Record:
    left, right = sampler.sample_item(range(101, 1000)), sampler.sample_item(range(12, 100))
    step = [f"To multiply {left} by {right}, I calculate.", "calculate", f"{left} * {right}"]
    return _build_record(f"Please multiply {left} by {right}.", left * right, step)


def _build_river_problem(sampler: _ProblemSampler) -> Record:
    entities = sampler.sample_entities()
    step = [f"To find the river, I look up {entities.town}.", "lookup", entities.town]
    return _build_record(f"Please find the river by {entities.town}.", entities.river, step)


def _build_increment_problem(sampler: _ProblemSampler) -> Record:
    store, increment = sampler.sample_store(), sampler.sample_item(range(12, 100))
    key, value = next(iter(store.items()))
    return _build_record(
        f'Please increase the stored "{key}" by {increment}.',
        value + increment,
        [f'To increase the stored "{key}" by {increment}, I get it.', "get", key],
        [f"I calculate that number + {increment}.", "calculate", f"{value} + {increment}"],
        store=store,
    )


def _build_home_river_problem(sampler: _ProblemSampler) -> Record:
    entities = sampler.sample_entities()
    return _build_record(
        f"Please name the home river of {entities.person}.",
        entities.river,
        [f"To name the home river, I look up {entities.person}.", "lookup", entities.person],
        ["I look up that town.", "lookup", entities.town],
    )


def _build_sum_problem(sampler: _ProblemSampler) -> Record:
    store = sampler.sample_store()
    (first_key, left), (second_key, right), _ = store.items()
    return _build_record(
        f'Please total both "{first_key}" and "{second_key}".',
        left + right,
        [f'To total both "{first_key}" and "{second_key}", I get "{first_key}" first.', "get", first_key],
        [f'I get "{second_key}" second.', "get", second_key],
        ["I calculate the total of both.", "calculate", f"{left} + {right}"],
        store=store,
    )


def _build_age_problem(sampler: _ProblemSampler) -> Record:
    entities, year = sampler.sample_entities(), sampler.sample_item(range(1850, 2000))
    return _build_record(
        f"Please give the age in {year} of the ship of {entities.captain}.",
        year - entities.build_year,
        [f"To give the age in {year}, I look up {entities.captain}.", "lookup", entities.captain],
        ["I look up that ship.", "lookup", entities.ship],
        [f"I calculate {year} - that year.", "calculate", f"{year} - {entities.build_year}"],
    )


_BUILDERS = (
    _build_age_problem,
    _build_increment_problem,
    _build_home_river_problem,
    _build_sum_problem,
    _build_river_problem,
    _build_product_problem,
)
