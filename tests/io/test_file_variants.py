"""Each encoding and layout of a file gives the canonical file's records, or an error that names the cause."""

import gzip
import json
import os
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest

from mti_jax.io import table_readers, yaml_loader
from mti_jax.io.file_contents import read_bytes, read_text
from mti_jax.runner.context import RunContext
from mti_jax.tasks.datasets.prompt_files import read_prompts
from mti_models.errors import MTIError
from support.task_datasets import find_task_file, read_task_data

SST2 = [{"sentence": "Tea, please", "label": 1}, {"sentence": "Café at £5", "label": 0}]
CSV = 'label,sentence\n1,"Tea, please"\n0,Café at £5\n'
TSV = "label\tsentence\n1\tTea, please\n0\tCafé at £5\n"
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in SST2)
MESSAGES = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
SHAREGPT = [{"from": "human", "value": "Hi"}]


@pytest.fixture
def write_file(tmp_path):
    def write(name, content):
        content = content.encode() if isinstance(content, str) else content
        (tmp_path / name).write_bytes(gzip.compress(content, 1) if name.lower().endswith(".gz") else content)
        return tmp_path / name

    return write


@pytest.mark.parametrize("compression", ["", ".GZ"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-be"])
@pytest.mark.parametrize(("name", "text"), [("a.csv", CSV), ("a.tsv", TSV), ("a.jsonl", JSONL)])
def test_encoding_and_compression_change_nothing(write_file, name, text, encoding, compression):
    content = ("\ufeff" * (encoding == "utf-16-be") + text.replace("\n", "\r\n")).encode(encoding)
    assert read_task_data("sst2", write_file(name + compression, content)) == SST2


@pytest.mark.parametrize(
    ("text", "encodings"),
    [(text, ["utf-8", "utf-8-sig", "utf-16"]) for text in ("→", "∑x²", "日本語", "😀", "é charset=cp1252")]
    + [(text, ["utf-8", "utf-8-sig", "utf-16", "cp1252"]) for text in ("±", "…", "é\n", "°C", "$%& ", "ab")],
)
def test_short_texts_are_decoded_exactly(write_file, text, encodings):
    for encoding in encodings:
        assert read_text(write_file("a.txt", text.encode(encoding))) == text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_one_accent_at_the_end_of_a_large_file_decides_its_encoding(write_file, encoding):
    text = "plain words\n" * 1_000_000 + "café"
    assert read_text(write_file("a.txt", text.encode(encoding)))[-10:] == "words\ncafé"


def test_yaml_in_windows_1252(write_file):
    assert yaml_loader.read_yaml_file(write_file("a.yaml", "title: Café".encode("cp1252")))[0] == {
        "title": "Café"
    }


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "Reviews\n" + CSV),
        ("a.csv", 'Label, by hand, in March\n"Exported; 2024",\n\n' + CSV),
        ("a.csv", "sep=,\n" + CSV),
        ("a.csv", '"sep=:"\nReviews\nlabel:sentence\n1:Tea, please\n0:Café at £5\n'),
        ("a.csv", "Reviews, all of them, sorted\nlabel;sentence\n1;Tea, please\n0;Café at £5\n"),
        ("a.csv", '"label", "sentence"\n1, "Tea, please"\n0, Café at £5\n'),
        ("a.csv", 'label,sentence\n1, "Tea, please"\n0, "Café at £5"\n'),
        ("a.csv", 'label,sentence\n1,"Tea, please"\nlabel,sentence\n0,Café at £5\n'),
        ("a.csv", 'label,sentence\nTRUE,"Tea, please"\nFALSE,Café at £5\n'),
        ("a.csv", f"```csv\n{CSV}```\n"),
        ("a.tsv", 'The "best" reviews\n' + TSV),
        ("a.tsv", TSV.replace("\t", "\t ")),
        ("a.tsv", CSV),
        ("a.jsonl", JSONL.replace("1}", "true}").replace("0}", "false}")),
    ],
)
def test_layouts_of_a_table(write_file, name, text):
    assert read_task_data("sst2", write_file(name, text)) == SST2


