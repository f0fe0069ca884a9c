"""Each public function's docstring has the standard sections, and its example runs."""

import doctest
import inspect
import re
from types import ModuleType

import pytest

import mti_jax as mti

pytestmark = [pytest.mark.slow, pytest.mark.real, pytest.mark.quick_xla]


def list_public_functions():
    for module in (mti, mti.persistence):
        for name in module.__all__:
            value = getattr(module, name)
            if callable(value) and not isinstance(value, type | ModuleType):
                yield pytest.param(value, id=name)
    for name, value in inspect.getmembers(mti.inequalities, inspect.isfunction):
        if value.__module__ == mti.inequalities.__name__ and not name.startswith("_"):
            yield pytest.param(value, id=f"inequalities.{name}")


@pytest.fixture(scope="module")
def example_globals():
    """The names that docs/api.md defines for all examples."""
    chat_lm = mti.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    return {"mti": mti, "lm": mti.load("distilbert/distilgpt2"), "chat_lm": chat_lm}


@pytest.mark.parametrize("function", list(list_public_functions()))
def test_docstring_is_complete_and_its_example_runs(function, example_globals):
    docstring = inspect.getdoc(function)
    sections = set(re.findall(r"^(\w+):$", docstring, re.MULTILINE))
    assert {"Args", "Returns", "Examples"} <= sections
    assert "Raises" in sections or function.__module__ == mti.inequalities.__name__
    documented = re.findall(r"^    \**(\w+):", docstring, re.MULTILINE)
    assert set(inspect.signature(function).parameters) <= set(documented)

    test = doctest.DocTestParser().get_doctest(docstring, dict(example_globals), function.__name__, None, 0)
    failed_count, attempted_count = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test)
    assert (failed_count, attempted_count > 0) == (0, True)
