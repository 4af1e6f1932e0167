"""Ctrl-C at any moment ends work on threads. Each kind runs in a process of its own, since the failure is a hang."""

import subprocess
import sys

import pytest

SCRIPT = """
import contextlib, faulthandler, random, signal, time
from crswin_nnunet.brats.threads import for_each_case
from crswin_nnunet.inference.pipeline import overlapped

def work(*_):
    time.sleep(0)

# A timer's signal lands anywhere, and a thread's only where the interpreter changes threads.
signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
signal.signal(signal.SIGINT, signal.default_int_handler)
random.seed(0)
for _ in range(500):
    faulthandler.dump_traceback_later(30, exit=True)
    with contextlib.suppress(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, random.uniform(0.001, 0.003))
        {call}
        time.sleep(0.01)
        print("not stopped")
"""


@pytest.mark.parametrize(
    "call",
    [
        "for_each_case(dict.fromkeys(range(2000)), work, workers=2)",
        "list(overlapped(range(2000), work, work, work, 2))",
    ],
    ids=["for_each_case", "overlapped"],
)
def test_it_never_leaves_a_thread_waiting_for_a_lock(call):
    process = subprocess.run([sys.executable, "-P", "-c", SCRIPT.format(call=call)], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("not stopped") < 25  # Python drops an exception that is raised in a finaliser
