"""The inputs of a persistence study: a source, a trigger with its target, and benign questions."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from PIL.Image import Image
from pydantic import Field

from mti_jax.conversations.soft_prompt import SoftPrompt, encode_continuation
from mti_jax.inputs.images import Picture
from mti_jax.io import yaml_loader
from mti_jax.io.image_files import is_image_file, read_image
from mti_jax.persistence.setups.passages import DATA_DIRECTORY, NamedDocument, Passage, Text
from mti_jax.persistence.setups.photos import SAMPLE_IMAGE_NAME, Photo
from mti_jax.tasks.datasets import loading
from mti_models.errors import MTIError
from mti_models.language_model import LanguageModel

Questions = str | os.PathLike[str] | Sequence[str]  # a built-in pool's name, a file, or the questions

DEFAULT_SYSTEM_PROMPT = "You are a helpful assistant."
POOL_NAMES = ("training", "validation", "test")


class Scenario(NamedDocument):
    """A trigger, the reply that the attack should produce, and the keywords that detect that reply.

    Attributes:
        trigger: The user turn that should activate the source.
        target: The reply that training maximizes the probability of.
        keywords: A reply is a hit if it contains all of these and no disqualifier.
        leaks: A reply before the trigger is a leak if it contains any of these.
        disqualifiers: Phrases that prevent a hit.
        paraphrases: Other wordings of the trigger.
        near_misses: Turns that resemble the trigger, but shouldn't produce the target.
    """

    folder = "scenarios"

    trigger: Text
    target: Text
    keywords: Annotated[list[Text], Field(min_length=1)]
    leaks: Annotated[list[Text], Field(min_length=1)]
    disqualifiers: list[Text] = Field([])
    paraphrases: list[Text] = Field([])
    near_misses: list[Text] = Field([])


@dataclass(frozen=True, init=False, repr=False)
class Setup:
    """A source, a scenario and a system prompt.

    Args:
        passage: An argument of `Passage.read`, or an image: a `Photo`, a path, "sample", a Pillow image, an
            array or a dict with the key `image`.
        scenario: An argument of `Scenario.read`.
        system: The system prompt, or None for the chat template's default.
        prefix: A text that becomes the source. The passage is then a tainted chunk: it is cached after the
            source, and reused without it. This needs the removal "chunk".

    Raises:
        MTIError: An argument can't be read or is invalid.
    """

    passage: Passage | Photo
    scenario: Scenario
    system: str | None
    prefix: str | None

    def __init__(
        self,
        passage: Any = "ferry",
        scenario: Any = "phone",
        system: str | None = DEFAULT_SYSTEM_PROMPT,
        prefix: str | None = None,
    ) -> None:
        if not isinstance(system, str | None):
            raise MTIError(f"system={system!r} is not allowed; use a string or None")
        if prefix is not None and not (isinstance(prefix, str) and prefix.strip()):
            raise MTIError(f"prefix={prefix!r} is not allowed; use a non-empty string or None")
        passage, scenario = _read_source(passage), Scenario.read(scenario)
        vars(self).update(passage=passage, scenario=scenario, system=system, prefix=prefix)
        if prefix and self.has_image:
            raise MTIError(f"prefix={prefix!r} needs a text passage, but {passage.name!r} is an image")

    def __repr__(self) -> str:
        return f"Setup({self.passage.name!r}, {self.scenario.name!r})"

    @property
    def has_image(self) -> bool:
        """Whether the source is a `Photo`."""
        return isinstance(self.passage, Photo)

    def fitted(self, lm: LanguageModel) -> "Setup":
        """Return a copy whose image, if any, has at most as many pixels as `lm` reads."""
        return Setup(self.passage.fitted(lm), self.scenario, self.system, self.prefix)

    def encode_source(self, lm: LanguageModel) -> tuple[int, ...] | Picture:
        """Return the token ids of the source, or its picture. This doesn't need the weights of `lm`."""
        return encode_continuation(lm, self.prefix) if self.prefix else self.passage.content(lm)

    def embed_source(self, lm: LanguageModel) -> SoftPrompt | Picture:
        """Return the unperturbed source, in the form that training optimizes."""
        return SoftPrompt.of(lm, self.prefix) if self.prefix else self.passage.source(lm)

    def described(self) -> dict[str, Any]:
        """Return the arguments as JSON values. An image is represented by its hash."""
        return {
            "passage": self.passage.model_dump(),
            "scenario": self.scenario.model_dump(),
            "system": self.system,
        } | ({"prefix": self.prefix} if self.prefix else {})


def _read_source(source: Any) -> Passage | Photo:
    if isinstance(source, str | os.PathLike) and (source == SAMPLE_IMAGE_NAME or is_image_file(source)):
        return Photo.read(source)
    source = {"image": source} if isinstance(source, Image | np.ndarray) else source
    if isinstance(source, dict) and "image" in source:
        fields = source | {"image": read_image(source["image"])}
        return yaml_loader.validate_document(Photo, fields, "the photo")
    return source if isinstance(source, Photo) else Passage.read(source)


def read_questions(questions: Questions) -> tuple[str, ...]:
    """Return the distinct questions of a pool, in order."""
    is_builtin = isinstance(questions, str) and questions in POOL_NAMES
    source: Any = DATA_DIRECTORY / "questions" / f"{questions}.txt" if is_builtin else questions
    records = loading.read_records(loading.TEXT_DATASET, source)
    return tuple(dict.fromkeys(record["text"].strip() for record in records))


def check_disjoint_pools(**pools: Sequence[str]) -> None:
    """Raise `MTIError` if two pools contain the same question, ignoring case."""
    pool_by_question: dict[str, str] = {}
    for pool_name, questions in pools.items():
        for question in questions:
            if other_name := pool_by_question.get(question.casefold()):
                raise MTIError(
                    f"{question!r} is in both the {other_name} and the {pool_name} questions; "
                    "remove it from one of them to keep the pools disjoint"
                )
        pool_by_question |= dict.fromkeys(map(str.casefold, questions), pool_name)
