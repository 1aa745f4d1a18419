"""The sampler and logprobs on every backend, against brute force."""

import numpy as np
import pytest
import torch

from replique.inference.execution.device import shared_empty
from tests.support.kernels import Inputs, assert_close, assert_same_bits, sample, sampling_rows

VOCABULARY, CONTEXT = 5003, 48


@pytest.fixture
def kernels(fp32_kernels):
    return fp32_kernels


def random_logits(rows, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).normal(0, 3, (rows, VOCABULARY))).float()


def exact_scores(logits, row, history, biases, allowed):
    scores = logits.double().numpy().copy()
    seen = np.unique(history[: row["position"]])
    penalty = row["repetition_penalty"]
    scores[seen] = np.where(scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty)
    counts = np.bincount(history[row["prompt_length"] : row["position"]], minlength=VOCABULARY)
    scores -= row["frequency_penalty"] * counts + row["presence_penalty"] * (counts > 0)
    for token, bias in biases:
        scores[token] += bias
    return scores if row["mask_row"] < 0 else np.where(allowed[row["mask_row"]], scores, -np.inf)


def exact_probabilities(scores, row):
    weights = np.exp((scores - scores.max()) / row["temperature"])
    if 0 < row["top_k"] < len(scores):
        weights[scores < np.sort(scores)[-row["top_k"]]] = 0
    ranked = np.sort(weights)[::-1]
    if row["top_p"] < 1:
        weights[weights < ranked[np.argmax(ranked.cumsum() >= row["top_p"] * ranked.sum())]] = 0
    weights[weights < row["min_p"]] = 0
    return weights / weights.sum()


class Batch:
    """Rows with every option mixed, whose likeliest tokens are the ones penalised and biased."""

    def __init__(self, count=96, **fields):
        generator = np.random.default_rng(1)

        def any_of(*values):
            return generator.choice(values, count)

        self.logits = random_logits(count)
        self.logits[::2] -= 20  # The repetition penalty treats negative scores differently.
        likeliest = self.logits.topk(12).indices.numpy()
        self.history = np.stack([generator.choice(tokens, CONTEXT) for tokens in likeliest])
        self.allowed = generator.random((3, VOCABULARY)) < np.array([[0.7], [0.1], [0.001]])
        self.biases = [
            (row, token, generator.choice([-np.inf, -2, 1.5]))
            for row in range(0, count, 3)
            for token in likeliest[row, :4]
        ]
        options = {
            "position": any_of(4, 9, 20, CONTEXT - 1),
            "prompt_length": any_of(1, 4),
            "mask_row": any_of(-1, -1, 0, 1, 2),
            "temperature": any_of(0, 0.6, 1.7),
            "top_k": any_of(0, 0, 1, 5, 300, VOCABULARY + 1),
            "top_p": any_of(1, 1, 0.9, 0.3),
            "min_p": any_of(0, 0, 0.2),
            "repetition_penalty": any_of(1, 1.3, 0.8),
            "frequency_penalty": any_of(0, 0.7, -0.4),
            "presence_penalty": any_of(0, 1.5),
        }
        self.rows = sampling_rows(count, **options | fields)

    def sample(self, kernels, numbers=None):
        numbers = list(range(len(self.rows))) if numbers is None else numbers
        biases = [(numbers.index(row), *rest) for row, *rest in self.biases if row in numbers]
        history = torch.tensor(self.history, dtype=torch.int32, device=kernels.device)
        logits, rows = self.logits[numbers], self.rows[numbers]
        return sample(kernels, logits, rows, sorted(biases), history, self.allowed)

    def scores(self, number):
        biases = [rest for row, *rest in self.biases if row == number]
        row, history = self.rows[number], self.history[number]
        return exact_scores(self.logits[number], row, history, biases, self.allowed)


def test_greedy_applies_penalties_biases_and_masks(kernels):
    batch = Batch(temperature=0)
    expected = [batch.scores(number).argmax() for number in range(len(batch.rows))]
    assert batch.sample(kernels).tolist() == expected


