import os
import sys

import kubernetes_validate
import pytest
import yaml

from dlaunch.launcher.config.request import LaunchRequest
from dlaunch.launcher.errors import RequestError
from dlaunch.launcher.schedulers import kubernetes
from support.jobs import ROOT

MANIFEST = ROOT / "scripts/examples/kubernetes-job.yaml"


@pytest.fixture
def manifest():
    return {part["kind"]: part for part in yaml.safe_load_all(MANIFEST.read_text())}


@pytest.mark.parametrize(
    ("index", "nnodes", "given", "expected"),
    [("2", (3, 3), None, 2), ("2", (1, 4), None, 2), ("2", (3, 3), 0, 0), ("7", None, None, None)],
)
def test_the_index_is_the_node_rank_of_a_job_of_several_nodes(monkeypatch, index, nnodes, given, expected):
    monkeypatch.setenv("JOB_COMPLETION_INDEX", index)
    assert kubernetes.resolve(LaunchRequest(nnodes=nnodes, node_rank=given)).node_rank == expected


@pytest.mark.parametrize(("index", "cause"), [("2", "completions"), ("-1", "expected a number")])
def test_an_index_that_cannot_be_a_node_rank_is_refused(monkeypatch, index, cause):
    monkeypatch.setenv("JOB_COMPLETION_INDEX", index)
    with pytest.raises(RequestError, match=cause):
        kubernetes.resolve(LaunchRequest(nnodes=(2, 2)))


@pytest.mark.parametrize("version", ["1.28", "1.34"])
def test_the_manifest_fits_the_schema(manifest, version):
    for part in manifest.values():
        assert kubernetes_validate.validate(part, version, strict=True) == version
    manifest["Job"]["spec"]["completionsMode"] = "Indexed"
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(manifest["Job"], version, strict=True)


@pytest.mark.slow
def test_the_manifest_trains_with_only_what_it_gives_its_pods(manifest, make_cluster, tmp_path):
    service, name, job = manifest["Service"], manifest["Job"]["metadata"]["name"], manifest["Job"]["spec"]
    pod = job["template"]["spec"]
    (container,) = pod["containers"]
    # What Kubernetes requires before it gives the pods an index and the names below.
    assert job["completionMode"] == "Indexed" and job["parallelism"] == job["completions"]
    assert pod["subdomain"] == service["metadata"]["name"]
    assert service["spec"] == {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": {"job-name": name},
    }

    cluster = make_cluster(job["completions"])
    (tmp_path / "scripts").symlink_to(ROOT / "scripts")
    names = [f"{host.address} {name}-{i}.{pod['subdomain']}\n" for i, host in enumerate(cluster.hosts)]
    secrets = [
        f"{each['name']}=secret-{each['valueFrom']['secretKeyRef']['key']}" for each in container["env"]
    ]
    pods = []
    for index, host in enumerate(cluster.hosts):
        host.sh(f"hostname {name}-{index}")
        cluster.hosts_file(host).write_text("127.0.0.1 localhost\n" + "".join(names))
        image = [f"PATH={os.path.dirname(sys.executable)}", f"HOME={tmp_path}/home-{index}"]
        only = ["env", "-i", *image, *secrets, f"JOB_COMPLETION_INDEX={index}"]
        pods.append(cluster.launch(host, *container["command"], command=only))
    assert [each.wait() for each in pods] == [0, 0], [each.output for each in pods]
    assert "trained on 4 ranks" in pods[0].stdout
