"""An encoder's tokens are the tokenizer's own, and cost no more than they must."""

import random
from functools import cache

import pytest
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers

from mlflow_stoker.cancellation import CancelScope, current_scope
from mlflow_stoker.errors import ClosedError, TooLongError
from mlflow_stoker.preprocess import windows
from mlflow_stoker.preprocess.encoder_input import EncoderInput
from mlflow_stoker.preprocess.tokenizer import copy_backend, encode_texts
from mlflow_stoker.preprocess.windows import BEGINS_WORD, END, ID, START, WindowSplitter
from tests.support.words import LENGTH, word_tokenizer

PARTS = [*"aab ", "the ", "Rome", " is", ". ", "\n\n", "   ", "é", "北", "🙂", "[SEP]", "a" * 150]
KINDS = ["wordpiece", "bytes", "unigram", "unsplit"]


def text_of(seed, parts):
    return "".join(random.Random(seed).choices(PARTS, [40] * (len(PARTS) - 1) + [1], k=parts))


@cache
def tokenizer_of(kind):
    if kind == "wordpiece":
        return word_tokenizer()
    options = {"vocab_size": 300, "special_tokens": ["[CLS]", "[SEP]"], "show_progress": False}
    if kind == "unigram":
        core, trainer = Tokenizer(models.Unigram()), trainers.UnigramTrainer(**options)
    else:
        core, trainer = Tokenizer(models.BPE()), trainers.BpeTrainer(**options)
    if kind == "bytes":
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        core.post_processor = processors.RobertaProcessing(("[SEP]", 1), ("[CLS]", 0))
    else:
        core.pre_tokenizer = pre_tokenizers.Metaspace(split=kind == "unigram")
        core.post_processor = processors.BertProcessing(("[SEP]", 1), ("[CLS]", 0))
    core.train_from_iterator([text_of(seed, 50) for seed in range(50)], trainer)
    names = ["input_ids", "token_type_ids"]
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, model_input_names=names)


@pytest.fixture
def read(monkeypatch):
    """The length of each text that is tokenized. Windows are found in small chunks."""
    lengths = []

    def counting(backend, texts, **options):
        lengths.extend(map(len, texts))
        return encode_texts(backend, texts, **options)

    monkeypatch.setattr("mlflow_stoker.preprocess.tokenizer.encode_texts", counting)
    for name, value in {"CHUNK": 512, "_MARGIN": 128}.items():
        monkeypatch.setattr(windows, name, value)
    return lengths


@pytest.mark.parametrize("kind", KINDS)
def test_a_text_read_in_chunks_has_the_tokens_of_the_whole(read, kind):
    tokenizer = tokenizer_of(kind)
    reader = WindowSplitter(tokenizer, LENGTH, None, len(tokenizer))
    for text in [*(text_of(seed, 1500) for seed in range(15)), f"a {'a' * 3001} b{' ' * 2000}b"]:
        (passage,) = reader.cover(text, 4, ["the"], long=1)
        whole = tokenizer(text, add_special_tokens=False, verbose=False).encodings[0]
        assert passage.tokens[:, ID].tolist() == whole.ids
        assert list(map(tuple, passage.tokens[:, [START, END]].tolist())) == whole.offsets
        assert passage.tokens[:, BEGINS_WORD].sum() == len(set(whole.word_ids))
        first = tokenizer("the", text, truncation="only_second", max_length=LENGTH).encodings[0]
        assert list(passage.inputs[0].tokens) == first.ids
        assert list(passage.inputs[0].segments) == first.type_ids


def test_a_long_text_is_read_once_and_in_parts_for_any_number_of_choices(read):
    text = "the example is in rome " * 200
    assert len(WindowSplitter(word_tokenizer(), LENGTH, None, 99).cover(text, 0, ["a"] * 50)) == 50
    assert max(read) <= 768 and sum(read) < 2 * len(text)


@pytest.mark.parametrize("kind", ["bytes", "unsplit"])
def test_an_endless_word_is_read_in_parts(read, kind):
    tokenizer, text = tokenizer_of(kind), "".join(random.Random(0).choices("aabé北", k=9000))
    (passage,) = WindowSplitter(tokenizer, LENGTH, None, len(tokenizer)).cover(text, 0)
    whole = copy_backend(tokenizer).encode(text, add_special_tokens=False)
    assert passage.tokens[:, ID].tolist() == whole.ids
    assert passage.tokens[:, BEGINS_WORD].sum() == 1
    assert max(read) <= 768


