"""`shardmill ui` and `shardmill schedule`, as processes, checked through Prefect's API and in a browser."""

import contextlib
import functools
import json
import queue
import re
import sqlite3
import subprocess
import sys
import threading
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
import pyarrow.csv
import pytest
from selenium.common import TimeoutException
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.wait import WebDriverWait

from tests.support import waiting
from tests.support.runs.commands import SHARDMILL, SPEC, make_project, run_spec, shardmill, write_part
from tests.support.servers.browser import chromium
from tests.support.servers.prefect_server import isolated_environment
from tests.support.servers.prefect_ui import open_page

pytestmark = pytest.mark.server

AUTH = "ada:correct-horse"
SECRET = "value-for-no-database"
MARKUP = "``` <b>b</b> [link](http://127.0.0.1/x) **x** www.a.example"
NIGHTLY = """\
model: {build: model.py:build}
gate: []
schedule: {cron: "* * * * *", timezone: Asia/Kolkata, notify: custom-webhook/team}
"""
MODEL = """
import logging, os
import keras

def build(inputs, info):
    if not os.path.exists("tried"):
        open("tried", "w").close()
        os._exit(1)
    print("printed by the hook")
    logging.getLogger("mine").info("logged by the hook")
    return keras.layers.Dense(info.outputs)(keras.layers.Reshape((1,))(inputs["price"]))
"""


# Most of these conditions ask the server, which needs the processor for its own work.
wait_for = functools.partial(waiting.wait_for, pause=0.5)


@contextlib.contextmanager
def command(folder, environment, *arguments, until):
    """A lasting command, once it has printed `until`."""
    output = folder / f"{arguments[0]}.out"
    with output.open("w") as file:
        process = subprocess.Popen(
            [SHARDMILL, *arguments], cwd=folder, env=environment, stdout=file, stderr=file
        )
    process.said = output.read_text
    try:
        wait_for(lambda: until in process.said() or process.poll() is not None)
        assert process.poll() is None, process.said()
        yield process
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for child in psutil.Process(process.pid).children() if process.poll() is None else ():
                child.kill()
        process.kill()
        process.wait()


class Api:
    def __init__(self, url):
        self.url = url
        self.http = httpx.Client(
            base_url=f"{url}/api", auth=tuple(AUTH.split(":")), trust_env=False, timeout=120
        )

    def call(self, method, path, body=None):
        def answered():  # 503 is SQLite being busy, which Prefect's own client waits out too
            answer = self.http.request(method, path, json=body)
            return answer.status_code != 503 and answer

        answer = wait_for(answered).raise_for_status()
        return answer.json() if answer.content else None

    def get(self, path):
        return self.call("GET", path)

    def post(self, path, **body):
        return self.call("POST", path, body)

    def runs(self, *types):
        state = {"state": {"type": {"any_": types}}}
        return self.post("/flow_runs/filter", flow_runs=state, sort="START_TIME_ASC")

    def ended(self, run):
        ends = ("COMPLETED", "FAILED", "CRASHED", "CANCELLED")
        return wait_for(lambda: (now := self.get(f"/flow_runs/{run['id']}"))["state_type"] in ends and now)

    def of(self, kind, run):
        return self.post(f"/{kind}/filter", flow_runs={"id": {"any_": [run["id"]]}})

    def states(self, run, count):
        def recorded():
            tasks = self.of("task_runs", run)
            return sum(bool(task["end_time"]) for task in tasks) == count and tasks

        return {task["name"]: task["state_name"] for task in wait_for(recorded)}

    def artifacts(self, run):
        return {
            each["key"]: json.loads(each["data"]) if each["type"] == "table" else each["data"]
            for each in self.of("artifacts", run)
        }

    def logs(self, run, last="Finished in state"):
        def arrived():
            logs = self.post("/logs/filter", logs={"flow_run_id": {"any_": [run["id"]]}})
            return any(log["message"].startswith(last) for log in logs) and logs

        return [log["message"] for log in wait_for(arrived)]

    def add_webhook(self, url):
        kind = self.get("/block_types/slug/custom-webhook")["id"]
        schema = self.post("/block_schemas/filter", block_schemas={"block_type_id": {"any_": [kind]}})[0]
        data = {"name": "team", "url": url, "json_data": {"subject": "{{subject}}", "body": "{{body}}"}}
        self.post(
            "/block_documents/", name="team", data=data, block_type_id=kind, block_schema_id=schema["id"]
        )


