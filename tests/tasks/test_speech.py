"""Transcribing, against transformers' pipeline."""

import base64
import re
import shutil
import tracemalloc
from functools import partial
from pathlib import Path

import mlflow
import numpy as np
import openai
import pandas as pd
import pytest
import torch
import transformers
from click.testing import CliRunner
from fastapi.testclient import TestClient
from openai.types.audio import TranscriptionVerbose
from safetensors.torch import load_file, save_file

import mlflow_stoker as stoker
from benchmarks.workloads import spoken_sentences
from mlflow_stoker.cli import main
from mlflow_stoker.loader import encoder_decoder_passes
from mlflow_stoker.preprocess.audio import read_audio
from mlflow_stoker.services.speech import windows
from tests.support.audio import (
    RATE,
    flac_claiming,
    muxed,
    recorded,
    tune,
    wav_claiming,
    write_ctc,
    write_whisper,
)
from tests.support.engine import report_of
from tests.support.internals import make_app, scorer_of, smoke_test

TASK = "automatic-speech-recognition"
WHISPER_TINY = "openai/whisper-tiny"
SHORT = [tune(seconds, seed) for seed, seconds in enumerate((0.3, 1, 2, 1.5, 1))]
LONG = [tune(2.1), tune(7, 1)]


def assert_as_pipeline(model, source, clips, params=None, **options):
    """The pipeline has no time for a segment that the model left open."""
    result, stock = model.predict(clips, params), transformers.pipeline(TASK, str(source))
    for row, clip in zip(result.itertuples(), clips, strict=True):
        wanted = stock(clip, **options)
        assert (row.error, row.text) == (None, wanted["text"])
        segments = getattr(row, "segments", ())
        for ours, chunk in zip(segments, wanted.get("chunks", ()), strict=True):
            assert ours["text"] == chunk["text"]
            for name, time in zip(("start", "end"), chunk["timestamp"], strict=True):
                assert ours[name] == time or (time is None and ours[name] >= ours["start"])
    return result


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    return write_whisper(tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="module")
def model(saved, whisper):
    with stoker.load_model(saved(whisper)) as model:
        yield model


def test_short_clips_get_the_pipelines_text(model, whisper):
    assert model.task == TASK
    assert report_of(model).compiled and report_of(model).path == "continuous"
    result = assert_as_pipeline(model, whisper, SHORT)
    assert list(result) == ["text", "error"]
    assert result.text.nunique() > 2
    smoke_test(model)


def test_clips_of_any_length_get_the_pipelines_timestamps(model, whisper):
    clips = [SHORT[0], *LONG, SHORT[1]]
    result = assert_as_pipeline(model, whisper, clips, {"timestamps": True}, return_timestamps=True)
    assert len(result.segments[2]) > 3
    assert model.predict(LONG).text.tolist() == result.text[1:3].tolist()


def test_language_beams_and_prompt_are_those_of_generate(model, whisper):
    params = {"language": "German", "num_beams": 1}
    assert_as_pipeline(model, whisper, SHORT[:2], params, generate_kwargs=params)
    ids = transformers.AutoTokenizer.from_pretrained(whisper).get_prompt_ids("Ok", "pt")
    options = {"generate_kwargs": {"prompt_ids": ids}, "return_timestamps": True}
    assert_as_pipeline(model, whisper, LONG, {"prompt": "Ok", "timestamps": True}, **options)
    result = model.predict([{"audio": SHORT[1], "language": code} for code in ("en", "fr", "xx")])
    wanted = [model.predict(SHORT[1], {"language": code}).text[0] for code in ("en", "fr")]
    assert result.text[:2].tolist() == wanted != wanted[::-1]
    assert "does not know the `language` 'xx'" in result.error[2]
    with pytest.raises(stoker.InputError, match="Shorten it"):
        model.predict(SHORT[0], {"prompt": "a" * 20})
    with pytest.raises(stoker.InputError, match=r"num_beams.*32"):
        model.predict(SHORT[0], {"num_beams": 33})


