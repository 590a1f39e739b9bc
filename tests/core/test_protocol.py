"""What the ranks conclude from their reports, as a table."""

import pytest

from hvdp.core.request import ByRank
from hvdp.errors import MismatchError, StepAbortedError
from hvdp.gradients.buckets import TensorSpec
from hvdp.gradients.plan import Plan
from hvdp.gradients.protocol import (
    AFTER_STEP,
    AGAIN,
    ALL,
    CLEARED,
    DONE,
    ENDED,
    EXPLAIN,
    FAILED,
    REDUCE,
    RUNNING,
    STEP,
    Edit,
    Report,
    Verdict,
    decide,
    tally,
)

SPECS = tuple(TensorSpec("float32", (4,), name) for name in "abc")
PLAN = Plan(SPECS, "Average", 1.0, "none", False, order=(1, 0), bucket_bytes=16)
IDLE, PASS = Report(0, STEP), Report(0, ENDED, True, 0b011)
EARLY, SPARSE = Report(0, RUNNING, True, ALL), PASS._replace(used=0b111, sparse=((2, 5, 1),))


def by_rank(reports):
    """None stands for a rank in join()."""
    groups = [(each, 1 << rank) for rank, each in enumerate(reports) if each]
    return ByRank(groups, range(len(reports)))


def edited(digest, is_changed=True, largest=1.0, shape=(1.0, 0.5), **fields):
    edit = tuple(Edit(digest, is_changed, largest, shape, 1e-6))
    return IDLE._replace(edits=(digest + 1) * is_changed, details={1: edit}, **fields)


VERDICTS = {
    "nothing to send": ([IDLE, IDLE], Verdict(DONE)),
    "all have ended": ([PASS, PASS], Verdict(REDUCE, 0b011, unequal=[])),
    "one has no pass": ([PASS, IDLE, None], Verdict(REDUCE, 0b011, unequal=[])),
    "one is running": ([PASS, EARLY], Verdict(REDUCE, 0b111, is_early=True, unequal=[])),
    "sparse wherever it is": ([SPARSE, PASS], Verdict(REDUCE, 0b111, {2: 1}, unequal=[])),
    "dense on one rank": ([SPARSE, PASS._replace(used=ALL)], Verdict(REDUCE, 0b111, unequal=[])),
    "all take shares": (
        [PASS._replace(shares=7)] * 2,
        Verdict(REDUCE, 0b011, scatters=True, unequal=[]),
    ),
    "one needs the whole": ([PASS._replace(shares=7), PASS], Verdict(REDUCE, 0b011, unequal=[])),
    "one is packing shares in vain": ([EARLY._replace(shares=7), PASS], Verdict(AGAIN)),
    "all have clipped alike": ([IDLE._replace(edits=5)] * 3, Verdict(DONE)),
    "edits differ": ([IDLE._replace(edits=5), IDLE], Verdict(EXPLAIN)),
    "one has written the same values": ([edited(5), edited(5, False)], Verdict(DONE)),
    "each has its own values": (
        [edited(5), edited(6, shape=(1.0, 0.4))],
        Verdict(REDUCE, unequal=[1]),
    ),
    "one rank's own values are zeros": (
        [edited(5), edited(6, shape=(1.0, 0.4)), edited(CLEARED)],
        Verdict(REDUCE, unequal=[1]),
    ),
    "each has its own constant": (
        [edited(5, shape=(1.0, 1.0)), edited(6, largest=2.0, shape=(1.0, 1.0))],
        Verdict(REDUCE, unequal=[1]),
    ),
}
ERRORS = {
    "rank 1 sent gradients for step 2": [PASS, PASS._replace(steps=1)],
    r"after step\(\) on rank 0": [IDLE._replace(at=AFTER_STEP), PASS],
    "On rank 2, it is broken.": [PASS, None, PASS._replace(problem="it is broken.")],
    "none from rank 1": [PASS._replace(has_count=True), PASS],
    "rank 0 alone changed the reduced gradient of 'b'": [edited(5), edited(6, False)],
    "failed on rank 1.*rank 1 alone cleared": [edited(5), edited(CLEARED, has_failed=True)],
    "'b' by different factors.*rank 1 sent 1.5": [edited(5), edited(6, largest=1.5)],
    "cannot tell what part": [edited(5, is_mixed=True), edited(6, shape=(1.0, 0.4))],
}
VOTES = {
    "all are good": ([PASS, PASS, None], REDUCE),
    "a sparse gradient has no bucket": ([SPARSE, PASS], REDUCE),
    "one pass has raised": ([PASS, PASS._replace(at=FAILED)], AGAIN),
    "a gradient has no bucket yet": ([PASS, PASS._replace(used=ALL)], AGAIN),
    "one in a bucket has turned sparse": ([PASS._replace(sparse=((1, 5, 1),))] * 2, AGAIN),
}


@pytest.mark.parametrize("case", VERDICTS)
def test_verdicts(case):
    reports, verdict = VERDICTS[case]
    assert decide(by_rank(reports), "w", PLAN) == verdict
    assert decide(by_rank(reports[::-1]), "w", PLAN) == verdict


@pytest.mark.parametrize("words", ERRORS)
def test_errors(words):
    with pytest.raises(MismatchError, match=words) as caught:
        decide(by_rank(ERRORS[words]), "w", PLAN)
    assert isinstance(caught.value, StepAbortedError) == ("alone" in words)


def test_a_sum_is_never_reduced_again():
    plan = Plan(SPECS, "Sum", 1.0, "none", False)
    with pytest.raises(MismatchError, match="op=Sum"):
        decide(by_rank(VERDICTS["each has its own values"][0]), "w", plan)


@pytest.mark.parametrize("case", VOTES)
def test_votes(case):
    votes, action = VOTES[case]
    assert tally(Verdict(REDUCE, 0b111), by_rank(votes), PLAN).action == action


def test_a_plan_follows_the_order_seen_and_leaves_out_what_is_sparse_or_unused():
    assert PLAN.following(0b011, 0, [(0, 1)]) is PLAN
    assert PLAN.following(0b111, 0b010, [(), (2, 1, 0)]).order == (2, 0)
    assert [[flat.indices for flat in bucket] for bucket in PLAN.buckets] == [[(1,)], [(0,)]]
    assert Plan.from_signature(PLAN.signature).buckets == PLAN.buckets
