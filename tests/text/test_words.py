import random

import pytest
import tokenizers
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers, processors

from replique.text import words
from replique.text.escaping import MARK
from replique.text.tokenizer import Tokenizer

PARTS = [
    *[" "] * 12,
    *"aB7.,:\"。の'/_~\n\r\t\x1c\x85\xa0\u2003\u3000\u0301é字😀",
    *"aB7()[]{}<>=-`*+&?!#\u3001\uff0c\uff1f\uff01\u0338",
    *("<a_b>", "[a]", "x_y", "word", "Z"),
    *("the", "'s", "123", "  ", "<s>", "<left>", "   x", MARK),
]


def byte_level(**options):
    return pre_tokenizers.ByteLevel(**{"add_prefix_space": False} | options)


def split(pattern):
    first = pre_tokenizers.Split(Regex(pattern), "isolated")
    return pre_tokenizers.Sequence([first, byte_level(use_regex=False)])


SPLITTERS = {
    "gpt2": byte_level(),
    "digits": pre_tokenizers.Sequence([pre_tokenizers.Digits(True), byte_level()]),
    **{name: split(pattern) for name, pattern in words.SPLIT_PATTERNS.items()},
}


def random_text(rng, parts):
    return "".join(rng.choices(PARTS, k=parts))


@pytest.fixture(scope="module")
def source():
    """Its merges cross words, so a cut in the wrong place changes the ids."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = byte_level(use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=1500, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    rng = random.Random(0)
    backend.train_from_iterator([random_text(rng, 20) for _ in range(1000)], trainer)
    backend.add_special_tokens(["<s>", "</s>"])
    backend.add_tokens([AddedToken("<left>", lstrip=True), "   x", "<a_b>", "[a]"])
    ends = [(name, backend.token_to_id(name)) for name in ("<s>", "</s>")]
    backend.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=ends)
    backend.normalizer, backend.pre_tokenizer = normalizers.NFC(), byte_level()
    return backend.to_str()


@pytest.mark.parametrize(("piece", "added"), [(1, []), (20, []), (200, []), (200, ["x_y"])])
@pytest.mark.parametrize("name", SPLITTERS)
def test_pieces_and_cached_words_give_the_ids_of_the_whole_text(
    source, name, piece, added, monkeypatch
):
    monkeypatch.setattr(words, "_PIECE_CHARACTERS", piece)
    monkeypatch.setattr(words, "_MAX_CACHED_CHARACTERS", 500)
    monkeypatch.setattr(words, "_FEW_CHARACTERS", 0)
    monkeypatch.setattr(words, "_WORDS_ALWAYS_LEARNED", 600)
    backend, rng = tokenizers.Tokenizer.from_str(source), random.Random(name)
    backend.pre_tokenizer = SPLITTERS[name]
    backend.add_tokens(added)
    assert words.can_cut(backend)
    backend.normalizer = normalizers.Sequence([normalizers.Replace(MARK, ""), backend.normalizer])
    lengths = [len(backend.id_to_token(each)) for each in range(backend.get_vocab_size())]
    encoder, tally = words.WordEncoder(backend, lengths), words.Tally()
    for _ in range(100):
        text = random_text(rng, rng.randrange(60)) * rng.choice([1, 6])
        assert encoder.encode(text, tally) == backend.encode(text, add_special_tokens=False).ids, (
            text
        )


@pytest.mark.parametrize("special", [False, True])
def test_a_long_prompt_is_tokenised_as_the_library_does(source, special, tmp_path):
    (tmp_path / "tokenizer.json").write_text(source)
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    text = random_text(random.Random(1), 2000).replace(MARK, "") * 12
    expected = tokenizers.Tokenizer.from_str(source).encode(text, add_special_tokens=special).ids
    assert Tokenizer(tmp_path).encode(text, add_special_tokens=special) == expected


@pytest.mark.parametrize(
    "change",
    [
        {"normalizer": normalizers.Prepend("▁")},
        {"pre_tokenizer": pre_tokenizers.Metaspace()},
        {"pre_tokenizer": byte_level(add_prefix_space=True)},
        {"pre_tokenizer": byte_level(use_regex=False)},
        {"pre_tokenizer": split(r"\w+ ?")},
        {"pre_tokenizer": pre_tokenizers.Sequence([byte_level(use_regex=False), byte_level()])},
        AddedToken("two words"),
        AddedToken("<a:b>"),
        AddedToken("<right>", rstrip=True),
        AddedToken(" word", single_word=True),
    ],
)
def test_a_tokenizer_that_may_look_across_a_space_is_not_cut(source, change):
    backend = tokenizers.Tokenizer.from_str(source)
    if isinstance(change, AddedToken):
        backend.add_tokens([change])
    else:
        setattr(backend, *next(iter(change.items())))
    assert not words.can_cut(backend)
