import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from moelm.data.tokenizer import TextStream, Tokenizer


@given(st.text())
def test_any_text_round_trips_and_its_labels_rebuild_it(data, text):
    ids = data.tokenizer.encode(text + "é🦉猫")
    pieces = data.tokenizer.pieces(ids)
    assert len(pieces) == len(ids)
    assert data.tokenizer.decode(ids) == "".join(pieces) == text + "é🦉猫"


@settings(max_examples=300)
@given(st.lists(st.integers(1, 299)))
def test_streamed_chunks_join_to_the_full_decode_even_for_broken_bytes(data, ids):
    assert "".join(data.tokenizer.pieces(ids)) == data.tokenizer.decode(ids)


def test_an_existing_tokenizer_gains_an_end_of_text_loses_its_truncation_and_keeps_its_spaces(tmp_path):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁a": 0, "▁b": 1}, unk_token="▁a"))
    backend.pre_tokenizer, backend.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    backend.enable_truncation(2)
    backend.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer.load(str(tmp_path))
    assert (tokenizer.end_of_text, tokenizer.size, tokenizer.encode("a b a")) == (2, 3, [0, 1, 0])
    assert TextStream(tokenizer, after=[0]).push(1) == " b"
