"""The `shardmill` command."""

import argparse
import gc
import json
import logging
import os
import signal
import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NoReturn

from shardmill import progress
from shardmill.errors import SpecError, explain
from shardmill.spec.load import load_spec, pairs, parse_overrides
from shardmill.spec.pipeline import STAGES, Spec

from ..automation import entry
from ..plan.summary import RunSummary
from ..run.display import Display
from ..workers.processes import collect_seldom
from ..workers.threads import interruptibly, is_work_left_behind

EXIT_STATUS = {"done": 0, "unchanged": 0, "failed": 1, "bad_spec": 2, "data_refused": 3, "not_published": 4}


class _Parser(argparse.ArgumentParser):
    """Raises a mistake in the arguments as a `SpecError`, so that it ends like any other bad spec."""

    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized arguments: ") and " -" not in message:
            message += ". Put quotes around a glob, or a path with spaces"
        raise SpecError(f"{message}. See `{self.prog} --help`.")


def _parser() -> argparse.ArgumentParser:
    # An abbreviation that works today would break when a later flag shares it.
    about = "Raw data to a servable model, from one spec file."
    parser = _Parser(prog="shardmill", description=about, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"shardmill {metadata.version('shardmill')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(function: Any, with_spec: bool = True) -> argparse.ArgumentParser:
        """Add the command that `function` does. The function's docstring is the command's help."""
        sentence = function.__doc__ or ""  # `python -OO` drops docstrings
        text = sentence[:1].lower() + sentence[1:].removesuffix(".")
        each = commands.add_parser(function.__name__[1:], help=text, description=text, allow_abbrev=False)
        each.set_defaults(command=function)
        if with_spec:
            each.add_argument("spec", metavar="SPEC", help="the spec file, such as pipeline.yaml")
            help_text = "override a spec key, as in train.epochs=5"
            each.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help=help_text)
        return each

    init = command(_init, with_spec=False)
    init.add_argument("data", metavar="DATA", help="a file, folder or quoted glob")
    init.add_argument("--label", metavar="COLUMN", help="the column to predict")
    spec_help = "the new spec file (default: %(default)s)"
    init.add_argument("-o", "--output", metavar="SPEC", type=Path, default="pipeline.yaml", help=spec_help)

    run = command(_run)
    run.add_argument("--until", metavar="STAGE", help=f"stop after this stage: {', '.join(STAGES)}")
    run.add_argument("--force", metavar="STAGE", help="redo this stage and all after it")
    run.add_argument("--trial", metavar="NAME", help="only try it: publish nothing, and move no baseline")
    run.add_argument("--json", action="store_true", help="print the summary as JSON on standard output")

    command(_status).add_argument("--json", action="store_true", help="print the answer as JSON")

    command(_runs).add_argument("--json", action="store_true", help="print the list as JSON")

    trials_help = "search until there have been so many (default: %(default)s)"
    command(_tune).add_argument("--trials", type=int, default=20, metavar="N", help=trials_help)

    train = command(_train)
    train.add_argument("--json", action="store_true", help="print a summary as JSON on standard output")
    train.add_argument("--job", help=argparse.SUPPRESS)  # how a flow's `train.launch` hands its work over

    command(_schedule)

    ui = command(_ui, with_spec=False)
    ui.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1; others need an auth string")
    ui.add_argument("--port", type=int, default=4200, help="default: 4200")

    command(_report).add_argument("--trial", metavar="NAME", help="that of this trial, not of a build")

    command(_rollback).add_argument("--to", type=int, metavar="N", help="this version, not the one before")

    command(_verify)

    clean = command(_gc)
    clean.add_argument("--dry-run", action="store_true", help="only say how much would be freed")
    keep_help = "keep the last N runs of a spec (default: %(default)s)"
    clean.add_argument("--keep", type=int, default=3, metavar="N", help=keep_help)

    predict = command(_predict)
    data_help = "a file, folder or quoted glob, or a source in YAML: '{path: …}'"
    predict.add_argument("data", metavar="DATA", help=data_help)
    predict.add_argument("-o", "--output", metavar="OUT.parquet", type=Path, required=True, help="the scores")

    serve = command(_serve)
    host_help = "default: %(default)s; others need a token in SHARDMILL_SERVE_TOKEN"
    serve.add_argument("--host", default="127.0.0.1", help=host_help)
    serve.add_argument("--port", type=int, default=8501, help="default: %(default)s")

    numpy = command(_numpy, with_spec=False)
    numpy.add_argument("input", metavar="INPUT", help="a dataset folder, a spec, or TFRecord files")
    numpy.add_argument("output", metavar="OUT", type=Path, help="a new folder")
    numpy.add_argument("--split", metavar="S", help="only this split of a dataset")
    tensor_help = "read a bytes feature as a tensor, as in image=float32:256,256,3"
    numpy.add_argument("--tensor", action="append", default=[], metavar="NAME=DTYPE:SHAPE", help=tensor_help)
    return parser


def _spec(options: argparse.Namespace) -> Spec:
    return load_spec(options.spec, parse_overrides(options.set))