def test_line_numbers_count_the_title(write_file):
    with pytest.raises(MTIError, match=r"row 3 \(line 6\) has the unknown label '7'"):
        read_task_data("sst2", write_file("a.csv", f"sep=,\nReviews\n{CSV}7,x\n"))


def test_spaces_in_a_cell_stay_unless_the_header_has_them_too(write_file):
    assert read_task_data("text", write_file("a.csv", 'id,text\n1, = A =\n2,"b, ""c"""\n')) == [
        {"text": " = A ="},
        {"text": 'b, "c"'},
    ]
    assert read_task_data("text", write_file("a.csv", "id, text\n1, a\n")) == [{"text": "a"}]


@pytest.mark.parametrize(
    "text", ["kind,body\ntext,a\nimage,b\n", "kind, body\ntext, a\nimage, b\n", 'id,body\n1,"a\ntext\nb"\n']
)
def test_a_cell_that_spells_a_column_name_is_not_a_header(write_file, text):
    with pytest.raises(MTIError, match=r"no column 'text' \(it has '(kind|id)'"):
        read_task_data("text", write_file("a.csv", text))


@pytest.mark.parametrize("kind", ["squad", "rag"])
@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("at 7", ["at 7"]),
        ("1990", ["1990"]),
        (1990, ["1990"]),
        ("null", ["null"]),
        ("[1] Notes", ["[1] Notes"]),
        (["7", "at 7"], ["7", "at 7"]),
        ('["7", "at 7"]', ["7", "at 7"]),
        ("['7', \"it's 7\"]", ["7", "it's 7"]),
        ({"text": "at 7"}, ["at 7"]),
        ("{'text': ['7'], 'answer_start': [3]}", ["7"]),
    ],
)
def test_forms_of_answers(kind, value, expected):
    (record,) = read_task_data(kind, [{"question": "When?", "context": "At 7.", "answers": value}])
    assert record["answers"] == expected


def test_dataframes_and_series():
    frame = pd.DataFrame(SST2, index=[9, 3]).astype({"label": bool, "sentence": "category"})
    assert read_task_data("sst2", frame) == SST2
    for dtype in (object, "string"):
        assert read_task_data("text", pd.Series(["a", np.nan, "b"], dtype=dtype)) == [
            {"text": "a"},
            {"text": "b"},
        ]
    row = {"question": "When?", "context": "At 7.", "answers": {"text": ["7", "at 7"]}}
    frame = datasets.Dataset.from_list([row]).to_pandas()  # its lists are arrays
    assert read_task_data("squad", frame) == [row | {"answers": ["7", "at 7"]}]
    with pytest.raises(MTIError, match=r"the DataFrame, row 1 \(index 0\) has no label"):
        read_task_data("sst2", pd.DataFrame({"sentence": ["a"], "label": pd.array([None], "Int64")}))


def test_a_compressed_file_is_found_and_keeps_the_rules_for_plain_text(write_file, tmp_path):
    table, text = write_file("sst2.csv.gz", CSV), write_file("notes.gz", "secret")
    assert find_task_file(tmp_path, "sst2") == table
    context = RunContext(tmp_path)
    assert context.resolve_file(table.name) == table
    with pytest.raises(MTIError, match="would be read as plain text"):
        context.resolve_file(text.name)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt.gz", "Tea, please \n\nRain\n"),
        ("a.csv", 'text\n"Tea, please"\nRain\n'),
        ("a.csv", "My prompts, 2024\nPrompt\nTea, please\nRain\n"),
        ("a.tsv", "id\tprompt\n1\tTea, please\n2\t\n3\tRain\n"),
        ("a.jsonl", '{"id": 1, "text": "Tea, please"}\n{"text": "Rain"}\n'),
        ("a.json", '["Tea, please", "Rain"]'),
    ],
)
def test_the_command_line_and_tasks_read_the_same_texts(write_file, name, text):
    path = write_file(name, text)
    assert read_prompts(path) == ["Tea, please", "Rain"]
    assert [record["text"].rstrip() for record in read_task_data("text", path)] == ["Tea, please", "Rain"]


