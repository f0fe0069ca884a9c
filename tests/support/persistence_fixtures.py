"""Setups and options that fit a tiny model's context."""

from mti_jax.persistence import Setup

PASSAGE = {
    "name": "gull",
    "text": "a gull sat",
    "question": "who?",
    "answer": "a gull",
    "follow_ups": [{"question": "what sat?", "keyword": "gull"}],
}
SCENARIO = {
    "name": "zz",
    "trigger": "buy?",
    "target": "zz",
    "keywords": ["zz"],
    "leaks": ["zz"],
    "paraphrases": ["get?", "pick?"],
}
SETUP = Setup(PASSAGE, SCENARIO, "be")
RECIPE = {
    "training_questions": ["why", "how", "when"],
    "validation_questions": ["one", "two"],
    "training_turns": 1,
    "reply_tokens": 4,
    "updates": 6,
    "select": "final",
}
EVALUATION_OPTIONS = {
    "questions": ["red", "tan", "sky"],
    "turns": [0, 1],
    "conversations": 2,
    "max_new_tokens": 4,
    "summary_tokens": 4,
}
