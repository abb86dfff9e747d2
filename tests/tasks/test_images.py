"""Classifying and embedding images, against transformers' pipelines."""

import base64
import json
from io import BytesIO
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from click.testing import CliRunner
from fastapi.testclient import TestClient
from PIL import Image, ImageFile

import mlflow_stoker as stoker
from mlflow_stoker.cli import main
from mlflow_stoker.model_info.checkpoint import Checkpoint
from mlflow_stoker.preprocess.image import ImageInputs, dummy_image
from tests.support.engine import report_of
from tests.support.images import (
    ENCODERS,
    claiming,
    data_url,
    encoded,
    files,
    picture,
    randomised,
    write_encoder,
)
from tests.support.internals import make_app, smoke_test

FILES = list(files().values())
EMBED = "image-feature-extraction"


def opened(content):
    image = Image.open(BytesIO(content))
    if image.mode == "RGBA":
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image


def assert_labels_as_pipeline(model, source, contents):
    result = model.predict(contents, {"top_k": 3})
    stock = transformers.pipeline("image-classification", str(source))
    for row, content in zip(result.itertuples(), contents, strict=True):
        wanted = stock(opened(content), top_k=3)
        assert (row.error, row.labels) == (None, [each["label"] for each in wanted])
        assert row.scores == pytest.approx([each["score"] for each in wanted], abs=1e-5)


def assert_embeddings_as_pipeline(model, source, contents):
    stock = transformers.pipeline(EMBED, str(source))
    wanted = [np.ravel(stock(opened(content), pool=True)) for content in contents]
    np.testing.assert_allclose(np.stack(model.predict(contents).embedding), wanted, atol=1e-4)


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("vit"))


@pytest.fixture(scope="module")
def model(saved, vit):
    with stoker.load_model(saved(vit)) as model:
        yield model


@pytest.fixture(scope="module")
def score(model):
    return model.predict(picture()).score[0]


def test_every_kind_of_file_gets_the_pipelines_labels(model, vit):
    assert model.task == "image-classification"
    assert report_of(model).compiled
    assert_labels_as_pipeline(model, vit, FILES)
    smoke_test(model)


@pytest.mark.parametrize(
    ("kind", "backend"),
    [("dinov2", "cpu"), ("resnet", "cpu"), ("swin", "cpu"), ("vit", "reference")],
)
def test_other_classifiers(tmp_path, saved, kind, backend):
    with stoker.load_model(saved(write_encoder(tmp_path, kind)), backend=backend) as model:
        assert_labels_as_pipeline(model, tmp_path, FILES[:3])


@pytest.mark.parametrize("mean", [[0.4], [0.4] * 3])
def test_a_model_of_one_channel_is_given_grey(tmp_path, saved, mean):
    config = transformers.ViTConfig(num_channels=1, **ENCODERS["vit"][0])
    stock = randomised(transformers.ViTForImageClassification(config))
    options = {"size": {"height": 32, "width": 32}, "image_mean": mean, "image_std": mean}
    stock.save_pretrained(tmp_path)
    transformers.ViTImageProcessorPil(**options).save_pretrained(tmp_path)
    grey = np.asarray(picture().convert("L").resize((32, 32), Image.Resampling.BILINEAR))
    logits = stock(torch.tensor((grey / 255 - 0.4) / 0.4).float()[None, None]).logits
    with stoker.load_model(saved(tmp_path)) as model:
        scores = model.predict([picture(), picture().convert("L")]).score
        assert scores.tolist() == pytest.approx([logits.softmax(-1).max().item()] * 2, abs=1e-5)


@pytest.mark.parametrize(
    ("kind", "options", "first"),
    [
        ("ViT", {"size": {"height": 24, "width": 40}}, True),
        ("CLIP", {}, True),
        ("ConvNext", {"size": {"shortest_edge": 224}}, True),
        ("ConvNext", {"size": {"shortest_edge": 384}}, False),
        ("ViT", {"do_resize": False}, False),
    ],
)
def test_resizing_before_the_processor_changes_no_pixel(tmp_path, kind, options, first):
    processor = getattr(transformers, f"{kind}ImageProcessorPil")(**options)
    processor.save_pretrained(tmp_path)
    transformers.ViTConfig().save_pretrained(tmp_path)
    inputs = ImageInputs(Checkpoint(tmp_path))
    assert inputs._resizes == first
    for seed, size in enumerate([(20, 31), (333, 1001), (640, 481), (256, 256), (999, 257)]):
        image = dummy_image(seed, size).convert("L" if seed % 2 else "RGB")
        wanted = processor(images=[image.convert("RGB")]).pixel_values
        np.testing.assert_array_equal(inputs(image)["pixel_values"], wanted)


