import random

import pytest
import tokenizers

from replique.engine.no_tokenizer import NoTokenizer
from replique.errors import RequestError, StartupError
from replique.text.detokenizer import Detokenizer
from replique.text.escaping import MARK
from replique.text.tokenizer import Tokenizer
from tests.support.templates import write_family


@pytest.fixture(scope="module", params=["llama", "mistral"])
def pair(request, tmp_path_factory):
    """Our tokenizer, and the library's own reading of the same file."""
    folder = write_family(tmp_path_factory.mktemp(request.param), request.param)
    return Tokenizer(folder), tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))


def awkward_texts(tokenizer):
    generator = random.Random(0)
    pieces = [
        *tokenizer.control_tokens,
        MARK,
        *MARK,
        "<",
        "|",
        ">",
        "[",
        " ",
        "\n",
        "é",
        "🦉",
        "ab",
    ]
    for _ in range(300):
        chosen = generator.choices(pieces, k=generator.randint(1, 8))
        yield "".join(piece[: generator.choice([3, 99, 99])] for piece in chosen)


def test_a_raw_prompt_is_tokenised_as_the_library_does(pair):
    ours, library = pair
    library.encode_special_tokens = False
    for text in awkward_texts(ours):
        assert ours.encode(text) == library.encode(text).ids, text


def test_escaped_text_is_tokenised_as_if_there_were_no_control_tokens(pair):
    ours, library = pair
    library.encode_special_tokens = True
    for text in awkward_texts(ours):
        expected = library.encode(text, add_special_tokens=False).ids
        assert ours.encode_escaped(ours.escape(text)) == expected, text


@pytest.mark.parametrize("skips", [False, True])
def test_any_token_ids_are_decoded_as_the_library_does(pair, skips):
    (ours, library), generator = pair, random.Random(0)
    for _ in range(300):
        token_ids = generator.choices(range(len(ours) + 9), k=generator.randrange(30))
        expected = library.decode(token_ids, skip_special_tokens=skips)
        assert ours.decode(token_ids, skip_special_tokens=skips) == expected, token_ids


def test_characters_split_over_tokens_are_released_whole(pair):
    ours, _ = pair
    text = "🦉鷹é 日本語\ufffd 𝔘"
    detokenizer = Detokenizer(ours.decode_token)
    pieces = [detokenizer.feed(token) for token in ours.encode(text)]
    assert "".join(pieces).lstrip() == text
    assert "" in pieces[1:]


def test_random_tokens_decode_as_their_joined_bytes_do(pair):
    ours, _ = pair
    generator = random.Random(1)
    for _ in range(200):
        token_ids = [*generator.choices(range(300), k=12), len(ours) + 5, ours.encode("a")[-1]]
        detokenizer = Detokenizer(ours.decode_token)
        expected = b"".join(map(ours.decode_token, token_ids)).decode(errors="replace")
        assert "".join(map(detokenizer.feed, token_ids)) == expected


@pytest.mark.parametrize("content", [None, "", '{"model": ', "[]"])
def test_a_missing_or_broken_tokenizer_stops_the_start(tmp_path, content):
    if content is not None:
        (tmp_path / "tokenizer.json").write_text(content)
    with pytest.raises(StartupError, match=r"tokenizer\.json"):
        Tokenizer(tmp_path)


def test_without_a_tokenizer_ids_decode_to_nothing_and_text_is_refused(tmp_path):
    assert NoTokenizer(tmp_path).decode([5, 6]) == ""
    assert NoTokenizer(tmp_path).label(5) == "token_id:5"
    with pytest.raises(RequestError, match="needs a tokenizer"):
        NoTokenizer(tmp_path).encode("a")
