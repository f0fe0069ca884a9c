"""Every format gives the same records, and every error names its location and cause."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import datasets
import numpy as np
import pandas as pd
import pytest

from mti_jax.tasks.datasets.loading import sample_indices
from mti_models.errors import MTIError
from support.task_datasets import find_task_file, read_task_data

EDGE_CASE_TEXTS = [
    "NA",
    "007",
    "1e3",
    "null",
    "2020-01-01",
    '"so" good, he said',
    '"unclosed',
    "café\u2028noir",
]
SST2 = [{"sentence": text, "label": index % 2} for index, text in enumerate(EDGE_CASE_TEXTS)]
MRPC = [{"sentence1": '" It sailed .', "sentence2": 'It left . "', "label": 1}]
SQUAD = {"question": "When?", "context": "It left at 7.", "answers": {"text": ["7", "at 7"]}}
HOTPOT = {
    "question": "Which port?",
    "answer": "Oban",
    "context": {"title": ["Ferry", "Mull"], "sentences": [["It sails.", " From Oban."], ["An isle."]]},
    "supporting_facts": {"title": ["Ferry", "Ferry"], "sent_id": [0, 1]},
}
HOTPOT_RECORD = {
    "question": "Which port?",
    "context": "Ferry: It sails. From Oban.\nMull: An isle.",
    "answers": ["Oban"],
    "paragraphs": [{"title": "Ferry", "text": "It sails. From Oban."}, {"title": "Mull", "text": "An isle."}],
    "supporting_titles": ["Ferry"],
}
NEWS = [{"article": "A ferry\tsailed. " * 10_000 + "Far.", "highlights": "It sailed.\n\nFar."}]
TEXTS = [{"text": " = Ferry = "}, {"text": "NA"}, {"text": "two\nlines"}]
CASES = {  # the hub's rows, and their records
    "sst2": ([row | {"sentence": row["sentence"] + " ", "idx": 0} for row in SST2], SST2),
    "mrpc": (MRPC, MRPC),
    "squad": ([SQUAD], [SQUAD | {"answers": ["7", "at 7"]}]),
    "hotpotqa": ([HOTPOT], [HOTPOT_RECORD]),
    "cnn_dailymail": (NEWS, NEWS),
    "wikitext": ([{"text": ""}, {"text": " = Ferry = \n"}, {"text": " \n"}, *TEXTS[1:]], TEXTS),
    "imdb": ([row | {"label": -1} for row in TEXTS], TEXTS),
    "ptb": ([{"sentence": row["text"]} for row in TEXTS], TEXTS),
}


def write_file(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def export_rows(path, rows, **options):
    if path.suffix == ".parquet":
        pd.DataFrame(rows).to_parquet(path)
    elif path.suffix == ".jsonl":
        write_file(path, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
    elif path.suffix == ".json":
        write_file(path, json.dumps(rows, indent=1))
    else:
        table = pd.DataFrame(rows).map(lambda cell: json.dumps(cell) if isinstance(cell, dict) else cell)
        table.to_csv(path, **{"sep": "\t" if path.suffix == ".tsv" else ",", "index": False} | options)
    return path


def get_error_message(function, *arguments):
    with pytest.raises(MTIError) as error_info:
        function(*arguments)
    assert "\n" not in str(error_info.value)
    return str(error_info.value)


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".csv", ".tsv", ".parquet"])
@pytest.mark.parametrize("task_name", CASES)
def test_every_format_gives_the_same_records(tmp_path, task_name, suffix):
    rows, expected = CASES[task_name]
    assert read_task_data(task_name, export_rows(tmp_path / f"data{suffix}", rows)) == expected


@pytest.mark.parametrize("task_name", CASES)
def test_lists_and_datasets_give_the_same_records(task_name):
    rows, expected = CASES[task_name]
    assert read_task_data(task_name, rows) == expected
    assert read_task_data(task_name, datasets.Dataset.from_list(rows).with_format("numpy")) == expected


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".tsv"])
def test_bom_line_endings_header_case_and_blank_lines_are_ignored(tmp_path, suffix):
    path = export_rows(tmp_path / f"data{suffix}", SST2)
    text = path.read_text("utf-8").replace("sentence", " Sentence").replace("label", "LABEL")
    assert read_task_data("sst2", write_file(path, "\ufeff\r\n" + text.replace("\n", "\r\n \r\n"))) == SST2


@pytest.mark.parametrize("suffix", [".csv", ".tsv"])
@pytest.mark.parametrize("options", [{"index": True}, {"quoting": csv.QUOTE_ALL}, {"sep": "\t"}])
def test_table_export_variants(tmp_path, suffix, options):
    assert read_task_data("sst2", export_rows(tmp_path / f"data{suffix}", SST2, **options)) == SST2


def test_csv_with_semicolons(tmp_path):
    assert read_task_data("sst2", export_rows(tmp_path / "data.csv", SST2, sep=";")) == SST2


@pytest.mark.parametrize(
    "sentences",
    [
        EDGE_CASE_TEXTS,
        ['"wholly quoted"', "plain"],
        ['"opens', "plain", 'closes"'],
        ['"well, yes"', "no, never"],
        ['" well , yes "'],
    ],
)
def test_quotes_in_an_unquoted_tsv_are_text(tmp_path, sentences):
    path = write_file(
        tmp_path / "dev.tsv", "sentence\tlabel\n" + "".join(f"{text}\t1\n" for text in sentences)
    )
    assert [record["sentence"] for record in read_task_data("sst2", path)] == sentences


def test_excel_wraps_tsv_fields_that_have_commas(tmp_path):
    path = write_file(tmp_path / "dev.tsv", 'sentence\tlabel\n"well, yes"\t1\nno\t0\n')
    assert [record["sentence"] for record in read_task_data("sst2", path)] == ["well, yes", "no"]


def test_original_files(tmp_path):
    glue = '\ufeffQuality\t#1 ID\t#2 ID\t#1 String\t#2 String\n1\t5\t6\t" It sailed .\tIt left . "\n'
    assert read_task_data("mrpc", write_file(tmp_path / "dev.tsv", glue)) == MRPC
    question = {"question": "When?", "answers": [{"text": "7"}, {"text": "at 7"}]}
    squad = {"version": "1.1", "data": [{"paragraphs": [{"context": "It left at 7.", "qas": [question]}]}]}
    assert read_task_data("squad", export_rows(tmp_path / "dev.json", squad)) == CASES["squad"][1]
    pairs = {key: list(zip(*HOTPOT[key].values(), strict=True)) for key in ("context", "supporting_facts")}
    assert read_task_data("hotpotqa", export_rows(tmp_path / "dev.json", [HOTPOT | pairs])) == [HOTPOT_RECORD]


def test_supporting_facts_are_optional():
    row = {key: value for key, value in HOTPOT.items() if key != "supporting_facts"}
    assert read_task_data("hotpotqa", [row]) == [HOTPOT_RECORD | {"supporting_titles": []}]


@pytest.mark.parametrize("name", ["a.txt", "wiki.test.raw", "notes.md", "corpus"])
@pytest.mark.parametrize("task_name", ["text", "wikitext", "imdb", "ptb"])
def test_plain_text(tmp_path, task_name, name):
    path = write_file(tmp_path / name, "\ufeff = Ferry = \r\n \r\nNA")
    assert (
        read_task_data(task_name, str(path))
        == read_task_data(task_name, [" = Ferry = \n", "", "NA"])
        == TEXTS[:2]
    )


def test_label_spellings():
    labels = [0, "0", 0.0, "0.00", " Negative", 1, "1E+00", 1.0, np.int64(1), "POSITIVE"]
    records = read_task_data("sst2", [{"sentence": "x", "label": label} for label in labels])
    assert [record["label"] for record in records] == [0] * 5 + [1] * 5
    assert read_task_data("mrpc", [MRPC[0] | {"label": "Not_Equivalent"}])[0]["label"] == 0


def test_class_names_take_precedence_over_class_indices(tmp_path):
    label = datasets.ClassLabel(names=["positive", "negative"])
    features = datasets.Features(sentence=datasets.Value("string"), label=label)
    dataset = datasets.Dataset.from_dict({"sentence": ["good", "bad", "?"], "label": [0, 1, -1]}, features)
    dataset.select([1, 0]).to_parquet(tmp_path / "data.parquet")
    expected = [{"sentence": "bad", "label": 0}, {"sentence": "good", "label": 1}]
    assert (
        read_task_data("sst2", dataset.select([1, 0]))
        == read_task_data("sst2", tmp_path / "data.parquet")
        == expected
    )
    assert "row 3 (index 2) has no label (-1); an unlabelled split" in get_error_message(
        read_task_data, "sst2", dataset
    )


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", "text,label\nx,1\n", "row 1 (line 2) has no column 'sentence' (it has 'text', 'label')"),
        ("a.tsv", "index\tsentence\n0\tx\n", "unlabelled split"),
        ("a.csv", "sentence,label\nx,\n", "unlabelled split"),
        ("a.csv", 'sentence,label\n"x\ny",1\n\nz,2\n', "row 2 (line 5) has the unknown label '2'"),
        ("a.csv", "sentence,label\nx,y,1\n", "row 1 (line 2) has 3 field(s)"),
        ("a.tsv", "sentence\tlabel\nx\t1\ny\n", "row 2 (line 3) has 1 field(s)"),
        ("a.csv", 'sentence,label\n"x,1\ny,0\n', "line 2 has a stray quote"),
        ("a.tsv", 'sentence\tlabel\n"a ""b"""\t1\nc "d"\t0\n', "line 2 escapes quotes"),
        ("a.csv", "sentence,label,label\nx,0,1\n", "several columns named 'label'"),
        ("a.csv", "sentence,label,Label\nx,0,1\n", "both the columns"),
        ("a.csv", "sentence,label\n ,1\n", "empty 'sentence'"),
        ("a.csv", "sentence,label\n", "no examples"),
        ("a.tsv", "", "no examples"),
        ("a.csv", b"sentence,label\ncaf\x81,1\n", "not in UTF-8, UTF-16 or Windows-1252"),
        ("a.csv", "sentence,label\n".encode("utf-16-le"), "NUL bytes"),
        ("a.jsonl", '{"sentence": "x", "label": 1}\n\n{"sentence": "y"}', "row 2 (line 3) has no column"),
        ("a.jsonl", '{"sentence": "x", "label": 1}\n{"sentence": ', "row 2 is not valid JSON"),
        ("a.jsonl", '{"sentence": 7, "label": 1}', "the int 7 as 'sentence'"),
        ("a.jsonl", '{"sentence": "\\ud800", "label": 1}', "invalid Unicode"),
        ("a.json", '["x"]', "must map column names"),
        ("a.json", '{"data": [1]}', "not as SQuAD nests it"),
        ("a.parquet", "sentence,label\n", "as Parquet"),
        ("a.xlsx", "x", ".jsonl"),
    ],
)
def test_error_names_the_invalid_file(tmp_path, name, content, expected):
    message = get_error_message(read_task_data, "sst2", write_file(tmp_path / name, content))
    assert name in message
    assert expected in message


