"""The `shardmill` command."""

import argparse
import json
import signal
import sys
from collections.abc import Sequence
from importlib import metadata
from typing import Any, NoReturn

from shardmill.errors import ShardmillError, SpecError
from shardmill.spec.load import parse_yaml
from shardmill.spec.pipeline import STAGES

from . import launch
from .display import Display

EXIT_STATUS = {"done": 0, "unchanged": 0, "failed": 1, "bad_spec": 2, "data_refused": 3, "not_published": 4}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SpecError(f"{message}. See `{self.prog} --help`.")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="shardmill", description="Raw data to a servable model, from one spec file.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"shardmill {metadata.version('shardmill')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    run = commands.add_parser("run", help="run a spec's stages, reusing what is cached", allow_abbrev=False)
    run.add_argument("spec", metavar="SPEC")
    run.add_argument("--until", metavar="STAGE", help=f"stop after this stage: {', '.join(STAGES)}")
    run.add_argument("--force", metavar="STAGE", help="redo this stage and all after it")
    run.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="override a spec key, as in train.epochs=5",
    )
    run.add_argument("--json", action="store_true", help="print the summary as JSON on standard output")
    run.set_defaults(command=_run)
    return parser


def _overrides(settings: Sequence[str]) -> dict[str, Any]:
    overrides = {}
    for setting in settings:
        key, equals, value = setting.partition("=")
        if not (key and equals):
            raise SpecError("--set takes KEY=VALUE, as in `--set train.epochs=5`.")
        overrides[key.strip()] = parse_yaml(value, f"--set {key}")
    return overrides


def _run(options: argparse.Namespace) -> dict[str, Any]:
    return launch.run(
        options.spec, until=options.until, force=options.force, overrides=_overrides(options.set)
    )


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        options = _parser().parse_args(arguments)
        summary = options.command(options)
    except (ShardmillError, KeyboardInterrupt) as error:
        # A run has shown its own summary. Prefect may raise a fresh interrupt for a signal it caught.
        summary = getattr(error, "summary", None)
        if summary is None:
            outcome, text = getattr(error, "outcome", "failed"), str(error) or "Interrupted."
            summary = {**launch.new_summary(), "outcome": outcome, "error": text}
            Display().close(summary)
    if "--json" in arguments:
        print(json.dumps(summary))
    return EXIT_STATUS[summary["outcome"]]
