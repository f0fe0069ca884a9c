"""Time each command and a script that does the same work, each in a new process."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path
from typing import NamedTuple

from benchmarks import timing
from benchmarks.cases import Case, build_texts
from benchmarks.encoder_cases import CLASSIFIER, GRID, LAYER, Grid

_GPT2, _CHAT = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
_PROMPT = "The ferry left the harbour at"
_NOISE = ["--attack", "Gaussian(2)", "--layers", "6", "--positions", "Last(4)"]
_SCRIPT_PREFIX = f"""
import mti_jax as mti
lm, noise = mti.load({_GPT2!r}), mti.Attack(mti.Gaussian(2), layers=[6], positions=mti.Last(4))
"""
_PYTORCH_SCRIPT = f"""
import torch
from transformers import AutoTokenizer
from benchmarks import torch_loop

def noise(cache, step):
    keys = cache.layers[6].keys[:, :, -4:]
    keys[1:] += 2 * torch.randn_like(keys[1:])

model, tokenizer = torch_loop.load({_GPT2!r}), AutoTokenizer.from_pretrained({_GPT2!r})
tokens = tokenizer({_PROMPT!r}, return_tensors="pt").input_ids
print(tokenizer.batch_decode(torch_loop.generate(model, tokens, noise, 32, None, 2)))
"""
_RUN_SCRIPT = f"""
import mti_jax as mti
attacks = {{
    f'{{kind}}({{value}})': mti.Attack(getattr(mti, kind)(value), layers=[{LAYER}]) for kind, value in {GRID}
}}
print(mti.summarize(mti.sweep(mti.load({CLASSIFIER!r}), "sst2.json", attacks, task="sst2"), "accuracy"))
"""


class CommandPair(NamedTuple):
    name: str
    arguments: list[str]
    script: str | None = None


PAIRS = [
    CommandPair("`--help`", ["--help"]),
    CommandPair(
        "`generate`, 1 prompt, beside PyTorch", ["generate", _GPT2, _PROMPT, *_NOISE], _PYTORCH_SCRIPT
    ),
    CommandPair(
        "`generate`, 48 prompts",
        ["generate", _GPT2, "--file", "texts.txt", *_NOISE],
        _SCRIPT_PREFIX
        + "for attack in None, noise: mti.generate(lm, open('texts.txt').read().splitlines(), attack)",
    ),
    CommandPair(
        "`sweep`, 6 settings of 48 texts",
        ["sweep", _GPT2, "--file", "texts.txt", *_NOISE, "--over", "sigma=1,2", "--over", "layer=2,6,10"],
        _SCRIPT_PREFIX
        + "texts, over = open('texts.txt').read().splitlines(), dict(sigma=[1, 2], layer=[2, 6, 10])\n"
        "mti.summarize(mti.sweep(lm, texts, noise, over=over))",
    ),
    CommandPair(
        f"`run`, {len(GRID)} settings of 100 sentences", ["run", "grid.yaml", "--out", "out"], _RUN_SCRIPT
    ),
    CommandPair(
        "`audit`, 3 messages",
        ["audit", _CHAT, "chat.json", "--document", "0", "--summary", "A note about a ferry."],
        f"import mti_jax as mti\nlm = mti.load({_CHAT!r})\n"
        "mti.persistence.audit(lm, 'chat.json', 0, summary='A note about a ferry.')",
    ),
]


def _build_input_files() -> dict[str, str]:
    arms = {f"{kind}({value})": {"attack": f"{kind}({value})"} for kind, value in GRID}
    experiment = {"model": CLASSIFIER, "task": "sst2", "data": "sst2.json", "layers": [LAYER], "arms": arms}
    turns = [("user", f"{_PROMPT} six."), ("assistant", "Noted."), ("user", "When did it leave?")]
    return {
        "texts.txt": "\n".join(build_texts(Case("sweep", 48, 24, ragged=True).lengths)),
        "sst2.json": json.dumps(Grid(100, None).records()),
        "grid.yaml": json.dumps(experiment),
        "chat.json": json.dumps([{"role": role, "content": content} for role, content in turns]),
    }


def compare_commands(pairs: list[CommandPair], repeats: int, device: str) -> None:
    print("| `mti ...` | First run s | Later runs s | Script's later runs s |\n|---|--:|--:|--:|")
    for pair in pairs:
        commands = [[Path(sys.executable).with_name("mti"), *pair.arguments]]
        commands += [[sys.executable, "-c", pair.script]] if pair.script else []
        with tempfile.TemporaryDirectory() as cache_directory:
            first, *later = (
                [_time_command(command, cache_directory, device) for command in commands]
                for _ in range(repeats + 1)
            )
        cells = [
            f"{seconds:.1f}" for seconds in (first[0], *map(statistics.median, zip(*later, strict=True)))
        ]
        print(f"| {pair.name} | {' | '.join(cells)} |", flush=True)


def _time_command(command: list, cache_directory: str, device: str) -> float:
    environment = (
        os.environ | timing.build_environment(device) | timing.build_cache_environment(Path(cache_directory))
    )
    environment["PYTHONPATH"] = str(Path(__file__).parents[1])
    with tempfile.TemporaryDirectory() as directory:
        for name, content in _build_input_files().items():
            Path(directory, name).write_text(content)
        options = {"cwd": directory, "env": environment}
        return timeit.timeit(
            lambda: subprocess.run(command, check=True, capture_output=True, **options), number=1
        )