def test_translation_is_that_of_generate(model, whisper, saved, tmp_path):
    asked = {"generate_kwargs": {"task": "translate", "num_beams": 7}}
    result = assert_as_pipeline(model, whisper, SHORT, {"translate": True, "num_beams": 7}, **asked)
    assert result.text.tolist() != model.predict(SHORT, {"num_beams": 7}).text.tolist()
    http, wav = TestClient(make_app(model)), recorded(SHORT[1])
    client = openai.OpenAI(api_key="-", base_url="http://testserver/v1", http_client=http)
    reply = client.audio.translations.create(model="whisper-1", file=("a.wav", wav))
    assert reply.text == model.predict(wav, {"translate": True}).text[0]
    english = write_whisper(tmp_path, is_multilingual=False, lang_to_id=None)
    with stoker.load_model(saved(english)) as own, pytest.raises(stoker.InputError, match="cannot"):
        own.predict(SHORT[0], {"translate": True})


@pytest.mark.parametrize(
    "settings",
    [
        {"max_sequences": 3},
        {"kv_cache_memory": "200KiB", "prefix_cache": False},
        {"backend": "reference"},
    ],
    ids=str,
)
def test_clips_get_the_same_text_however_they_are_batched(model, whisper, saved, settings):
    with stoker.load_model(saved(whisper), **settings) as other:
        assert report_of(other).path == "continuous"
        assert other.predict([*LONG, *SHORT]).equals(model.predict([*LONG, *SHORT]))


def test_a_small_cache_never_cuts_a_window_short(model, whisper):
    with pytest.raises(stoker.SettingsError, match=r"Raise it to \d+\.$") as refusal:
        stoker.plan(whisper, kv_cache_memory=1)
    least = int(re.search(r"Raise it to (\d+)", str(refusal.value))[1])
    assert stoker.plan(whisper, kv_cache_memory=least).max_context == model.plan.max_context


@pytest.mark.parametrize("setting", [{"max_context": 8}, {"truncation": "error"}])
def test_a_plan_refuses_the_settings_for_text_that_a_load_would(whisper, setting):
    with pytest.raises(stoker.SettingsError, match="does not apply to a model of speech"):
        stoker.plan(whisper, **setting)


def test_a_model_with_no_graph_goes_through_generate(model, whisper, saved, monkeypatch):
    monkeypatch.setattr(encoder_decoder_passes, "record_cross_decoder", None)
    with stoker.load_model(saved(whisper)) as other:
        assert report_of(other).path == "generate"
        assert other.predict([*LONG, *SHORT]).equals(model.predict([*LONG, *SHORT]))
        ours, theirs = (verbose(each, LONG[0]) for each in (other, model))
    figures = [[own.avg_logprob for own in reply] for reply in (ours, theirs)]
    assert figures[0] == pytest.approx(figures[1], abs=1e-3)


@pytest.mark.parametrize(
    "generation",
    [
        {"is_multilingual": False, "lang_to_id": None, "forced_decoder_ids": [[1, 265]]},
        {"language": "french", "task": "translate", "num_beams": 2, "max_new_tokens": 5},
        {"forced_decoder_ids": None, "return_timestamps": True},
        {"eos_token_id": [256], "temperature": [0.0, 0.2], "compression_ratio_threshold": 0.1},
    ],
)
def test_the_generation_config_is_obeyed(saved, tmp_path, generation):
    with stoker.load_model(saved(write_whisper(tmp_path, **generation)), backend="reference") as m:
        assert_as_pipeline(
            m, tmp_path, SHORT[:2], {"timestamps": "return_timestamps" in generation}
        )


def verbose(model, clip, **fields):
    app = make_app(model)
    form = {"model": "any", "response_format": "verbose_json", **fields}
    files = {"file": ("a.wav", recorded(clip, subtype="FLOAT"))}
    reply = TestClient(app).post("/v1/audio/transcriptions", data=form, files=files)
    return TranscriptionVerbose.model_validate(reply.json()).segments


