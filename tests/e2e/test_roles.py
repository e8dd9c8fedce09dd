"""Jobs of several roles on one node."""

import json
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest

from support import devices
from support.jobs import ROOT, Job, alive, eventually, pids, run
from support.programs import program
from support.roles import MEMBER, member, shown, write_roles

SERVICE = {"service": True, "wait_for_port": True}


def cause_of(report):
    return json.loads(report.read_text())["cause"]


def test_each_role_is_a_world_that_knows_where_the_others_listen(tmp_path):
    (python := tmp_path / "other" / "python").parent.mkdir()
    python.write_text(f'#!/bin/sh\nWRAPPED=yes exec {sys.executable} "$@"\n')
    python.chmod(0o755)
    roles = write_roles(
        tmp_path,
        rollout=member("reduce", "sleep=0.5", "listen", "show", "sleep", nproc=3, env={"A": 1}, **SERVICE),
        trainer=member("reduce", "ask=rollout", "ask=reward_model", "show", nproc=2),
        **{"reward-model": {"command": ["sh", "-c", f"{sys.executable} {MEMBER} listen sleep"], **SERVICE}},
        judge=member("show", python=python),
    )
    job = run("--roles", roles, "--env", "A=job", "--log-dir", tmp_path / "logs")
    ranks = {label: facts for label, (facts,) in shown(job).items()}
    assert sorted(ranks) == ["judge:0", "rollout:0", "rollout:1", "rollout:2", "trainer:0", "trainer:1"]
    for label, facts in ranks.items():
        env, (role, rank) = facts["env"], label.split(":")
        size = {"rollout": 3, "trainer": 2, "judge": 1}[role]
        assert [env[name] for name in ("ROLE_NAME", "RANK", "ROLE_RANK", "LOCAL_RANK")] == [role, *[rank] * 3]
        assert env["WORLD_SIZE"] == env["ROLE_WORLD_SIZE"] == str(size)
        assert env[f"ROLE_ENDPOINTS_{role.upper()}"].split(",")[int(rank)] == f"127.0.0.1:{env['ROLE_PORT']}"
        assert (env["A"], env.get("WRAPPED")) == (
            "1" if role == "rollout" else "job",
            "yes" * (role == "judge") or None,
        )
        assert facts.get("sum", 1) == size * (size + 1) // 2
    assert len({facts["env"]["MASTER_PORT"] for facts in ranks.values()}) == 3
    assert len({facts["parent"] for facts in ranks.values()}) == 3, "no fork server is shared"
    names = [answer.split()[0] for answer in ranks["trainer:1"]["answers"]]
    assert names == ["rollout:0", "rollout:1", "rollout:2", "reward-model:0"]
    assert not any(alive(facts["pid"]) for facts in ranks.values())
    assert "7 ranks on 1 node" in job.stderr and "warning" not in job.stderr
    assert len(list((tmp_path / "logs").glob("*/attempt-0/rollout-rank-?.log"))) == 3


def test_a_running_job_names_its_ranks_by_role_and_an_idle_service_is_no_stall(tmp_path):
    end = tmp_path / "end"
    roles = write_roles(
        tmp_path,
        trainer=member("show", f"until={end}", nproc=2),
        rollout=member("reduce", "show", "sleep@0", "barrier", nproc=2, service=True),
    )
    with Job("--roles", roles, "--job-id", "j", "--stall-timeout", "0.5", "--stall-warn", "0.2") as job:
        job.expect("shows", 4)

        def rollout_1():
            return json.loads(run("status", "j", "--json").stdout)["job"]["ranks"][3]

        assert (
            eventually(lambda: (rank := rollout_1())["waited"] > 1 and rank).items()
            >= {"role": "rollout", "rank": 1}.items()
        )
        assert re.search(r"^ *rollout:1 .* in barrier", run("status", "j").stdout, re.MULTILINE)
        assert re.search(
            r"^rollout rank 1 on \S+: waiting in barrier", run("stacks", "j").stdout, re.MULTILINE
        )
        profile = tmp_path / "profile.json"
        run("profile", "j", "--ranks", "trainer:1,rollout", "--seconds", 0.2, "-o", profile)
        sampled = {each["name"].partition(",")[0] for each in json.loads(profile.read_text())["profiles"]}
        assert sampled == {"trainer rank 1", "rollout rank 0", "rollout rank 1"}
        end.touch()
        assert job.wait() == 0, job.output
    assert "stall" not in job.stderr
    assert run("status", "j").stdout.count("ended with the job") == 2


def test_a_services_children_end_with_it_and_a_trainers_get_their_time(tmp_path):
    upload = f"(sleep 1.5; touch {tmp_path}/uploaded) &"
    roles = write_roles(
        tmp_path,
        trainer={"command": ["sh", "-c", upload]},
        rollout=member("fork", "show", "listen", "sleep", **SERVICE),
    )
    job = run("--roles", roles, "--grace", 100, timeout=60)
    assert (tmp_path / "uploaded").exists() and not alive(shown(job)["rollout:0"][0]["child"])


