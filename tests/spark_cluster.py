"""A real Spark cluster for `make test-cluster`: a master, two workers, and Beam's pool of Python workers.

The Python workers have Shardmill's dependencies only, and cannot see its sources or the driver's folders.
"""

import contextlib
import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
import time
import urllib.request
import venv
import zipfile
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
JARS = ROOT / ".cluster" / "jars"
MASTER = "spark://127.0.0.1:7077"
# Short jobs on few cores: start quickly, and wait long for a heartbeat.
_QUICK = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Xshare:auto"]
_PATIENT = ["-Dspark.network.timeout=600s", "-Dspark.worker.timeout=600"]
ENVIRONMENT = {"SPARK_LOCAL_IP": "127.0.0.1", "SPARK_LOCAL_HOSTNAME": "localhost"}


def wait_for(condition, what, seconds=300, pause=0.2):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(pause)
    return found


def kill(*processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


class SparkCluster:
    def __init__(self, folder, hidden):
        # Beam's job server and worker pool listen on every interface, and cannot be told otherwise.
        assert set(psutil.net_if_addrs()) <= {"lo"}, "run this through `make test-cluster`"
        self.folder, self._hidden = folder, [*hidden, ROOT / "shardmill", ROOT / "beam_jobs"]
        self._started, self.workers = [], []

    def __enter__(self):
        (self.folder / "RELEASE").touch()
        (self.folder / "jars").symlink_to(JARS)
        self._write_job_server_jar()
        try:
            self._java("master", "master.Master", "--port", "7077", "--webui-port", "8080")
            self._start_pool()
            wait_for(self.state, "the master")
            self.restore_workers()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for process in self._started:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    @property
    def runner(self):
        """The spec's `runner` key."""
        jar = str(self.folder / "job-server.jar")
        spark = ["ui.enabled=false", "executor.memory=640m", f"executor.extraJavaOptions={' '.join(_QUICK)}"]
        options = {
            "spark_master_url": MASTER,
            "spark_job_server_jar": jar,
            "files_to_stage": [jar],  # the executors have the other jars already
            "environment_type": "EXTERNAL",
            "environment_config": "localhost:50000",
            "environment_cache_millis": 600_000,
            "job_server_jvm_properties": ["-Xmx768m", *_QUICK, *_PATIENT, *(f"-Dspark.{x}" for x in spark)],
        }
        return {"type": "spark", "workers": 4, "options": options}

    def state(self):
        """The master's own account of its workers and applications."""
        with contextlib.suppress(OSError, ValueError):
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with opener.open("http://127.0.0.1:8080/json/") as answer:
                return json.load(answer)

    def jobs_with_a_second_attempt(self):
        logs = self.folder.glob("worker-*/app-*/*/stderr")
        return {log.parts[-3] for log in logs if re.search(r"Running task \d+\.1 in stage", log.read_text())}

    def restore_workers(self):
        while len(self.workers) < 2:
            name = f"worker-{len(self._started)}"
            sizes = "--cores", "1", "--memory", "1g", "--webui-port", "0", "--work-dir", self.folder / name
            self.workers.append(self._java(name, "worker.Worker", *sizes, MASTER))
        wait_for(lambda: self.state()["aliveworkers"] == 2, "two workers")

    def python_workers(self):
        return psutil.Process(self._pool.pid).children()

    @contextlib.contextmanager
    def stalled(self):
        """No Python worker starts meanwhile, so a job can end only by being cancelled."""
        psutil.Process(self._pool.pid).suspend()
        try:
            yield
        finally:
            psutil.Process(self._pool.pid).resume()

    def kill_worker_using(self, folder):
        """Kill the Spark worker, its executor and its Python worker, if that has a file in `folder` open."""
        for python in self.python_workers():
            with contextlib.suppress(psutil.Error):
                if not any(Path(file.path).is_relative_to(folder) for file in python.open_files()):
                    continue
                python.suspend()  # so that it is still at that task when it dies
                peers = {each.raddr.port for each in python.net_connections("tcp") if each.raddr}
                for worker in self.workers:
                    executors = psutil.Process(worker.pid).children()
                    if peers & {each.laddr.port for one in executors for each in one.net_connections("tcp")}:
                        kill(psutil.Process(worker.pid), *executors, python)
                        self.workers.remove(worker)
                        return True
                python.resume()
        return False

    def _start(self, name, command, **environment):
        with (self.folder / f"{name}.log").open("w") as log:
            process = subprocess.Popen(
                list(map(str, command)),
                cwd=self.folder,
                env={"PATH": os.environ["PATH"], "HOME": str(self.folder), **ENVIRONMENT, **environment},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._started.append(process)
        return process

    def _java(self, name, main, *arguments):
        java = ["java", "-Xmx256m", *_QUICK, *_PATIENT, f"-Djava.io.tmpdir={self.folder}", "-cp", JARS / "*"]
        command = [*java, f"org.apache.spark.deploy.{main}", "--host", "127.0.0.1", *arguments]
        return self._start(name, command, SPARK_HOME=str(self.folder), SPARK_SCALA_VERSION="2.12")

    def _start_pool(self):
        python = bare_python(self.folder / "venv")
        hide = 'for folder; do mount -t tmpfs none "$folder" || exit; done'
        pool = "exec python -m apache_beam.runners.worker.worker_pool_main --service_port 50000"
        self._pool = self._start(
            "pool",
            ["unshare", "--mount", "sh", "-c", f"{hide}; {pool}", "sh", *self._hidden],
            PATH=f"{python.parent}:{os.environ['PATH']}",
            TMPDIR=str(self.folder),
            OPENBLAS_NUM_THREADS="1",
        )

    def _write_job_server_jar(self):
        """In place of Beam's all-in-one jar: its main class, with all our jars as the class path."""
        jars = "".join(f"\n  jars/{path.name}" for path in sorted(JARS.glob("*.jar")))
        main = "org.apache.beam.runners.spark.SparkJobServerDriver"
        with zipfile.ZipFile(self.folder / "job-server.jar", "w") as jar:
            jar.writestr(
                "META-INF/MANIFEST.MF", f"Manifest-Version: 1.0\nMain-Class: {main}\nClass-Path: {jars}\n"
            )


def bare_python(folder):
    """An interpreter with the dependencies only: a `.pth` does not follow the editable install's own."""
    venv.create(folder, symlinks=True)
    packages = Path(importlib.util.find_spec("apache_beam").origin).parents[1]
    version = f"python{sys.version_info.major}.{sys.version_info.minor}"
    (folder / "lib" / version / "site-packages" / "dependencies.pth").write_text(f"{packages}\n")
    return folder / "bin" / "python"
