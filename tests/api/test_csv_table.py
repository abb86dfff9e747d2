"""A CSV gives the same rows, or the same refusal, as a file and as the body of a request."""

import csv
import io

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlflow_stoker.api.csv_table import read_body
from mlflow_stoker.api.frames import as_frame
from mlflow_stoker.batch.io.formats import open_reader
from mlflow_stoker.batch.selection import Selection
from mlflow_stoker.catalog import task_named
from mlflow_stoker.errors import InputError
from mlflow_stoker.server import limits
from tests.support.tables import rows_of

TASK = task_named("text-generation")
INPUTS = TASK.inputs(TASK.Params())
CLEAN = 'id,prompt,max_tokens\n007,NA,2\n2,"Café, or\ntea; which?",\n'
ROWS = [{"prompt": "NA", "max_tokens": "2"}, {"prompt": "Café, or\ntea; which?"}]


def posted(text):
    return list(
        rows_of(as_frame(read_body(text.encode(), limits, ["prompt"]), TASK, INPUTS), INPUTS)
    )


@pytest.fixture(params=["file", "body"])
def read(request, tmp_path):
    def saved(text):
        (tmp_path / "in.csv").write_bytes(text.encode())
        reader = open_reader(tmp_path / "in.csv", needed=["prompt"])
        binding = Selection(TASK, None, None).bind(reader.names, all_text=True)
        return [row for chunk in reader.chunks(1) for row in binding.read_rows(chunk)]

    return saved if request.param == "file" else posted


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("id,prompt,max_tokens", "ID,Prompt ,Max Tokens"),
        CLEAN.replace("max_tokens", "maxTokens"),
        CLEAN.replace("max_tokens", "MAX-TOKENS"),
        "\n,\n" + CLEAN.replace("2\n", "2\n\n \n") + ",,\n\n",
        'id;prompt;max_tokens;a, b\n007;NA;2;\n2;"Café, or\ntea; which?";;',
        'sep=;\nid;prompt;max_tokens\n007;NA;2\n2;"Café, or\ntea; which?";',
        'id\tprompt\tmax_tokens\n007\tNA\t2\n2\t"Café, or\ntea; which?"\t',
        'id, prompt, max_tokens\n007, NA, 2\n2, "Café, or\ntea; which?", ',
        'id, prompt, max_tokens,\n007, NA, 2,\n2, "Café, or\ntea; which?",,',
        'id,prompt,max_tokens,,\n007,NA,2,,\n2,"Café, or\ntea; which?",,,',
        CLEAN.replace("id", '"the\nid"'),
        "My report\n" + CLEAN,
        "Prompt\n\n" + CLEAN,
        "Survey,Customers,Q3\n\n" + CLEAN,
        "Survey,Customers,Q3\n,,\n" + CLEAN,
        "# Exported on Friday, May 1, 2026, by Al\n" + CLEAN,
        "My report,,\n,,\nDetails,,Values\n" + CLEAN,
        '# Exported: 1 May, by Al\n"A title\nof two lines"\nPrompt,v2\n5" TV\n' + CLEAN,
        'Sales, by day\nid;prompt;max_tokens\n007;NA;2\n2;"Café, or\ntea; which?";',
    ],
)
def test_a_csv_as_people_save_it_reads_as_a_clean_one(read, text):
    assert read(text) == ROWS


def test_one_column_keeps_its_commas_and_its_places(read):
    rows = read('prompt\n\nYes, and; no\n\n\nb\n \n""\n\n\n')
    assert [row.get("prompt", "") for row in rows] == ["", "Yes, and; no", "", "", "b", " ", ""]


@pytest.mark.parametrize(
    ("text", "prompts"),
    [
        ("Report\nprompt\na, b\n", ["a, b"]),
        ("Source,CRM\nExported,2026-01-31\nid,prompt\n1,a\n", ["a"]),
        ("Report\nid,prompt\n1,prompt\n2,b\n", ["prompt", "b"]),
        (",prompt\n0,prompt\n1,b\n", ["prompt", "b"]),
        ("prompt\nshort, prompt\nb\n", ["short, prompt", "b"]),
    ],
)
def test_a_narrow_tables_header_is_told_from_titles_and_data(read, text, prompts):
    assert [row["prompt"] for row in read(text)] == prompts