def test_a_failed_service_takes_the_job_down_and_is_blamed(tmp_path):
    roles = write_roles(
        tmp_path, trainer=member("sleep", nproc=2), rollout=member("fail@1", "sleep", nproc=2, service=True)
    )
    job = run("--roles", roles, "--report", tmp_path / "end.json", expect=1)
    assert re.search(r"failed: rollout rank 1 on \S+ raised RuntimeError: this rank gives up", job.stderr)
    assert cause_of(tmp_path / "end.json").items() >= {"role": "rollout", "rank": 1}.items()


def test_a_service_is_blamed_even_if_its_client_fails_first(tmp_path):
    roles = write_roles(
        tmp_path, trainer=member("pester=rollout"), rollout=member("hang_up", "fail", **SERVICE)
    )
    assert re.search(
        r"failed: rollout rank 0 on \S+ raised RuntimeError", run("--roles", roles, expect=1).stderr
    )


def test_a_stall_is_judged_within_its_role(tmp_path):
    roles = write_roles(
        tmp_path,
        trainer={"command": [program("slow/causes.py"), "dlaunch", "none"]},
        critic=member("reduce", "sleep@1", "barrier", nproc=2),
    )
    job = run("--roles", roles, "--stall-timeout", 3, expect=124)
    assert re.search(r"critic rank 1 on \S+ is running, at .*; critic rank 0 waits in barrier", job.stderr)
    assert "trainer rank" not in job.stderr


def test_a_rank_that_leaves_early_is_blamed_within_its_role(tmp_path):
    roles = write_roles(
        tmp_path, trainer=member("exit"), critic=member("reduce", "exit@1", "barrier", nproc=2)
    )
    assert re.search(r"failed: critic rank 1 on ", run("--roles", roles, expect=1).stderr)


@pytest.mark.parametrize(
    ("action", "limit", "status", "verdict"),
    [
        ("sleep", 3, 124, r"did not listen on its ROLE_PORT, \d+, within --join-timeout 3s"),
        ("exit", 600, 125, "exited with status 0 before it listened"),
    ],
)
def test_a_rank_that_never_listens_is_named(tmp_path, action, limit, status, verdict):
    rollout = member(f"{action}@0", "listen", "sleep", nproc=2, **SERVICE)  # the first that is late is blamed
    roles = write_roles(tmp_path, trainer=member("show"), rollout=rollout)
    job = run("--roles", roles, "--join-timeout", limit, expect=status)
    assert re.search(rf"failed: rollout rank 0 on \S+ {verdict}", job.stderr)
    assert not shown(job)


def test_a_rank_restarts_alone_on_its_port_until_the_budget_is_spent(tmp_path):
    roles = write_roles(
        tmp_path,
        trainer=member("ask=rollout", "ask=solo", "show", "sleep"),
        rollout=member("listen", "fork", "show", "sleep", nproc=2, restart="rank", **SERVICE),
        solo=member("reduce", "listen", "show", "sleep", restart="rank", **SERVICE),
    )
    with Job("--roles", roles, "--max-restarts", 2, "--report", tmp_path / "end.json") as job:
        for starts, label in enumerate(["rollout:1", "solo:0", "rollout:1"], 4):
            job.expect("}\n", starts)
            os.kill(shown(job)[label][-1]["pid"], signal.SIGKILL)
            if starts == 5:
                assert not alive(shown(job)["rollout:1"][0]["child"])
        assert job.wait() == 137
    ranks = shown(job)
    assert {label: len(starts) for label, starts in ranks.items()} == {
        "trainer:0": 1,
        "rollout:0": 1,
        "rollout:1": 2,
        "solo:0": 2,
    }
    first, second = (facts["env"] for facts in ranks["rollout:1"])
    assert first["ROLE_PORT"] == second["ROLE_PORT"] and second["TORCHELASTIC_RESTART_COUNT"] == "1"
    assert "restarting only that rank (restart 2 of 2)" in job.stderr
    assert "no restart left of --max-restarts 2" in job.stderr
    report = json.loads((tmp_path / "end.json").read_text())
    assert (report["attempts"], report["rank_restarts"], report["cause"]["role"]) == (1, 2, "rollout")


def test_a_rank_of_a_group_restarts_the_job_which_resumes_from_the_trainers_state(tmp_path):
    roles = write_roles(
        tmp_path,
        helper=member("show"),
        trainer=member("train=6", "show", nproc=2, restart="rank"),
    )
    (tmp_path / "helper.py").write_text("print('no state here')")
    roles.write_text(roles.read_text().replace(MEMBER, str(tmp_path / "helper.py"), 1))
    job = run("--roles", roles, "--max-restarts", 1)
    assert "it cannot start again alone" in job.stderr and "ran 6 steps" in job.stderr
    assert [starts[0]["resumed"] for starts in shown(job).values()] == [3, 3]