@pytest.mark.parametrize("beams", [1, 3])
def test_a_segments_figures_are_those_by_which_transformers_finds_silence(model, whisper, beams):
    stock, segments = (
        transformers.pipeline(TASK, str(whisper)),
        verbose(model, LONG[1], num_beams=beams),
    )
    assert [stock.tokenizer.decode(s.tokens) for s in segments] == [s.text for s in segments]
    assert len({s.seek for s in segments}) > 2

    def text(logprob, no_speech):
        options = {"logprob_threshold": logprob, "no_speech_threshold": no_speech}
        options |= {"num_beams": beams, "temperature": 0.0}
        return stock(SHORT[2], return_timestamps=True, generate_kwargs=options)["text"]

    first = verbose(model, SHORT[2], num_beams=beams)[0]
    logprob, no_speech = first.avg_logprob, first.no_speech_prob
    assert text(logprob + 1e-3, no_speech * 0.999) == ""
    assert text(logprob - 1e-3, no_speech * 0.999).startswith(first.text)
    assert text(logprob + 1e-3, no_speech * 1.001).startswith(first.text) and first.text


def test_silent_windows_are_skipped_and_later_times_count_them(model, saved, tmp_path):
    clip = np.concatenate([tune(2, seed) * (seed % 2) for seed in range(6)])
    decoded = verbose(model, clip)
    limits = {"logprob_threshold": 0.0, "no_speech_threshold": decoded[0].no_speech_prob * 0.9999}
    with stoker.load_model(saved(write_whisper(tmp_path, **limits))) as skipping:
        options = {"return_timestamps": True, "generate_kwargs": limits | {"temperature": 0.0}}
        wanted = transformers.pipeline(TASK, str(tmp_path))(clip, **options)["text"]
        assert skipping.predict(clip).text[0] == wanted != model.predict(clip).text[0]
        first = verbose(skipping, clip)[0]
        assert first.start >= first.seek / 100 >= 2


def test_a_window_is_told_of_the_last_if_the_config_says_so(model, saved, tmp_path):
    source = write_whisper(tmp_path, condition_on_prev_tokens=True, eos_token_id=[256])
    with stoker.load_model(saved(source)) as told:
        write_whisper(tmp_path, condition_on_prev_tokens=True)  # transformers fails on the list
        params, options = {"timestamps": True}, {"return_timestamps": True}
        result = assert_as_pipeline(told, source, LONG, params, **options)
        assert result.text[1] != model.predict(LONG[1]).text[0]
        ids = transformers.AutoTokenizer.from_pretrained(source).get_prompt_ids("Ok", "pt")
        options["generate_kwargs"] = {"prompt_ids": ids}
        assert_as_pipeline(told, source, LONG[1:], params | {"prompt": "Ok"}, **options)


def test_a_long_spectrogram_is_the_same_in_pieces(model, whisper, monkeypatch):
    monkeypatch.setattr(windows, "_PIECE", 150)
    processor = transformers.AutoFeatureExtractor.from_pretrained(whisper)
    for length in (72_000, 72_170, 80_123):
        clip = tune(6)[:length] * np.linspace(1, 0, length, dtype=np.float32) ** 8
        whole = processor(clip, sampling_rate=RATE, truncation=False, padding="longest")
        ours = scorer_of(model).task._transcriber._model._features(clip)
        np.testing.assert_allclose(ours, whole.input_features, atol=1e-5)


