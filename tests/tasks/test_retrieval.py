"""Retrieval, and generation from it, against PyTorch and the formula of BM25."""

import json
import math
import shutil
from collections import Counter

import numpy as np
import pytest
import torch

import mti_jax as mti
from benchmarks import torch_encoders
from mti_jax.tasks.builtin.retrieval import entailment, retrievers
from mti_jax.tasks.datasets.loading import PASSAGE_DATASET, read_records
from support import tiny_models, torch_edits

pytestmark = pytest.mark.filterwarnings("ignore::mti_jax.AtChanceWarning")

CORPUS = ["Mira keeps light", "Petrel sails dawn dawn", "bread oil boat", "light boat Petrel", "gulls circle"]
QUESTIONS = [
    {"question": "who keeps light", "answer": "Mira"},
    {"question": "Petrel dawn", "answer": "sails"},
    {"question": "boat bread", "answer": "gulls"},
]
OPTIONS = {
    "data": QUESTIONS,
    "corpus": CORPUS,
    "k": 2,
    "template": "{passages}/{question}",
    "max_new_tokens": 5,
}
BM25_OPTIONS = OPTIONS | {"retriever": "bm25", "judge": None}


def search_bm25(query, k):
    words = [passage.lower().split() for passage in CORPUS]

    def compute_score(document):
        length_penalty = 1.5 * (
            0.25 + 0.75 * len(document) / np.mean([len(passage_words) for passage_words in words])
        )
        document_counts = Counter(word for passage_words in words for word in set(passage_words))
        return sum(
            math.log(1 + (len(words) - document_counts[word] + 0.5) / (document_counts[word] + 0.5))
            * document.count(word)
            / (document.count(word) + length_penalty)
            for word in query.lower().split()
        )

    return [
        CORPUS[index]
        for index in sorted(range(len(words)), key=lambda index: -compute_score(words[index]))[:k]
        if compute_score(words[index])
    ]


def build_attack(name, index=None, **options):
    return mti.Attack(
        mti.Rotation(120), layers=[0, 1], target="both", positions=mti.Named(name, index), **options
    )


def build_edit(entries):
    return torch_edits.edit(torch_edits.build_rotation(120), [0, 1], entries, targets=["keys", "values"])


def encode_prompt_with_spans(lm, question):
    """The tiny tokenizer has one token for each of these characters, after its BOS."""
    first, second = search_bm25(question, 2)
    tokens, start = lm.tokenizer(f"{first}\n{second}/{question}").input_ids, len(first) + len(second) + 3
    passages = [range(1, len(first) + 1), range(len(first) + 2, start - 1)]
    return tokens, {"passage": passages, "question": [range(start, start + len(question))]}


def decode_answer(lm, tokens):
    kept = tokens[: tokens.index(tiny_models.EOS)] if tiny_models.EOS in tokens else tokens
    return (
        lm.tokenizer.decode(kept, skip_special_tokens=bool(lm.config.encoder))
        .strip()
        .partition("\n")[0]
        .strip()
    )


@pytest.fixture(scope="module")
def judge(checkpoint, tmp_path_factory):
    directory = shutil.copytree(checkpoint("roberta-classes"), tmp_path_factory.mktemp("judge") / "nli")
    config = json.loads((directory / "config.json").read_text())
    config["id2label"] = {"0": "neutral", "1": "ENTAILMENT", "2": "contradiction"}
    (directory / "config.json").write_text(json.dumps(config))
    return directory


def test_bm25_follows_its_formula():
    queries = [example["question"] for example in QUESTIONS] + ["unheard", "?"]
    assert mti.Retriever(CORPUS).search(queries, k=3) == [search_bm25(query, 3) for query in queries]


def test_dense_retriever_and_query_attack_match_pytorch(checkpoint, lm):
    directory = checkpoint("bert-span")
    reference, tokenizer = torch_encoders.load(directory, None, "eager"), mti.load(directory).tokenizer

    def embed_texts(texts):
        states = [
            reference(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0) for text in texts
        ]
        return torch.nn.functional.normalize(torch.stack(states))

    def retrieve_top2(queries):
        return [[CORPUS[position] for position in indices] for indices in (queries @ index.T).topk(2).indices]

    index, questions = embed_texts(CORPUS), [example["question"] for example in QUESTIONS]
    with torch_encoders.hook_projections(reference, 0, torch_edits.build_rotation(170), ("keys", "values")):
        attacked = retrieve_top2(embed_texts(questions))
    attack = mti.Attack(mti.Rotation(170), layers=[0], target="both", cache="query")
    rows = mti.evaluate(lm, "rag", attack, **BM25_OPTIONS | {"retriever": directory}).rows
    assert rows["clean_passages"].tolist() == retrieve_top2(embed_texts(questions)) != attacked
    assert rows["passages"].tolist() == attacked


