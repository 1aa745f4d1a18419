"""lm-eval's scores do not move with its concurrency."""

import json
import shutil
import subprocess

import pytest

from tests.support.mesh import environment

LM_EVAL = shutil.which("lm_eval")

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(1200),
    pytest.mark.skipif(not LM_EVAL, reason="needs the lm_eval command: pip install 'lm-eval[api]'"),
]

CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Italy": "Rome",
    "Egypt": "Cairo",
    "Peru": "Lima",
    "Norway": "Oslo",
    "Kenya": "Nairobi",
    "Canada": "Ottawa",
    "Spain": "Madrid",
    "Turkey": "Ankara",
    "Chile": "Santiago",
    "Poland": "Warsaw",
    "Vietnam": "Hanoi",
    "Australia": "Canberra",
    "Nigeria": "Abuja",
    "Iceland": "Reykjavík",
    "Morocco": "Rabat",
    "Mongolia": "Ulaanbaatar",
    "Switzerland": "Bern",
    "New Zealand": "Wellington",
}
TASKS = {
    "generation": {
        "output_type": "generate_until",
        "doc_to_target": "capital",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 24},
        "filter_list": [
            {
                "name": "first_word",
                "filter": [
                    {"function": "regex", "regex_pattern": r"(\w+)"},
                    {"function": "take_first"},
                ],
            }
        ],
        "metric_list": [{"metric": "exact_match"}],
    },
    "loglikelihood": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
}


def write_tasks(folder):
    cities, data = list(CAPITALS.values()), folder / "capitals.jsonl"
    rows = []
    for n, (country, capital) in enumerate(CAPITALS.items()):
        choices = sorted((cities * 2)[n : n + 4])
        label = choices.index(capital)
        rows.append({"country": country, "capital": capital, "choices": choices, "label": label})
    data.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    shared = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}},
        "test_split": "test",
        "fewshot_split": "test",
        "num_fewshot": 2,
        "doc_to_text": "The capital of {{country}} is",
    }
    for name, task in TASKS.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name, **shared, **task}))


def evaluate(mesh, folder, concurrency):
    """The scores, and every reply that they come from."""
    output = folder / f"results-{concurrency}"
    model = f"model={mesh.model},base_url={mesh.url}/v1/completions,num_concurrent={concurrency}"
    flags = ["--model", "local-completions", "--model_args", model, "--tasks", ",".join(TASKS)]
    flags += ["--include_path", folder, "--output_path", output, "--log_samples"]
    variables = environment(HF_DATASETS_CACHE=str(folder / "cache"), HF_HUB_OFFLINE="1")
    subprocess.run([LM_EVAL, *flags], env=variables, cwd=folder, check=True)

    (results,) = output.rglob("results_*.json")
    replies = {}
    for name in TASKS:
        (samples,) = output.rglob(f"samples_{name}_*.jsonl")
        rows = map(json.loads, samples.read_text().splitlines())
        replies[name] = {row["doc_id"]: row["resps"] for row in rows}
    return json.loads(results.read_text())["results"], replies


def test_scores_and_replies_are_equal_at_concurrency_1_and_16(mesh, tmp_path):
    write_tasks(tmp_path)
    scores, replies = evaluate(mesh, tmp_path, 1)
    assert evaluate(mesh, tmp_path, 16) == (scores, replies)
    assert [len(each) for each in replies.values()] == [len(CAPITALS)] * 2
    assert scores["generation"]["exact_match,first_word"] > 0.5
    assert scores["loglikelihood"]["acc,none"] > 0.5