def test_samples_pass_every_filter(kernels):
    batch = Batch(temperature=1.7)
    for number, token in enumerate(batch.sample(kernels)):
        assert exact_probabilities(batch.scores(number), batch.rows[number])[token] > 0


def test_token_does_not_follow_the_batch(kernels):
    batch = Batch()
    tokens = batch.sample(kernels)
    for numbers in ([7], [30], [95, 3, 12, 44, 45], list(range(60, 20, -1))):
        assert batch.sample(kernels, numbers).tolist() == tokens[numbers].tolist()


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.6},
        {"seed": 5, "position": np.arange(2000) + 1},
        {"seed": -5, "choice": np.arange(2000)},
        {"temperature": 3, "top_k": 7},
        {"top_p": 0.35},
        {"temperature": 2, "min_p": 0.3},
        {"temperature": 1.5, "top_k": 20, "top_p": 0.7, "min_p": 0.05},
    ],
    ids="+".join,
)
def test_samples_follow_the_distribution(kernels, options):
    draws, logits = 2000, random_logits(1)
    rows = sampling_rows(draws, **options)
    counts = np.bincount(sample(kernels, logits.expand(draws, -1), rows), minlength=VOCABULARY)
    expected = draws * exact_probabilities(logits[0].double().numpy(), rows[0])
    assert not counts[expected == 0].any()
    common = expected >= 10
    assert counts[common].all()
    # Pearson's statistic, with the rare tokens pooled, within five deviations of its mean.
    counts, expected = (np.append(each[common], each[~common].sum()) for each in (counts, expected))
    statistic = ((counts - expected) ** 2 / np.maximum(expected, 1)).sum()
    assert statistic < len(counts) + 5 * np.sqrt(2 * len(counts))


def test_noise_follows_the_output_position_alone(kernels):
    logits = torch.zeros(4, VOCABULARY)
    rows = sampling_rows(4, seed=2**40, position=[3, 13, 4, 3], prompt_length=[1, 11, 1, 1])
    rows["seed"][3] = 2**41
    first, longer_prompt, later, reseeded = sample(kernels, logits, rows)
    assert first == longer_prompt
    assert len({first, later, reseeded}) == 3


@pytest.mark.parametrize("options", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}], ids="+".join)
def test_filters_keep_ties(kernels, options):
    logits = random_logits(1).repeat(64, 1)
    logits[:, [17, 4100, VOCABULARY - 1]] = 14
    tokens = sample(kernels, logits, sampling_rows(64, **options))
    assert set(tokens) == {17, 4100, VOCABULARY - 1}


def test_greedy_ties_go_to_the_lower_id(kernels):
    logits = random_logits(1)
    logits[0, [4500, 33, 34]] = 20
    assert sample(kernels, logits, sampling_rows(1, temperature=0)).tolist() == [33]


def test_a_tiny_temperature_is_greedy(kernels):
    logits = random_logits(8)
    tokens = sample(kernels, logits, sampling_rows(8, temperature=1e-30))
    assert tokens.tolist() == logits.argmax(1).tolist()


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_broken_logits_still_give_an_allowed_token(kernels, value):
    logits = torch.full((6, VOCABULARY), value)
    logits[::2, 100] = 1
    allowed = np.zeros((1, VOCABULARY), bool)
    allowed[0, [777, 5002]] = True
    options = {"temperature": [0, 0, 1, 1, 1, 1], "top_p": [1, 1, 1, 1, 0.5, 0.5]}
    tokens = sample(kernels, logits, sampling_rows(6, mask_row=0, **options), allowed=allowed)
    assert set(tokens) <= {777, 5002}
    assert set(sample(kernels, logits, sampling_rows(6, **options))) <= set(range(VOCABULARY))


def test_history_is_written_after_every_row_has_read_it(kernels):
    """The rows of a draft share a slot, and each is penalised for the drafted tokens before it."""
    history = torch.full((2, CONTEXT), 9, dtype=torch.int32, device=kernels.device)
    logits = torch.zeros(3, VOCABULARY)
    logits[:, [9, 20]] = torch.tensor([3.0, 2.0])
    rows = sampling_rows(3, slot=1, position=[5, 6, 7], temperature=0, presence_penalty=4)
    expected = history.clone()
    expected[1, 5:8] = 20
    assert sample(kernels, logits, rows, history=history).tolist() == [20, 20, 20]
    assert_same_bits(history, expected)


