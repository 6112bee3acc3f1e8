"""Compares selection with naive greedy and brute force, and the utility with a direct form of equation 2."""

import math
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keyword_support import make_statistics

from tbstore.keywords.arrays import compute_sort_order
from tbstore.keywords.inventory.vocabulary import Vocabulary
from tbstore.keywords.selection.greedy import CandidateValues, select_by_cost, select_by_count, select_for_single_user
from tbstore.keywords.selection.profiler import compute_candidate_values

# Multiples of 1/8 sum without rounding, so ties are exact.
slot_values = st.integers(1, 16).map(lambda number: number / 8)
# One user's candidates, each a dictionary from slot to value.
candidate_lists = st.lists(st.dictionaries(st.integers(0, 7), slot_values, max_size=5), min_size=1, max_size=8)
many_examples = settings(max_examples=150)


def make_candidate_values(*users):
    rows = [(user, slots) for user, candidates in enumerate(users) for slots in candidates]
    entries = [(row, 8 * user + slot, value) for row, (user, slots) in enumerate(rows) for slot, value in slots.items()]
    candidate, slot, value = np.array(entries).reshape(-1, 3).T
    return CandidateValues.from_entries(
        np.array([user for user, _ in rows]), candidate.astype(int), slot.astype(int), value
    )


def compute_utility(candidates, profile):
    return sum(max((candidates[row].get(slot, 0) for row in profile), default=0) for slot in range(8))


def select_naive_greedy(candidates, size):
    profile = []
    while len(profile) < size:
        gains = [
            compute_utility(candidates, [*profile, row]) - compute_utility(candidates, profile)
            for row in range(len(candidates))
        ]
        if max(gains) <= 0:
            break
        profile.append(gains.index(max(gains)))
    return profile


def compute_optimal_utility(candidates, budget, costs):
    subsets = (subset for size in range(len(candidates) + 1) for subset in combinations(range(len(candidates)), size))
    return max(compute_utility(candidates, subset) for subset in subsets if sum(costs[row] for row in subset) <= budget)


@many_examples
@given(candidate_lists, candidate_lists, st.integers(1, 6))
def test_lazy_and_vectorized_greedy_equal_naive_greedy(first_user, second_user, size):
    selection = select_by_count(make_candidate_values(first_user, second_user), size)
    expected = select_naive_greedy(first_user, size), select_naive_greedy(second_user, size)
    assert select_for_single_user(make_candidate_values(first_user), size) == expected[0]
    assert selection.rows.tolist() == expected[0] + [len(first_user) + row for row in expected[1]]
    assert selection.gains.sum() == compute_utility(first_user, expected[0]) + compute_utility(second_user, expected[1])


@many_examples
@given(candidate_lists, st.integers(1, 4))
def test_count_budget_meets_approximation_bound(candidates, size):
    actual = compute_utility(candidates, select_by_count(make_candidate_values(candidates), size).rows)
    assert actual >= (1 - 1 / math.e) * compute_optimal_utility(candidates, size, [1] * 8)


@many_examples
@given(candidate_lists, st.lists(st.integers(1, 12), min_size=8, max_size=8), st.integers(1, 20))
def test_cost_budget_meets_approximation_bound(candidates, costs, budget):
    selection = select_by_cost(make_candidate_values(candidates), budget, np.array(costs[: len(candidates)]))
    assert sum(costs[row] for row in selection.rows) <= budget
    assert selection.gains.sum() == compute_utility(candidates, selection.rows)
    assert selection.gains.sum() >= (1 - 1 / math.e) / 2 * compute_optimal_utility(candidates, budget, costs)


@pytest.mark.parametrize("step", [1, 2**28])  # With 2**28, the packed keys need two 64-bit words.
def test_packed_sort_is_stable(step):
    keys = step * np.random.default_rng(0).integers(-4, 5, size=(3, 2000))
    assert compute_sort_order(*keys).tolist() == np.lexsort(keys[::-1]).tolist()


def test_best_single_candidate_replaces_greedy_result():
    values = make_candidate_values([{0: 2.0}, {1: 90.0}])
    assert select_by_cost(values, 100, np.array([1, 100])).rows.tolist() == [1]


def select_keywords(probabilities, size, edges=(), bids=(), unseen_context_rate=0.0, other_keywords=()):
    """Return the gain of each keyword in one user's profile. `probabilities` maps the user's keywords."""
    vocabulary = Vocabulary([*probabilities, *other_keywords])
    keyword = np.array([vocabulary.names.index(name) for name in probabilities])
    statistics = make_statistics(vocabulary, edges, bids)
    user = np.zeros_like(keyword)
    values = compute_candidate_values(
        statistics, user, keyword, np.array([*probabilities.values()]), unseen_context_rate
    )
    selection = select_by_count(values, size)
    return dict(zip(np.array(list(probabilities))[selection.rows].tolist(), selection.gains.tolist(), strict=True))


def test_overlapping_keywords_count_once():
    probabilities = {"seattle mortgage": 0.5, "home loans": 0.25, "diving": 0.125}
    assert list(select_keywords(probabilities, 2)) == ["seattle mortgage", "home loans"]
    assert select_keywords(probabilities, 3, edges=[("seattle mortgage", "home loans")]) == {
        "home loans": 0.75,
        "diving": 0.125,
    }


def test_unseen_context_counts_once():
    gains = select_keywords(
        {"a": 0.5, "b": 0.25}, 2, edges=[("new", "a"), ("new", "b")], unseen_context_rate=1.0, other_keywords=["new"]
    )
    assert gains == {"a": 0.5 + (0.5 + 0.25) / 2, "b": 0.25}


names = st.sampled_from("abcde")


@many_examples
@given(
    st.lists(slot_values, min_size=5, max_size=5),
    st.sets(st.tuples(names, names), max_size=8),
    st.dictionaries(st.tuples(st.sampled_from("wxyz"), names), st.sampled_from([-1, 0.25, 1, 2]), min_size=1),
    st.integers(1, 4),
)
def test_gains_sum_to_equation_2(sampled_probabilities, edges, bids, size):
    probabilities = dict(zip("abcde", sampled_probabilities, strict=True))

    def compute_equation_2(profile):
        total = 0
        for context, probability in probabilities.items():
            matching = {context} | {keyword for start, keyword in edges if start == context}
            ads = {ad for ad, keyword in bids if keyword in matching}
            for ad in ads:
                increments = [bids.get((ad, keyword), 0) for keyword in matching & set(profile)]
                total += probability / len(ads) * max([0, *increments])
        return total

    gains = select_keywords(probabilities, size, edges, [(*bid, increment) for bid, increment in bids.items()])
    assert sum(gains.values()) == pytest.approx(compute_equation_2(gains))
    assert compute_equation_2(gains) >= (1 - 1 / math.e) * max(map(compute_equation_2, combinations("abcde", size)))
