import contextlib
import math
import time

import pytest
import torch

from foveal._bench import REFERENCE, Case, Implementation, Recorded, SelfTimed, Unavailable, backward, rotating, timing
from foveal._bench.compare import WrongResult, close, compare
from foveal._bench.results import FASTEST_PEER, Entry, Outcome, Report, mean_bandwidth, means
from foveal._bench.runner import Settings, run_case

X = torch.arange(1.0, 9.0)


def run(implementations, settings=None, device="cpu", **fields):
    return run_case(
        "toy", Case("case", lambda: implementations, **fields), Settings(torch.device(device), **settings or {})
    )


def raising(error):
    def call():
        raise error

    return call


def outcome(label, size=0, **entries):
    return Outcome(
        "toy", "", label, "wall", bytes=size, entries={name: Entry(*entry) for name, entry in entries.items()}
    )


def test_a_slow_call_is_timed_as_slow():
    result = run({"foveal": X.clone, "peer": lambda: time.sleep(0.005) or X})
    assert result.entries["peer"].seconds >= 0.005
    assert result.speedups["peer"] > 2
    assert result.checked_against == "peer"
    assert not result.failed


def test_each_turn_runs_within_its_context():
    entered, within = [], []

    @contextlib.contextmanager
    def during():
        entered.append(True)
        yield
        entered[-1] = False

    def call():
        within.append(any(entered))
        return X

    result = run({"foveal": Implementation(lambda: call, during=during)}, {"turns": 3})
    assert result.entries["foveal"].seconds > 0 and entered == [False] * 3
    assert not within[0] and within[-1]


@pytest.mark.parametrize(
    "wrong", [X * 1.01, X[:4], X.where(X != 3, math.nan), X.where(X != 3, math.inf), (X, X), None], ids=range(6)
)
def test_a_wrong_result_fails_and_is_not_timed(wrong):
    result = run({"foveal": lambda: wrong, "peer": X.clone})
    assert result.failed
    assert result.entries["foveal"].seconds is None
    assert "WrongResult" in result.entries["foveal"].note
    assert result.speedups == {}


def test_the_reference_judges_peers_too_and_is_not_timed():
    result = run({"foveal": X.clone, "peer": X.neg, REFERENCE: X.clone})
    assert list(result.entries) == ["foveal", "peer"]
    assert result.entries["peer"].seconds is None
    assert result.checked_against == REFERENCE
    assert not result.failed


@pytest.mark.parametrize(
    ("name", "error", "failed"),
    [
        ("peer", RuntimeError("why"), False),
        ("foveal", RuntimeError("why"), True),
        ("foveal", Unavailable("why"), False),
    ],
)
def test_an_error_stops_only_its_implementation(name, error, failed):
    result = run({name: raising(error), "other": X.clone})
    assert result.failed == failed
    assert "why" in result.entries[name].note
    assert result.entries["other"].seconds > 0
    assert result.checked_against == ""


@pytest.mark.parametrize(("error", "failed"), [(MemoryError("why"), True), (Unavailable("why"), False)])
def test_a_case_that_cannot_be_built_says_why(error, failed):
    result = run_case("toy", Case("case", raising(error)), Settings(torch.device("cpu")))
    assert result.failed == failed
    assert "why" in result.note


def test_checking_alone_makes_each_call_once():
    calls = []
    implementations = {name: lambda name=name: calls.append(name) or X for name in ("foveal", "peer", "Left Out")}
    result = run(implementations, {"check_only": True, "without": ("left",)})
    assert sorted(calls) == ["foveal", "peer"]
    assert [entry.seconds for entry in result.entries.values()] == [None, None]


def test_preparing_and_viewing_happen_once():
    steps = []
    implementation = Implementation(
        lambda: steps.append("prepare") or X.neg, lambda result: steps.append("view") or -result
    )
    assert not run({"foveal": implementation, "peer": X.clone}).failed
    assert steps == ["prepare", "view"]


