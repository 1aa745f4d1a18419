import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from replique.core.vocabulary import Vocabulary
from replique.errors import StartupError

SPACES = decoders.Replace("▁", " ")


def read(folder, pieces, **components):
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    for name, component in components.items():
        setattr(tokenizer, name, component)
    tokenizer.save(str(folder / "tokenizer.json"))
    return Vocabulary.from_folder(folder).tokens


def test_byte_level_pieces_are_the_bytes_that_the_library_encodes(tmp_path):
    text = "".join(map(chr, [*range(0x800), 0x800, 0xFFFF, 0x10000, 0x10FFFF]))
    [(pieces, _)] = pre_tokenizers.ByteLevel(False, use_regex=False).pre_tokenize_str(text)
    assert read(tmp_path, [pieces], decoder=decoders.ByteLevel()) == (text.encode(),)


@pytest.mark.parametrize(
    "components",
    [
        {"decoder": decoders.Metaspace()},
        {"decoder": decoders.Sequence([SPACES, decoders.ByteFallback(), decoders.Fuse()])},
        {"pre_tokenizer": pre_tokenizers.Metaspace()},
        {"normalizer": normalizers.Sequence([normalizers.Replace(" ", "▁")])},
    ],
)
def test_sentencepiece_is_known_by_any_of_its_steps(tmp_path, components):
    assert read(tmp_path, ["▁a", "<0x0A>"], **components) == (b" a", b"\n")


@pytest.mark.parametrize(
    ("decoder", "named"),
    [
        (decoders.WordPiece(), "WordPiece"),
        (decoders.BPEDecoder(), "BPEDecoder"),
        (decoders.Metaspace("_"), "Metaspace"),
        (decoders.Sequence([SPACES, decoders.Replace("@@", "")]), "@@"),
        (decoders.Sequence([decoders.ByteLevel(), decoders.CTC()]), "CTC"),
        (decoders.Fuse(), "neither byte-level nor SentencePiece"),
    ],
)
def test_a_decoder_that_is_not_known_is_refused(tmp_path, decoder, named):
    with pytest.raises(StartupError, match=named):
        read(tmp_path, ["a"], decoder=decoder)