def test_prompts_from_a_pipe():
    read_descriptor, write_descriptor = os.pipe()
    with os.fdopen(write_descriptor, "wb") as pipe:
        pipe.write(b"a\nb\n")
    with os.fdopen(read_descriptor):
        assert read_prompts(Path(f"/dev/fd/{read_descriptor}")) == ["a", "b"]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([{"id": 1, "messages": MESSAGES}, {"text": "a"}], [MESSAGES, "a"]),
        ([{"conversations": SHAREGPT, "system": "Be brief"}],) * 2,
        ([{"messages": json.dumps(MESSAGES), "system": None}], [MESSAGES]),
        ([MESSAGES, SHAREGPT],) * 2,
        ([[MESSAGES, SHAREGPT]], [MESSAGES, SHAREGPT]),
        ([MESSAGES],) * 2,
        (MESSAGES, [MESSAGES]),
    ],
)
def test_messages_are_passed_on_unchanged(write_file, values, expected):
    assert read_prompts(write_file("a.jsonl", "\n".join(map(json.dumps, values)))) == expected


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "Tea\nRain\n", "no column 'text' .* start a table with a header"),
        ("a.csv", "prompt,text\na,b\n", "both the columns 'prompt' and 'text'"),
        ("a.csv", "system,prompt\na,b\n", "'system' prompt beside plain text"),
        ("a.csv", "text\n", "has no text"),
        ("a.jsonl", '{"messages": []}', r"has \[\] as its messages"),
        ("a.jsonl", '{"text": 7}', "the int 7"),
    ],
)
def test_an_ambiguous_prompt_file_is_refused(write_file, name, text, message):
    with pytest.raises(MTIError, match=message):
        read_prompts(write_file(name, text))


@pytest.mark.parametrize(
    ("name", "template"),
    [("a.txt", "a\n%s\n"), ("a.csv", "text\n%s\n"), ("a.jsonl", '{"text": "a"}\n{"text": "%s"}')],
)
def test_the_limit_of_a_line(write_file, name, template):
    assert len(read_prompts(write_file(name, template % ("x" * 10_000_000)))[-1]) == 10_000_000
    with pytest.raises(MTIError, match=r"line 2 has 10,000,001 characters, and the limit .* 10,000,000"):
        read_prompts(write_file(name, template % ("x" * 10_000_001)))


def test_a_data_set_on_one_line_is_limited_by_text(write_file):
    rows = [{"text": "x" * 6_000_000}] * 2
    assert len(read_task_data("text", write_file("a.json", json.dumps(rows)))) == 2
    with pytest.raises(MTIError, match="10,000,001 characters"):
        read_task_data("text", pd.Series(["x" * 10_000_001]))


def test_the_limits_of_a_file(write_file, tmp_path, monkeypatch):
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"a\n" * 500_000) * 101)  # members are concatenated
    with pytest.raises(MTIError, match="expands past 100,000,000 bytes"):
        read_bytes(tmp_path / "a.txt.gz")
    with pytest.raises(MTIError, match="over the limit of 1,000,000 bytes"):
        yaml_loader.read_yaml_file(tmp_path / "a.txt.gz")
    os.truncate(path := write_file("a.txt", ""), 2_000_000_001)  # sparse
    with pytest.raises(MTIError, match="over the limit of 2,000,000,000 bytes"):
        read_bytes(path)
    pd.DataFrame({"text": ["x" * 1000] * 100}).to_parquet(tmp_path / "a.parquet")
    monkeypatch.setattr(table_readers, "MAX_FILE_BYTES", 80_000)
    with pytest.raises(MTIError, match="expands past the limit of 80,000 bytes"):
        read_task_data("text", tmp_path / "a.parquet")


def test_a_truncated_gzip_file_is_refused(write_file):
    path = write_file("a.csv.gz", CSV)
    path.write_bytes(path.read_bytes()[:-12])
    with pytest.raises(MTIError, match=r"can't read .*a.csv.gz: Compressed file ended"):
        read_task_data("sst2", path)
