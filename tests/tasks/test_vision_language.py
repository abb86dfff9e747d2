"""Models of images and text, against `generate` on each conversation alone."""

from pathlib import Path

import mlflow
import openai
import pandas as pd
import pytest
import transformers
from click.testing import CliRunner
from fastapi.testclient import TestClient

import mlflow_stoker as stoker
from mlflow_stoker.cli import main
from mlflow_stoker.runners.image_features import ImageFeatures
from mlflow_stoker.server.auth import Keys, Policy
from tests.support.engine import report_of, runner_of, usage_of
from tests.support.images import claiming, data_url, encoded, picture
from tests.support.internals import make_app
from tests.support.vision_language import (
    FAMILIES,
    ROWS,
    Stock,
    assert_frame_as_generate,
    frame_of,
    write_vision_language,
)

TASK = "image-text-to-text"
SIX = {"max_tokens": 6}


def assert_chat_as_generate(model, stock, *conversations):
    def part(item):
        if isinstance(item, str):
            return {"type": "text", "text": item}
        return {"type": "image_url", "image_url": {"url": data_url(item)}}

    app = make_app(model)
    client = openai.OpenAI(
        api_key="-", base_url="http://testserver/v1", http_client=TestClient(app)
    )
    for turns in conversations:
        messages = [
            {"role": ("user", "assistant")[at % 2], "content": list(map(part, turn))}
            for at, turn in enumerate(turns)
        ]
        reply = client.chat.completions.create(
            model="any", messages=messages, temperature=0, logprobs=True, **SIX
        )
        wanted, (choice,) = stock.answer(*turns), reply.choices
        assert choice.message.content == wanted["text"]
        assert reply.usage.prompt_tokens == wanted["prompt_tokens"]
        first = choice.logprobs.content[0].logprob
        assert first == pytest.approx(wanted["logprobs"][0], abs=1e-3)


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    made = {}

    def get(name):
        made[name] = made.get(name) or write_vision_language(tmp_path_factory.mktemp(name), name)
        return made[name]

    return get


@pytest.fixture(scope="module")
def llava(saved, family):
    with stoker.load_model(saved(family("llava"))) as model:
        yield model


@pytest.mark.parametrize("name", FAMILIES)
def test_rows_with_any_number_of_images_get_generates_tokens(saved, family, name):
    """In steps so short that each image is cut, and then again from the prefix cache."""
    stock = Stock(family(name))
    with stoker.load_model(saved(family(name)), max_batch_tokens=7) as model:
        assert model.task == TASK
        assert report_of(model).compiled and not report_of(model).rejected
        # These do more with an image than put it in the place of embeddings.
        assert (runner_of(model).graph_for_images is None) == (name in ("gemma3", "qwen3_vl"))
        for _ in range(2):
            assert_frame_as_generate(model.predict(frame_of(ROWS), SIX), stock, ROWS)
        dialogue = [["Is", picture(1), "like", picture(2)], ["No."], ["And", picture(1), "?"]]
        assert_chat_as_generate(model, stock, [["Hello"]], dialogue)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gemma3", {"backend": "reference", "max_batch_tokens": 9}),
        ("gemma3", {"max_context": 160, "kv_cache_memory": 100_000}),
        ("qwen3_vl", {"backend": "reference", "prefix_cache": False}),
    ],
)
def test_other_schedules(saved, family, name, settings):
    with stoker.load_model(saved(family(name)), **settings) as model:
        assert_frame_as_generate(model.predict(frame_of(ROWS), SIX), Stock(family(name)), ROWS)


def test_questions_about_one_image_share_its_work(llava, monkeypatch):
    encode, calls = ImageFeatures.encode, []
    monkeypatch.setattr(ImageFeatures, "encode", lambda *a: calls.append(1) or encode(*a))
    before = usage_of(llava)["prefix_hit_tokens"]
    llava.predict(frame_of([(f"Question {n}", [picture(9)]) for n in range(8)]), SIX)
    assert len(calls) == 1
    assert usage_of(llava)["prefix_hit_tokens"] - before >= 7 * 16


def test_an_image_is_encoded_again_for_another_key(llava, monkeypatch):
    encode, calls, counts = ImageFeatures.encode, [], []
    monkeypatch.setattr(ImageFeatures, "encode", lambda *a: calls.append(1) or encode(*a))
    policy = Policy(Keys(["first", "second"]))
    app = make_app(llava, policy=lambda: policy)
    image = {"type": "image_url", "image_url": {"url": data_url(picture(11))}}
    body = {"messages": [{"role": "user", "content": [image]}], "max_tokens": 1}
    for key in ("first", "first", "second"):
        reply = TestClient(app).post("/v1/chat/completions", json=body, headers={"x-api-key": key})
        assert reply.status_code == 200
        counts.append(len(calls))
    assert counts == [1, 1, 2]


def test_choices_and_beams_see_the_image(llava):
    frame = frame_of([("Which?", [picture(seed)]) for seed in (1, 2, 1)])
    scores = llava.predict(frame, {"choices": ["cat", "dog"]}).scores
    assert list(scores[0]) == pytest.approx(list(scores[2]))
    assert list(scores[0]) != pytest.approx(list(scores[1]))
    texts = llava.predict(frame, {"num_beams": 2, **SIX}).text
    assert texts[0] == texts[2] != texts[1]


