"""Turn the spec's `runner` into Beam's pipeline options, check them, and keep their secrets out of logs."""

import contextlib
import copy
import functools
import io
import logging
import os
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

from apache_beam.options import pipeline_options as beam_options
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.options.pipeline_options_validator import PipelineOptionsValidator
from apache_beam.runners.runner import PipelineRunner, create_runner

from shardmill.errors import SpecError, suggest
from shardmill.spec.runner import RunnerSpec
from shardmill.spec.variables import VARIABLE, filled_in

_SECRET_NAME = re.compile(r"password|secret|token|credential|connection_string|_key$|_key_id$", re.IGNORECASE)
_SHORTEST_SECRET = 4  # hiding every `1` would hide the message
# Beam's warnings about options that only the job server knows. They quote the values.
_QUOTING = ("Discarding", "Unparseable")


def hider(secrets: Collection[str]) -> Callable[[str], str]:
    """Return a function that replaces each of these secrets in a text with "(hidden)".

    It unpickles with the standard library alone, so the job's keeper can use it without importing Beam.
    """
    longest_first = "|".join(map(re.escape, sorted(secrets, key=len, reverse=True)))
    return functools.partial(re.compile(longest_first).sub, "(hidden)") if secrets else str


class ClusterOptions:
    """The `options` and the `runner` that Beam needs for a cluster. `hide` takes their secrets out of a text.

    Bad options raise a `SpecError`, and nothing is contacted to check them. Options that Beam's Python side
    does not know are meant for the job server; `check_names` checks them once that has started.
    """

    def __init__(self, runner: RunnerSpec) -> None:
        self.type, self._secrets = runner.type, set[str]()
        given = {name: self._filled(name, value) for name, value in runner.options.items()}
        self.hide = hider(self._secrets)
        self.runner: PipelineRunner = create_runner(f"{runner.type.title()}Runner")
        with self.kept_out_of_logs():
            self._known = set(PipelineOptions([]).get_all_options())
            # These stay as they are, because Beam's flags would turn a job server's `true` into `false`.
            others = [name for name in given if name not in self._known]
            self._for_server = {name: given[name] for name in others if not self._parsed({name: given[name]})}
            values = self._parsed({name: given[name] for name in given if name not in self._for_server})
            self.options = PipelineOptions([], **_completed(runner, values), **self._for_server)
            self._validate()

    def check_names(self, known_to_server: Collection[str]) -> None:
        """Refuse an option that neither Beam's Python side nor its job server knows.

        Beam would drop a misspelt option, and so might run the job somewhere else than was meant.
        """
        for name in self._for_server:
            if name not in known_to_server:
                advice = suggest(name, sorted({*self._known, *known_to_server}))
                raise SpecError(f"runner.options: Beam has no option {name!r} for {self.type}. {advice}")

    @contextlib.contextmanager
    def kept_out_of_logs(self) -> Iterator[None]:
        """Hide the secrets in all that is logged during the block, and drop warnings that quote options."""

        def screen(record: logging.LogRecord) -> bool:
            text = record.getMessage()
            record.msg, record.args = self.hide(text), ()
            return not text.startswith(_QUOTING)

        logging.basicConfig()  # Beam does this anyway, but too late for its handler to be screened
        with contextlib.ExitStack() as undo:
            for handler in logging.getLogger().handlers:
                handler.addFilter(screen)
                undo.callback(handler.removeFilter, screen)
            yield

    def _filled(self, name: str, value: Any) -> Any:
        """Return an option's value with each `${NAME}` taken from the environment, and note its secrets.

        Those are the variables' values, the password in a URL, and the value of an option or of a
        `key=value` setting whose name sounds secret.
        """
        if isinstance(value, list):
            return [self._filled(name, each) for each in value]
        if isinstance(value, dict):
            return {key: self._filled(f"{name} {key}", each) for key, each in value.items()}
        if not isinstance(value, str):
            return value
        text = filled_in(value, f"runner.options: {name}")
        key, _, setting = text.partition("=")
        found = [
            *(os.environ[variable] for variable in VARIABLE.findall(value)),
            *re.findall(r"://[^/\s:]*:([^/\s]+)@", text),
            text if _SECRET_NAME.search(name) else "",
            setting if _SECRET_NAME.search(key) else "",
        ]
        self._secrets.update(each for each in found if len(each) >= _SHORTEST_SECRET)
        return text

    def _parsed(self, given: dict[str, Any]) -> dict[str, Any]:
        """Return the options as Beam reads them, less those that it does not know or that are default."""
        with contextlib.redirect_stderr(io.StringIO()) as usage:
            try:
                return PipelineOptions.from_dictionary(given).get_all_options(drop_default=True)
            except SystemExit:  # how argparse refuses a value
                fault = usage.getvalue().rpartition("error: ")[2].strip().removeprefix("argument --")
        raise SpecError(f"runner.options: {self.hide(fault)}.")

    def _validate(self) -> None:
        trial = copy.deepcopy(self.options)
        trial.view_as(beam_options.TestOptions).dry_run = True  # or else Beam looks the buckets up
        validator, faults = PipelineOptionsValidator(trial, self.runner), []
        if trial.view_as(beam_options.PortableOptions).job_endpoint == "embed":
            faults.append("job_endpoint: embed is no cluster. Use `runner.type: direct`.")
        if self.type == "dataflow":
            self.check_names(())
            # Without these two, Beam's validator would make a bucket and ask `gcloud` for a region.
            cloud = trial.view_as(beam_options.GoogleCloudOptions)
            faults += validator.validate_gcs_path(cloud, "temp_location")
            faults += [] if cloud.region else [validator.ERR_MISSING_OPTION % "region"]
        if faults := faults or validator.validate():
            raise SpecError("\n".join(f"runner.options: {self.hide(each)}" for each in faults))


def _completed(runner: RunnerSpec, values: dict[str, Any]) -> dict[str, Any]:
    """Return the user's options with those that Shardmill adds. The user's win, and lists are joined."""
    added: dict[str, Any] = {"save_main_session": False}
    # Beam would list the driver's packages in a local file, which workers in containers would try to fetch.
    lists = {"experiments": ["disable_logging_submission_environment"]}
    if runner.type == "dataflow" and runner.temp_dir:
        added["temp_location"] = runner.temp_dir
    if runner.workers != "auto" and runner.type == "spark":
        lists["job_server_jvm_properties"] = [f"-Dspark.default.parallelism={runner.workers}"]
    elif runner.workers != "auto":
        added["parallelism" if runner.type == "flink" else "max_num_workers"] = runner.workers
    return added | values | {name: [*ours, *values.get(name, ())] for name, ours in lists.items()}
