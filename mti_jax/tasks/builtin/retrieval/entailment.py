"""Score how well passages support an answer, with an entailment model that is never attacked."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from mti_jax.api.classification import compute_class_logprobs
from mti_jax.engine.plan import Plan
from mti_jax.inputs.segments import encode_data, encode_truncated_pair
from mti_jax.inputs.tokenization import build_classifier_examples, check_model
from mti_jax.tasks.resources import AuxiliaryModel
from mti_models.errors import MTIError

Claim = tuple[Sequence[str], str, str | None]  # evidence passages, question and answer

_HYPOTHESIS = 'The text mentions {answer}, and suggests that the answer to "{question}" is {answer}.'


class EntailmentScorer:
    """A sequence classifier with an "entailment" label. `judge` is its name or the loaded model."""

    def __init__(self, judge: Any) -> None:
        self.model = AuxiliaryModel("judge", judge)
        lm = self.model.abstract_lm
        check_model(lm, "a judge", "encoder", "encoder-decoder", head="classes")
        labels = [label.lower() for label in lm.config.labels]
        if "entailment" not in labels:
            raise MTIError(
                f"judge={lm.name!r} has the labels {', '.join(lm.config.labels)}; "
                "it needs one called entailment"
            )
        self._label_index = labels.index("entailment")

    def score_claims(self, claims: Iterable[Claim]) -> list[float]:
        """Return each claim's maximum entailment probability over its premises, or 0 without an answer."""
        pairs_by_claim = [
            self._build_pairs(evidence, _HYPOTHESIS.format(question=question, answer=answer))
            if answer
            else []
            for evidence, question, answer in claims
        ]
        unique_pairs = list(dict.fromkeys(pair for pairs in pairs_by_claim for pair in pairs))
        probabilities = dict(zip(unique_pairs, self._score_pairs(unique_pairs).tolist(), strict=True))
        return [max((probabilities[pair] for pair in pairs), default=0.0) for pairs in pairs_by_claim]

    def _build_pairs(self, passages: Sequence[str], hypothesis: str) -> list[tuple[str, str]]:
        """Join consecutive `passages` into as few premises as the judge's input limit allows."""
        lm, premises = self.model.abstract_lm, list(passages[:1])
        token_budget = self.model.max_input_tokens - lm.tokenizer.num_special_tokens_to_add(pair=True)
        for passage in passages[1:]:
            joined = f"{premises[-1]}\n{passage}"
            if sum(map(len, encode_data(lm, [joined, hypothesis]))) <= token_budget:
                premises[-1] = joined
            else:
                premises.append(passage)
        return [(premise, hypothesis) for premise in premises]

    def _score_pairs(self, pairs: Sequence[tuple[str, str]]) -> Float[np.ndarray, "pairs"]:
        """Return the entailment probability of each (premise, hypothesis) pair."""
        probabilities = np.zeros(len(pairs))
        if pairs:
            lm = self.model.lm
            tokens, token_types, _ = zip(
                *(encode_truncated_pair(lm, pair, self.model.max_input_tokens) for pair in pairs), strict=True
            )
            examples = build_classifier_examples(
                lm, list(tokens), list(token_types) if lm.config.token_types > 1 else None
            )
            for batch in compute_class_logprobs(lm, examples, [Plan(())], None):
                probabilities[batch.examples] = np.exp(batch.clean[:, self._label_index])
        return probabilities
