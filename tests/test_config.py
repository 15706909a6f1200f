"""Tests `--train_data_config`: a file gives the mix that Python gives, and a bad file gets one clear message."""

import json
import re

import pytest
import yaml
from helpers import documents, jsonl, pieces, rows, text, write, write_pairs
from transformers import HfArgumentParser

from hf_multifile import DataArguments, MultiFileChatDataset, MultiFileDataset, MultiFilePairDataset, mix

TEMPLATE = "{% for m in messages %}<s> {{ 6 if m.role == 'user' else 7 }} {{ m.content }} </s> {% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}<s> 7 {% endif %}"
SOURCES = """\
sources:
  web:  {train_data_files: "web/*.jsonl", filters: ["score>=3"]}
  code: {train_data_files: "repo/**/*.py", exclude: [tests]}
  talk: {train_data_files: chats.jsonl, eval_data_files: held.jsonl, chat: true, chat_template: t.jinja}
"""
PHASES = """\
phases:
  - {weights: {web: 9, code: 1}, total_tokens: 9e2}
  - {weights: {web: 1, code: 1, talk: 1}, total_tokens: 3e2}
"""
WEB = "sources:\n  web:\n    train_data_files: web\n"


@pytest.fixture(autouse=True)
def files():
    pages = [{"text": text(ids), "score": n % 5, "lang": ("en", "no")[n % 2]} for n, ids in enumerate(documents(400))]
    write("web/a.jsonl", "\n".join(map(json.dumps, pages)))
    for seed, name in enumerate(("a", "b", "tests/c"), 1):
        write(f"repo/{name}.py", "\n".join(map(text, documents(30, seed=seed))))
    for seed, name in enumerate(("chats", "held"), 5):
        turns = zip(documents(30, 6, seed), documents(30, 6, seed + 2), strict=True)
        write(f"{name}.jsonl", "\n".join(json.dumps({"instruction": text(q), "output": text(a)}) for q, a in turns))
    write("t.jinja", TEMPLATE)


@pytest.fixture
def build(tok):
    def build(content, flags="", name="data.yaml", **options):
        words = ["--train_data_config", write(name, content), "--block_size", "24", *flags.split()]
        return HfArgumentParser(DataArguments).parse_args_into_dataclasses(words)[0].build(tok, **options)

    return build


def in_python(tok, chat=None, **options):
    return {
        "web": MultiFileDataset("web/*.jsonl", tok, 24, filters=[("score", ">=", 3)], **options),
        "code": MultiFileDataset("repo/**/*.py", tok, 24, exclude="tests", **options),
        "talk": MultiFileChatDataset("chats.jsonl", tok, 24, chat_template=TEMPLATE, **chat or {}),
    }


def in_phases(sources, seed=0):
    first = mix(sources, {"web": 9, "code": 1, "talk": 0}, total_tokens=900, seed=seed)
    return first.then({"web": 1, "code": 1, "talk": 1}, total_tokens=300)


def assert_same(built, expected):
    assert (rows(built), rows(built, "labels")) == (rows(expected), rows(expected, "labels"))
    assert (built.fingerprint, built.report.sources) == (expected.fingerprint, expected.report.sources)


@pytest.mark.parametrize(
    "rest, mixed",
    [
        (PHASES, in_phases),
        ("", mix),
        ("weights: {web: 2, talk: .5, code: 1}", lambda sources, seed: mix(sources, [2, 1, 0.5], seed=seed)),
        (
            "weights: {code: 1, web: 0, talk: 0}\ntotal_tokens: 1_000",
            lambda each, seed: mix(each, [0, 1, 0], total_tokens=1e3, seed=seed),
        ),
    ],
)
def test_the_file_gives_the_mix_of_python_and_shares_its_cache(rest, mixed, build, tok, cache):
    expected = mixed(in_python(tok), seed=3)
    expected.prepare()
    stored = pieces(cache)
    train, evaluation = build(SOURCES + rest, seed=3)
    assert_same(train, expected)
    assert (train.report.files_tokenized, pieces(cache)) == (0, stored)
    held = MultiFileChatDataset("held.jsonl", tok, 24, chat_template=TEMPLATE, too_long="truncate")
    assert_same(evaluation, mix({"talk": held}))