def test_a_ctc_model_equals_its_pipeline_in_chunks(saved, tmp_path):
    with stoker.load_model(saved(write_ctc(tmp_path))) as model:
        assert len(assert_as_pipeline(model, tmp_path, SHORT[1:3]).text[1]) > 5
        options = {"return_timestamps": "word", "chunk_length_s": 30}
        assert_as_pipeline(model, tmp_path, [tune(55), SHORT[2]], {"timestamps": True}, **options)
        word = verbose(model, SHORT[1])[0]
        stock = transformers.pipeline(TASK, str(tmp_path))
        inputs = stock.feature_extractor(SHORT[1], sampling_rate=RATE, return_tensors="pt")
        logprobs = stock.model(**inputs).logits[0].detach().log_softmax(-1).numpy()
        own = logprobs[round(10 * word.start) : round(10 * word.end)]
        assert stock.tokenizer.decode(word.tokens, group_tokens=False) == word.text
        assert word.avg_logprob == pytest.approx(own.max(-1).mean(), abs=1e-4)
        assert word.no_speech_prob == pytest.approx(np.exp(own[:, 0].sum()), rel=1e-3)
        assert "needs 0.1 or more" in model.predict(tune(0.01)).error[0]
        smoke_test(model)
        with pytest.raises(stoker.InputError, match="`language` does not apply"):
            model.predict(SHORT[0], {"language": "en"})


@pytest.mark.parametrize(
    ("rate", "channels", "kind", "subtype", "error"),
    [
        (16_000, 1, "WAV", "FLOAT", 0),
        (8_000, 1, "WAV", "ULAW", 0.01),
        (44_100, 2, "WAV", "PCM_24", 1e-3),
        (96_000, 6, "WAVEX", None, 1e-3),
        (22_050, 2, "FLAC", None, 1e-3),
        (11_025, 1, "AIFF", None, 1e-3),
        (44_100, 2, "MP3", None, 0.01),
        (48_000, 1, "OGG", "OPUS", 0.02),
    ],
)
def test_any_rate_and_channels_are_the_same_audio(rate, channels, kind, subtype, error):
    gains = np.linspace(0.5, 1.5, channels) if channels > 1 else [1]
    content = recorded(tune(5, rate=rate)[:, None] * gains, rate, kind, subtype)
    assert (read_audio(content, "audio", RATE, 60) - tune(5)).std() <= error


def test_every_form_of_a_cell_is_the_same_audio(model, tmp_path):
    clip, path = SHORT[1], tmp_path / "a call.wav"
    path.write_bytes(wav := recorded(clip, subtype="FLOAT"))
    cells = [
        *(wav, {"bytes": wav, "path": None}, path, str(path), base64.b64encode(wav).decode()),
        *(clip, clip.tolist(), torch.tensor(clip), np.stack([clip] * 2), np.stack([clip] * 2, 1)),
        *({"raw": clip, "sampling_rate": RATE}, {"array": clip, "sampling_rate": RATE, "path": ""}),
    ]
    texts = model.predict(pd.DataFrame({"audio": pd.Series(cells, dtype=object)})).text
    assert set(texts) == {*model.predict(clip).text, *model.predict(clip.tolist()).text}
    assert texts.nunique() == 1
    resampled = read_audio({"raw": tune(1, rate=8000), "sampling_rate": 8000}, "audio", RATE, 9)
    assert (resampled - tune(1)).std() < 0.01
    for streamed in (wav_claiming(0x7FFFF000), wav_claiming(2**32 - 1), flac_claiming(0)):
        assert (read_audio(streamed, "audio", RATE, 9) - tune(1)).std() < 1e-4


def test_a_bad_cell_is_its_rows_error(model):
    bad = [
        (None, "is null"),
        (b"\0\0\0\x20ftypM4A " + bytes(99), "such as M4A"),
        (recorded(tune(1))[:9000], "cut short: it has 0.28 s of the 1.00 s"),
        (recorded(tune(1), kind="AIFF")[:9000], "cut short"),
        (recorded(tune(2), kind="FLAC")[:9000], "damaged"),
        (recorded(tune(0)), "no samples"),
        (recorded(tune(1), 100), "sampling rate 100"),
        ("https://example.invalid/call.wav", "none is ever fetched"),
        (np.ones(99, np.int16), "Divide 16-bit samples"),
        (np.full(99, np.nan), "NaN"),
        ({"raw": SHORT[0], "sampling_rate": "fast"}, "sampling rate 'fast'"),
    ]
    result = model.predict([{"audio": cell} for cell, _ in bad] + [{"audio": SHORT[0]}])
    for error, (_, words) in zip(result.error, bad, strict=False):
        assert words in error
    assert result.text.iloc[-1] == model.predict(SHORT[0]).text[0]


