import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fedgap.client.evaluation.binary import count_outcomes

SCORES = st.sampled_from([-2.0, -0.0, 0.0, 1.5]) | st.floats(width=32, allow_nan=False)


@given(st.lists(st.lists(st.tuples(SCORES, st.booleans()), min_size=1), min_size=1, max_size=5))
def test_outcome_counts_match_their_definitions(sets):
    expected = []
    for rows in sets:
        positive_scores, negative_scores = (
            [score for score, label in rows if label == class_label]
            for class_label in (True, False)
        )
        concordant_pairs = sum(
            (positive > negative) + (positive == negative) / 2
            for positive in positive_scores
            for negative in negative_scores
        )
        correct_counts = (
            sum(score > 0 for score in positive_scores),
            sum(score <= 0 for score in negative_scores),
        )
        expected.append(
            [len(positive_scores), len(negative_scores), *correct_counts, concordant_pairs]
        )
    scores, labels = zip(*(row for rows in sets for row in rows), strict=True)
    sizes = np.array([*map(len, sets)])
    assert count_outcomes(np.float32(scores), np.array(labels), sizes).tolist() == expected