def test_a_call_that_times_itself_is_checked_too():
    assert run({"foveal": lambda: SelfTimed(7.0, X), REFERENCE: X.clone}, timing="once").entries["foveal"].seconds == 7
    assert (
        run({"foveal": lambda: SelfTimed(7.0, -X), REFERENCE: X.clone}, timing="once").entries["foveal"].seconds is None
    )


def test_a_recorded_time_is_shown_only_on_its_own_card():
    result = run({"foveal": X.clone}, recorded=[Recorded("there", 5), Recorded("here", 5, card="CPU")])
    assert list(result.entries) == ["foveal", "here (recorded)"]


def test_implementations_take_turns_in_both_orders():
    order = []
    times = timing.time_interleaved(
        {name: lambda name=name: order.append(name) or len(order) for name in "abc"}, turns=3
    )
    assert "".join(order) == "abccbaabc"
    assert times["a"] == [1, 6, 7]


def test_a_backward_pass_can_be_repeated():
    call = backward(torch.square, [X], torch.ones(8)).prepare()
    assert [call()[0].tolist() for _ in range(2)] == [(2 * X).tolist()] * 2


def test_rotating_goes_round():
    call = rotating(lambda n=n: n for n in range(2))
    assert [call() for _ in range(3)] == [0, 1, 0]


def test_equal_infinities_agree_and_hide_nothing():
    lse = X.where(X != 3, -math.inf)
    compare([lse], [lse], close)
    with pytest.raises(WrongResult):
        close(lse * 2, lse)


def test_means_are_geometric_and_leave_out_what_did_not_run():
    found = means(
        [
            outcome("a", foveal=(1, 0, 30), one=(2, 0, 10), two=(4,)),
            outcome("b", foveal=(2, 0, 10), one=(16, 0, 10), two=(1,)),
            outcome("c", foveal=(1,), one=(), two=(0.5,)),
            outcome("d", foveal=(), one=(1,), two=(9,)),
        ]
    )
    assert found == [
        ("one", 2, pytest.approx(4), 2, "a", 3),
        ("two", 3, pytest.approx(1), 0.5, "b", None),
        (FASTEST_PEER, 3, pytest.approx(0.5 ** (1 / 3)), 0.5, "b", None),
    ]


def test_mean_bandwidth():
    outcomes = [outcome("a", 8, foveal=(1,), peer=(1,)), outcome("b", 8, foveal=(4,))]
    assert mean_bandwidth(outcomes) == {"foveal": pytest.approx(4)}


def test_a_report_survives_json():
    report = Report("card", {"torch": "2"}, {"turns": 5}, outcomes=[outcome("a", foveal=(1, 0.1, 3), peer=())])
    assert Report.from_json(report.to_json()) == report


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["graph", "events", "wall"])
def test_each_clock_sees_the_work_and_the_memory(method):
    x = torch.randn(1 << 26, device="cuda")

    def after_a_wait():
        torch.cuda._sleep(500_000_000)  # This takes over 0.1 s, which dwarfs a wait for other workers on the GPU.
        return x.neg()

    result = run({"foveal": x.neg, "peer": after_a_wait}, device="cuda", timing=method)
    assert result.entries["peer"].seconds > 0.1
    assert result.speedups["peer"] > 2
    assert result.entries["foveal"].peak_bytes == x.nbytes


@pytest.mark.gpu
def test_a_peer_that_cannot_be_captured_spoils_nothing():
    x = torch.randn(1 << 20, device="cuda")
    result = run({"foveal": x.neg, "waits": lambda: x.neg() + 0 * x[0].item(), "peer": x.neg}, device="cuda")
    assert [name for name, entry in result.entries.items() if entry.seconds] == ["foveal", "peer"]
    assert not run({"foveal": lambda: x + 0 * torch.rand_like(x), "peer": x.clone}, device="cuda").failed
