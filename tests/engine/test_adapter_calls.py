"""Adapters through `Engine`, `LLM`, `batch` and `verify`."""

import pytest

from replique import LLM, Engine, SamplingParams
from replique.cli import main
from replique.errors import RequestError, StartupError, UnavailableError
from replique.lora.request import LoRARequest
from tests.support.adapters import write_adapter
from tests.support.mesh import LIGHT
from tests.support.offline import (
    COMPLETIONS,
    LIGHT_KEYWORDS,
    TOOL,
    batch_line,
    read_records,
    run_batch,
    user,
    write_lines,
)

PROMPT = [5, 6, 7]
SAMPLED = {"temperature": 1, "seed": 3, "max_tokens": 6, "ignore_eos": True}


@pytest.fixture(scope="module")
def folders(tiny_model, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    return {name: write_adapter(root / name, tiny_model, seed=ord(name)) for name in "ab"}


@pytest.fixture(scope="module")
def engine(tiny_model, folders):
    with Engine(tiny_model, lora_paths=folders, **LIGHT_KEYWORDS) as engine:
        yield engine


@pytest.fixture(scope="module")
def expected(engine):
    """By adapter, each from a call of its own."""
    expected = {name: bits(generate(engine, lora_path=name)) for name in (None, "a", "b")}
    for part in zip(*expected.values(), strict=True):
        assert len(set(map(repr, part))) == 3
    return expected


def generate(engine, prompts=PROMPT, **options):
    return engine.generate(None, SAMPLED, prompts, return_logprob=True, **options)


def bits(result):
    meta = result["meta_info"]
    return [entry[:2] for entry in meta["output_token_logprobs"]], meta["system_fingerprint"]


def bits_from_llm(output):
    (choice,) = output.outputs
    pairs = zip(choice.logprobs, choice.token_ids, strict=True)
    return [(top[token].logprob, token) for top, token in pairs], output.system_fingerprint


def test_each_of_engines_methods_takes_lora_path(engine, expected):
    results = generate(engine, [PROMPT] * 3, lora_path=list(expected))
    assert list(map(bits, results)) == list(expected.values())

    chats = engine.chat([user("Hi")] * 3, SAMPLED, lora_path=list(expected))
    fingerprints = [each["meta_info"]["system_fingerprint"] for each in chats]
    assert fingerprints == [fingerprint for _, fingerprint in expected.values()]

    logprobs, tokens = zip(*expected["b"][0], strict=True)
    assert engine.score(PROMPT, tokens, lora_path="b") == list(logprobs)


def test_an_adapter_is_its_content_and_not_its_name(engine, folders, expected):
    assert list(engine.load_lora_adapter("c", folders["a"]).loaded_adapters) == ["a", "b", "c"]
    assert bits(generate(engine, lora_path="c")) == expected["a"]
    with pytest.raises(RequestError, match=r"^lora_name.*load_inplace"):
        engine.load_lora_adapter("c", folders["b"])
    engine.load_lora_adapter("c", folders["b"], load_inplace=True)
    assert bits(generate(engine, lora_path="c")) == expected["b"]
    assert engine.unload_lora_adapter("c").success
    with pytest.raises(RequestError, match=r"^lora_path: no adapter named 'c'"):
        generate(engine, lora_path="c")


def test_a_chat_in_two_stages_reports_a_change_between_them(engine, folders, expected, monkeypatch):
    stream = engine._model.whole_outputs
    usual = stream.generate

    def chat(change):
        def changing(request):
            if request.resume_ids:
                change()
            return usual(request)

        monkeypatch.setattr(stream, "generate", changing)
        return engine.chat(user("Hi"), SAMPLED | {"min_tokens": 2}, tools=[TOOL], lora_path="c")

    engine.load_lora_adapter("c", folders["a"])
    meta = chat(lambda: engine.load_lora_adapter("c", folders["b"], load_inplace=True))["meta_info"]
    assert meta["system_fingerprint"] is None
    assert meta["fingerprint_spans"] == [
        {"start": 0, "end": 2, "system_fingerprint": expected["a"][1]},
        {"start": 2, "end": 6, "system_fingerprint": expected["b"][1]},
    ]
    with pytest.raises(UnavailableError, match="unloaded"):
        chat(lambda: engine.unload_lora_adapter("c"))


def test_llm_loads_what_a_lora_request_brings(tiny_model, folders, expected, tmp_path, monkeypatch):
    monkeypatch.setattr("replique.llm.lora._MOST_IDLE", 2)

    def run(*requests):
        params = SamplingParams(**SAMPLED, logprobs=0)
        outputs = llm.generate([PROMPT] * len(requests), params, lora_request=list(requests))
        assert [each.lora_request for each in outputs] == list(requests)
        return list(map(bits_from_llm, outputs))

    with LLM(tiny_model, enable_lora=True, **LIGHT_KEYWORDS) as llm:
        requests = [LoRARequest("policy", 1, str(folder)) for folder in folders.values()]
        assert run(None, *requests) == list(expected.values())

        for step, name in enumerate("abab"):  # As a trainer does, with one folder.
            write_adapter(tmp_path, tiny_model, seed=ord(name))
            assert run(LoRARequest("policy", step, str(tmp_path))) == [expected[name]]
        write_adapter(tmp_path, tiny_model, seed=ord("a"))
        assert run(LoRARequest("policy", 3, str(tmp_path))) == [expected["b"]]
        assert run(LoRARequest("policy", 3, str(tmp_path), load_inplace=True)) == [expected["a"]]
        assert len(llm._model.controller.state.adapters) == 2

        with pytest.raises(RequestError, match=r"^lora_request\.lora_path"):
            run(LoRARequest("policy", 9, str(tmp_path / "missing")))


def test_a_rank_above_the_limit_names_the_keyword(engine, tiny_model, tmp_path):
    with pytest.raises(RequestError, match="above max_lora_rank=16;"):
        engine.load_lora_adapter("wide", write_adapter(tmp_path, tiny_model, rank=17))


def test_slots_that_do_not_fit_are_named_as_the_cause(tiny_model):
    with pytest.raises(StartupError, match=r"slots need .* lower max_loras or max_lora_rank"):
        Engine(tiny_model, enable_lora=True, max_loras=10**9, **LIGHT_KEYWORDS)


def test_an_embedding_model_takes_them_too(tiny_model, folders):
    settings = {"runner": "pooling", **LIGHT_KEYWORDS}
    with Engine(tiny_model, lora_paths=folders, **settings) as engine:
        vectors = [engine.encode("Hi", lora_path=name)["embedding"] for name in (None, "a")]
    with LLM(tiny_model, enable_lora=True, **settings) as llm:
        outputs = llm.embed(["Hi"] * 2, lora_request=[None, LoRARequest("x", 1, folders["a"])])
    assert [each.outputs.embedding for each in outputs] == vectors != vectors[::-1]


def test_a_batch_knows_the_model_by_its_served_names(tiny_model, folders, expected, tmp_path):
    lines = [batch_line(name, COMPLETIONS, prompt=PROMPT, **SAMPLED, model=name) for name in "ma"]
    source, output = write_lines(tmp_path / "in.jsonl", lines), tmp_path / "out.jsonl"
    flags = "--served-model-name", "m", "--lora-modules", f"a={folders['a']}", "--strict"
    assert run_batch(tiny_model, source, output, *flags) == 0
    made_by = [each["response"]["body"]["system_fingerprint"] for each in read_records(output)]
    assert made_by == [expected[None][1], expected["a"][1]]


def test_a_batch_resumes_and_is_verified_by_its_adapters_content(
    tiny_model, folders, expected, tmp_path, capsys
):
    def modules(**named):
        return ["--lora-modules", *(f"{name}={folders[each]}" for name, each in named.items())]

    choices = [{"model": str(tiny_model)}, {"model": "a"}, {"model": None, "lora_path": "b"}, {}]
    lines = [
        batch_line(number, COMPLETIONS, prompt=PROMPT, **SAMPLED, **choice)
        for number, choice in enumerate(choices)
    ]
    source, output = write_lines(tmp_path / "in.jsonl", lines), tmp_path / "out.jsonl"
    assert run_batch(tiny_model, source, output, *modules(a="a", b="b")) == 0
    *replies, mistyped = (record["response"]["body"] for record in read_records(output))
    made = [(reply["choices"][0]["token_ids"], reply["system_fingerprint"]) for reply in replies]
    assert made == [([token for _, token in pairs], name) for pairs, name in expected.values()]
    assert mistyped["error"]["code"] == "model_not_found"

    whole = output.read_bytes()
    output.write_bytes(b"".join(whole.splitlines(keepends=True)[:2]))
    assert run_batch(tiny_model, source, output, *modules(a="b", b="a")) == 1
    assert "never mixed" in capsys.readouterr().err
    assert run_batch(tiny_model, source, output, *modules(a="a", b="b")) == 0
    assert output.read_bytes() == whole

    assert main(["verify", str(output), "--model", str(tiny_model), *LIGHT, *modules(b="a")]) == 3
    assert "2 confirmed, 1 from another fingerprint" in capsys.readouterr().out