def test_a_bad_image_is_its_rows_error(llava):
    good = encoded(picture())
    bad = [
        ("What?", b"%PDF-1.7", "not in one of the formats"),
        ("What?", [good, claiming(50_000, 50_000)], "`image[1]` is too large"),
        ("What?", [good] * 17, "max_images=16"),
        ("What?", "https://example.invalid/cat.jpg", "none is ever fetched"),
    ]
    rows = [
        {"prompt": prompt, "image": cell} for prompt, cell, _ in [*bad, ("An <image>?", good, "")]
    ]
    *errors, last = llava.predict(rows, SIX).error
    assert [words in error for error, (*_, words) in zip(errors, bad, strict=True)] == [True] * 4
    assert last is None  # the marker in a cell stays text


def test_the_plan_counts_the_tower_and_the_model_requires_pillow(saved, family):
    stored = saved(family("idefics3"))
    seeing, text_only = (stoker.plan(stored, max_images=count).devices[0] for count in (1, 0))
    assert seeing.activations > text_only.activations
    assert "pillow==" in Path(stored, "requirements.txt").read_text()


def test_image_options_reach_the_processor(saved, family):
    options, source = {"do_image_splitting": False}, family("idefics3")
    with stoker.load_model(saved(source), image_options=options) as model:
        result = model.predict(frame_of(ROWS[:3]), SIX)
    assert_frame_as_generate(result, Stock(source, **options), ROWS[:3])
    with pytest.raises(stoker.SettingsError, match="do_image_splitting"):
        stoker.load_model(saved(source), image_options={"do_image_spliting": False})


def test_a_model_that_fails_its_check_refuses_images(saved, family, monkeypatch):
    monkeypatch.setattr("mlflow_stoker.runners.decoder.backend_for", lambda _, backend: backend)
    with pytest.raises(stoker.CheckpointError, match="failed the check at load"):
        stoker.load_model(saved(family("gemma3")))
    with stoker.load_model(saved(family("gemma3"), task="text-generation")) as model:
        assert model.predict("Hello", SIX).error[0] is None


def test_pipelines_and_their_logged_models_convert(llava, family, tmp_path):
    pipeline = transformers.pipeline(TASK, str(family("llava")))
    mlflow.transformers.save_model(
        pipeline, tmp_path / "old", processor=pipeline.processor, pip_requirements=[]
    )
    wanted = llava.predict(frame_of(ROWS), SIX).text
    for index, source in enumerate(
        (tmp_path / "old", pipeline, (pipeline.model, pipeline.processor))
    ):
        stoker.save_model(source, tmp_path / str(index))
        with stoker.load_model(tmp_path / str(index)) as model:
            assert model.predict(frame_of(ROWS), SIX).text.equals(wanted)


@pytest.mark.slow
def test_two_ranks_see_as_one(saved, family):
    with stoker.load_model(saved(family("qwen3_vl")), tensor_parallel=2) as model:
        result = model.predict(frame_of(ROWS), SIX)
    assert_frame_as_generate(result, Stock(family("qwen3_vl")), ROWS)


@pytest.mark.slow
def test_smolvlm_gets_generates_tokens(saved):
    source, options = "HuggingFaceTB/SmolVLM-256M-Instruct", {"do_image_splitting": False}
    stock = Stock(source, **options)
    with stoker.load_model(saved(source), image_options=options) as model:
        assert_frame_as_generate(model.predict(frame_of(ROWS[1:4]), SIX), stock, ROWS[1:4])
        assert_chat_as_generate(model, stock, [[picture(1), "What is this?"]])


def test_a_logged_template_that_names_no_column_leaves_only_the_image(saved, family, llava):
    uri = saved(family("llava"), template="Describe it.", **SIX)
    images = [encoded(picture(seed)) for seed in (1, 2)]
    wanted = llava.predict([{"prompt": "Describe it.", "image": each} for each in images], SIX)
    model = mlflow.pyfunc.load_model(uri)
    assert model.metadata.get_input_schema().required_input_names() == ["image"]
    assert model.predict([{"image": each} for each in images]).equals(wanted)
    assert llava.predict(images, SIX | {"template": "Describe it."}).equals(wanted)


def test_no_caption_is_made_up_for_a_row_whose_image_is_not_read(saved, family, tmp_path):
    def score(*options):
        files = [saved(family("llava")), str(tmp_path / "in.csv"), str(tmp_path / "out.csv")]
        done = CliRunner().invoke(
            main, ["score", *files, "--overwrite", "--param=max_tokens=2", *options]
        )
        return (
            done.output if done.exit_code == 2 else pd.read_csv(files[2]).error.fillna("").tolist()
        )

    picture().save(tmp_path / "a.jpg")
    (tmp_path / "in.csv").write_text("image,photo\na.jpg,a.jpg\n,b.PNG\n")
    assert "`--template` to ask the same of every image" in score()
    assert "holds no prompts" in score("--column=image")
    assert all("only a file's name" in e for e in score("--column=photo", "--column-map=image="))
    for option in ("--template=Describe it.", "--param=template=Describe it."):
        assert score(option) == ["", "`image` is blank, and the template names no other column."]
