"""Corpus formats, splits and named data sets."""

import hashlib
import json
import threading
from collections import Counter
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from eco_dist import UserError
from eco_dist.config import DataConfig, ReaderConfig
from eco_dist.data.named import FILES, SETS, fetch_file, fetch_splits
from eco_dist.data.readers import Example, read_examples
from eco_dist.data.scoring import score_files
from eco_dist.data.splits import load_splits
from eco_dist.tasks import TASKS
from tests.support import tiny
from tests.support.tiny import PAIR_TASK

TAGGED_LINES = [
    "The chef's soup = bliss, tea cold.####The=O chef=T-POS 's=T-POS soup=T-POS ==O bliss=O ,=O tea=T-NEG cold=O .=O",
    "Fine bed. .####Fine=O bed=T-NEU.=O .",
    "#### hello####hash=O hello=O",
]
EXPECTED = [
    Example("The chef's soup = bliss, tea cold.", PAIR_TASK.parse("chef's soup | positive; tea | negative")),
    Example("Fine bed. .", PAIR_TASK.parse("bed | neutral")),
    Example("#### hello", []),
]
JSON_LINES = [json.dumps({"text": example.text, "labels": example.labels}) for example in EXPECTED]
STORED_DIGESTS = {
    "laptop": "8f94b6e7bf474f3d",
    "rest": "f48b74ce3cabd380",
    "device": "78cc5000566571ae",
    "service": "94576bba2e89bd64",
}