@pytest.mark.parametrize(
    "flags, options, chat",
    [
        ("--chunking pack --train_on all", {"chunking": "pack"}, {"chunking": "pack", "train_on": "all"}),
        ("--chunking split --overlap 2 --min_tokens 3", {"chunking": "split", "overlap": 2, "min_tokens": 3}, {}),
        ("--line_by_line", {"chunking": "truncate"}, {}),
        ("--take_tokens 200 --sample_by line", {"take_tokens": 200, "sample_by": "line"}, {}),
    ],
)
def test_flags_are_defaults_for_the_sources_that_they_suit(flags, options, chat, build, tok, caplog):
    expected = mix(in_python(tok, chat, **options))
    expected.prepare()
    train, _ = build(SOURCES, flags)
    assert_same(train, expected)
    assert (train.report.files_tokenized, caplog.messages) == (0, [])


@pytest.mark.parametrize(
    "flags, keys, options",
    [
        ("--filters score>=3", "filters: []", {}),
        ("--filters score>=3", "filters:", {}),
        ("--line_by_line", "chunking: concat", {"sample_by": "line"}),
        ("--line_by_line", "line_by_line: no", {}),
        ("--keep_linebreaks no", "keep_linebreaks: yes", {}),
        ("--sample_by paragraph", "line_by_line: yes", {"chunking": "truncate"}),
        ("--overlap 2", "chunking: pack", {"chunking": "pack"}),
        ("--text_template {lang}", "text_column: text", {}),
        ("--chat --columns q a", "chat: false", {}),
    ],
)
def test_a_key_beats_a_flag(flags, keys, options, build, tok, caplog):
    files = ["web", "repo/a.py"]
    train, _ = build(f"sources:\n  a:\n    train_data_files: {files}\n    {keys}", flags)
    assert rows(train.sources["a"]) == rows(MultiFileDataset(files, tok, 24, **options))
    assert f"{flags.split()[0]} will have no effect, since no source of data.yaml takes it." in caplog.messages


def test_options_of_build_go_to_the_sources_that_take_them(build, tok):
    write("t.jinja", "{{ start }} {{ 8 if loud }} " + TEMPLATE)
    own = "  own: {train_data_files: chats.jsonl, chat: on, template_kwargs: {start: 9, loud: no}}\n"
    options = {"chat_template": "t.jinja", "template_kwargs": {"start": 5, "loud": True}, "max_target_length": 3}
    sources = build(SOURCES.replace(", chat_template: t.jinja", "") + own, add_eos=False, **options)[0].sources
    assert (rows(sources["talk"])[0][:3], rows(sources["own"])[0][:2]) == ([5, 8, 2], [9, 2])
    assert rows(sources["web"]) == rows(in_python(tok, add_eos=False)["web"])
    with pytest.raises(TypeError, match="no option 'add_eso'. Did you mean 'add_eos'"):
        build(SOURCES, add_eso=False)


def test_pairs_mix_with_pairs(build, tok):
    write_pairs("p.tsv", 20)
    content = """\
sources:
  tabs: {train_data_files: p.tsv, pairs: true, source_prefix: 5}
  turned: {train_data_files: p.tsv, columns: [1, 0]}
  lines: {train_data_files: repo/a.py, train_target_files: repo/b.py}
"""
    expected = {
        "tabs": MultiFilePairDataset("p.tsv", tok, 24, max_target_length=21, source_prefix="5"),
        "turned": MultiFilePairDataset("p.tsv", tok, 24, max_target_length=21, columns=[1, 0]),
        "lines": MultiFilePairDataset("repo/a.py", tok, 24, max_target_length=21, target_files="repo/b.py"),
    }
    assert_same(build(content, max_target_length=21)[0], mix(expected))


