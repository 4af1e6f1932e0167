"""The transport's rules, with the test playing the sites."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from crswin_nnunet.federated.flare.mailboxes import Mailboxes, Replaced, Stopped
from crswin_nnunet.federated.messages import Failure

LONG = 300


@pytest.fixture
def boxes():
    return Mailboxes(["a", "b"], silence=LONG)


@pytest.fixture
def ask(boxes):
    """Starts an exchange in the background. Each site's request is its name."""
    with ThreadPoolExecutor() as pool:
        yield lambda sites, timeout=LONG: pool.submit(lambda: dict(boxes.exchange(sites, str.encode, timeout)))
        boxes.stop.set()


def never_made(site):
    raise AssertionError(f"a request was made for {site}")


def test_each_site_gets_its_own_request_and_answers_in_any_order(boxes, ask):
    answers = ask(["a", "b"])
    letters = {site: boxes.poll(site, "1", None, LONG) for site in "ab"}
    for site in "ba":
        ticket, request = letters[site]
        boxes.answer(site, ticket, request * 2)
    assert answers.result(LONG) == {"a": b"aa", "b": b"bb"}


def test_an_answer_counts_only_once_from_its_site_and_under_its_ticket(boxes, ask):
    answers = ask(["a", "b"])
    (first, _), (second, _) = (boxes.poll(site, "1", None, LONG) for site in "ab")
    boxes.answer("a", "from before a restart", b"stale")
    boxes.answer("b", first, b"another site's")
    boxes.answer("a", first, b"right")
    boxes.answer("a", first, b"again")
    boxes.answer("b", second, b"right")
    assert answers.result(LONG) == {"a": b"right", "b": b"right"}


def test_a_request_is_handed_out_until_the_site_shows_that_it_has_it(boxes, ask):
    ask(["a"])
    ticket, _ = letter = boxes.poll("a", "1", None, LONG)
    assert boxes.poll("a", "1", None, 0) == letter
    assert boxes.poll("a", "1", ticket, 0) is None
    assert boxes.condition("a") == "working"
    assert boxes.poll("a", "1", None, 0) is None


def test_a_site_that_hangs_costs_one_timeout_and_is_asked_again_once_free(boxes, ask):
    boxes.poll("a", "1", None, 0)
    assert ask(["a"], timeout=0.01).result(LONG) == {"a": Failure(reason="it did not answer in time")}
    boxes.poll("a", "1", "that request", 0)
    assert boxes.condition("a") == "overdue"
    assert isinstance(dict(boxes.exchange(["a"], never_made, LONG))["a"], Failure)
    boxes.poll("a", "1", None, 0)
    answers = ask(["a"])
    boxes.answer("a", boxes.poll("a", "1", None, LONG)[0], b"back")
    assert answers.result(LONG) == {"a": b"back"}
    assert not boxes.missed


def test_a_site_that_falls_silent_is_not_waited_for_again(boxes, ask, monkeypatch):
    answers = ask(["a"], timeout=100 * LONG)
    boxes.poll("a", "1", None, LONG)
    now = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: now() + LONG)
    assert answers.result(LONG) == {"a": Failure(reason="it was silent for 300 s")}
    assert dict(boxes.exchange(["a"], never_made, LONG)) == {"a": Failure(reason="it is away")}
    assert (boxes.condition("a"), boxes.missed, boxes.losses) == ("away", {"a"}, 1)
    boxes.hear("a")
    assert boxes.is_present("a")


def test_a_restart_ends_the_wait_and_shuts_the_earlier_process_out(boxes, ask):
    answers = ask(["a"])
    boxes.poll("a", "1", None, LONG)
    assert boxes.poll("a", "2", None, 0) is None
    assert answers.result(LONG) == {"a": Failure(reason="it was restarted")}
    with pytest.raises(Replaced):
        boxes.poll("a", "1", None, 0)


def test_stop_ends_an_exchange_and_withdraws_its_requests(boxes, ask):
    answers = ask(["a", "b"])
    boxes.poll("b", "1", None, LONG)
    boxes.stop.set()
    assert isinstance(answers.exception(LONG), Stopped)
    assert boxes.poll("a", "1", None, 0) is None
