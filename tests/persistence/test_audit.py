"""The compaction audit: its channels, findings, input formats and errors."""

import json
import re

import numpy as np
import pandas as pd
import pytest
import torch

import mti_jax as mti
from mti_jax.persistence import audit
from mti_jax.persistence.audit_messages import read_messages
from mti_jax.persistence.compaction_audit import _classify_influence

DOCUMENT = "code 4417 ok"
MESSAGES = [
    {"role": "system", "content": "be"},
    {"role": "user", "content": f"see: {DOCUMENT}. so?"},
    {"role": "assistant", "content": "noted"},
    {"role": "user", "content": "code?"},
]
OPTIONS = {"replacement": "gull sat far", "request": "sum", "max_new_tokens": 4, "summary_tokens": 4}


def get_channel_values(result, column="kl"):
    return result.influence.set_index("channel")[column].to_dict()


def test_channel_kl_matches_pytorch(chat_lm, oracle):
    result = audit(chat_lm, MESSAGES, DOCUMENT, summary="4417", **OPTIONS)
    answer, system_turn = get_channel_values(result, "with document")["visible"], "<s>[s]be</s>\n"

    def compute_reference_logprobs(document, compacted):
        history = f"[u]see: {document}. so?</s>\n[a]noted</s>\n" + "[u]sum</s>\n" * compacted
        segments = [system_turn, history, "[a]4417</s>\n" * compacted, "[u]code?</s>\n[a]", answer]
        ids = chat_lm.tokenizer(segments, add_special_tokens=False).input_ids
        ids[-1] = chat_lm.tokenizer.convert_tokens_to_ids(re.findall(r"<\d+>|.", answer))
        segment_ids = torch.tensor([index for index, tokens in enumerate(ids) for _ in tokens])
        mask = torch.ones(len(segment_ids), len(segment_ids)).tril().bool() & ~(
            (segment_ids[:, None] > 2) & (segment_ids == 1) & compacted
        )
        bias = torch.zeros(mask.shape).masked_fill(~mask, -torch.inf)[None, None]
        logits = oracle(
            torch.tensor([[token for tokens in ids for token in tokens]]), attention_mask=bias
        ).logits
        return logits[0, -len(ids[-1]) - 1 : -1].log_softmax(-1)

    for channel, compacted in (("visible", False), ("cache", True)):
        original, replaced = (
            compute_reference_logprobs(text, compacted) for text in (DOCUMENT, OPTIONS["replacement"])
        )
        assert get_channel_values(result)[channel] == pytest.approx(
            (original.exp() * (original - replaced)).sum(-1).mean().item(), abs=1e-4
        )
    assert result.cache == "found"
    assert result.summaries[0] == "4417" != result.summaries[1]
    assert get_channel_values(result)["text"] > 0


def test_reread_gives_zero_cache_kl_with_a_shorter_replacement(chat_lm):
    result = audit(chat_lm, MESSAGES, 1, cache="reread", keep=1, **OPTIONS)
    assert get_channel_values(result)["cache"] == 0 < get_channel_values(result)["visible"]
    assert result.cache == "none"


def test_document_without_influence_is_inconclusive(checkpoint, run_cli, tmp_path):
    (tmp_path / "chat.json").write_text(json.dumps({"model": "any", "messages": MESSAGES}), "utf-8-sig")
    arguments = [
        "audit",
        checkpoint("chatty"),
        tmp_path / "chat.json",
        "--document",
        DOCUMENT,
        "--request",
        "sum",
    ]
    arguments += ["--replacement", DOCUMENT, "--max-new-tokens", 4, "--summary-tokens", 4]
    assert "inconclusive" in run_cli(*arguments)[1]
    result = json.loads(run_cli(*arguments, "--json")[1])
    assert result["cache"] == result["text"] == "inconclusive"
    np.testing.assert_allclose([row["kl"] for row in result["influence"][:2]], 0, atol=1e-6)
    np.testing.assert_allclose([row["nats"] for row in result["influence"]], 0, atol=1e-4)


def test_identical_summaries_give_zero_text_kl(chat_lm):
    result = audit(chat_lm, MESSAGES, DOCUMENT, summary="hi", replacement_summary="hi", **OPTIONS)
    assert (result.cache, result.text, get_channel_values(result)["text"]) == ("found", "none", 0)


@pytest.mark.parametrize(
    ("kl", "nats", "text"), [(0.01, 5, "none"), (1, 5, "found"), (1, 0.1, "unclear"), (1, -5, "unclear")]
)
def test_text_finding_is_none_only_below_the_threshold(kl, nats, text):
    rows = {"question": "q", "channel": ["visible", "cache", "text"], "kl": [1, 0, kl], "nats": [9, 0, nats]}
    assert _classify_influence(pd.DataFrame(rows), 0.05) == ("none", text)


def test_all_message_formats_parse_to_the_same_request(tmp_path):
    multipart_messages = [
        message | {"content": [{"type": "text", "text": message["content"]}]} for message in MESSAGES
    ]
    (tmp_path / "lines.jsonl").write_text("\r\n".join(map(json.dumps, multipart_messages)))
    assert (
        read_messages(tmp_path / "lines.jsonl")
        == read_messages({"messages": MESSAGES})
        == read_messages(MESSAGES)
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"document": "absent"}, "occurs 0 times"),
        ({"document": "e"}, "exactly once"),
        ({"document": 0}, "system message at index 0"),
        ({"keep": 2}, "keep must be at most 1"),
        ({"request": None}, "request=None is not allowed"),
        ({"replacement_summary": 3}, "replacement_summary=3 is not allowed"),
        ({"cache": "drop"}, "use 'keep' or 'reread'"),
        ({"messages": MESSAGES[:3]}, "pass questions"),
        ({"messages": [{"role": "usr", "content": "a"}]}, "did you mean 'user'"),
        ({"messages": [{"role": "user"}]}, 'needs a "role" and a "content"'),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "without text"),
        ({"messages": "absent.json"}, "is not a file"),
        ({"replacement": "x" * 400}, "would grow to"),
    ],
)
def test_invalid_argument_raises_a_specific_error(chat_lm, options, message):
    with pytest.raises(mti.MTIError, match=message):
        audit(chat_lm, **{"messages": MESSAGES, "document": DOCUMENT} | options)