@pytest.mark.parametrize(
    ("task_name", "data", "expected"),
    [
        ("squad", [SQUAD | {"answers": {"text": []}}], "SQuAD 2.0"),
        ("squad", [SQUAD | {"answers": {"value": "at 7"}}], "'answers', has no column 'text'"),
        ("squad", [SQUAD | {"answers": "['7' 'at 7']"}], "as JSON"),
        ("squad", [SQUAD | {"answers": "{'text': array(['7'], dtype=object)}"}], "as JSON"),
        ("hotpotqa", [HOTPOT | {"answer": None}], "unlabelled"),
        ("hotpotqa", [HOTPOT | {"context": {"title": ["a"], "sentences": []}}], "as 'context'"),
        ("hotpotqa", [HOTPOT | {"context": []}], "at least one paragraph"),
        ("sst2", [{"sentence": "x", "label": float("nan")}], "unlabelled"),
        ("sst2", [{"sentence": "x", "label": 0.5}], "unknown label 0.5"),
        ("sst2", datasets.DatasetDict(train=None, test=None), "train, test"),
        ("sst2", {"sentence": ["x"]}, "can't be a dict"),
        ("text", pd.DataFrame([["a", "b"]], columns=["text", "text"]), "several columns named 'text'"),
        ("sst2", "missing.csv", "not a file"),
        ("text", ".", "not a file"),
        ("text", ["", " "], "no examples"),
        ("text", None, "pass a file"),
    ],
)
def test_invalid_data_is_rejected(task_name, data, expected):
    assert expected in get_error_message(read_task_data, task_name, data)


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
@pytest.mark.parametrize("name", ["data[1]*", "file://folder/data", "zip::data"])
def test_name_is_always_a_local_path(tmp_path, monkeypatch, name, suffix):
    monkeypatch.chdir(tmp_path)
    export_rows(tmp_path / f"data1{suffix}", SST2[:1])
    assert "not a file" in get_error_message(read_task_data, "sst2", name + suffix)
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    export_rows(tmp_path / (name + suffix), SST2)
    assert read_task_data("sst2", name + suffix) == SST2


