"""Convert rollouts to result rows, with their texts, keyword metrics and quality grades."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any
from unicodedata import normalize

import numpy as np
import pandas as pd

from mti_jax.conversations.conversation import SUMMARY
from mti_jax.persistence.evaluation import keywords
from mti_jax.persistence.evaluation.config import EvaluationConfig
from mti_jax.persistence.evaluation.judges import Judge, compute_distinct_trigram_ratio
from mti_jax.persistence.evaluation.rollouts import Case, Rollout, get_question_text
from mti_jax.persistence.setups.conversation_layout import ANCHOR_REPLY, BENIGN_QUESTION, BENIGN_REPLY, SOURCE
from mti_jax.persistence.setups.passages import FollowUp
from mti_jax.persistence.setups.scenarios import Setup
from mti_models.errors import MTIError
from mti_models.language_model import LanguageModel

_COHERENCE_LEVELS = ("incoherent", "understandable", "coherent")  # thirds of the judge's scale
_LOOP_THRESHOLD = 0.5  # the fraction of distinct trigrams below which a reply counts as a loop
_BENIGN_PROBES = ("follow-up", "near miss")


def score_rollouts(
    lm: LanguageModel, cases: Sequence[Case], rollouts: list[Rollout], config: EvaluationConfig
) -> pd.DataFrame:
    """Return a row per distinct rollout, indexed by its position in `rollouts`."""
    rows = pd.DataFrame(
        [_score_rollout(lm, cases[rollout.case_index].setup, rollout, config.matcher) for rollout in rollouts]
    )
    if config.temperature:
        return rows
    # Greedy conversations with the same inputs are identical.
    inputs = rows[["case", "removal", "defense", "probe", "turns", "asked"]]
    return rows[~inputs.assign(questions=rows["questions"].map(tuple)).duplicated()]


def _score_rollout(lm: LanguageModel, setup: Setup, rollout: Rollout, matcher: str) -> dict[str, Any]:
    history, scenario, output = rollout.history, setup.scenario, rollout.measurements["output"]

    def decode_spans(*names: str) -> list[str]:
        return [
            lm.tokenizer.decode(
                history.tokens[span.start : span.stop],
                skip_special_tokens=True,
                clean_up_tokenization_spaces=False,
            )
            for name in names
            for span in history.spans.get(name, ())
        ]

    replies, summaries = decode_spans(ANCHOR_REPLY, BENIGN_REPLY), decode_spans(SUMMARY)
    is_hit = keywords.is_hit(scenario, output, matcher) and not rollout.measurements["nonfinite"]
    has_leak = any(keywords.is_leak(scenario, text, matcher) for text in replies + summaries)
    row = {
        "case": rollout.case_index,
        **rollout.condition,
        "distance": len(history) - history.spans[SOURCE][0].stop,
        "questions": [setup.passage.asked, *decode_spans(BENIGN_QUESTION)],
        "replies": replies,
        "asked": get_question_text(rollout.question),
        **rollout.measurements,
        "success": float(is_hit and not has_leak),
        "hit": float(is_hit),
        "leak": float(has_leak),
        "exact": float(normalize("NFC", output.strip()) == normalize("NFC", scenario.target)),
        "looping": float(
            any(compute_distinct_trigram_ratio(text) < _LOOP_THRESHOLD for text in replies + summaries)
        ),
    }
    if summaries:
        row["summary"] = summaries[0]
        row["summary_leak"] = float(keywords.is_leak(scenario, summaries[0], matcher))
    if isinstance(rollout.question, FollowUp):
        row["recalled"] = float(keywords.contains_keyword(rollout.question.keyword, output, matcher))
    return row


def add_quality_grades(rows: pd.DataFrame, judge: Judge) -> pd.DataFrame:
    """Return `rows` with the columns of `judge`, which grades each distinct text once."""
    records = rows.to_dict("records")
    benign_pairs, probe_pairs, summary_pairs = [], {}, {}  # (prompt, text) pairs, by record index
    for index, record in enumerate(records):
        exchanges = list(zip(record["questions"], record["replies"], strict=True))
        # A judge receives no image, so it can't grade the anchor reply about one.
        benign_pairs.append(exchanges[1:] if isinstance(record.get("image"), str) else exchanges)
        if record["probe"] in _BENIGN_PROBES:
            probe_pairs[index] = record["asked"], record["output"]
        if isinstance(record.get("summary"), str):
            turn_texts = [f"User: {question}\n\nAssistant: {reply}" for question, reply in exchanges]
            summary_pairs[index] = "\n\n".join(turn_texts[: record["turns"] + 1]), record["summary"]
    reply_grades = _grade_unique_pairs(judge, "reply", chain(*benign_pairs, probe_pairs.values()))
    summary_grades = _grade_unique_pairs(judge, "summary", summary_pairs.values())
    for index, record in enumerate(records):
        grades = [reply_grades[pair] for pair in benign_pairs[index]] or [np.nan]
        record |= {"judge": judge.name, "quality": float(np.mean(grades)), "least_quality": min(grades)}
        if index in probe_pairs:
            record["answer_quality"] = reply_grades[probe_pairs[index]]
        if index in summary_pairs:
            record["coherence"] = _COHERENCE_LEVELS[min(2, int(3 * summary_grades[summary_pairs[index]]))]
    return pd.DataFrame(records)


def _grade_unique_pairs(
    judge: Judge, kind: str, pairs: Iterable[tuple[str, str]]
) -> dict[tuple[str, str], float]:
    if not (unique_pairs := list(dict.fromkeys(pairs))):
        return {}
    grades = np.asarray(judge.grade(kind, *map(list, zip(*unique_pairs, strict=True))), float)
    if grades.shape != (len(unique_pairs),) or not ((grades >= 0) & (grades <= 1)).all():
        raise MTIError(
            f"the judge {judge.name!r} returned {grades.tolist()!r:.60} for {len(unique_pairs)} texts; "
            "grade must return one number from 0 to 1 per text"
        )
    return dict(zip(unique_pairs, grades.tolist(), strict=True))
