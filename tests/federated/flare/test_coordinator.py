"""When the server tries a run again, with the test playing one site. FLARE is not needed for it."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

from crswin_nnunet.errors import CrswinError
from crswin_nnunet.federated.flare.coordinator import Coordinator
from crswin_nnunet.federated.flare.mailboxes import Mailboxes


def server(folder):
    return Coordinator(folder, Mailboxes(["a"], silence=300), say=print, on_round=print)


@pytest.fixture
def order(settings_for):
    return {"run": "main", "settings": settings_for().model_dump(mode="json")}


def requests_until_the_end(runs, take):
    """Run the order. The site hands each ticket to ``take``, which returns the name of the site's process from then."""
    process, count = "first", 0
    with ThreadPoolExecutor() as pool:
        running = pool.submit(runs.attend)
        while not running.done():
            if letter := runs.mailboxes.poll("a", process, None, 0.05):
                process, count = take(letter[0]), count + 1
        running.result()
    return count


def test_a_request_that_always_brings_the_site_down_is_given_up(tmp_path, order):
    runs = server(tmp_path)
    runs.start(order)
    assert requests_until_the_end(runs, take=lambda ticket: f"restarted after {ticket}") == 5
    assert runs.status()["state"] == "failed"
    assert "Site a: it was restarted" in runs.status()["notes"][0]


def test_a_pickle_is_not_opened_and_not_asked_for_again(tmp_path, order):
    class Marker:
        def __reduce__(self):
            return (tmp_path / "opened").touch, ()

    runs = server(tmp_path)
    runs.start(order)
    assert requests_until_the_end(runs, lambda t: runs.mailboxes.answer("a", t, pickle.dumps(Marker())) or "first") == 1
    assert "damaged or of an unexpected kind" in runs.status()["notes"][0]
    assert not (tmp_path / "opened").exists()
    assert server(tmp_path).status()["state"] == "failed"


def test_a_stop_outlasts_a_restart_of_the_server(tmp_path, order):
    runs = server(tmp_path)
    runs.start(order)
    assert runs.start(order)["state"] == server(tmp_path).status()["state"] == "running"
    runs.stop()
    restarted = server(tmp_path)
    restarted.attend()
    assert restarted.status()["state"] == "stopped"


@pytest.mark.parametrize("name", ["", "..", "../elsewhere", "/elsewhere"])
def test_a_run_s_name_cannot_leave_the_server_s_folder(tmp_path, order, name):
    with pytest.raises(CrswinError, match="cannot name a run"):
        server(tmp_path).start(order | {"run": name})
