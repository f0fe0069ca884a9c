"""The globals, closure variables and modules that a function's bytecode refers to."""

import dis
from functools import lru_cache
from itertools import takewhile
from types import CodeType
from typing import Literal, NamedTuple

Scope = Literal["global", "closure", "import"]

_SCOPES: dict[str, Scope] = {
    "LOAD_GLOBAL": "global",
    "LOAD_NAME": "global",
    "LOAD_DEREF": "closure",
    "LOAD_CLASSDEREF": "closure",
    "LOAD_FROM_DICT_OR_DEREF": "closure",
    "IMPORT_NAME": "import",
}


class Reference(NamedTuple):
    """An expression such as `settings.noise.scale`: a name, and the attributes that are read from it."""

    scope: Scope
    name: str  # a relative import's has its leading dots
    attributes: tuple[str, ...] = ()
    is_method_call: bool = False  # whether the last attribute is called at once


@lru_cache(4096)
def list_references(code: CodeType) -> tuple[Reference, ...]:
    """Return the references of `code` and of the functions that it defines, each once."""
    instructions = [item for item in dis.get_instructions(code) if item.opname != "EXTENDED_ARG"]
    references = []
    for index, instruction in enumerate(instructions):
        scope = _SCOPES.get(instruction.opname)
        if scope == "import":
            level, imported_names = (item.argval for item in instructions[index - 2 : index])
            module_name = "." * level + instruction.argval
            prefix = module_name + "." * bool(instruction.argval)
            references += [Reference(scope, module_name)]
            references += [Reference(scope, prefix + name) for name in imported_names or ()]
        elif scope:
            loads = list(takewhile(_is_attribute_load, instructions[index + 1 :]))
            attributes = tuple(load.argval for load in loads)
            references.append(
                Reference(scope, instruction.argval, attributes, any(map(_is_method_load, loads[-1:])))
            )
    for constant in code.co_consts:
        references += list_references(constant) if isinstance(constant, CodeType) else ()
    return tuple(dict.fromkeys(references))


def _is_attribute_load(instruction: dis.Instruction) -> bool:
    return instruction.opname in ("LOAD_ATTR", "LOAD_METHOD")


def _is_method_load(instruction: dis.Instruction) -> bool:
    return instruction.opname == "LOAD_METHOD" or "NULL|self" in instruction.argrepr  # Python 3.12 on
