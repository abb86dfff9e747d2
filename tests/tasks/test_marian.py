"""Marian, whose tokenizer transformers has only in Python."""

import json
import random

import pytest
import sentencepiece
import transformers

import mlflow_stoker as stoker
from tests.support.tiny import tiny_model

TEXTS = ["the cat sat", ">>de<< a  ﬁne\tdog 猫猫 k ", "dog</s>cat", "tide " * 30]
LANGUAGES = {"source": "the a cat dog sat fine tide on", "target": "der die hund katze saß flut"}


def write_marian(folder, **options):
    pieces, choose = ["</s>", "<unk>", ">>de<<"], random.Random(0)
    for side, words in LANGUAGES.items():
        lines = (" ".join(choose.choices(words.split(), k=6)) for _ in range(50))
        with (folder / f"{side}.spm").open("wb") as file:
            sizes = {"vocab_size": 40, "hard_vocab_limit": False, "minloglevel": 2}
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=lines, model_writer=file, **sizes, **options
            )
        own = sentencepiece.SentencePieceProcessor(str(folder / f"{side}.spm"))
        pieces += map(own.id_to_piece, range(3, len(own)))
    vocabulary = {piece: id for id, piece in enumerate(dict.fromkeys([*pieces, "<pad>"]))}
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    files = (str(folder / name) for name in ("source.spm", "target.spm", "vocab.json"))
    tokenizer, pad = transformers.MarianTokenizer(*files), len(vocabulary) - 1
    tokenizer.save_pretrained(folder)
    ids = {"pad_token_id": pad, "decoder_start_token_id": pad, "eos_token_id": 0}
    model = tiny_model("marian", vocab_size=pad + 1, decoder_vocab_size=pad + 1, **ids)
    model.generation_config.bad_words_ids = [[pad]]
    model.save_pretrained(folder)
    return model, tokenizer


def test_it_translates_as_transformers_does(tmp_path):
    (source := tmp_path / "source").mkdir()
    stock, tokenizer = write_marian(source)
    stoker.save_model(source, tmp_path / "model")
    with stoker.load_model(tmp_path / "model") as model:
        result = model.predict(TEXTS, {"max_tokens": 8})
    inputs = [tokenizer(text, return_tensors="pt") for text in TEXTS]
    outputs = [stock.generate(**each, max_new_tokens=8)[0] for each in inputs]
    assert list(result.prompt_tokens) == [each.input_ids.shape[1] for each in inputs]
    assert list(result.text) == tokenizer.batch_decode(outputs, skip_special_tokens=True)
    assert result.text.nunique() > 1


def test_a_tokenizer_that_cannot_be_converted_is_refused(tmp_path):
    write_marian(tmp_path, model_type="bpe")
    with pytest.raises(stoker.CheckpointError, match="unigram"):
        stoker.save_model(tmp_path, tmp_path / "model")