def _run(options: argparse.Namespace, _: Display) -> None:
    """Run a spec's stages, reusing what is cached."""
    summary = entry.run(
        options.spec, options.until, options.force, parse_overrides(options.set), options.trial
    )
    if options.json:
        print(json.dumps(summary))


def _status(options: argparse.Namespace, _: Display) -> None:
    """Say what a run would redo, and why."""
    from ..run.status import status

    answer = interruptibly(lambda: status(_spec(options)))
    if options.json:
        print(json.dumps(answer.as_json()))
    else:
        Display(stderr=False).forecast(answer)


def _runs(options: argparse.Namespace, _: Display) -> None:
    """List the builds and trials, with what differed and their metrics."""
    from .runs import list_runs, print_runs

    runs = list_runs(_spec(options))
    if options.json:
        print(json.dumps({"version": 1, "runs": [each.as_json() for each in runs]}))
    else:
        print_runs(runs)


def _tune(options: argparse.Namespace, display: Display) -> None:
    """Search for better settings of the model, and print them."""
    from ..tuning.command import tune

    print(tune(options.spec, parse_overrides(options.set), options.trials, display), end="")


def _train(options: argparse.Namespace, display: Display) -> None:
    """Run the train stage alone, on a machine that shares the store."""
    from .train_command import train, train_job

    if options.job:
        return train_job(options.spec, options.job)
    summary = train(_spec(options), display)
    if options.json:
        print(json.dumps(summary.as_json()))


def _schedule(options: argparse.Namespace, display: Display) -> None:
    """Serve the spec as a Prefect deployment, on its cron."""
    from ..automation.schedule import serve_schedule

    serve_schedule(Path(options.spec), parse_overrides(options.set), display)


def _ui(options: argparse.Namespace, display: Display) -> None:
    """Start the Prefect server and its UI, with the runs made so far."""
    from ..automation.servers import serve_ui

    serve_ui(options.host, options.port, display)


def _report(options: argparse.Namespace, _: Display) -> None:
    """Open the last run's report."""
    from ..report.page import open_latest

    print(open_latest(_spec(options).as_trial(options.trial)))


def _rollback(options: argparse.Namespace, display: Display) -> None:
    """Publish an earlier model again."""
    from .rollback import roll_back

    display.finish(roll_back(_spec(options), options.to))


def _verify(options: argparse.Namespace, display: Display) -> None:
    """Check every checksum in a spec's store."""
    from .upkeep import verify

    display.begin("verify")
    display.finish(verify(_spec(options)))


def _gc(options: argparse.Namespace, display: Display) -> None:
    """Free what no kept run needs."""
    from .upkeep import collect_garbage

    if options.keep < 1:
        raise SpecError("--keep must be at least 1.")
    display.finish(collect_garbage(_spec(options), options.keep, options.dry_run))


def _init(options: argparse.Namespace, display: Display) -> None:
    """Look at some data and write a spec for it."""
    from shardmill.drafting.draft import write_draft

    display.finish(interruptibly(lambda: write_draft(options.data, options.label, options.output)))


def _predict(options: argparse.Namespace, display: Display) -> None:
    """Score raw data with the published model."""
    from .prediction import predict

    display.begin("predict")
    display.finish(interruptibly(lambda: predict(_spec(options), options.data, options.output)))


def _serve(options: argparse.Namespace, display: Display) -> None:
    """Answer requests over HTTP with the live model."""
    from ..server.command import serve

    serve(lambda: _spec(options), options.host, options.port, display)


def _numpy(options: argparse.Namespace, display: Display) -> None:
    """Write a dataset, or any TFRecord files, as one .npy per column."""
    from shardmill.to_numpy.export import export_numpy

    tensors = pairs(options.tensor, "--tensor takes NAME=DTYPE:SHAPE, as in image=float32:256,256,3.")
    display.begin("numpy")
    rows = export_numpy(options.input, options.output, options.split, tensors)
    display.finish(f"Wrote {sum(rows.values()):,} rows to {options.output}.")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command that the arguments name, or else the program's own, and return its exit status."""
    if arguments is not None:
        return _exit_status(arguments)
    collect_seldom()
    code = _exit_status(sys.argv[1:])
    gc.freeze()  # or the interpreter would search all the libraries' objects for garbage as it exits
    if is_work_left_behind():
        # An ordinary exit waits for the libraries' thread pools, in which that work may be blocked.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)
    return code


def _exit_status(arguments: Sequence[str]) -> int:
    """Run a command, and show how it failed if it has not done so itself."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    logging.raiseExceptions = False  # on a full disk, each lost log line would print a traceback
    display = Display()
    progress.listen(display.show)
    try:
        options = _parser().parse_args(arguments)
        options.command(options, display)
    except (Exception, KeyboardInterrupt) as error:
        summary = getattr(error, "summary", None)
        if summary is None:  # otherwise a run has shown it already
            failure = explain(error)
            text = "Interrupted." if isinstance(error, KeyboardInterrupt) else str(failure)
            ending = RunSummary(outcome=failure.outcome, error=text)
            display.close(ending)
            summary = ending.as_json()
        if "--json" in arguments:
            print(json.dumps(summary))
        return EXIT_STATUS[summary["outcome"]]
    return 0