@contextlib.contextmanager
def webhook():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.messages.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(server.status)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.messages, server.status = queue.Queue(), 200
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A plain run with no server; then the UI, a schedule, and its first night."""
    folder = make_project(tmp_path_factory.mktemp("shop"), spec=SPEC + NIGHTLY)
    (folder / "model.py").write_text(MODEL)
    home = tmp_path_factory.mktemp("home")
    plain = isolated_environment(home) | {
        "PREFECT_RUNNER_POLL_FREQUENCY": "1",
        "PREFECT_SERVER_API_PORT": "0",
    }
    trusted = plain | {"PREFECT_SERVER_API_AUTH_STRING": AUTH}
    secret = ("--set", f"sources.0.missing=['', {SECRET}]")
    earlier = run_spec(folder, "--until", "validate", *secret, env=plain)
    assert earlier.returncode == 0, earlier.stderr
    with contextlib.ExitStack() as stack:
        hook = stack.enter_context(webhook())
        ui = stack.enter_context(command(folder, trusted, "ui", "--port", "0", until="Ctrl-C"))
        api = Api(re.search(r"http://\S+", ui.said())[0])
        stack.enter_context(api.http)
        api.add_webhook(f"http://127.0.0.1:{hook.server_port}/token-of-the-hook")
        served = stack.enter_context(
            command(folder, trusted, "schedule", "pipeline.yaml", *secret, until="Ctrl-C")
        )
        deployment = api.get("/deployments/name/shardmill/shop")
        night = wait_for(lambda: api.runs("PENDING", "RUNNING"))[0]
        # One night is enough; this deletes the runs to come.
        schedule = f"/deployments/{deployment['id']}/schedules/{deployment['schedules'][0]['id']}"
        api.call("PATCH", schedule, {"active": False})
        database = stack.enter_context(contextlib.closing(sqlite3.connect(home / "prefect.db", timeout=60)))

        def start(due=None, **parameters):
            state = {"type": "SCHEDULED", "state_details": {"scheduled_time": due}} if due else None
            path = f"/deployments/{deployment['id']}/create_flow_run"
            return api.post(path, parameters=parameters, state=state)

        night = api.ended(night)
        yield SimpleNamespace(**locals())


def test_the_ui_has_the_run_from_before_it_started(site):
    run = site.api.runs("COMPLETED")[0]
    assert (run["name"], run["deployment_id"]) == ("shop", None)
    assert site.api.states(run, 2) == {"ingest": "Completed", "validate": "Completed"}


def test_the_schedule_fires_by_itself(site):
    schedule = site.deployment["schedules"][0]["schedule"]
    assert (schedule["cron"], schedule["timezone"]) == ("* * * * *", "Asia/Kolkata")
    night = site.night
    assert (night["auto_scheduled"], night["name"], night["state_name"]) == (True, "shop", "Completed")
    assert "done" in night["tags"]
    # Cached, so the night had the `--set` of the command that serves it.
    assert site.api.states(night, 7) == {
        **dict.fromkeys(["ingest", "validate"], "Cached"),
        **dict.fromkeys(["analyze", "materialize", "evaluate", "publish"], "Completed"),
        "train": "Retried",
    }
    assert len(site.api.get(f"/flow_runs/{night['id']}/graph-v2")["root_node_ids"]) == 1
    assert site.hook.messages.empty()


def test_artifacts_give_rows_statistics_progress_and_metrics(site):
    artifacts = site.api.artifacts(site.night)
    assert {row["partition"]: row["read"] for row in artifacts["shop-rows"]} == {
        "(all)": 1200,
        "data/part-00.csv": 600,
        "data/part-01.csv": 600,
    }
    files = [site.folder / f"data/part-0{number}.csv" for number in range(2)]
    prices = pyarrow.concat_tables(map(pyarrow.csv.read_csv, files))["price"].to_numpy()
    (price,) = (row for row in artifacts["shop-statistics"] if row["column"] == "price")
    assert (price["mean"], price["std"]) == pytest.approx((prices.mean(), prices.std()), rel=0.03)
    assert (artifacts["shop-anomalies"], artifacts["shop-training"]) == ([], 100)
    assert [row["epoch"] for row in artifacts["shop-epochs"]] == [1, 2]
    (record,) = site.folder.glob(".shardmill/evaluate/*/artifact.json")
    scores = {row["metric"]: row["eval"] for row in artifacts["shop-metrics"]}
    assert scores == pytest.approx(json.loads(record.read_text())["info"]["metrics"], rel=1e-4)
    assert Path(re.search(r"/\S+\.html", artifacts["shop-summary"])[0]).is_file()


def test_logs_have_the_hooks_lines_and_not_the_libraries(site):
    logs = site.api.logs(site.night)
    assert {"printed by the hook", "logged by the hook"} <= set(logs)
    assert any("Trying again" in line for line in logs) and len(logs) < 60
    assert "apache_beam" not in "".join(logs)


def test_a_run_by_hand_takes_typed_parameters(site):
    assert '"materialize"' in json.dumps(site.deployment["parameter_openapi_schema"]["properties"]["until"])
    with pytest.raises(httpx.HTTPStatusError):
        site.start(until="materialise")
    run = site.api.ended(site.start(until="validate", force="validate", overrides={"name": "stall"}))
    assert (run["name"], site.api.states(run, 2)) == ("stall", {"ingest": "Cached", "validate": "Completed"})


def test_a_run_by_hand_keeps_its_name_and_takes_overrides_as_text(site):
    assert site.deployment["parameter_openapi_schema"]["properties"]["set"]["type"] == "string"
    parameters = {"until": "ingest", "set": "name=kiosk; sources.0.path=data/part-00.csv"}
    path = f"/deployments/{site.deployment['id']}/create_flow_run"
    run = site.api.ended(site.api.post(path, name="my-try", parameters=parameters))
    assert run["name"] == "my-try" and site.api.artifacts(run)["kiosk-rows"][0]["read"] == 600


def test_missed_nights_become_one_run_which_reads_the_spec_afresh_and_tells_of_a_bad_one(site):
    spec, later = site.folder / "pipeline.yaml", datetime.now(UTC) + timedelta(days=1)
    missed = [site.start(due=later.isoformat()) for _ in range(3)]
    spec.write_text("name: [")
    try:
        with site.database:  # the API cannot make a run that the scheduler made long ago
            site.database.execute(
                "UPDATE flow_run SET auto_scheduled = 1, expected_start_time = :then, "
                "next_scheduled_start_time = :then WHERE state_type = 'SCHEDULED'",
                {"then": "2020-01-01 02:00:00.000000"},
            )
            site.database.execute(
                "UPDATE flow_run_state SET state_details = json_remove(state_details, '$.scheduled_time') "
                "WHERE type = 'SCHEDULED'"
            )
        ended = [site.api.ended(run) for run in missed]
    finally:
        spec.write_text(SPEC + NIGHTLY)
    assert sorted(run["state_name"] for run in ended) == ["Failed", "Skipped", "Skipped"]
    message = site.hook.messages.get_nowait()
    assert message["subject"] == "Shardmill shop: bad spec" and "not valid YAML" in message["body"]
    assert site.hook.messages.empty()


@pytest.fixture(scope="module")
def refused(site):
    bad = site.folder / "data/part-02.csv"
    bad.write_text(f"price,city,bought\n1,Oslo,no\n{MARKUP},Lima,yes\n")
    run = site.api.ended(site.start())
    site.refusal = site.hook.messages.get_nowait()
    site.hook.status = 500
    site.by_command = run_spec(site.folder, *site.secret, env=site.trusted)
    site.hook.status, _ = 200, site.hook.messages.get_nowait()
    bad.unlink()
    return run


def test_a_refused_night_notifies_and_keeps_its_artifacts(site, refused):
    assert (refused["state_name"], site.api.states(refused, 2)["validate"]) == ("Failed", "Failed")
    assert refused["state"]["message"].startswith("Data refused.") and "data_refused" in refused["tags"]
    assert site.refusal["subject"] == "Shardmill shop: data refused"
    for part in ("data/part-02.csv", "'price'", ".html", refused["id"]):
        assert part in site.refusal["body"]
    assert "‹b>" in site.refusal["body"] and "<" not in site.refusal["body"]
    artifacts = site.api.artifacts(refused)
    assert artifacts["shop-rows"][0]["rejected"] == 1 and artifacts["shop-statistics"]
    assert artifacts["shop-anomalies"][0]["level"] == "fail"
    assert "Traceback" not in "".join(site.api.logs(refused)) + site.served.said()


def test_a_plain_run_joins_the_ui_and_a_broken_webhook_only_warns(site, refused):
    done = site.by_command
    assert done.returncode == 3 and f"In Prefect: {site.api.url}/v2/" in done.stderr
    assert "No notification was sent" in done.stderr and "status 500" in done.stderr
    assert "token-of-the-hook" not in done.stderr + Path(done.summary["log"]).read_text()


@contextlib.contextmanager
def logged_in(site):
    with chromium() as driver:
        open_page(driver, site.api.url, "Login")
        driver.find_element(By.CSS_SELECTOR, "input[type=password]").send_keys(AUTH + "\n")
        wait_for(lambda: "login" not in driver.current_url)
        yield driver


@pytest.mark.browser
def test_the_browser_shows_the_run_and_users_text_as_text(site, refused):
    with logged_in(site) as driver:
        page = f"{site.api.url}/v2/runs/flow-run/{site.night['id']}"
        open_page(driver, f"{page}?tab=Logs", "shop", "Completed", "printed by the hook")
        open_page(driver, f"{page}?tab=Artifacts", "shop-metrics", "shop-rows", "1,200 read")
        (summary,) = (each for each in site.api.of("artifacts", refused) if each["key"] == "shop-summary")
        text = open_page(driver, f"{site.api.url}/v2/artifacts/artifact/{summary['id']}", "Full log")
        assert MARKUP in " ".join(text.split())
        assert not driver.find_elements(By.CSS_SELECTOR, ".prose b, .prose strong")
        (link,) = driver.find_elements(By.CSS_SELECTOR, ".prose a")
        open_page(driver, address := link.get_attribute("href"), "The data was refused")
        assert httpx.get(f"{address.rpartition('/')[0]}/{summary['id']}", trust_env=False).status_code == 404

        driver.add_cookie({"name": "prefect_ui_version", "value": "v1"})
        (table,) = (each for each in site.api.of("artifacts", refused) if each["key"] == "shop-anomalies")
        for page in (
            f"runs/flow-run/{refused['id']}",
            *(f"artifacts/artifact/{each['id']}" for each in (table, summary)),
        ):
            open_page(driver, f"{site.api.url}/{page}", "a.example")
            assert "/v2/" not in driver.current_url
            links = driver.execute_script("return [...document.links].map(each => each.href)")
            assert not [each for each in links if "127.0.0.1/x" in each or "a.example" in each]
        assert address in links


def last_shown(driver, path):
    """The last visible element that an XPath finds, once there is one. A dialog comes after its page."""
    return wait_for(
        lambda: [each for each in driver.find_elements(By.XPATH, path) if each.is_displayed()],
        what=path,
        seconds=90,
    )[-1]


def is_submitted(driver):
    """Press Submit, and tell whether the form was left. The older UI now and then ignores a press."""
    last_shown(driver, "//button[@type='submit']").click()
    with contextlib.suppress(TimeoutException):
        return WebDriverWait(driver, 20).until(lambda _: not driver.current_url.endswith("/run"))


@pytest.mark.browser
@pytest.mark.parametrize(
    ("version", "prefix", "clicks_to_cancel"),
    [
        (
            "v2",
            "/v2",
            [
                "//button[.='Open menu']",
                "//*[@role='menuitem'][.='Cancel']",
                "//button[.='Cancel Flow Run']",
            ],
        ),
        ("v1", "", ["//button[normalize-space()='Cancel']", "//button[normalize-space()='Confirm']"]),
    ],
)
def test_a_custom_run_is_named_set_and_cancelled_in_the_browser(site, version, prefix, clicks_to_cancel):
    name, endless = f"typed-in-{version}", "train.epochs=1000000; train.patience=null"
    with logged_in(site) as driver:
        driver.add_cookie({"name": "prefect_ui_version", "value": version})
        open_page(
            driver, f"{site.api.url}{prefix}/deployments/deployment/{site.deployment['id']}/run", "KEY="
        )
        name_field = last_shown(driver, "//form//input[@name='name' or @type='text']")
        name_field.send_keys(Keys.CONTROL, "a", Keys.NULL, name)
        last_shown(driver, "//form//textarea").send_keys(endless)
        wait_for(lambda: is_submitted(driver), seconds=90)
        (run,) = wait_for(lambda: site.api.runs("RUNNING"), seconds=90)
        wait_for(lambda: "shop-training" in site.api.artifacts(run))  # without `set`, it would be cached
        open_page(driver, f"{site.api.url}{prefix}/runs/flow-run/{run['id']}", name, "Running")
        for path in clicks_to_cancel:
            last_shown(driver, path).click()
        ended = site.api.ended(run)
        assert (ended["name"], ended["state_name"], ended["parameters"]["set"]) == (
            name,
            "Cancelled",
            endless,
        )
        assert "Crashed" not in open_page(driver, driver.current_url, name, "Cancelled")
    wait_for(lambda: not psutil.Process(site.served.pid).children())
    page = max(site.folder.glob(".shardmill/specs/shop/reports/*.html")).read_text()
    assert "The run was cancelled in train" in page and site.hook.messages.empty()


def test_a_drift_refusal_says_what_to_type_and_that_works(site, refused):
    write_part(drifted := site.folder / "data/part-02.csv", 2)
    rows = pyarrow.csv.read_csv(drifted)
    pyarrow.csv.write_csv(rows.set_column(0, "price", [rows["price"].to_numpy() * 100]), drifted)
    try:
        summary = site.api.artifacts(site.api.ended(site.start()))["shop-summary"]
        assert site.hook.messages.get_nowait()["subject"] == "Shardmill shop: data refused"
        (typed,) = re.findall("start a custom run .* type `(.*)` into its field `set`", summary)
        assert site.api.ended(site.start(until="validate", set=typed))["state_name"] == "Completed"
    finally:
        drifted.unlink()
    assert "custom run" not in site.api.artifacts(refused)["shop-summary"]  # that would not help its rejects


def test_the_server_keeps_only_the_last_reports(site):
    code = """
