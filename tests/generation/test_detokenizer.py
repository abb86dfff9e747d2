import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers

from mlflow_stoker import InputError
from mlflow_stoker.generation.detokenizer import Detokenizer, TokenBytes
from mlflow_stoker.generation.grammar import Grammars
from mlflow_stoker.preprocess.prompts import Renderer
from tests.support.tiny import byte_tokenizer


def sentencepiece_like():
    """Llama 2's kind: a leading space that decoding strips, and a fallback to bytes."""
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", "a", "b", "ab", "▁a", "▁ab"]
    merges = [("a", "b"), ("▁", "ab"), ("▁", "a")]
    tokenizer = Tokenizer(
        models.BPE({p: i for i, p in enumerate(pieces)}, merges, byte_fallback=True)
    )
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    return tokenizer


TOKENIZERS = [byte_tokenizer().backend_tokenizer, sentencepiece_like()]
letters = st.sampled_from("ab 🦊猫é\n") | st.characters(codec="utf-8", exclude_characters="▁<")


def write(tokenizer, prompt, tokens, stops=()):
    detokenizer, chunks = Detokenizer(tokenizer, prompt, stops), []
    for token in tokens:
        chunks.append(detokenizer.push(token))
        if detokenizer.stopped:
            break
    chunks.append(detokenizer.flush())
    assert "".join(chunks) == detokenizer.text
    return detokenizer.text


@settings(max_examples=500)
@given(
    st.sampled_from(TOKENIZERS),
    st.sampled_from(["a", "🦊猫🦊猫🦊猫", "b "]),
    st.text(letters, max_size=30),
    st.lists(st.text(letters, min_size=1, max_size=3), max_size=3),
)
def test_chunks_join_to_the_text_before_the_first_stop(tokenizer, prompt, text, stops):
    def encode(value):
        return tokenizer.encode(value, add_special_tokens=False).ids

    hits = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
    expected = text[: min(hits)[1]] if hits else text
    assert write(tokenizer, encode(prompt), encode(text), stops) == expected


@given(st.lists(st.integers(3, 258), max_size=20))
def test_any_bytes_decode_as_they_would_at_once(tokens):
    assert write(TOKENIZERS[0], [], tokens) == TOKENIZERS[0].decode(tokens)


def test_a_stray_byte_loses_no_text():
    tokenizer = TOKENIZERS[1]
    tokens = [*"猫".encode(), 0xFF, *tokenizer.encode("ab ab").ids]
    assert write(tokenizer, [], tokens) == "猫\ufffdab ab"


@pytest.mark.parametrize(
    ("stop", "expected"),
    [("</s>", "a"), ("a</s>", ""), ("</s>b", "a"), ("</", "a"), ("ab", ""), ("</s>c", "ab")],
)
def test_stops_are_seen_with_special_tokens_and_without(stop, expected):
    tokens = TOKENIZERS[0].encode("a</s>b", add_special_tokens=False).ids
    assert write(TOKENIZERS[0], [], tokens, [stop]) == expected


@pytest.mark.parametrize("prompt", ["b\ufffd", "\ufffd", "\ufffd" * 9, "b\ufffd ", "b" + "<e>" * 9])
def test_the_leading_space_survives_any_end_of_the_prompt(prompt):
    tokenizer = sentencepiece_like()
    tokenizer.add_special_tokens(["<e>"])
    assert write(tokenizer, tokenizer.encode(prompt).ids, tokenizer.encode(" ab").ids) == " ab"


@given(st.sampled_from(TOKENIZERS), st.text(letters, max_size=20), st.integers(1, 20))
def test_a_tokens_offset_is_that_of_its_character_whatever_is_held(tokenizer, text, held):
    text = text.replace("\ufffd", "")
    detokenizer = Detokenizer(tokenizer, tokenizer.encode("a").ids, [text[:held] + "<never>"])
    encoding = tokenizer.encode(text, add_special_tokens=False)
    for token, (start, _) in zip(encoding.ids, encoding.offsets, strict=True):
        detokenizer.push(token)
        assert detokenizer.offset == start


def token_bytes(tokenizer):
    return TokenBytes(tokenizer, Grammars(tokenizer, 0, []).table)


def test_each_byte_has_a_token_that_spells_it():
    for tokenizer in (byte_tokenizer().backend_tokenizer, sentencepiece_like()):
        spelt = set(map(token_bytes(tokenizer), range(tokenizer.get_vocab_size())))
        assert spelt >= {bytes([byte]) for byte in range(256)}


def test_tokens_keep_their_leading_space():
    pieces = ["<pad>", "</s>", "<unk>", "▁", "▁true", "true"]
    t5 = transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0)
    spelt = token_bytes(t5.backend_tokenizer)
    assert [spelt.text(id) for id in range(6)] == [piece.replace("▁", " ") for piece in pieces]
    indented = sentencepiece_like()
    indented.add_tokens(["▁▁"])
    assert token_bytes(indented)(indented.token_to_id("▁▁")) == b"  "


def renderer(truncation="error", context=64):
    return Renderer.of(byte_tokenizer(), context, truncation, seq2seq=False)


def test_bos_is_added_once():
    chat = renderer().chat([{"role": "user", "content": "Hi"}], None)
    for prompt in (chat, renderer().raw("Hi", None), renderer().raw("<s>Hi", None)):
        assert prompt.tokens[0] == 1
        assert prompt.tokens.count(1) == 1


@pytest.mark.parametrize(
    ("side", "kept"), [("left", "x" * 14 + "END"), ("right", "START" + "x" * 12)]
)
def test_truncation_cuts_the_text_and_spares_the_template(side, kept):
    turns = [
        {"role": "system", "content": "S"},
        {"role": "user", "content": f"START{'x' * 5000}END"},
    ]
    prompt = renderer(side).chat(turns, 18)
    assert prompt.truncated
    assert TOKENIZERS[0].decode(prompt.tokens) == f"[system]S\n[user]{kept}\n[assistant]"
    assert len(prompt.tokens) == 64 - 18


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    ("context", "length", "room"),
    [(2048, 3000, 256), (512, 600, 256), (64, 99, 32), (64, 63, 32), (64, 56, 8), (2, 9, 1)],
)
def test_truncation_leaves_room_for_an_answer(side, context, length, room):
    fitter, turn = renderer(side, context), {"role": "user", "content": "x" * (length - 19)}
    prompts = [fitter.tokens([9] * length, None)]
    if context > 2:
        prompts += [fitter.raw("x" * (length - 1), None), fitter.chat([turn], None)]
    for prompt in prompts:
        assert (fitter.room_after(prompt), prompt.truncated) == (room, length + room > context)


def test_a_long_system_message_leaves_a_share_to_both_question_and_answer():
    turns = [{"role": "system", "content": "S" * 72}, {"role": "user", "content": "x" * 500}]
    prompt = renderer("right", 200).chat(turns, None)
    assert (TOKENIZERS[0].decode(prompt.tokens).count("x"), len(prompt.tokens)) == (25, 125)


def test_truncation_never_leaves_an_empty_question():
    with pytest.raises(InputError, match="take them all"):
        renderer("left").chat([{"role": "user", "content": "question"}], 60)


def test_a_template_that_raises_is_the_rows_error():
    tokenizer = byte_tokenizer("{{ raise_exception('roles must alternate') }}")
    with pytest.raises(InputError, match="roles must alternate"):
        Renderer.of(tokenizer, 64, "error", seq2seq=False).chat(
            [{"role": "user", "content": "a"}], 1
        )