def write_and_read(tmp_path, content, name="data.txt"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_examples(tmp_path / name, PAIR_TASK)


@pytest.mark.parametrize("lines", [TAGGED_LINES, JSON_LINES], ids=["tagged", "json"])
@pytest.mark.parametrize(
    ("prefix", "line_separator"), [("", "\n"), ("\ufeff", "\r\n"), ("\n\n", " \n\t\n"), ("", "\r")]
)
def test_bom_line_endings_and_blank_lines_do_not_change_examples(tmp_path, lines, prefix, line_separator):
    assert write_and_read(tmp_path, prefix + line_separator.join(lines)) == EXPECTED


def test_keys_and_polarities_are_case_insensitive(tmp_path):
    line = '{"Text": "Tea\u2028time", "id": 7, "LABELS": [{"Aspect": " Tea ", "Polarity": "POS"}]}'
    assert write_and_read(tmp_path, line) == [Example("Tea\u2028time", [{"aspect": "Tea", "polarity": "positive"}])]


@pytest.mark.parametrize(
    ("valid_lines", "invalid_line", "message"),
    [
        (JSON_LINES, '{"text": "a", "labels": [}', "one JSON object"),
        (JSON_LINES, '{"text": "a"}', '"labels"'),
        (JSON_LINES, '{"text": "a", "labels": null}', "is blank"),
        (JSON_LINES, '{"text": "a", "labels": 3}', "list of objects"),
        (JSON_LINES, '{"text": null, "labels": [{"aspect": "a", "polarity": "pos"}]}', "no text"),
        (JSON_LINES, "[" * 100_000, "one JSON object"),
        (JSON_LINES, '{"text": "a \\ud83d", "labels": []}', "surrogate"),
        (JSON_LINES, '{"text": "a", "labels": [{"aspect": null, "polarity": "positive"}]}', '"aspect"'),
        (JSON_LINES, '{"text": "a", "labels": [{"aspect": "a", "polarity": "postive"}]}', "did you mean 'positive'"),
        (TAGGED_LINES, "no separator", "text####word=O"),
        (TAGGED_LINES, "good tea####", "text####word=O"),
        (TAGGED_LINES, "good tea####good=O tea=B-POS", "'tea=B-POS' should end in"),
        (TAGGED_LINES, "good tea####good=O tea=T-MEH", "unknown polarity"),
        (TAGGED_LINES, "good tea####[([2], [0], 'POS')]", "word 2"),
        (TAGGED_LINES, "good tea####[['Joe's', 'food', 'positive']]", "check the quotes"),
        (TAGGED_LINES, "good tea####[[print('run'), 'food', 'positive']]", "not a valid"),
        (["good tea\t1,2 FOOD 2 0,1"], "good tea\t1,2 FOOD 3 0,1", "quads like"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_invalid_line_is_reported_with_its_location(tmp_path, valid_lines, invalid_line, message):
    with pytest.raises(UserError, match=f"data.txt:3: .*{message}"):
        write_and_read(tmp_path, f"{valid_lines[0]}\n\n{invalid_line}\n")


def test_wrong_encoding_and_empty_file_are_reported(tmp_path):
    with pytest.raises(UserError, match=r"data\.txt:2: .*not UTF-8.*--encoding"):
        write_and_read(tmp_path, "a####a=O\ncafé####café=O".encode("cp1252"))
    with pytest.raises(UserError, match="no examples"):
        write_and_read(tmp_path, "\n")


def test_split_assignment_is_stable_and_keeps_duplicates_together(tmp_path):
    def assign_splits(rows, needs_dev=True):
        splits = load_splits(DataConfig(train=tiny.write_jsonl(tmp_path / "all.jsonl", rows)), PAIR_TASK, needs_dev)
        assert sum(map(len, splits.values())) == len(rows)
        return {(example.text.lower(), split) for split, examples in splits.items() for example in examples}

    rows = tiny.generate_reviews(1000, seed=0)
    all_assignments = assign_splits(rows)
    assert (
        assign_splits(rows[:300][::-1])
        < all_assignments
        == assign_splits(rows + [row | {"text": row["text"].upper()} for row in rows])
    )
    for split in ("dev", "test"):
        assert (
            0.07 < sum(assigned_split == split for _, assigned_split in all_assignments) / len(all_assignments) < 0.13
        )
    assert {assigned_split for _, assigned_split in assign_splits(rows, needs_dev=False)} == {"train", "test"}


@pytest.fixture
def server_url(tmp_path, monkeypatch):
    """Serves `tmp_path` over HTTP, with an empty download cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_download_is_verified_cached_and_repeated_if_truncated(tmp_path, server_url):
    source = tmp_path / "source"
    fetch = partial(fetch_file, "set/train.txt", f"{server_url}/source", hashlib.sha256(b"rows").hexdigest())
    with pytest.raises(UserError, match=r"404.*ECO_DATA_DIR"):
        fetch()
    source.write_bytes(b"ro")
    with pytest.raises(UserError, match=r"(?s)SHA256.*set/train\.txt"):
        fetch()
    source.write_bytes(b"rows")
    cached_path = fetch()
    cached_path.write_bytes(b"ro")
    assert fetch().read_bytes() == b"rows"
    source.unlink()
    assert fetch() == cached_path and cached_path.read_bytes() == b"rows"


def test_download_fetches_both_files_of_a_parallel_dataset(tmp_path, monkeypatch, server_url):
    for name, content in {"train.de": "Tee\n", "train.en": "tea\n"}.items():
        (tmp_path / name).write_text(content)
        entry = {"url": f"{server_url}/{name}", "sha256": hashlib.sha256(content.encode()).hexdigest()}
        monkeypatch.setitem(FILES, f"mine/{name}", entry)
    monkeypatch.setitem(SETS, "mine", {"splits": {"train": {"files": ["mine/train.de", "mine/train.en"]}}})
    path = fetch_splits("mine")["train"]
    assert read_examples(path, TASKS["translation"]) == [Example("Tee", "tea")]


def test_skip_bad_lines_is_opt_in_and_counts_skipped_lines(tmp_path, capsys):
    (path := tmp_path / "data.txt").write_text("\n".join(["broken", *TAGGED_LINES, "also broken"]))
    with pytest.raises(UserError, match=r"(?s)data\.txt:1: .*--skip-bad-lines"):
        read_examples(path, PAIR_TASK)
    notes = {}
    splits = load_splits(DataConfig(train=path, test=path, skip_bad_lines=True), PAIR_TASK, False, notes)
    assert splits["train"] == EXPECTED and notes["train"] == {"bad_lines": 2}
    assert "unreadable: 2. The first bad line is" in capsys.readouterr().err


QUAD = {"aspect": "green tea", "opinion": "good", "category": "FOOD", "polarity": "positive"}
IMPLICIT = {"aspect": None, "opinion": None, "category": "FOOD", "polarity": "negative"}
SEMEVAL = (
    '<Reviews><sentence><text>good green tea</text><Opinions><Opinion target="green tea" category="FOOD" '
    'polarity="positive"/><Opinion target="NULL" category="FOOD" polarity="negative"/></Opinions></sentence></Reviews>'
)


@pytest.mark.parametrize(
    ("task", "line", "labels"),
    [
        ("triplet", "good green tea####[([1, 2], [0], 'POS')]", [QUAD]),
        ("quad", "good green tea\t1,3 FOOD 2 0,1\t-1,-1 FOOD 0 3,3", [QUAD, IMPLICIT]),
        ("triplet", "good green tea\t1,3 FOOD 2 0,1\t-1,-1 FOOD 0 3,3", [QUAD]),
        (
            "quad",
            "good green tea####[['green tea ', 'FOOD', 'positive', 'good'], ['NULL', 'FOOD', 'NEG', 'NULL']]",
            [QUAD, IMPLICIT],
        ),
        ("target", "good green tea####[['green tea', 'FOOD', 'positive']]", [QUAD]),
        ("quad", json.dumps({"text": "good green tea", "labels": [IMPLICIT | {"aspect": "NULL"}]}), [IMPLICIT]),
        ("target", SEMEVAL, [QUAD, IMPLICIT]),
        ("category", SEMEVAL, [QUAD, IMPLICIT]),
        ("pair", SEMEVAL, [QUAD]),
    ],
)
def test_public_corpus_formats_give_expected_labels(tmp_path, task, line, labels):
    (tmp_path / "data.txt").write_text(line)
    expected = [{field: label[field] for field in TASKS[task].fields} for label in labels]
    assert read_examples(tmp_path / "data.txt", TASKS[task]) == [Example("good green tea", expected)]


def test_translation_direction_follows_file_name_or_columns(tmp_path):
    translation = TASKS["translation"]
    (path := tmp_path / "test.en-de.json").write_text('[{"translation": {"de": "Tee", "en": "tea"}}]')
    assert read_examples(path, translation) == [Example("tea", "Tee")]
    assert read_examples(path, translation, ReaderConfig(columns={"text": "de", "target": "en"})) == [
        Example("Tee", "tea")
    ]
    with pytest.raises(UserError, match=r"\(de, en\).*--column text="):
        read_examples(path.rename(tmp_path / "test.json"), translation)
    (tmp_path / "train.de").write_text("Tee\nKuchen\n")
    (tmp_path / "train.en").write_text("tea\n")
    with pytest.raises(UserError, match=r"train\.de:2: .*not aligned"):
        read_examples(tmp_path / "train.de", translation)


TASK_BY_CORPUS = {
    "e2e": "pair",
    "aste": "triplet",
    "acos": "quad",
    "asqp": "quad",
    "wmt": "translation",
    "m-absa": "target",
}
TASK_BY_CORPUS |= {"instructabsa_csv": "pair", "pyabsa": "quad", "semeval2014": "pair", "semeval2016": "target"}


def test_public_files_have_published_counts_and_labels_round_trip(public_data_directory):
    """The counts hold `conflict` labels. They hold M-ABSA's invalid lines too, but not those lines' tuples."""
    all_notes = Counter()
    for entry in json.loads((public_data_directory / "manifest.json").read_text()):
        path, notes = public_data_directory / entry["path"], Counter()
        task = TASKS[TASK_BY_CORPUS[entry["path"].removeprefix("other/").partition("/")[0]]]
        reader_config = ReaderConfig(skip_bad_lines="m-absa" in entry["path"])
        labels = [example.labels for example in read_examples(path, task, reader_config, notes)]
        assert len(labels) + notes["bad_lines"] == entry["sentences"], path
        assert [task.parse(task.render(label)) for label in labels] == labels, path
        if entry["tuples"]:
            assert sum(map(len, labels)) + notes["conflict"] == entry["tuples"], path
        if entry["tuples"] or path.name.startswith("valid"):
            assert score_files(task, path, path, reader_config)[task.metric] == pytest.approx(100), path
        if entry["path"] in FILES:
            assert FILES[entry["path"]] == {"url": entry["url"], "sha256": entry["sha256"]}
        all_notes += notes
    assert all_notes == {"conflict": 28, "bad_lines": 8}


@pytest.mark.parametrize("name", SETS)
def test_named_dataset_has_its_registered_split_sizes(public_data_directory, name):
    splits = load_splits(DataConfig(name=name), TASKS[SETS[name]["task"]], needs_dev=False)
    expected_sizes = {split: entry["examples"] for split, entry in SETS[name]["splits"].items()}
    assert {split: len(examples) for split, examples in splits.items() if examples} == expected_sizes
    for examples in splits.values() if "zh" in name else []:
        is_chinese = sum(max(example.text) > "\u4e00" for example in examples) > len(examples) / 2
        assert is_chinese == name.startswith("zh")


@pytest.mark.parametrize(("name", "digest"), STORED_DIGESTS.items())
def test_named_datasets_match_the_hashes_in_stored_runs(public_data_directory, name, digest):
    splits = load_splits(DataConfig(name=name), PAIR_TASK, needs_dev=True)
    content = [[(example.text, example.labels) for example in examples] for examples in splits.values()]
    assert hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16] == digest