def test_sources_are_split_first_so_that_each_phase_is_trained_in_full(build, tok, caplog):
    train, evaluation = build(SOURCES + PHASES, "--validation_split_percentage 10")
    sources = in_python(tok)
    splits = {name: sources[name].train_test_split(0.1) for name in ("web", "code")}
    assert_same(train, in_phases(sources | {name: split["train"] for name, split in splits.items()}))
    assert train.lengths.sum() == pytest.approx(1200, abs=36)
    assert [len(each) for each in evaluation.sources.values()] == [*(len(each["test"]) for each in splits.values()), 30]
    assert sorted(rows(evaluation)) == sorted(sum(map(rows, evaluation.sources.values()), []))
    assert caplog.messages == []


def test_deduplicating_acts_across_sources_and_before_the_split(build):
    unlike = [[n] * 23 for n in range(5, 45)]
    for name, own in {"a": unlike[:20], "b": unlike[10:], "held": unlike[:5]}.items():
        write(f"{name}.jsonl", jsonl(own))
    content = """\
sources:
  idle: {train_data_files: chats.jsonl, eval_data_files: chats.jsonl, chat: true, chat_template: t.jinja}
  a: {train_data_files: a.jsonl, eval_data_files: held.jsonl}
  b: {train_data_files: b.jsonl}
weights: {a: 1, b: 1, idle: 0}
"""
    train, evaluation = build(content, "--validation_split_percentage 25", deduplicate=True)
    trained, held = (
        {name: [ids[0] for ids in rows(each.sources[name])] for name in "ab"} for each in (train, evaluation)
    )
    assert (trained["a"], held["a"]) == (list(range(10, 25)), list(range(5, 10)))
    assert (sorted(trained["b"] + held["b"]), len(held["b"])) == (list(range(25, 45)), 5)


def test_a_source_may_be_for_evaluation_alone(build):
    train, evaluation = build(f"{WEB}  other: {{eval_data_files: repo/a.py}}\nweights: {{web: 1}}")
    assert (list(train.sources), list(evaluation.sources)) == (["web"], ["other"])


def test_what_has_no_effect_is_named(build, caplog):
    build(
        SOURCES.replace("chat: true", "chat: true, overlap: 2") + "weights: {web: 1, talk: 1, code: 0}",
        "--source_prefix 5",
    )
    assert caplog.messages == [
        "data.yaml, source talk: overlap will have no effect with --chat.",
        "--source_prefix will have no effect, since no source of data.yaml takes it.",
    ]