def test_a_row_of_empty_cells_keeps_its_place_among_a_requests_answers():
    assert posted("id,prompt\n1,a\n,\n\n3,b\n,\n") == [{"prompt": "a"}, {}, {"prompt": "b"}]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("\xa0\n", "Line 1 .* names no column"),
        (CLEAN + "3,Yes, and no,1\n", "Line 5 .* has 4 cell"),
        (CLEAN + "3,first half\nsecond half,4\n", "Line 5 .* has 2 cell"),
        (CLEAN + '3,"open,1\n4,x,1\n', "Line 5 .* quote"),
        (CLEAN + '3,"a,1\n4,b,1\n5,"c" d,1\n', "Line 5 .* quote"),
        (CLEAN + '3,"Best TV,1\n4,Broke,\n\n5,It is 55",1\n', "Line 5 .* quote.* on line 8"),
        ('id\tprompt\n1\t"Best TV\n2\tBroke, sadly\n3\tIt is 55"\n4\tFine', "Line 2 .* quote"),
        ('prompt;id\n"Best TV;a\nIt is 55";b\n', "Line 2 .* quote"),
        (CLEAN + CLEAN, "Line 5 .* repeats the header"),
        ("id,kind,body\n1,prompt,a\n2,reply,b\n", r"'prompt'.* \['id', 'kind', 'body'\]"),
        (",kind,body\n0,prompt,a\n1,reply,b\n", r"'prompt'.* \['', 'kind', 'body'\]"),
        ("who,kind,body\n\nAl,prompt,a\n\nBo,reply,b\n", r"'prompt'.* \['who', 'kind', 'body'\]"),
        ("id,kind\n1,prompt\n2,reply\n", r"'prompt'.* \['id', 'kind'\]"),
        ("Report\nid,body\n1,a\n", r"'prompt'.* \['Report'\]"),
        ("prompt,prompt\na,b\n", "more than one column named 'prompt'"),
        ("Prompt,PROMPT\na,b\n", "could each be 'prompt'"),
        ("prompt,Max Tokens,max-tokens\na,1,2\n", "could each be 'max_tokens'"),
    ],
)
def test_a_fault_is_named(read, text, cause):
    with pytest.raises(InputError, match=cause):
        read(text)


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ('Bo,"Hello\nThanks, Al"', "Hello\nThanks, Al"),
        ('1,"We were\nabout 1,000 people"', "We were\nabout 1,000 people"),
        ('1,"Say ""a""\n2,b"', 'Say "a"\n2,b'),
        ('"1","Add these\n2,3"', "Add these\n2,3"),
    ],
)
def test_a_cell_of_several_lines_is_not_taken_for_a_stray_quote(read, row, prompt):
    assert read(f"id,prompt\n{row}\n") == [{"prompt": prompt}]


@given(st.lists(st.text('a1 ,;\t"\né', min_size=1), max_size=5), st.sampled_from(",;\t|"))
def test_any_text_in_quotes_comes_back(texts, mark):
    rows = [("id", "prompt"), *enumerate(texts)]
    csv.writer(body := io.StringIO(), delimiter=mark, quoting=csv.QUOTE_ALL).writerows(rows)
    assert posted(body.getvalue()) == [{"prompt": text} for text in texts]


@pytest.mark.parametrize(
    ("head", "piece", "cause"),
    [
        ("prompt\n", "a\n", "10 rows"),
        ("prompt\n", "\n", "10 rows"),
        ("id,prompt\n", ",\n", "10 rows"),
        ("", "a,", "100 characters"),
        ("", "\n", "100 characters"),
        ('"', "a long name\n", "100 characters"),
        ("a,b,c,d,e,f,g\n", "1\n", "6 columns"),
        ("a,b,c,d,e\n", "1,2,3,4,5\n", "40 values"),
        ("a,a,a,a,a\n", "a,a,a,a,a\n", "40 values"),
        ("id,prompt\n", "a,", "40 values"),
        ("id,prompt\n", '"\n",', "40 values"),
    ],
)
def test_a_body_is_refused_at_a_limit_without_being_read_to_its_end(
    monkeypatch, head, piece, cause
):
    for name, limit in {"ROWS": 10, "COLUMNS": 6, "VALUES": 40, "HEADER": 100}.items():
        monkeypatch.setattr(limits, f"MAX_{name}", limit)
    assert read_body(b"a,b,c,d\n" + b"1,2,3,4\n" * 10 + b"\n", limits).shape == (10, 4)
    body = (head + piece * 200 + "\n" + "x\n" * 100_000).encode() + b"\xff"
    with pytest.raises(InputError, match=cause):
        read_body(body, limits)


@pytest.mark.parametrize("make", [dict, pd.DataFrame, lambda c: pd.DataFrame(c).to_dict("records")])
def test_any_table_may_spell_its_columns_as_people_do(make):
    data = make({"Prompt": ["a"], "Max Tokens": [2], "Temperature": [21]})
    rows = rows_of(as_frame(data, TASK, INPUTS, {"max_tokens": None}), INPUTS)
    assert list(rows) == [{"prompt": "a", "max_tokens": 2}]
    assert list(rows_of(as_frame(data, TASK, INPUTS, {"max_tokens": 5}), INPUTS)) == [
        {"prompt": "a"}
    ]
    assert "temperature" in as_frame(data, TASK, INPUTS, csv=True)


def test_a_request_in_openais_shape_must_spell_its_fields_exactly():
    task = task_named("llm/v1/completions")
    with pytest.raises(InputError, match="Unknown field 'Max Tokens'"):
        as_frame({"prompt": "a", "Max Tokens": 2}, task, task.inputs(task.Params()))
    table = as_frame(read_body(b"Prompt,Max Tokens\na,2\n"), task, task.inputs(task.Params()))
    assert list(table.columns) == ["prompt", "max_tokens"]