def test_only_the_main_role_keeps_a_state(tmp_path):
    roles = write_roles(tmp_path, trainer=member("sleep"), rollout=member("train=1", service=True))
    assert (
        "only one role of a job can keep a State, and that is trainer"
        in run("--roles", roles, expect=1).stderr
    )


@pytest.mark.slow
def test_a_slow_rank_is_compared_only_with_its_own_role(tmp_path):
    causes = [program("slow/causes.py"), "dlaunch"]
    roles = write_roles(
        tmp_path,
        trainer={"command": [*causes, "function", "function"], "nproc": 2},
        critic={"command": [*causes, "none", "function"], "nproc": 2},
    )
    with Job("--roles", roles, "--report", tmp_path / "end.json") as job:
        job.expect(" slows the job: ", timeout=90)
        job.process.send_signal(signal.SIGTERM)
        job.wait()
    assert re.findall(r"dlaunch: (.*) on \S+ slows the job", job.stderr) == ["critic rank 1"]
    (slow,) = json.loads((tmp_path / "end.json").read_text())["slow"]
    assert (slow["role"], slow["rank"]) == ("critic", 1)


def test_the_example_survives_a_workers_death_without_restarting_the_trainers(tmp_path):
    folder = Path(shutil.copytree(ROOT / "scripts/examples/rollout", tmp_path / "example"))
    with Job("--roles", "job.toml", "--max-restarts", 3, "--report", "end.json", cwd=folder) as job:
        job.expect("step 0")
        os.kill(pids(job.stdout)[0], signal.SIGKILL)
        assert job.wait() == 0, job.output
    assert job.stdout.count("serving on port") == 3 and job.stdout.count("step 0") == 1
    assert "learned to pull arm 2, with probability 0.9859" in job.stdout, "as without the death"
    report = json.loads((folder / "end.json").read_text())
    assert [report[name] for name in ("attempts", "rank_restarts", "steps", "steps_redone")] == [1, 1, 200, 0]


@pytest.mark.usefixtures("no_device_settings")
def test_devices_are_divided_among_the_roles(tmp_path):
    roles = write_roles(
        tmp_path,
        trainer=member("show", nproc=2),
        rollout=member("show", nproc=2, device="gpu"),
        wide=member("show", env={"CUDA_VISIBLE_DEVICES": "3,5"}),
        reader=member("show", device="cpu"),
        late=member("show", nproc=2),
    )
    job = run("--roles", roles, env=devices.nvidia(8) | {"CUDA_VISIBLE_DEVICES": "1,2,3,4,5,6,7"})
    masks = {
        label.split(":")[0]: facts["env"]["CUDA_VISIBLE_DEVICES"] for label, (facts,) in shown(job).items()
    }
    assert masks == {"rollout": "1,2", "trainer": "4,6", "wide": "3,5", "reader": "", "late": ""}
    assert re.search("late runs on the CPU: it has 2 ranks on .* 7 GPUs .* 6 went to", job.stderr)
    roles = write_roles(tmp_path, a=member(nproc=2, device="gpu"), b=member(device="gpu"))
    refusal = run("--roles", roles, env=devices.nvidia(2), expect=2).stderr
    assert 'b.device: "gpu" needs a device for each rank' in refusal and "2 went to a" in refusal


@pytest.mark.usefixtures("no_device_settings")
def test_a_dry_run_shows_the_placement(tmp_path):
    roles = write_roles(
        tmp_path,
        rollout=member("show", nproc=4, nodes=1, **SERVICE),
        trainer=member("show", nproc=4, nodes=2),
        reader=member("show", device="cpu"),
    )
    plan = run("--roles", roles, "--dry-run", "--hosts", "a,b,c").stdout
    placement = [
        "a: trainer ranks 0-3, reader rank 0",
        "b: trainer ranks 4-7, reader rank 1",
        "c: rollout ranks 0-3, reader rank 2",
    ]
    assert "\n  ".join(["Placement:", *placement]) in plan
    assert "Role rollout; a service; the others wait for its ports." in plan and "ROLE_PORT=<later>" in plan
    line = "--nnodes", 3, "--node-rank", 2, "--store", "tcp://a:1"
    plan = run("--roles", roles, "--dry-run", *line, env=devices.nvidia(4)).stdout
    assert "rollout rank 3 on gpu:3" in plan and "CUDA_VISIBLE_DEVICES=0,1,2,3" in plan, "it shares no node"
    assert "reader rank 2 on cpu" in plan and "trainer rank 0" not in plan