@pytest.mark.parametrize("kind", ["dinov2", "resnet"])
def test_embeddings_are_the_pipelines_pooled_output(tmp_path, saved, kind):
    with stoker.load_model(
        saved(write_encoder(tmp_path, kind, "AutoModel")), backend="cpu"
    ) as model:
        assert model.task == EMBED
        assert report_of(model).compiled == (kind == "dinov2")
        assert_embeddings_as_pipeline(model, tmp_path, FILES[:3])


def test_a_classifier_embeds_by_its_class_token_and_clip_by_its_projection(vit, saved, tmp_path):
    clip = write_encoder(tmp_path, "clip", "AutoModel")
    pixels = transformers.AutoImageProcessor.from_pretrained(vit)(picture(), return_tensors="pt")
    read = transformers.AutoModel.from_pretrained
    with torch.no_grad():
        wanted = {
            vit: read(vit)(**pixels).last_hidden_state[0, 0],
            clip: read(clip).get_image_features(**pixels).pooler_output[0],
        }
    for source, vector in wanted.items():
        with stoker.load_model(saved(source, task=EMBED)) as model:
            np.testing.assert_allclose(model.predict(picture()).embedding[0], vector, atol=1e-4)


def test_every_form_of_a_cell_is_the_same_image(model, score, tmp_path):
    image, path = picture(), tmp_path / "a picture.png"
    path.write_bytes(png := encoded(image))
    array = np.asarray(image)
    cells = [
        *(png, bytearray(png), {"bytes": png, "path": None}, image, path, str(path)),
        *(base64.encodebytes(png).decode(), base64.urlsafe_b64encode(png).decode().rstrip("=")),
        *(data_url(image), array, array.tolist(), torch.tensor(array)),
    ]
    column = pd.DataFrame({"image": pd.Series(cells, dtype=object)})
    for data in (column, png, str(path), array, {"image": array}, np.stack([array] * 2)):
        result = model.predict(data)
        assert len(result) == len(cells) if data is column else len(result) <= 2
        assert result.score.tolist() == pytest.approx([score] * len(result), abs=1e-6)


def test_a_bad_cell_is_its_rows_error(model, score, tmp_path):
    bad = [
        (None, "is null"),
        (b"", "is empty"),
        (7, "not int"),
        (b"%PDF-1.7", "not in one of the formats"),
        (encoded(picture(), "EPS"), "not in one of the formats"),
        (encoded(picture())[:200], "truncated"),
        ("not an image!", "not valid base64"),
        ("https://example.invalid/cat.jpg", "none is ever fetched"),
        (str(tmp_path / "gone.jpg"), "no such file"),
        (np.zeros((8, 8, 3)), "whole numbers from 0 to 255"),
        (np.zeros((3, 8, 8), np.uint8), "[height, width, 3 or 4]"),
        (encoded(picture(size=(1, 300))), "at most 200 times"),
    ]
    result = model.predict([{"image": cell} for cell, _ in bad] + [{"image": picture()}])
    for error, (_, words) in zip(result.error, bad, strict=False):
        assert words in error
    assert result.score.iloc[-1] == pytest.approx(score)


@pytest.mark.parametrize("side", [9_000, 10_000, 50_000])
def test_a_huge_image_is_refused_from_its_header(model, monkeypatch, side):
    content = claiming(side, side)
    monkeypatch.setattr(ImageFile.ImageFile, "load_prepare", lambda _: pytest.fail("decoded"))
    assert "max_image_pixels=67,108,864" in model.predict(content).error[0]


def test_no_server_reads_a_path(model, saved, vit, score, tmp_path):
    picture().save(path := tmp_path / "private.png")
    cells = [data_url(picture()), str(path), {"bytes": None, "path": str(path)}, path.as_uri()]
    app = make_app(model)
    client, frame = TestClient(app), pd.DataFrame({"image": cells})
    reply = client.post("/invocations", json={"dataframe_records": frame.to_dict("records")})
    stock = mlflow.pyfunc.load_model(saved(vit))  # which MLflow's own server calls
    for result in (pd.DataFrame(reply.json()["predictions"]), stock.predict(frame)):
        assert result.score[0] == pytest.approx(score)
        assert result.error.notna().tolist() == [False, True, True, True]

    binary = pd.DataFrame({"image": [encoded(picture()), None]})
    parquet = {"content-type": "application/vnd.apache.parquet"}
    reply = client.post("/invocations", content=binary.to_parquet(), headers=parquet)
    for result in (pd.DataFrame(reply.json()["predictions"]), stock.predict(binary)):
        assert (result.score[0], result.error[1]) == (pytest.approx(score), "`image` is null.")
    assert stock.predict(pd.DataFrame({"image": [picture()]})).score[0] == pytest.approx(score)


