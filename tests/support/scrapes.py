"""Fetch, read and check what `--metrics` serves."""

import http.client
import re
import subprocess
from contextlib import closing
from types import SimpleNamespace

from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from support import needs


def addresses(job, count=1):
    """Those that a job has printed, as HOST:PORT."""
    job.expect("/metrics\n", count)
    return sorted(re.findall(r"http://(\S+)/metrics", job.stderr))


def fetch(address):
    with closing(http.client.HTTPConnection(address, timeout=30)) as connection:
        connection.request("GET", "/metrics")
        return connection.getresponse().read().decode()


def exposition(metrics):
    return generate_latest(SimpleNamespace(collect=lambda: metrics)).decode()


def parse(text):
    """Keys are a name without `dlaunch_`, and the labels' values but the job's, as in "ranks running"."""
    found = {}
    for sample in (each for family in text_string_to_metric_families(text) for each in family.samples):
        labels = [value for name, value in sorted(sample.labels.items()) if name != "job_id"]
        found[" ".join([sample.name.removeprefix("dlaunch_"), *labels])] = sample.value
    return found


def check(text):
    command = [needs.program("promtool"), "check", "metrics"]
    done = subprocess.run(command, input=text, capture_output=True, text=True, timeout=90)
    assert (done.returncode, done.stderr) == (0, "")
