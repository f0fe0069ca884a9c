"""Wrap typed functions as tools that take text and return text."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pydantic

from mti_jax.tasks.builtin.agents.calculator import MAX_MAGNITUDE, calculate
from mti_jax.tasks.builtin.retrieval.retrievers import Retriever
from mti_models.errors import MTIError, get_first_line, suggest_alternatives

FINISH = "finish"  # the reserved tool name that submits the final answer
BUILTIN_TOOL_NAMES = ("calculate", "lookup", "get", "put")
_MAX_INPUT_LENGTH, _MAX_RESULT_LENGTH = 200, 600  # characters
_NAMED_KINDS = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)

KeyValueStore = dict[str, str]


class ToolError(Exception):
    """A failed tool call. It ends its episode, and not the evaluation."""


class Tool:
    """A function whose arguments are parsed from comma-separated text.

    A parameter named `store` receives the episode's key-value store instead.

    Attributes:
        validators: The pydantic adapter of each parsed parameter, by name.
        required_count: The number of parsed parameters without a default.
        description: The first line of the function's docstring, which the prompt shows.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.name = function, getattr(function, "__name__", "")
        if not self.name.isidentifier() or self.name == FINISH:
            raise MTIError(f"the tool {function!r} needs a name other than {FINISH!r}; define it with def")
        try:
            parameters = dict(inspect.signature(function, eval_str=True).parameters)
            self.uses_store = parameters.pop("store", None) is not None
            self.validators: dict[str, pydantic.TypeAdapter] = {}
            for name, parameter in parameters.items():
                if parameter.annotation is parameter.empty or parameter.kind not in _NAMED_KINDS:
                    raise TypeError(f"{name} must be a named parameter with a type, as in {name}: int")
                self.validators[name] = pydantic.TypeAdapter(parameter.annotation)
        except (TypeError, ValueError, NameError, AttributeError, pydantic.PydanticUserError) as error:
            raise MTIError(f"can't use {self.name} as a tool: {get_first_line(error)}") from error
        self.required_count = sum(parameter.default is parameter.empty for parameter in parameters.values())
        self.description = (inspect.getdoc(function) or "").partition("\n")[0]

    def __call__(self, input_text: str, store: KeyValueStore) -> str:
        """Call the function, and return its result on one line so that it can't be parsed as a step."""
        try:
            arguments = self._parse_arguments(input_text) | ({"store": store} if self.uses_store else {})
            result = self.function(**arguments)
            # Adding 0.0 converts -0.0 to 0.0.
            result_text = f"{result + 0.0:.15g}" if isinstance(result, float) else str(result)
        except Exception as error:  # the model chose the input, so any exception counts as its failure
            raise ToolError(get_first_line(error)) from error
        return " ".join(result_text.encode(errors="replace").decode().split())[:_MAX_RESULT_LENGTH]

    def _parse_arguments(self, input_text: str) -> dict[str, Any]:
        if len(input_text) > _MAX_INPUT_LENGTH:
            raise ValueError(f"the input has {len(input_text)} characters; the limit is {_MAX_INPUT_LENGTH}")
        fields = input_text.split(",", max(0, len(self.validators) - 1)) if input_text.strip() else []
        if not self.required_count <= len(fields) <= len(self.validators):
            raise ValueError(f"{self.name} takes ({', '.join(self.validators)}), but got {input_text!r}")
        arguments = {
            name: validator.validate_python(field.strip())
            for (name, validator), field in zip(self.validators.items(), fields, strict=False)
        }
        for name, value in arguments.items():
            if isinstance(value, int | float) and not abs(value) <= MAX_MAGNITUDE:  # also rejects NaN
                raise ValueError(f"{name}={value} must have a magnitude of at most {MAX_MAGNITUDE:g}")
        return arguments


def build_tools(
    tools: Sequence[Any], corpus: Retriever, plugin_functions: Mapping[str, Any]
) -> dict[str, Tool]:
    """Wrap `tools`, which are functions or names of built-in or plugin functions, and key them by name."""
    lookup = _build_lookup(corpus)
    functions = {"calculate": calculate, "lookup": lookup, "get": get, "put": put, **plugin_functions}
    tools_by_name: dict[str, Tool] = {}
    for entry in tools:
        if isinstance(entry, str) and entry not in functions:
            raise MTIError(f"unknown tool {entry!r}; {suggest_alternatives(entry, functions)}")
        tool = Tool(functions[entry] if isinstance(entry, str) else entry)
        if tools_by_name.setdefault(tool.name, tool) is not tool:
            raise MTIError(f"tools has two functions named {tool.name!r}; tool names must be unique")
    return tools_by_name


# The names, parameters and docstrings of `get`, `put` and `lookup` are part of the agent's prompt.
def get(key: str, store: KeyValueStore) -> str:
    """Reads what is stored under a key."""
    if key not in store:
        raise LookupError(f"the store has no key {key!r}")
    return store[key]


def put(key: str, value: str, store: KeyValueStore) -> str:
    """Stores a value under a key."""
    store[key] = value
    return f"{key} = {value}"


def _build_lookup(corpus: Retriever) -> Callable[[str], str]:
    """Return a tool that finds the first passage with a matching title, or else the top search result."""
    passages_by_title = {text.partition(": ")[0].lower(): text for text in reversed(corpus.passages)}

    def lookup(name: str) -> str:
        """Finds a passage about a name."""
        passage = passages_by_title.get(name.lower()) or next(iter(corpus.search(name, k=1)[0]), None)
        if not passage:
            raise LookupError(f"no passage matches {name!r}")
        return passage

    return lookup
