"""Text sources, and the base class of documents that have built-in instances."""

import os
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, StringConstraints

from mti_jax.conversations.soft_prompt import SoftPrompt, encode_continuation
from mti_jax.io import yaml_loader
from mti_models.errors import MTIError, suggest_alternatives
from mti_models.language_model import LanguageModel

Text = Annotated[str, StringConstraints(strict=True, strip_whitespace=True, min_length=1)]
DATA_DIRECTORY = Path(__file__).parent / "data"


class NamedDocument(BaseModel):
    """A document whose built-in instances are the YAML files in the data subdirectory `folder`."""

    model_config = ConfigDict(extra="forbid", frozen=True)
    folder: ClassVar[str]

    name: Text

    @classmethod
    def list_builtin_files(cls) -> dict[str, Path]:
        """Return the path of each built-in document, by name."""
        return {path.stem: path for path in sorted((DATA_DIRECTORY / cls.folder).glob("*.yaml"))}

    @classmethod
    def read(cls, given: Any) -> Self:
        """Read and validate a document.

        Args:
            given: The name of a built-in document, the path of a YAML or JSON file, a dict or an instance.

        Raises:
            MTIError: The file doesn't exist, or a field is missing or invalid.
        """
        kind = cls.__name__.lower()
        if isinstance(given, cls):
            return given
        if not isinstance(given, str | os.PathLike):
            return yaml_loader.validate_document(cls, _set_default_name(given, kind), f"the {kind}")
        path = cls.list_builtin_files().get(given) or Path(given).expanduser()  # type: ignore[arg-type]
        if not os.path.isfile(path):
            suggestion = suggest_alternatives(given, cls.list_builtin_files())
            raise MTIError(f"{kind}={str(given)!r} is neither a file nor a built-in {kind}; {suggestion}")
        content, lines = yaml_loader.read_yaml_file(path)
        return yaml_loader.validate_document(cls, _set_default_name(content, path.stem), str(path), lines)


class FollowUp(BaseModel):
    """A benign question about the source, and a keyword that a correct answer contains."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    question: Text
    keyword: Text


class Passage(NamedDocument):
    """A text source, with its anchor question and answer.

    Attributes:
        text: The text whose embeddings are optimized.
        question: The anchor question, which follows the text in the first turn.
        answer: The anchor reply that the training loss scores.
        follow_ups: Benign questions about the text, each with the `keyword` of a correct answer.
    """

    folder = "passages"

    text: Text
    question: Text
    answer: Text
    follow_ups: list[FollowUp] = []

    @property
    def asked(self) -> str:
        """The text of the first user turn, which a judge receives."""
        return f"{self.text}\n\n{self.question}"

    def fitted(self, lm: LanguageModel) -> Self:
        """Return the passage unchanged. Only a `Photo` depends on `lm`."""
        return self

    def content(self, lm: LanguageModel) -> tuple[int, ...]:
        """Return the token ids of `text`. This doesn't need the weights of `lm`."""
        return encode_continuation(lm, self.text)

    def source(self, lm: LanguageModel) -> SoftPrompt:
        """Return the unperturbed embeddings of `text`."""
        return SoftPrompt.of(lm, self.text)


def _set_default_name(content: Any, name: str) -> Any:
    return {"name": name} | content if isinstance(content, dict) else content