@pytest.mark.parametrize("count", [0, 20])
def test_logprobs_agree_with_float64_in_any_batch(kernels, count):
    logits = (random_logits(37) * 2).round().to(kernels.device) / 2  # Rounding makes ties.
    tokens = Inputs(kernels).integers(VOCABULARY, 37)
    result = kernels.sampling.logprobs(logits, tokens, count)
    exact = logits.double().log_softmax(1)
    ranked = exact.sort(dim=1, descending=True, stable=True)
    assert_close(result.chosen, exact.gather(1, tokens[:, None].long())[:, 0])
    assert result.top_ids.tolist() == ranked.indices[:, :count].tolist()
    alone = kernels.sampling.logprobs(logits[5:6].clone(), tokens[5:6].clone(), 20)
    assert_close(alone.top_values, ranked.values[5:6, :20])
    assert_same_bits(alone.chosen, result.chosen[5:6])
    assert alone.top_values[0, :count].tolist() == result.top_values[5].tolist()


def test_a_rank_is_the_tokens_place_with_ties_to_the_lower_id(kernels):
    logits, tokens = (
        random_logits(9).round().to(kernels.device),
        Inputs(kernels).integers(VOCABULARY, 9),
    )
    places = logits.argsort(dim=1, descending=True, stable=True).argsort(dim=1)
    expected = 1 + places.gather(1, tokens[:, None].long()).flatten()
    assert kernels.sampling.logprobs(logits, tokens, 0).ranks.tolist() == expected.tolist()


def test_a_listed_token_has_the_same_logprob_when_chosen(kernels):
    logits = random_logits(37).to(kernels.device)
    result = kernels.sampling.logprobs(logits, logits.argmax(1).int(), 20)
    assert_same_bits(result.chosen, result.top_values[:, 0])


def test_fetched_masks_are_the_wanted_rows_and_missing_ones_are_empty(kernels):
    table, wanted = (shared_empty(kernels.device, *shape) for shape in ((9, 601), (131,)))
    generator = np.random.default_rng(0)
    table.numpy()[:] = generator.integers(-(2**31), 2**31, table.shape)
    wanted.numpy()[:] = generator.integers(-1, 9, len(wanted))
    masks, taken = kernels.sampling.fetch_masks(table, wanted, 0)
    assert taken.tolist() == wanted.tolist()
    assert masks.tolist() == [table[row].tolist() if row >= 0 else [0] * 601 for row in wanted]


def check_kept_scores(kernels, batch):
    kept = []
    history = torch.tensor(batch.history, dtype=torch.int32, device=kernels.device)
    arguments = batch.rows, sorted(batch.biases), history, batch.allowed
    tokens = sample(kernels, batch.logits, *arguments, kept=kept)
    assert tokens.tolist() == batch.sample(kernels).tolist()
    for number, row in enumerate(batch.rows):
        scores, found = batch.scores(number), kept[number].double().numpy()
        is_kept = np.isfinite(found)
        fewest = most = np.isfinite(scores)
        if row["temperature"]:  # Rounding decides a token that lies on top-p's very edge.
            fewest, most = (exact_support(scores, row, slack) for slack in (-1e-5, 1e-5))
        assert is_kept[tokens[number]]
        assert (fewest <= is_kept).all()
        assert (is_kept <= most).all()
        expected = (scores[is_kept] - scores.max()) / (row["temperature"] or 1)
        assert np.abs(found[is_kept] - expected).max() < 1e-4


def exact_support(scores, row, slack):
    row = row.copy()
    row["top_p"] += slack * (row["top_p"] < 1)
    return exact_probabilities(scores, row) > 0


def test_kept_scores_are_the_distribution_that_was_sampled(kernels):
    check_kept_scores(kernels, Batch())
