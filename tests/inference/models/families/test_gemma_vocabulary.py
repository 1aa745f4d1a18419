"""A server with 262,144 SentencePiece tokens, which are cut and decoded as Gemma's are."""

import itertools
import json
import string

import jsonschema
import pytest
from openai import OpenAI

from benchmarks.shapes import write_shape
from tests.support.families import template_source
from tests.support.mesh import LIGHT, serve
from tests.support.offline import user
from tests.support.saved import GEMMA3, SIZES

pytestmark = pytest.mark.slow

SIZE = 2**18
CONTROL = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<start_of_turn>", "<end_of_turn>"]
LAST = "▁élan"


def write_gemma_tokenizer(folder):
    from transformers import GemmaTokenizer

    letters = ["▁", *string.ascii_letters]
    pieces = [*CONTROL, *(f"<0x{byte:02X}>" for byte in range(256)), *letters, *'{}":,\n']
    words = ("".join(each) for n in (2, 3, 4) for each in itertools.product(letters, repeat=n))
    words = list(itertools.islice(words, SIZE - 1 - len(pieces)))
    vocabulary = {piece: number for number, piece in enumerate([*pieces, *words, LAST])}
    tokenizer = GemmaTokenizer(vocabulary, [(word[:-1], word[-1]) for word in words])
    # As in Gemma 3 1B, the last of these lies past the model's own vocabulary.
    tokenizer.add_special_tokens({"extra_special_tokens": [*CONTROL[-2:], "<image_soft_token>"]})
    tokenizer.chat_template = template_source("gemma3")
    tokenizer.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, 6]}))


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    settings = SIZES | GEMMA3 | {"vocab_size": SIZE}
    folder = write_shape("gemma-3-27b", tmp_path_factory.mktemp("gemma"), **settings)
    write_gemma_tokenizer(folder)
    with (
        serve(folder, *LIGHT, "--load-format", "dummy") as mesh,
        OpenAI(base_url=f"{mesh.url}/v1", api_key="none") as client,
    ):

        def chat(**options):
            """The reply's choice, after checking that its stream says the same."""
            body = {"model": str(folder), "messages": user("Hello, 東京"), "seed": 1, **options}
            (choice,) = client.chat.completions.create(**body, logprobs=True).choices
            chunks = client.chat.completions.create(**body, logprobs=True, stream=True)
            deltas = [chunk.choices[0] for chunk in chunks]
            assert "".join(each.delta.content or "" for each in deltas) == choice.message.content
            streamed = [
                entry for each in deltas if each.logprobs for entry in each.logprobs.content
            ]
            assert streamed == choice.logprobs.content
            return choice

        yield chat


def test_the_last_token_has_its_text_and_its_logprob(chat):
    choice = chat(max_tokens=2, logit_bias={SIZE - 1: 100}, top_logprobs=20)
    assert choice.message.content == " élan élan"
    entry = choice.logprobs.content[0]
    assert bytes(entry.bytes) == " élan".encode()
    values = [each.logprob for each in entry.top_logprobs]
    assert len(values) == 20 and values == sorted(values, reverse=True)
    assert entry.logprob < values[-1] < 0


def test_masks_reach_the_last_token_and_spell_characters_in_bytes(chat):
    regex = {"structured_outputs": {"regex": " élan東京🙂"}}
    choice = chat(max_tokens=20, logit_bias={SIZE - 1: 100}, extra_body=regex)
    assert (choice.message.content, choice.finish_reason) == (" élan東京🙂", "stop")
    tokens = [bytes(entry.bytes) for entry in choice.logprobs.content[:11]]
    assert tokens == [" élan".encode(), *(bytes([byte]) for byte in "東京🙂".encode())]


def test_a_schema_is_kept(chat):
    words = {
        "type": "array",
        "items": {"type": "string", "maxLength": 12},
        "minItems": 3,
        "maxItems": 3,
    }
    schema = {
        "type": "object",
        "properties": {"words": words},
        "required": ["words"],
        "additionalProperties": False,
    }
    answer = {"type": "json_schema", "json_schema": {"name": "words", "schema": schema}}
    choice = chat(max_tokens=200, response_format=answer)
    jsonschema.validate(json.loads(choice.message.content), schema)