IN_BLOCKS = """\
---
# All that we train on
sources:
  web: &plain
    train_data_files:
      - web/*.jsonl  # one pattern, as a list
    filters:
      - [score, ">=", 3]
    chat: no
  code:
    <<: *plain
    train_data_files: 'repo/**/*.py'
    filters: null
    exclude: tests
  talk:
    train_data_files: chats.jsonl
    chat: Yes
    chat_template: >-
      TEMPLATE
phases:
- total_tokens: 900.0
  weights: {web: 0.9, code: 1e-1}
- weights:
    talk: &same 2
    web: *same
    code: *same
  total_tokens: 3.0E+2
""".replace("TEMPLATE", TEMPLATE)
AS_DICT = yaml.safe_load((SOURCES + PHASES).replace("e2", "00"))
SAVED = {
    "blocks.yaml": IN_BLOCKS,
    "windows.yaml": "\ufeff" + IN_BLOCKS.replace("\n", "\r\n"),
    "utf16.yaml": IN_BLOCKS.encode("utf-16"),
    "tabs.json": json.dumps(AS_DICT, indent="\t"),
    "tight.json": json.dumps(AS_DICT, separators=(",", ":")),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it(name, build, tok):
    assert_same(build(SAVED[name], name=name)[0], in_phases(in_python(tok)))


@pytest.mark.parametrize("filters", ["lang==no", "[[lang, ==, no]]", "[[lang, in, [no]]]"])
def test_text_stays_text(filters, build, tok):
    write("2024/a.jsonl", jsonl([[5] * 30]).replace("text", "on"))
    content = f"sources:\n  no: {{train_data_files: web, filters: {filters}}}\n"
    train, _ = build(content + "  007: {train_data_files: 2024, text_column: on}\nweights: {no: 1, 007: 1}")
    assert list(train.report.sources) == ["no", "007"]
    assert rows(train.sources["no"]) == rows(MultiFileDataset("web", tok, 24, filters="lang==no"))
    assert list(build(json.dumps({"sources": {"🙂": {"train_data_files": "web"}}}))[0].sources) == ["🙂"]


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(12))
BAD = [
    (WEB + "    filter: x", ", source web, line 4: The key 'filter' is unknown. Did you mean 'filters'?"),
    (WEB + "    fim_rate: 0.5", ", source web, line 4: The key 'fim_rate' is unknown.$"),
    (WEB + "    block_size: 8", ", source web, line 4: The key 'block_size' belongs to the whole run."),
    (
        WEB + "    total_tokens: 8",
        ", source web, line 4: The key 'total_tokens' belongs to the whole run. Put it beside",
    ),
    (WEB + "    train_data_files: x", ", source web, line 4: The key 'train_data_files' is given twice."),
    (WEB + "  web: {train_data_files: x}", ", sources, line 4: The key 'web' is given twice."),
    (WEB + "    overlap: some", ", source web, line 4: overlap must be a whole number, but is 'some'."),
    (WEB + "    overlap: -1", ", source web: overlap must be at least 0"),
    (WEB + "    add_eos:", ", source web, line 4: add_eos must be True or False"),
    (WEB + "    chat: maybe", ", source web, line 4: chat must be True or False"),
    (WEB + "    chunking: [pack]", ", source web, line 4: chunking must be one of"),
    (WEB + "    exclude: {a: b}", ", source web, line 4: exclude must be"),
    (WEB + "    filters: 3", ", source web: filters must be"),
    (WEB + "    storage_options: anon", ", source web: storage_options must be"),
    (WEB + "    chat_template: t.jinja", ", source web: chat must be true beside chat_template"),
    (WEB + "  b: {train_data_files: [web, web], take_tokens: [9, 9]}", ", source b: take_tokens must be one number"),
    (WEB + "  b: {chat: true}", ", source b, line 4: The key 'train_data_files' is missing"),
    (WEB + "  b: web", ", source b, line 4: This must be keys with values"),
    (WEB + "  b: {train_data_files: absent}", ", source b: No file matches 'absent'"),
    (WEB + '  "\\e[2J": {x: 1}', ", source \\x1b[2J, line 4: The key 'x' is unknown."),
    (WEB + "weight: {web: 1}", ", line 4: The key 'weight' is unknown. Did you mean 'weights'?"),
    (
        WEB + "block_size: 8",
        ", line 4: The key 'block_size' belongs to the whole run. Pass it as the flag --block_size.",
    ),
    (WEB + "weights: {wbe: 1}", ", line 4: weights names 'wbe', which is none of the training sources ['web']."),
    (WEB + "weights: {web: 1, web: 2}", ", weights, line 4: The key 'web' is given twice."),
    (WEB + "weights: {web: 90%}", ", line 4: web in weights must be a number, but is '90%'."),
    (WEB + "weights: {web: yes}", ", line 4: web in weights must be a number"),
    (WEB + "weights: {web: -1}", ": weights must be at least 0, and not all 0, but is {'web': -1.0}."),
    (WEB + "weights: [1]", ", weights, line 4: This must be keys with values"),
    (WEB + "total_tokens: 9", ": The key 'weights' is missing"),
    (WEB + "phases: [{weights: {web: 1}}, {weights: {web: 0}}]", ", phase 2: weights must be"),
    (WEB + "phases: [{weights: {web: 1}, total_tokens: 0}]", ", phase 1: total_tokens must be positive"),
    (WEB + "phases: [{weights: {web: 1}, total_tokens: 9B}]", ", phase 1, line 4: total_tokens must be a whole number"),
    (WEB + "phases: [{weights: {web: 1}}, {total_tokens: 9}]", ", phase 2: The key 'weights' is missing"),
    (WEB + "phases: []", ", line 4: phases must be a list"),
    (WEB + "phases: [{weights: {web: 1}}]\ntotal_tokens: 9", ", line 4: phases must be a list"),
    (WEB + "    exclude: *.md", ": It is not valid YAML, in line 4:"),
    (WEB + "---\nweights: {web: 1}", ": It is not valid YAML, in line 4:"),
    (WEB.encode() + b"# caf\xe9", ": It is not valid YAML"),
    (WEB + "    exclude: !!python/object/apply:os.getcwd []", ": The tag "),
    ("- " * 5000, ": It is not valid YAML"),
    ("# nothing", ": It is empty."),
    ("sources: {}", ": sources must be at least one name"),
    ("- web", ", line 1: This must be keys with values"),
    (BOMB, ": With its aliases written out, it has over 1,000,000 characters."),
    ("sources: &a {web: *a, " + "x" * 99 + ": 1}", ": With its aliases written out"),
]