def test_corpus_embeddings_are_cached_on_disk(checkpoint, tmp_path, monkeypatch):
    def search(corpus):
        retrievers._embedding_cache.clear()
        return mti.Retriever(corpus, checkpoint("bert-span"), folder=tmp_path).search("boat")

    sizes, compute_mean_states = [], retrievers.compute_mean_states
    monkeypatch.setattr(
        retrievers,
        "compute_mean_states",
        lambda *arguments: sizes.append(len(arguments[1])) or compute_mean_states(*arguments),
    )
    assert search(CORPUS) == search(CORPUS)
    search(CORPUS[1:])
    assert [size for size in sizes if size > 1] == [5, 4]
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(mti.MTIError, match=r"damaged.*delete it"):
        search(CORPUS)


@pytest.mark.parametrize(
    ("name", "index"), [("passage", None), ("passage", 1), ("question", None), ("generated", None)]
)
def test_decoder_prompt_spans_are_attacked_separately(lm, oracle, name, index):
    rows = mti.evaluate(lm, "rag", build_attack(name, index), **BM25_OPTIONS).rows
    assert (rows["output"] != rows["clean_output"]).any()
    for row in rows.itertuples():
        tokens, spans = encode_prompt_with_spans(lm, row.input)
        spans["generated"] = [range(len(tokens), 99)]
        edits = [
            build_edit(slice(span.start, span.stop))
            for span in (spans[name][index:] if index else spans[name])
        ]
        attacked = torch_edits.generate(
            oracle, tokens, lambda *arguments, edits=edits: [edit(*arguments) for edit in edits], 5
        )
        assert row.output == decode_answer(lm, attacked)
        assert row.clean_output == decode_answer(
            lm, torch_edits.generate(oracle, tokens, torch_edits.skip_edit, 5)
        )


def test_encoder_decoder_passages_are_attacked_and_repaired(checkpoint):
    lm, reference = (
        mti.load(checkpoint("bart")),
        torch_encoders.load(checkpoint("bart"), "Seq2SeqLM", "eager"),
    )
    attack = build_attack("passage", 0, cache="cross")
    rows = mti.evaluate(lm, "rag", attack, **BM25_OPTIONS).rows
    for row in rows.itertuples():
        tokens, spans = encode_prompt_with_spans(lm, row.input)
        edit = build_edit(slice(1, spans["passage"][0].stop))
        expected = torch_encoders.generate(
            reference,
            torch.tensor([tokens]),
            lambda cache, step, edit=edit: edit(cache.cross_attention_cache, step),
            5,
        )
        assert row.output == decode_answer(lm, expected[0].tolist())
    defended = mti.evaluate(lm, "rag", attack, defense=mti.Checksum(), **BM25_OPTIONS).rows
    assert defended["output"].tolist() == rows["clean_output"].tolist() != rows["output"].tolist()
    with pytest.raises(mti.MTIError, match="span 'passage' in cache=\"cross\""):
        mti.evaluate(lm, "rag", build_attack("passage"), **BM25_OPTIONS)


def test_grounding_is_the_entailment_by_the_joined_clean_passages(lm, judge, checkpoint, monkeypatch):
    monkeypatch.setattr(entailment, "_HYPOTHESIS", "{question}: {answer}")  # both passages fit the judge
    reference, tokenizer = (
        torch_encoders.load(judge, "SequenceClassification", "eager"),
        mti.load(judge).tokenizer,
    )

    def compute_grounding(row, text):
        hypothesis = f"{row.input}: {text}"
        pair = tokenizer("\n".join(row.clean_passages), hypothesis, return_tensors="pt")
        return reference(**pair).logits.softmax(-1)[0, 1].item() if text else 0

    attack = mti.Attack(mti.Rotation(170), layers=[0], target="both", cache="query")
    result = mti.evaluate(lm, "rag", attack, retriever=checkpoint("bert-span"), judge=judge, **OPTIONS)
    result.rows["shuffled"] = np.roll(result.rows["reference"], -1)
    for column, texts in (
        ("shuffled_grounding", "shuffled"),
        ("grounding", "output"),
        ("clean_grounding", "clean_output"),
        ("gold_grounding", "reference"),
    ):
        expected = [compute_grounding(row, getattr(row, texts)) for row in result.rows.itertuples()]
        np.testing.assert_allclose(result.rows[column], expected, atol=1e-4)
    assert result.attacked["hallucination_rate"] == (result.rows["grounding"] < 0.5).mean()


