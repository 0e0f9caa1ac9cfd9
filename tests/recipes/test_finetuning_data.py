"""The data of `loftnn finetune`, as people save it."""

import csv
import io
import json

import datasets
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from loftnn.errors import InputError
from loftnn.recipes.examples import IGNORED
from loftnn.recipes.finetuning import load_task
from loftnn.recipes.hub_models import Blueprint, without_code
from loftnn.recipes.tables import read_rows

ROWS = [("Good, really", "yes"), ('A "bad"; one', "no"), ("Two\nlines: é", "yes")]
CLEAN = 'text,label\n"Good, really",yes\n"A ""bad""; one",no\n"Two\nlines: é",yes\n'
OBJECTS = [{"text": text, "label": label} for text, label in ROWS]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        name: str(tiny.save(name, tmp_path_factory.mktemp(name)))
        for name in ("llama", "bert", "t5")
    }


def as_csv(rows, **options):
    csv.writer(stream := io.StringIO(), **options).writerows(rows)
    return stream.getvalue()


def task_of(folder, file, content, length=None, task=None):
    if content is not None:
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_task(folder, [file, file], task, length)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CLEAN),
        ("a.CSV", CLEAN.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.csv", as_csv([(" Text", "LABEL ", ""), (), ("", "", ""), *ROWS], delimiter=";")),
        ("a.csv", "sep=;\n" + as_csv([("text", "label"), *ROWS], delimiter=";", quoting=1)),
        (
            "a.txt",
            as_csv([("label", "text"), *map(reversed, ROWS)], delimiter="\t").encode("utf-16"),
        ),
        ("a.csv", CLEAN.replace("text,", "text, ").replace('",', '", ') + "text,label\n"),
        ("a.jsonl", "\n\n".join(map(json.dumps, OBJECTS)).replace('"text"', '"Text"')),
        ("a.json", json.dumps(OBJECTS, indent=2)),
        ("a.parquet", None),
    ],
)
def test_every_way_to_save_a_table_gives_the_same_examples(name, content, folders, tmp_path):
    if content is None:
        table = datasets.Dataset.from_list(OBJECTS).class_encode_column("label")
        table.to_parquet(tmp_path / name)
    task = task_of(folders["bert"], tmp_path / name, content)
    names = task.config.id2label
    assert [(task.processor.decode(t), names[n]) for t, (n,) in task.training] == ROWS


@given(
    st.lists(st.text('ab,;\t"\n |', min_size=1).filter(str.strip), min_size=1),
    st.sampled_from(",;\t|"),
)
def test_any_texts_come_back_from_a_csv(tmp_path_factory, texts, delimiter):
    file = tmp_path_factory.getbasetemp() / "any.csv"
    file.write_text(
        as_csv([("text", "label"), *((text, 1) for text in texts)], delimiter=delimiter)
    )
    assert [row.values["text"] for row in read_rows(file, ["text", "label"])] == texts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", f"My reviews\n\n{CLEAN}", "line 1: this is not the header.*line 3. Delete"),
        ("a.csv", "review,stars\na,1\n", "line 1: 'review,stars' names none of the columns"),
        ("a.csv", "text,stars\na,1\n", "line 2: the columns are text, stars.*text and label"),
        ("a.csv", "text,label,Text\na,1,b\n", "line 1: there are two columns 'text'"),
        ("a.csv", f"{CLEAN}one, two,no\n", "line 6: it has 3 cells, and the header has 2"),
        ("a.csv", f'{CLEAN}"open,no\nmore,yes\n', "line 6: its quotes are broken"),
        ("a.csv", f"{CLEAN}more,\n", "line 6: 'label' is empty"),
        ("a.csv", f"{CLEAN}more,Yes\n", "line 6: the label 'Yes' is 'yes' in .*line 2"),
        ("a.csv", f"{CLEAN}more,no.\n", "line 6: the label 'no.' is 'no'"),
        ("a.csv", "text,label\na,1\nb,1.0\nc,1e0\nd,2\nTotal,5\n", "line 6: .* a total"),
        ("a.csv", "text,label\na,1\nb,1.0\nc,1.00E+00\n", "only the class '1'"),
        ("a.csv", "text,label\n", "has no rows"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": "b"\n{}', "line 2: this is not JSON"),
        ("a.json", '[{"text": "a", "label": 1}, 3]', "item 2: this is no object"),
        ("a.json", "[" * 100_000, "line 1: this is not JSON"),
        ("a.parquet", CLEAN, "as Parquet"),
    ],
    ids=lambda value: value[:24],
)
def test_an_ambiguous_table_gets_its_file_its_line_and_a_remedy(
    name, content, message, folders, tmp_path
):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        task_of(folders["bert"], tmp_path / name, content)


