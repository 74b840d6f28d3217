"""Tasks in forks of the driver. Each case has a process of its own, since pytest's must not be forked."""

import json
import subprocess
import sys

CODE = """
import json, os, sys, tempfile, threading, time
from concurrent.futures import ThreadPoolExecutor
from shardmill import progress
from shardmill._beam_jobs.runner import forks
from shardmill.errors import DataError, ShardmillError

def work(task):
    progress.emit(progress.Note(task))
    if task == "refuse":
        raise DataError("It is refused.")
    if task == "die":
        os.kill(os.getpid(), 9)
    if task == "meet":  # it ends only if three tasks run at once
        open(f"{os.getpid()}.here", "w").close()
        while len(os.listdir()) < 3:
            time.sleep(0.01)
    if task == "importing":
        time.sleep(0.05)
    if task == "count":
        with tempfile.NamedTemporaryFile(dir="."):
            time.sleep(0.05)
            return len(os.listdir())
    return "driver" if os.getpid() == driver else "fork"

def attempt(task):
    try:
        return anywhere(task)
    except ShardmillError as error:
        return type(error).__name__

driver, notes, forks.core_count = os.getpid(), [], lambda: int(sys.argv[1])
importing = threading.Thread(target=threading.Event().wait, daemon=True)
forks.start_forks(importing)
if "importing" in sys.argv:
    importing.start()
anywhere = forks.InAnyProcess(work, int(sys.argv[1]))
progress.listen(lambda event: notes.append(event.text))
with ThreadPoolExecutor(int(sys.argv[2])) as pool:
    print(json.dumps([list(pool.map(attempt, sys.argv[3:])), notes]))
"""


def run(folder, cores, threads, *tasks):
    """Return the tasks' results and notes. The forks share the output's pipe, so they must end too."""
    command = [sys.executable, "-c", CODE, str(cores), str(threads), *tasks]
    return json.loads(subprocess.check_output(command, cwd=folder, timeout=120))


def test_the_driver_works_beside_a_fork_for_each_other_core(tmp_path):
    results, notes = run(tmp_path, 3, 3, *["meet"] * 3)
    assert (sorted(results), notes) == (["driver", "fork", "fork"], ["meet"] * 3)


def test_a_fork_outlasts_an_error_and_its_death_is_a_passing_fault(tmp_path):
    tasks = ["first", "refuse", "second", "die", "last"]
    assert run(tmp_path, 2, 1, *tasks) == [["fork", "DataError", "fork", "TransientError", "driver"], tasks]


def test_callers_beyond_the_workers_wait_their_turn(tmp_path):
    """Each task counts those that run beside it. One more at once would be the driver's second."""
    results, _ = run(tmp_path, 2, 5, *["count"] * 10)
    assert max(results) <= 2


def test_the_driver_does_no_task_while_it_imports(tmp_path):
    assert run(tmp_path, 2, 2, *["importing"] * 4)[0] == ["fork"] * 4