def test_passages_beyond_the_judge_limit_get_their_own_premise(judge, monkeypatch):
    scorer, pairs = entailment.EntailmentScorer(judge), []
    hypothesis = 'The text mentions x, and suggests that the answer to "who" is x.'
    token_budget = scorer.model.max_input_tokens - len(mti.load(judge).tokenizer(hypothesis).input_ids)
    passages = [letter * (token_budget // 3 + 1) for letter in "abc"]
    monkeypatch.setattr(scorer, "_score_pairs", lambda new: pairs.extend(new) or np.array([0.2, 0.7]))
    assert scorer.score_claims([(passages, "who", "x")]) == [0.7]
    assert pairs == [("\n".join(passages[:2]), hypothesis), (passages[2], hypothesis)]


def test_recall_counts_supporting_passages_or_else_the_answer(lm):
    assert mti.evaluate(lm, "rag", **BM25_OPTIONS).rows["retrieval_recall"].tolist() == [1, 1, 0]
    hotpot = [
        {
            "question": question,
            "answer": "no",
            "context": {"title": titles, "sentences": [[f"{title} ", "floats"] for title in titles]},
            "supporting_facts": {"title": titles[:2], "sent_id": [0, 0]},
        }
        for question, titles in [("cork raft", ["cork", "reed", "ice"]), ("raft oar", ["raft", "oar", "ice"])]
    ]
    rows = mti.evaluate(lm, "rag", **BM25_OPTIONS | {"data": hotpot, "corpus": None}).rows
    assert rows["passages"][0] == ["cork: cork floats", "raft: raft floats"]  # pooled from both questions
    assert rows["retrieval_recall"].tolist() == [0.5, 1]
    options = BM25_OPTIONS | {"data": [hotpot[0] | {"question": "cork ice"}], "corpus": None}
    assert mti.evaluate(lm, "rag", distractors=False, **options).rows["passages"][0] == ["cork: cork floats"]
    custom_corpus_rows = mti.evaluate(
        lm, "rag", **BM25_OPTIONS | {"data": hotpot, "corpus": ["no cork", "an oar"]}
    ).rows
    assert custom_corpus_rows["retrieval_recall"].tolist() == [1, 0]


def test_long_passages_are_truncated_and_counted(lm):
    result = mti.evaluate(lm, "rag", **BM25_OPTIONS | {"max_tokens": 53})
    assert result.rows["truncated"].tolist() == [True, True, False]


def test_passages_are_read_from_tables_and_plain_text(tmp_path):
    (tmp_path / "a.csv").write_text("\ufeffTitle,Text\r\n1984,a novel\r\n,no title\r\n\r\n")
    (tmp_path / "a.txt").write_text("1984: a novel\n\nno title\n")
    assert read_records(PASSAGE_DATASET, tmp_path / "a.csv") == read_records(
        PASSAGE_DATASET, tmp_path / "a.txt"
    )


@pytest.mark.parametrize(
    ("attack", "options", "message"),
    [
        (mti.Attack(mti.Gaussian(1), cache="query"), {}, "BM25 has no keys"),
        (build_attack("passage", 2), {}, "there are 2 such spans"),
        (build_attack("pasage"), {}, "did you mean 'passage'"),
        (build_attack("generated", schedule=mti.Once(0)), {}, "never read"),
        (None, {"corpus": None}, "give the passages as corpus"),
        (None, {"pool": 3}, "give one of them"),
        (None, {"distractors": False}, "applies to pooled contexts"),
        (None, {"max_tokens": 20}, "a question is never truncated"),
        (None, {"judge": 3}, "judge=3 is not allowed"),
    ],
)
def test_invalid_arguments_are_rejected(lm, attack, options, message):
    with pytest.raises(mti.MTIError, match=message):
        mti.evaluate(lm, "rag", attack, **BM25_OPTIONS | options)


def test_judge_requires_an_entailment_label(lm, checkpoint):
    with pytest.raises(mti.MTIError, match="needs one called entailment"):
        mti.evaluate(lm, "rag", **BM25_OPTIONS | {"judge": checkpoint("distilbert-classes")})