@pytest.mark.parametrize(("truncation", "choices"), [("error", 1), (None, 100)])
def test_a_refusal_does_not_wait_for_the_end_of_the_text(read, monkeypatch, truncation, choices):
    monkeypatch.setattr(windows, "_MOST_TOKENS", 10_000)
    with pytest.raises(TooLongError, match=r"max_context=32|10,000 tokens"):
        WindowSplitter(word_tokenizer(), LENGTH, truncation, 99).cover(
            "a " * 9999, None, ["a"] * choices
        )
    assert sum(read) < 2000


def test_a_long_text_is_refused_by_samples_and_taken_up_to_the_limit(read, monkeypatch):
    for name, value in {"_MOST_TOKENS": 10_000, "_SAMPLES": 8}.items():
        monkeypatch.setattr(windows, name, value)
    cover = WindowSplitter(word_tokenizer(), LENGTH, None, 99).cover
    with pytest.raises(TooLongError, match="10,000 tokens"):
        cover("a " * 12_000, 0)
    assert sum(read) < 600
    assert len(cover("a " * 9300, 0)[0].tokens) == 9300
    with pytest.raises(TooLongError, match="10,000 tokens"):  # its samples are all blank
        cover((" " * 64 + "a " * 2000) * 8, 0)


def test_reading_stops_when_the_call_does(read):
    chunks = WindowSplitter(word_tokenizer(), LENGTH, None, 99)._chunks("a " * 9999)
    previous = current_scope.set(scope := CancelScope())
    try:
        next(chunks)
        scope.cancel()
        with pytest.raises(ClosedError):
            next(chunks)
    finally:
        current_scope.reset(previous)


@pytest.mark.parametrize("kind", KINDS[:3])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("most", [15, 16])
def test_a_text_or_a_pair_is_truncated_as_by_the_tokenizer(kind, side, most):
    tokenizer = tokenizer_of(kind)
    ours = EncoderInput(tokenizer, most, side, len(tokenizer))
    whole, theirs = copy_backend(tokenizer), copy_backend(tokenizer)
    theirs.enable_truncation(most, direction=side)
    for seed in range(200):
        texts = [text_of(seed + at, random.Random(seed * 2 + at).randint(0, 16)) for at in (0, 1)]
        for given in (texts, texts[:1], texts[:1] * 2):
            expected, found = theirs.encode(*given), ours.encode(*given)
            assert (list(found.tokens), list(found.segments)) == (expected.ids, expected.type_ids)
            assert found.truncated == (len(whole.encode(*given)) > most)


@pytest.mark.parametrize("kind", KINDS[:3])
@pytest.mark.parametrize("side", ["left", "right"])
def test_little_more_of_a_long_text_is_tokenized_than_is_kept(read, kind, side):
    tokenizer, long = tokenizer_of(kind), text_of(0, 4500)
    ours, theirs = EncoderInput(tokenizer, 512, side, len(tokenizer)), copy_backend(tokenizer)
    theirs.enable_truncation(512, direction=side)
    offsets = copy_backend(tokenizer).encode(long, add_special_tokens=False).offsets
    assert ours.head(long, 500) == long[: offsets[500][0]]
    assert ours.encode(long).truncated
    assert max(read) < len(long) / 3
    for given in ([long], ["the", long], [long, long[:3000]], [long[:9000], long], [long] * 2):
        assert list(ours.encode(*given).tokens) == theirs.encode(*given).ids
    with pytest.raises(TooLongError, match="It has at least"):
        EncoderInput(tokenizer, 512, "error", len(tokenizer)).encode(long)


@pytest.mark.parametrize(
    ("text", "limit"),
    [("a" * 300_000, "262,144"), ("a " * 300_000, "16,384")],
    ids=["word", "many"],
)
def test_an_endless_word_and_too_many_windows_are_refused(text, limit):
    tokenizer = word_tokenizer()
    with pytest.raises(TooLongError, match=limit):
        windows.WindowSplitter(tokenizer, 32, None, len(tokenizer)).cover(text, None)
