"""The tutorial's files and commands, taken from the page and run as written.

A block whose first line names a file is saved as that file. In a `console` block, a line that starts with
`$ ` is a command, and the lines below it must appear in its output in that order. There, `…` stands for any
text and `^C` for pressing Ctrl-C.
"""

import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.manual import DOCS, blocks
from tests.support.servers.prefect_server import isolated_environment

pytestmark = [pytest.mark.server, pytest.mark.training]

SHOWN_PORT = "4200"
DURATION = re.compile(r"\b\d+(\.\d|m\d\d)s\b")
SCORE = re.compile(r"\b0\.\d{4,}\b")


@pytest.fixture
def environment(tmp_path_factory):
    """A user's shell with Shardmill on its path, no desktop, and a Prefect home and port of its own."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    variables = isolated_environment(tmp_path_factory.mktemp("prefect"))
    return {
        **{name: value for name, value in variables.items() if name not in ("DISPLAY", "WAYLAND_DISPLAY")},
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{variables['PATH']}",
        "PREFECT_SERVER_API_PORT": str(port),
    }


def commands(block):
    """Each command of a console block, with the lines shown below it."""
    for entry in re.split(r"^\$ ", block.text, flags=re.MULTILINE)[1:]:
        command, *shown = entry.splitlines()
        yield command, shown


def run(command, shown, folder, environment):
    """Return a command's exit status and output. Ctrl-C is pressed where the page shows it."""
    cue = shown[shown.index("^C") - 1] if "^C" in shown else None
    # `timeout` passes Ctrl-C on, and ends a command that hangs.
    with subprocess.Popen(
        ["timeout", "--foreground", "--kill-after=30", "600", "bash", "-c", command],
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        lines = []
        for line in process.stdout:
            lines.append(line.rstrip())
            if lines[-1] == cue:
                process.send_signal(signal.SIGINT)
                lines.append("^C")
    return process.returncode, lines


def matches(shown, real):
    """Whether two lines agree, apart from spacing, times, elided text and small differences in scores."""

    def stable(line):
        return " ".join(SCORE.sub("SCORE", DURATION.sub("TIME", line)).split())

    pattern = ".*".join(map(re.escape, stable(shown).split("…")))
    scores = zip(SCORE.findall(shown), SCORE.findall(real), strict=False)
    return re.fullmatch(pattern, stable(real)) and all(abs(float(a) - float(b)) < 0.05 for a, b in scores)


def test_the_commands_give_the_output_that_the_page_shows(tmp_path, environment):
    status, used = 0, set()
    for block in blocks(DOCS / "tutorial.md"):
        if block.language != "console":
            (tmp_path / block.file).write_text(block.text)
            continue
        for command, shown in commands(block):
            if command == "echo $?":
                assert shown == [str(status)]
                status = 0
                continue
            assert status == 0, "a command failed, and the page does not say so"
            status, output = run(command, shown, tmp_path, environment)
            remaining = iter(output)
            for line in shown:
                line = line.replace(f":{SHOWN_PORT}", f":{environment['PREFECT_SERVER_API_PORT']}")
                assert any(matches(line, real) for real in remaining), "\n".join([line, command, *output])
            used.update(re.findall(r"^shardmill (\w+)", command))
    assert status == 0
    assert used == {"init", "run", "report", "predict", "status", "rollback", "schedule"}