import sys
from shardmill._flows.automation import report_links
report_links.KEPT_REPORTS = 2
print(*(report_links.share_report(open(sys.argv[1], "rb").read()) for _ in range(3)))
"""
    report = max(site.folder.glob(".shardmill/specs/shop/reports/*.html"))
    client = site.plain | {"PREFECT_API_URL": f"{site.api.url}/api", "PREFECT_API_AUTH_STRING": AUTH}
    links = subprocess.check_output([sys.executable, "-c", code, report], env=client, text=True).split()
    pages = [httpx.get(site.api.url + each, trust_env=False) for each in links]
    assert [each.status_code for each in pages] == [404, 200, 200] and pages[-1].text == report.read_text()
    assert "shop-summary" in site.api.artifacts(site.night)


def at_work(site):
    """A served run, its process and its workers."""
    served = psutil.Process(site.served.pid)
    wait_for(lambda: not served.children())
    run = site.start(force="ingest")
    wait_for(lambda: site.api.get(f"/flow_runs/{run['id']}")["state_type"] == "RUNNING")
    (flow,) = served.children()
    return run, flow, wait_for(flow.children)


def wait_until_gone(processes):
    wait_for(lambda: not any(waiting.is_running(each.pid) for each in processes))


def test_a_cancelled_night_leaves_no_process_and_tells_nobody(site):
    run, flow, workers = at_work(site)
    wait_for(lambda: site.api.of("task_runs", run))
    site.api.post(f"/flow_runs/{run['id']}/set_state", state={"type": "CANCELLING"})
    assert site.api.ended(run)["state_name"] == "Cancelled"
    wait_until_gone([flow, *workers])
    wait_for(lambda: all(each["state_type"] != "RUNNING" for each in site.api.of("task_runs", run)))
    assert not {each["state_name"] for each in site.api.of("task_runs", run)} & {"Crashed", "Failed"}
    page = max(site.folder.glob(".shardmill/specs/shop/reports/*.html")).read_text()
    assert "<title>shop: Cancelled" in page and 'class="status">failed' not in page
    assert site.hook.messages.empty() and site.served.poll() is None


def test_a_killed_night_is_told_of_and_leaves_no_process(site):
    run, flow, workers = at_work(site)
    flow.kill()
    assert site.api.ended(run)["state_name"] == "Crashed"
    assert site.hook.messages.get(timeout=120)["subject"] == "Shardmill shop: crashed"
    wait_until_gone(workers)


def test_the_password_is_asked_for_and_secrets_are_stored_nowhere(site):
    assert httpx.post(f"{site.api.url}/api/flow_runs/filter", trust_env=False).status_code == 401
    done = run_spec(site.folder, *site.secret, env=site.plain | {"PREFECT_API_URL": f"{site.api.url}/api"})
    assert done.returncode == 1 and "Set PREFECT_API_AUTH_STRING" in done.stderr
    files = [*site.home.glob("*.*"), *site.folder.glob("*.out"), *site.folder.glob("**/logs/*")]
    for file in filter(Path.is_file, files):
        assert SECRET.encode() not in file.read_bytes() and AUTH.encode() not in file.read_bytes(), file


def test_a_second_ui_or_schedule_says_so(site):
    again = shardmill(site.folder, "ui", "--port", site.api.url.rpartition(":")[2], env=site.trusted)
    assert again.returncode == 0 and f"already running, at {site.api.url}" in again.stderr
    again = shardmill(site.folder, "schedule", "pipeline.yaml", env=site.trusted)
    assert again.returncode == 1 and "shop is being served already" in again.stderr


def test_stopping_pauses_the_deployment_and_a_schedule_alone_starts_the_ui(site):
    for process in (site.served, site.ui):
        process.terminate()
        assert process.wait(120) == 0 and "Traceback" not in process.said()
    assert site.database.execute("SELECT paused FROM deployment").fetchall() == [(1,)]
    arguments = ("schedule", "pipeline.yaml", "--set", "schedule.cron=null")
    with command(site.folder, site.trusted, *arguments, until="Ctrl-C") as alone:
        api = Api(re.search(r"The Prefect UI is at (\S+)", alone.said())[1])
        with api.http:
            deployment = api.get("/deployments/name/shardmill/shop")
    assert (deployment["paused"], deployment["schedules"]) == (False, [])