def test_ten_hours_are_refused_from_the_header(model):
    claims = [flac_claiming(36_000), wav_claiming(36_000 * 2 * RATE)]
    with pytest.raises(stoker.InputError, match="too long"):  # where no header tells
        read_audio(flac_claiming(0), "audio", RATE, 0.5)
    tracemalloc.start()
    errors, (_, peak) = model.predict(claims).error, tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert errors.str.contains("max_audio_seconds=3,600, and it has 36,000").all()
    assert peak < 10 * 2**20


def test_logits_that_are_nan_fail_the_row(whisper, saved, tmp_path):
    weights = load_file(shutil.copytree(whisper, tmp_path / "m") / "model.safetensors")
    weights["model.decoder.embed_positions.weight"][5] = torch.nan
    save_file(weights, tmp_path / "m/model.safetensors")
    with stoker.load_model(saved(tmp_path / "m")) as model:
        assert "NaN" in model.predict(SHORT[0]).error[0]


def test_stoker_score_takes_a_folder(model, saved, whisper, tmp_path):
    (folder := tmp_path / "calls").mkdir()
    clips = {"a.WAV": recorded(SHORT[1]), "b.flac": recorded(LONG[0], kind="FLAC"), "c.m4a": b"x"}
    clips |= {"d.m4a": muxed(1, "ipod", "aac"), "e.webm": muxed(1, "webm", "libopus")}
    for name, content in clips.items():
        (folder / name).write_bytes(content)
    arguments = [saved(whisper), str(folder), str(tmp_path / "out.parquet")]
    CliRunner().invoke(main, ["score", *arguments, "--param", "timestamps=true"], None, None, False)
    result = pd.read_parquet(tmp_path / "out.parquet")
    wanted = model.predict(list(clips.values()), {"timestamps": True})
    assert result.audio.tolist() == list(clips)
    assert list(map(list, result.segments)) == wanted.segments.tolist()
    assert result.error.notna().tolist() == [False, False, True, False, False]


def test_it_is_stored_with_its_processor_and_requires_pyav(model, saved, whisper, tiny):
    required = Path(saved(whisper), "requirements.txt").read_text()
    assert ("\nav==" in required, "soxr==" in required, "pillow" in required) == (1, 1, 0)
    assert "soxr" not in Path(saved(tiny()), "requirements.txt").read_text()
    clips = pd.DataFrame({"audio": [recorded(SHORT[1])]})
    assert mlflow.pyfunc.load_model(saved(whisper)).predict(clips).equals(model.predict(clips))
    few, many = (stoker.plan(saved(whisper), max_sequences=rows) for rows in (1, 4))
    assert few.devices[0].activations < many.devices[0].activations


def test_pipelines_and_their_logged_models_convert(model, whisper, tmp_path):
    pipeline, clip = transformers.pipeline(TASK, str(whisper)), recorded(SHORT[1])
    mlflow.transformers.save_model(pipeline, tmp_path / "old", pip_requirements=[])
    pair = pipeline.model, transformers.AutoProcessor.from_pretrained(whisper)
    for index, source in enumerate((tmp_path / "old", pipeline, pair)):
        stoker.save_model(source, tmp_path / str(index), input_example=None if index else clip)
        with stoker.load_model(tmp_path / str(index)) as converted:
            assert converted.predict(clip).text[0] == model.predict(clip).text[0]


def test_what_does_not_apply_is_refused(whisper, tiny, tmp_path):
    refused = [
        (whisper, {"task": "text-generation"}, f"Use {TASK}"),
        (whisper, {"truncation": "left"}, "`truncation` does not apply"),
        (tiny("t5"), {"task": TASK}, "cannot transcribe"),
    ]
    for source, arguments, words in refused:
        with pytest.raises(stoker.StokerError, match=words):
            stoker.save_model(source, tmp_path / "model", **arguments)


