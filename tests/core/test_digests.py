"""A digest changes with everything that a function refers to, and with nothing else."""

import subprocess
import sys
from textwrap import dedent
from types import ModuleType

import pytest

from mti_jax.core.digests import compute_digest

IMPORTS = """
import dataclasses, enum, functools, logging, os, threading, types
import jax, jax.numpy as jnp, numpy as np, pandas as pd, torch
import local_settings
"""
# By name, code that defines `f`, and a change after which `f()` returns another value.
CASES = {
    "global": ("A = 1\ndef f(): return A", "A = 2"),
    "helper": ("def g(): return 1\ndef f(): return g()", "def g(): return 2"),
    "recursive helper": ("A = 1\ndef g(n): return g(n - 1) if n else A\ndef f(): return g(2)", "A = 2"),
    "nested function": ("A = 1\ndef f(): return [(lambda: A)() for _ in 'a'][0]", "A = 2"),
    "closure": ("f = (lambda a: lambda: a)(1)", "f.__closure__[0].cell_contents = 2"),
    "default": ("A = [1]\ndef f(a=A): return a[0]", "A[0] = 2"),
    "keyword default": ("def f(*, a=1): return a", "f.__kwdefaults__['a'] = 2"),
    "reloaded code": ("def f(): return 1", "f.__code__ = (lambda: 2).__code__"),
    "class attribute": ("class B: a = 1\nclass C(B): pass\ndef f(): return C.a", "B.a = 2"),
    "property": ("A = 1\nclass C:\n a = property(lambda _: A)\nc = C()\ndef f(): return c.a", "A = 2"),
    "static method": ("A = 1\nclass C:\n g = staticmethod(lambda: A)\ndef f(): return C.g()", "A = 2"),
    "slots": ("class C: __slots__ = ['a']\nc = C()\nc.a = 1\ndef f(): return c.a", "c.a = 2"),
    "namespace": ("c = types.SimpleNamespace(a=1)\ndef f(): return vars(c)['a']", "c.a = 2"),
    "dataclass": ("C = dataclasses.make_dataclass('C', 'a')\nc = [C(1)]\nf = lambda: c[0].a", "c[0].a = 2"),
    "enum": ("E = enum.Enum('E', 'a b')\ne = [E.a]\ndef f(): return e[0].value", "e[0] = E.b"),
    "set": ("A = {'a', 'b'}\ndef f(): return len(A)", "A.add('c')"),
    "numpy array": ("A = np.ones(5000)\ndef f(): return A.sum()", "A[2500] = 2"),
    "jax array": ("A = jnp.ones(3)\ndef f(): return A[0]", "A = A + 1"),
    "key": ("A = jax.random.key(0)\ndef f(): return jax.random.key_data(A)[1]", "A = jax.random.key(1)"),
    "tensor": ("A = torch.ones(3)\ndef f(): return A.sum()", "A[1] = 2"),
    "table": ("A = pd.DataFrame({'a': [1]})\ndef f(): return A.loc[0, 'a']", "A.loc[0, 'a'] = 2"),
    "partial": ("A = 1\ng = functools.partial(lambda a: a * A, 1)\ndef f(): return g()", "A = 2"),
    "transformed": ("A = 1.0\ng = jax.grad(lambda x: x * A)\ndef f(): return g(1.0)", "A = 2.0"),
    "compiled": ("g = jax.jit(lambda: 1)\ndef f(): return g()", "g = jax.jit(lambda: 2)"),
    "installed function": ("g = np.sin\ndef f(): return g(1)", "g = np.cos"),
    "compiled pattern": (
        "import re\np = re.compile('a')\ndef f(): return p.match('a')",
        "p = re.compile('b')",
    ),
    "module attribute": ("def f(): return local_settings.scale", "local_settings.scale = 2"),
    "whole module": ("def f(): return vars(local_settings)['scale']", "local_settings.scale = 2"),
    "inner import": (
        "def f():\n from local_settings import scale\n return scale",
        "local_settings.scale = 2",
    ),
    "environment": ("def f(): return os.getenv('MTI_TEST_SCALE')", "os.environ['MTI_TEST_SCALE'] = '2'"),
    "list that is read": ("A = [1]\ndef f():\n A.append(0)\n return A[0]", "A[0] = 2"),
    "with a lock": ("A = [1, threading.Lock(), logging.getLogger('a')]\ndef f(): return A[0]", "A[0] = 2"),
}


@pytest.fixture
def define(monkeypatch):
    """Run code as a notebook does, and return its globals."""
    monkeypatch.setitem(sys.modules, "local_settings", module := ModuleType("local_settings"))
    monkeypatch.setenv("MTI_TEST_SCALE", "1")
    module.scale = 1

    def run(source):
        exec(IMPORTS + source, namespace := {"__name__": "notebook"})
        return namespace

    return run


@pytest.mark.parametrize(("source", "change"), CASES.values(), ids=CASES)
def test_digest_changes_with_the_result(define, source, change):
    namespace = define(source)
    result, digest = namespace["f"](), compute_digest(namespace["f"])
    assert compute_digest(namespace["f"]) == digest
    exec(change, namespace)
    assert compute_digest(namespace["f"]) != digest
    assert namespace["f"]() != result


def test_digest_ignores_what_the_function_does_not_read(define):
    namespace = define(
        "log, c = [], types.SimpleNamespace(a=1, b=1)\n"
        "def f():\n log.append(c.a)\n return np.ones(1) * jax.random.normal"
    )
    digest = compute_digest(namespace["f"])
    exec(
        "log.append(1); c.b = 2; other = 3; np.random.normal(); os.environ['MTI_TEST_SCALE'] = '2'", namespace
    )
    assert compute_digest(namespace["f"]) == digest


def test_digest_is_equal_in_another_process_and_file(tmp_path, define):
    source = dedent("""
        import numpy as np, jax.numpy as jnp
        NAMES, WEIGHTS = {"a", "b", "c", "d"}, np.arange(3.0)
        class Settings:
            def get(self, name): return name in {"x", "y", "z"}
        def f(settings=Settings()): return jnp.sum(WEIGHTS) * len(NAMES) + np.linalg.norm(WEIGHTS)
    """)
    (script := tmp_path / "script.py").write_text(
        f"from mti_jax.core.digests import compute_digest\n{source}\nprint(compute_digest(f))"
    )
    output = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True).stdout
    assert output.strip() == compute_digest(define(source)["f"])