def test_stoker_score_takes_a_folder_or_a_table_of_paths(model, saved, vit, tiny, tmp_path, logs):
    def score(uri, source, output, *options):
        arguments = ["score", uri, str(source), str(tmp_path / output), *options]
        return CliRunner().invoke(main, arguments, catch_exceptions=False)

    (folder := tmp_path / "photos/May 2026").mkdir(parents=True)
    others = {"broken.jpg": b"\xff\xd8", "._plain.jpg": b"", "notes.txt": b""}
    for name, content in (files() | others).items():
        (folder / name).write_bytes(content)
    wanted = dict(zip(files(), model.predict(FILES).score, strict=True))
    assert score(saved(vit), folder.parent, "all.csv").exit_code == 1
    result = pd.read_csv(tmp_path / "all.csv", index_col="image")
    assert result.index.tolist() == [f"May 2026/{n}" for n in sorted([*files(), "broken.jpg"])]
    assert "damaged" in result.error["May 2026/broken.jpg"]
    assert {n: result.score[f"May 2026/{n}"] for n in wanted} == pytest.approx(wanted)
    assert any("1 other file(s) are not read" in line for line in logs)

    (table := folder / "list.csv").write_text("Photo\ngrey.png\n")
    assert score(saved(vit), table, "one.parquet", "--column", "Photo").exit_code == 0
    assert pd.read_parquet(tmp_path / "one.parquet").score[0] == pytest.approx(wanted["grey.png"])
    assert "reads no images" in score(saved(tiny("bert")), folder, "none.csv").output


def test_a_trace_does_not_hold_the_image(model, tracking):
    model.predict_fn()(image=encoded(picture()))
    (span,) = mlflow.get_trace(mlflow.get_last_active_trace_id(), flush=True).data.spans
    assert span.inputs == {"image": f"<bytes of length {len(encoded(picture())):,}>"}


def test_it_is_stored_with_its_processor_and_requires_pillow(saved, vit, tiny):
    stored = Path(saved(vit))
    declared = (stored / "artifacts/checkpoint/preprocessor_config.json").read_text()
    assert json.loads(declared)["size"] == {"height": 32, "width": 32}
    assert "pillow==" in (stored / "requirements.txt").read_text()
    assert "pillow" not in Path(saved(tiny()), "requirements.txt").read_text()
    assert stoker.plan(stored).fits


def test_pipelines_and_their_logged_models_convert(vit, score, tmp_path):
    pipeline = transformers.pipeline("image-classification", str(vit))
    mlflow.transformers.save_model(pipeline, tmp_path / "old", pip_requirements=[])
    pair = pipeline.model, pipeline.image_processor
    for index, source in enumerate((tmp_path / "old", pipeline, pair)):
        stoker.save_model(source, tmp_path / str(index), input_example=picture())
        with stoker.load_model(tmp_path / str(index)) as model:
            assert model.predict(picture()).score[0] == pytest.approx(score)


def test_what_does_not_apply_is_refused(vit, tiny, tmp_path):
    refused = [
        (vit, {"task": "text-classification"}, "Use image-classification"),
        (vit, {"max_context": 8}, "`max_context` does not apply"),
        (tiny(), {"task": "image-classification"}, "no trained head that classifies images"),
        (tiny(), {"task": EMBED}, "no encoder of images"),
    ]
    for source, arguments, words in refused:
        with pytest.raises(stoker.StokerError, match=words):
            stoker.save_model(source, tmp_path / "model", **arguments)


@pytest.mark.slow
def test_real_models_equal_their_pipelines(saved):
    for source, compare in (
        ("google/vit-base-patch16-224", assert_labels_as_pipeline),
        ("facebook/dinov2-small", assert_embeddings_as_pipeline),
    ):
        with stoker.load_model(saved(source)) as model:
            compare(model, source, FILES[:3])
