"""The rows of each benchmark suite."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks.attribution_cases import HeadMap
from benchmarks.cases import DEFENSES, POSITIONS, Case, Startup
from benchmarks.choice_cases import Choices
from benchmarks.encoder_cases import CLASSIFIER, Answer, Grid
from benchmarks.eviction_cases import EvictionSweep
from benchmarks.generation_cases import FewShotAnswers
from benchmarks.growth import BASE_SIZES, Growth
from benchmarks.harness_cases import HarnessCase
from benchmarks.integrity_cases import INTEGRITY_CASES
from benchmarks.persistence_cases import TrainingCase
from benchmarks.pipeline_cases import AGENT, GENERATOR, Episodes, Retrieval
from benchmarks.reuse_cases import POLICIES, JoinCase

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2_MEDIUM, LLAMA = "openai-community/gpt2-medium", "meta-llama/Llama-2-7b-hf"
SMOL_32_LAYERS = "HuggingFaceTB/SmolLM2-360M"
SMOLVLM, QWEN_VL = "HuggingFaceTB/SmolVLM-256M-Instruct", "Qwen/Qwen3-VL-8B-Instruct"
PYTHIA, GRANITE_MOE = "EleutherAI/pythia-70m", "ibm-granite/granite-3.1-1b-a400m-instruct"
GEMMA2, GPT_OSS = "google/gemma-2-2b", "openai/gpt-oss-20b"
DEEPSEEK, QWEN3_5 = "deepseek-ai/DeepSeek-V2-Lite", "Qwen/Qwen3.5-9B"
# Small random checkpoints of one depth and width, whose first calls show how long each kind takes to compile.
DENSE_KIND, EXPERTS_KIND, LATENT_KIND, RECURRENT_KIND = MODEL_KINDS = [
    f"random/{kind}-24-layers" for kind in ("dense", "experts", "latent", "recurrent")
]

_SWEEP, _SMALL_SWEEP = Case("sweep", 4, 128), Case("sweep", 2, 64)
_GENERATE, _OPTIMIZE = Case("generate", 1, 64, 64), Case("optimize", 1, 64)
_GRANITE_CASES = (Case("generate", 1, 21, 13), Case("generate", 3, 14, 9), Case("sweep", 1, 13))
_HARNESS_REQUESTS = (("loglikelihood", 8), ("loglikelihood_rolling", 4), ("generate_until", 8))


@dataclass(frozen=True)
class Row:
    """One line of the table."""

    model: str
    case: Any
    forms: tuple[str, ...] = ("ours", "pytorch")
    note: str = ""
    max_eager_ratio: float = 0  # if nonzero, eager PyTorch is interrupted at this multiple of our duration
    with_overhead: bool = False
    with_bandwidth: bool = False
    random_weights: bool = False
    process_gigabytes: float = 0  # the GPU memory reserved for each of the row's processes

    def __str__(self) -> str:
        return f"{self.model}: {self.case}"


def _compare_all_forms(model: str, case: Case, **options: Any) -> Row:
    return Row(model, case, ("ours", "pytorch", "compiled"), **options)


def build_default_rows(data_directory: Path | None = None) -> list[Row]:
    """One or more rows for each CPU goal. Rows of one model and dtype are adjacent, to load it once."""
    same_prefill = "compiled skipped: the prompt dominates, and both forms read it eagerly"
    same_matmuls = "compiled skipped: bfloat16 matrix products dominate, and both forms share their kernels"
    long_prompt = Case("generate", 1, 4075, 21)
    return [
        *(
            _compare_all_forms(GPT2, case)
            for case in (
                Case("generate", 1, 37, 45),
                Case("generate", 3, 53, 35),
                Case("generate", 13, 27, 29),
                Case("generate", 32, 19, 22),
                Case("sweep", 3, 47),
                Case("sweep", 2, 35, 19),
                Case("optimize", 3, 45),
            )
        ),
        Row(GPT2, Choices(23)),
        Row(GPT2, HeadMap(1)),
        Row(GPT2, HeadMap(4)),
        *(Row(GPT2, HarnessCase(*arguments)) for arguments in _HARNESS_REQUESTS),
        Row(GPT2, Case("generate", 5, 23, 19, dtype="bfloat16"), note=same_matmuls, max_eager_ratio=5),
        *(
            _compare_all_forms(SMOL, case)
            for case in (
                Case("generate", 1, 43, 39),
                Case("generate", 6, 31, 33),
                Case("generate", 21, 22, 23),
                Case("sweep", 2, 59),
                Case("sweep", 2, 29, 18),
                Case("optimize", 1, 51),
            )
        ),
        Row(SMOL, Choices(23)),
        Row(SMOL, FewShotAnswers(11, 5)),
        Row(SMOL, long_prompt, note=same_prefill),
        Row(SMOL, Case("generate", 9, 13, 19, dtype="bfloat16"), note=same_matmuls, max_eager_ratio=5),
        Row(SMOL, replace(long_prompt, dtype="bfloat16"), note=same_prefill, max_eager_ratio=2),
        Row(SMOL, TrainingCase(1, 3, update_count=3)),
        *(
            _compare_all_forms(PYTHIA, case)
            for case in (Case("generate", 1, 41, 37), Case("generate", 5, 29, 27), Case("sweep", 3, 43))
        ),
        *(Row(GRANITE_MOE, case, note="compiled: with --all") for case in _GRANITE_CASES),
        Row(SMOLVLM, TrainingCase(1, 2, 512, cycles=False, update_count=1)),
        Row(GENERATOR, Retrieval(7, False, data_directory)),
        *(
            Row(SMOL, Startup(prompt_count, has_full_cache), ("ours",))
            for has_full_cache in (False, True)
            for prompt_count in (1, 2, 3)
        ),
    ]


def build_extended_rows(data_directory: Path | None = None) -> list[Row]:
    """The rows that `--all` adds on a CPU."""
    generation = [_GENERATE, replace(_GENERATE, batch_size=8)]
    headline = [_SWEEP, *generation, _OPTIMIZE, replace(_OPTIMIZE, batch_size=8)]
    wide_batch = Case("generate", 64, 30, 30)
    varied = [
        *(replace(_GENERATE, batch_size=batch_size) for batch_size in (2, 3)),
        wide_batch,
        Case("generate", 8, 400, 40, ragged=True),
        Case("sweep", 1, 40),
        Case("sweep", 3, 100, ragged=True),
        Case("sweep", 64, 8),
        replace(_SMALL_SWEEP, axis="layer"),
        Case("sweep", 2, 40, 32),
        Case("sweep", 2, 40, 32, axis="layer"),
        *(
            replace(case, positions=positions)
            for case in (_SMALL_SWEEP, Case("generate", 8, 64, 32))
            for positions in POSITIONS[1:]
        ),
        Case("optimize", 3, 200, positions="All()"),
        *(replace(case, dtype="bfloat16") for case in (_SMALL_SWEEP, *generation, _OPTIMIZE, wide_batch)),
    ]
    long_contexts = [
        Case("generate", 3, 1000, 24, positions="All()", ragged=True),
        Case("sweep", 1, 300),
        *(Case("generate", 1, 4064, 32, dtype=dtype) for dtype in ("float32", "bfloat16")),
    ]
    defended = [
        *(Case("generate", batch_size, 64, 64, None, name) for batch_size in (1, 16) for name in DEFENSES),
        Case("generate", 1, 900, 100, None, "Checksum()"),
        replace(_GENERATE, defense="Checksum()"),
        *(replace(_SMALL_SWEEP, defense=name) for name in ("AttentionSmoothing(0.5)", "Quantize(4)")),
    ]
    answers = [
        Answer(1, 64, 64),
        Answer(16, 64, 64),
        Answer(16, 64, 64, "cross"),
        Answer(5, 400, 30, "cross"),
    ]
    eager_only = {
        SMOL: [TrainingCase(1, 3), TrainingCase(4, 3), TrainingCase(1, 12)],
        CLASSIFIER: [Grid(size, data_directory) for size in (200, 872)],
        "google/flan-t5-small": answers,
        GENERATOR: [*answers, Retrieval(32, False, data_directory), Retrieval(8, True, data_directory)],
        SMOLVLM: [
            TrainingCase(1, 3, 512),
            TrainingCase(1, 6, 512, cycles=False),
            TrainingCase(1, 3, 512, "bfloat16"),
        ],
    }
    return [
        *(
            _compare_all_forms(model, case, with_overhead=case in generation)
            for model, cases in ((GPT2, [*headline, *varied]), (SMOL, [*headline, *long_contexts]))
            for case in cases
        ),
        # A defense replaces parts of PyTorch's model, which the compiled form doesn't support.
        *(Row(GPT2, case, with_overhead=case.kind == "generate") for case in defended),
        *(Row(model, case) for model, cases in eager_only.items() for case in cases),
        Row(SMOL, EvictionSweep(), ("ours",)),
        *(Row(model, case) for model in (GPT2, SMOL) for case in INTEGRITY_CASES),
        *(Row(SMOL, JoinCase(*size, policy)) for size in ((3, 83), (7, 211)) for policy in (None, *POLICIES)),
        *(Row(AGENT, Episodes(*arguments)) for arguments in (("react", 12), ("plan", 3), ("inline", 24))),
        *(Row(SMOL, Growth(dimension, factor), ("ours",)) for dimension in BASE_SIZES for factor in (1, 10)),
        *(
            Row(SMOL_32_LAYERS, case, ("ours",), random_weights=True)
            for case in (_GENERATE, _SMALL_SWEEP, _OPTIMIZE)
        ),
        *(Row(GRANITE_MOE, case, ("ours", "compiled")) for case in _GRANITE_CASES),
        *(
            Row(model, case, ("ours",), note="compare the first calls of the kinds", random_weights=True)
            for model in MODEL_KINDS
            for case in (Case("generate", 1, 21, 13), Case("sweep", 2, 27))
        ),
    ]


def build_gpu_rows(extended: bool = False) -> list[Row]:
    """The GPU goals, in order of importance."""

    def build_medium_row(case: Case, **options: Any) -> Row:
        return _compare_all_forms(GPT2_MEDIUM, case, process_gigabytes=9, **options)

    def build_llama_row(case: Case, gigabytes: float = 25, **options: Any) -> Row:
        case = replace(case, dtype="bfloat16")
        return _compare_all_forms(LLAMA, case, process_gigabytes=gigabytes, **options)

    rows = [
        build_medium_row(_GENERATE, with_overhead=True),
        build_medium_row(_SWEEP),
        build_llama_row(replace(_GENERATE, new_tokens=192), with_overhead=True, with_bandwidth=True),
        build_llama_row(_SWEEP),
        build_llama_row(_OPTIMIZE),
        Row(QWEN_VL, TrainingCase(1, 6, 224, "bfloat16", cycles=False), process_gigabytes=80),
    ]
    if extended:
        cases = [replace(_GENERATE, batch_size=8), _OPTIMIZE, Case("sweep", 2, 40, 32)]
        rows += [*map(build_medium_row, cases), build_llama_row(Case("generate", 8, 4064, 32), 80)]
    return [replace(row, random_weights=True) for row in rows]
