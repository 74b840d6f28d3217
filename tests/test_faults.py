"""Transient faults are retried, and terminal ones are not."""

from commands import make_project, run_spec

SPEC = """\
name: faults
sources: [{path: data/*.csv}]
transform: {preprocessing_fn: hook.py:preprocessing_fn}
until: analyze
"""
HOOK = """
import os, pathlib, signal, time

with (pathlib.Path(__file__).parent / "attempts").open("a") as attempts:
    attempts.write(f"{{os.getpid()}}\\n")
    first = attempts.tell() < 10
if first:
    {fault}

def preprocessing_fn(inputs):
    return {{"price": inputs["price"]}}
"""


def run_with(folder, server, fault, *arguments):
    make_project(folder, parts=1, spec=SPEC)
    (folder / "hook.py").write_text(HOOK.format(fault=fault))
    done = run_spec(folder, *arguments, env=server)
    return done, (folder / "attempts").read_text().split()


def test_a_dead_worker_is_replaced_and_finished_stages_are_kept(tmp_path, server):
    done, attempts = run_with(tmp_path, server, "os.kill(os.getpid(), signal.SIGKILL)")
    assert (done.returncode, len(set(attempts))) == (0, 2), done.stderr
    assert "was killed" in done.stderr and "Trying again" in done.stderr


def test_an_error_in_user_code_fails_at_once(tmp_path, server):
    done, attempts = run_with(tmp_path, server, "raise ValueError('my own words')")
    assert (done.returncode, done.summary["outcome"], len(attempts)) == (1, "failed", 1)
    assert "hook.py, line 8: ValueError: my own words" in done.summary["error"]