@pytest.mark.slow
def test_whisper_tiny_equals_its_pipeline(saved):
    said = spoken_sentences()
    with stoker.load_model(saved(WHISPER_TINY)) as model:
        result = assert_as_pipeline(model, WHISPER_TINY, [said[0], said[15]])
        assert "change the address" in result.text[0]
        clips = [said[1], said[:7].ravel()]
        assert_as_pipeline(model, WHISPER_TINY, clips, {"timestamps": True}, return_timestamps=True)
        stereo = {"raw": np.stack([said[0]] * 2), "sampling_rate": RATE}
        mp3 = recorded(np.stack([read_audio(stereo, "", 44_100, 9)] * 2, 1), 44_100, "MP3")
        assert model.predict(mp3).text[0] == result.text[0]


@pytest.mark.slow
def test_wav2vec2_equals_its_pipeline(saved):
    source, options = "facebook/wav2vec2-base-960h", {"return_timestamps": "word"}
    with stoker.load_model(saved(source)) as model:
        assert_as_pipeline(model, source, [spoken_sentences()[0]], {"timestamps": True}, **options)


def test_openais_client_transcribes(model):
    app = make_app(model)
    http, path = TestClient(app), "/v1/audio/transcriptions"
    client = openai.OpenAI(api_key="-", base_url="http://testserver/v1", http_client=http)
    wav = recorded(LONG[1])
    create = partial(client.audio.transcriptions.create, model="whisper-1", file=("a.wav", wav))
    (row,) = model.predict(wav, {"timestamps": True, "language": "fr"}).itertuples()
    assert create(language="fr", temperature=0, stream=False).text == row.text
    assert create(language="fr", response_format="text") == f"{row.text.strip()}\n"
    whole = create(
        language="fr", response_format="verbose_json", timestamp_granularities=["segment"]
    )
    TranscriptionVerbose.model_validate(whole.to_dict())
    assert (whole.language, whole.duration) == ("french", 7)
    assert [(s.start, s.end, s.text) for s in whole.segments] == [
        tuple(segment.values()) for segment in row.segments
    ]
    first = next(segment for segment in row.segments if segment["text"].strip())
    cue = f"00:00:{first['start']:06.3f} --> 00:00:{first['end']:06.3f}\n"
    assert create(language="fr", response_format="vtt").startswith(f"WEBVTT\n\n{cue}")
    assert create(language="fr", response_format="srt").startswith(f"1\n{cue.replace('.', ',')}")
    for fields, words in (
        ({"temperature": 0.5}, "temperature"),
        ({"extra_body": {"num_beams": 33}}, "num_beams.*32"),
        ({"stream": True}, "`stream` is not supported"),
        ({"timestamp_granularities": ["word"]}, "timestamp_granularities"),
        ({"file": ("a.wav", b"[" * 99)}, "`file` is damaged"),
        ({"file": ("a.flac", flac_claiming(36_000))}, "too long"),
    ):
        with pytest.raises(openai.BadRequestError, match=words):
            create(**fields)
    named = http.post(path, data={"file": __file__}, files={"model": (None, "any")})
    assert "not valid base64" in named.text
    assert http.post(path, json={}).status_code == 415
    for kind in ("multipart/form-data", "multipart/form-data; boundary=x"):
        assert http.post(path, content=wav, headers={"content-type": kind}).status_code == 400
    described = http.get("/openapi.json").json()["paths"]
    assert "multipart/form-data" in described[path]["post"]["requestBody"]["content"]
    assert http.post("/v1/chat/completions", json={}).status_code == 400


def test_floats_on_the_scale_of_16_bit_samples_are_refused(model):
    loud = tune(1) * 32767
    cells = [loud, recorded(loud, subtype="FLOAT"), 1.2 * tune(1) / np.abs(tune(1)).max()]
    *refused, overshooting = model.predict([{"audio": cell} for cell in cells]).error
    assert all("Divide 16-bit samples" in error for error in refused) and overshooting is None