def learnt(task):
    return [task.processor.decode([t for t in e.targets if t != IGNORED]) for e in task.training]


def test_the_loss_of_a_chat_is_on_its_answers_and_their_ends(folders, tmp_path):
    turns = [
        ("system", "Hi"),
        ("user", "Hi"),
        ("assistant", "Hi"),
        ("user", "a"),
        ("Assistant", "a"),
    ]
    chat = {"messages": [{"role": role, "content": text} for role, text in turns]}
    task = task_of(folders["llama"], tmp_path / "a.jsonl", json.dumps(chat))
    (example,) = task.training
    assert learnt(task) == ["Hi<end>a<end>"]
    first = next(n for n, target in enumerate(example.targets) if target != IGNORED)
    assert task.processor.decode(example.tokens[: first + 1]).endswith("<turn>assistant\n")


def test_thoughts_are_learnt_where_the_template_keeps_them_and_a_prompt_s_answers_never(tmp_path):
    folder, tokenizer = tiny.save("llama", tmp_path / "model"), tiny.tokenizer()
    tokenizer.chat_template = tiny.TEMPLATE.replace("m.content", "m.content.replace('k>', 'k> ')")
    tokenizer.save_pretrained(folder)
    user, answer = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}
    row = {
        "prompt": [user, answer, user],
        "completion": [{**answer, "content": "<think>c</think>d"}],
    }
    task = task_of(str(folder), tmp_path / "a.json", json.dumps(row))
    assert learnt(task) == ["<think> c</think> d<end>"]


def test_a_role_that_no_template_knows_is_named(folders, tmp_path):
    chat = {"messages": [{"role": "human", "content": "Hi"}]}
    with pytest.raises(InputError, match="line 1: a message has the role 'human'"):
        task_of(folders["llama"], tmp_path / "a.jsonl", json.dumps(chat))


def test_long_examples_are_truncated_and_counted(folders, tmp_path):
    rows = [
        ("prompt", "completion", "id"),
        ("ab", " c", 1),
        ("ab", "cdefghij", 2),
        ("a" * 9, "b", 3),
    ]
    task = task_of(folders["llama"], tmp_path / "a.csv", as_csv(rows), length=6)
    assert learnt(task) == [" c<end>", "cdef"] and task.largest(2)[1].shape == (2, 5)
    assert [remark.partition(": ")[2][:2] for remark in task.remarks] == ["id", "4.", "2"]
    assert learnt(task_of(folders["t5"], tmp_path / "a.csv", None, length=6)) == [
        " c",
        "cdefgh",
        "b",
    ]


def test_text_files_are_cut_into_pieces_that_predict_each_token_once(folders, tmp_path):
    task = task_of(folders["llama"], tmp_path / "a.md", "abcdefghij\r\n", length=5)
    assert learnt(task) == ["bcde", "fghi", "j\n<end>"]


def test_the_task_follows_from_the_model_and_the_data(folders, tmp_path):
    (tmp_path / "train.csv").write_text(CLEAN)
    (tmp_path / "test.csv").write_text("text,label\nmore,no\n")
    for task, kind in ((None, "classify"), ("text", "causal")):
        found = load_task(folders["llama"], [tmp_path], task, None)
        assert (found.kind, len(found.training), len(found.validation)) == (kind, 3, 1)
    with pytest.raises(InputError, match="no model for text. It can do classify"):
        load_task(folders["bert"], [tmp_path], "text", None)


def test_a_folder_that_is_no_model_is_named(tmp_path):
    with pytest.raises(InputError, match="There is no folder"):
        task_of(str(tmp_path / "none"), tmp_path / "a.csv", CLEAN)
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(InputError, match="holds an adapter"):
        task_of(str(tmp_path), tmp_path / "a.csv", CLEAN)


def test_no_code_comes_with_a_model(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    code = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", **code}))
    with pytest.raises(InputError, match="needs code of its own"):
        task_of(str(tmp_path), tmp_path / "a.csv", CLEAN)
    config = {**tiny.CONFIGS["llama"]().to_dict(), **code, "attn_implementation": "some/kernel"}
    with pytest.raises(InputError, match="'auto_map', which could fetch code"):
        Blueprint("causal", config).build()
    nested = {"model_type": "llama", "parts": [{"_attn_implementation": "some/kernel"}]}
    with pytest.raises(InputError, match="'_attn_implementation', which could fetch code"):
        Blueprint("causal", nested).build()
    assert Blueprint("causal", without_code(config)).build().config._attn_implementation == "sdpa"
    assert not (tmp_path / "ran").exists()