def test_modified_file_is_read_again(tmp_path):
    path = write_file(tmp_path / "a.csv", "text\nold\n")
    before, stat = read_task_data("text", path), path.stat()
    os.utime(write_file(path, "text\nnew\n"), ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert (before, read_task_data("text", path)) == ([{"text": "old"}], [{"text": "new"}])


def test_reading_files_uses_no_network_and_writes_nothing(tmp_path):
    files = [export_rows(tmp_path / f"a{suffix}", SST2) for suffix in (".jsonl", ".csv", ".tsv")]
    datasets.Dataset.from_list(SST2).to_parquet(tmp_path / "a.parquet")
    (home := tmp_path / "home").mkdir()
    script = """
import sys
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and sys.exit(event))
from mti_jax.tasks.builtin.classification import Sst2
for file in sys.argv[1:]:
    assert "datasets" not in sys.modules
    Sst2().load_examples(file)
"""
    directories = dict.fromkeys(
        ["HOME", "HF_HOME", "HF_DATASETS_CACHE", "XDG_CACHE_HOME", "TMPDIR"], str(home)
    )
    command = [sys.executable, "-c", script, *files, tmp_path / "a.parquet"]
    process = subprocess.run(
        command, env=os.environ | directories, capture_output=True, text=True, check=False
    )
    assert (process.returncode, process.stdout, process.stderr, list(home.iterdir())) == (0, "", "", [])


@pytest.mark.parametrize(
    ("task_name", "name", "config", "split", "revision"),
    [
        ("sst2", "stanfordnlp/sst2", None, "validation", None),
        ("mrpc", "nyu-mll/glue", "mrpc", "validation", None),
        ("squad", "rajpurkar/squad", None, "validation", None),
        ("hotpotqa", "hotpotqa/hotpot_qa", "distractor", "validation", None),
        ("cnn_dailymail", "abisee/cnn_dailymail", "3.0.0", "validation", None),
        ("wikitext", "Salesforce/wikitext", "wikitext-103-raw-v1", "test", None),
        ("imdb", "stanfordnlp/imdb", None, "test", None),
        ("ptb", "ptb-text-only/ptb_text_only", None, "test", "refs/convert/parquet"),
    ],
)
def test_hub_download_arguments(monkeypatch, task_name, name, config, split, revision):
    rows, expected = CASES[task_name]
    load = Mock(side_effect=[datasets.Dataset.from_list(rows), ConnectionError("offline\nand more")])
    monkeypatch.setattr(datasets, "load_dataset", load)
    assert read_task_data(task_name, None) == expected
    load.assert_called_once_with(name, config, split=split, revision=revision)
    assert f"{name} from the hub (offline); pass a file" in get_error_message(read_task_data, task_name, None)


def test_find_data_file(tmp_path):
    for name in ("sst2.CSV", "sst2.txt", "sst2.old.csv", "ptb.txt", "mrpc.csv", "mrpc.jsonl"):
        (tmp_path / name).touch()
    assert [find_task_file(tmp_path, task_name).name for task_name in ("sst2", "ptb")] == [
        "sst2.CSV",
        "ptb.txt",
    ]
    assert "mrpc.csv and mrpc.jsonl" in get_error_message(find_task_file, tmp_path, "mrpc")
    assert "no data for squad" in get_error_message(find_task_file, tmp_path, "squad")
    assert "pass a directory" in get_error_message(find_task_file, tmp_path / "missing", "squad")


def test_samples_are_fixed_sorted_and_nested():
    assert sample_indices(10, 4).tolist() == [2, 4, 8, 9]
    assert set(sample_indices(1000, 10)) < set(sample_indices(1000, 11)) < set(sample_indices(1000, 500))
    assert (
        sample_indices(5, None).tolist()
        == sample_indices(5, 5).tolist()
        == sample_indices(5, 9).tolist()
        == [0, 1, 2, 3, 4]
    )


def get_real_data_path(name):
    path = Path(os.environ.get("MTI_DATA_DIR", "")) / name
    if "MTI_DATA_DIR" not in os.environ or not path.is_file():
        pytest.skip(f"MTI_DATA_DIR names no directory with {name}")
    return path


@pytest.mark.parametrize("task_name", CASES)
def test_real_data_loses_only_blank_rows(task_name):
    path = get_real_data_path(f"{task_name}.jsonl")
    rows = [json.loads(line) for line in path.read_bytes().splitlines()]
    assert len(read_task_data(task_name, path)) == sum(bool(row.get("text", "x").strip()) for row in rows)


def test_real_original_files_match_the_hub_format():
    assert read_task_data("sst2", get_real_data_path("original/dev.tsv")) == read_task_data(
        "sst2", get_real_data_path("sst2.jsonl")
    )
    questions = read_task_data("squad", get_real_data_path("original/squad-dev-small.json"))
    assert questions == read_task_data("squad", get_real_data_path("squad.jsonl"))[: len(questions)]