@pytest.mark.parametrize("content, message", BAD, ids=[message for _, message in BAD])
def test_a_bad_file_gets_one_message_that_names_the_place(content, message, build, cache):
    with pytest.raises((ValueError, FileNotFoundError)) as raised:
        build(content)
    assert f"{raised.value}$".startswith(f"data.yaml{message}")
    assert str(raised.value).isprintable() and not cache.exists()


@pytest.mark.parametrize(
    "flag",
    ["--train_data_files x", "--train_data_weights 1", "--total_tokens 9", "--eval_data_files x"],
)
def test_flags_that_the_file_replaces_are_refused(flag, build):
    with pytest.raises(ValueError, match=f"^--train_data_config .* does not go with {flag.split()[0]}"):
        build(WEB, flag)


def test_rows_cannot_be_selected_from_phases(build):
    with pytest.raises(ValueError, match=re.escape("--max_train_samples must be left out with phases")):
        build(SOURCES + PHASES, "--max_train_samples 3")


def test_options_for_columns_reach_only_the_sources_that_have_them(build, tok):
    content = SOURCES.replace(', filters: ["score>=3"]', "").replace("chat: true", "chat: true, filters: []")
    train, _ = build(content + PHASES, "--filters score>=3", text_column="text")
    assert rows(train) == rows(in_phases(in_python(tok)))


def test_a_source_that_no_weights_name_is_refused(build):
    with pytest.raises(ValueError, match="source code: No weights name it.*code: 0"):
        build(SOURCES + "phases: [{weights: {web: 1}}, {weights: {talk: 1}}]")


def test_what_any_source_holds_out_is_trained_on_by_none(build):
    unlike = [[n] * 23 for n in range(5, 45)]
    write("a.jsonl", jsonl(unlike)), write("held.jsonl", jsonl([[99, 98]]))
    content = """\
sources:
  idle: {train_data_files: a.jsonl}
  own: {train_data_files: a.jsonl, eval_data_files: held.jsonl}
  other: {train_data_files: a.jsonl}
weights: {idle: 0, own: 1, other: 1}
"""
    train, evaluation = ({ids[0] for ids in rows(each)} for each in build(content, "--validation_split_percentage 25"))
    assert len(train) == 30 and len(evaluation) == 11 and not train & evaluation


def test_a_long_chain_of_aliases_and_a_data_file_get_a_message(build):
    chain = "".join(f"  s{n + 1}: &s{n + 1} {{<<: *s{n}}}\n" for n in range(600))
    with pytest.raises(ValueError, match="data.yaml: With its aliases written out"):
        build(f"sources:\n  s0: &s0 {{train_data_files: web}}\n{chain}")
    with pytest.raises(ValueError, match="data.yaml: It has over 1,000,000 characters.*--train_data_files"):
        build(jsonl([[5] * 30] * 50_000))
