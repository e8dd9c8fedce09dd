"""A real Slurm on pretend hosts: the controller on `infra`, and a slurmd on each of the others.

It has its own munge daemon, key and configuration, and keeps everything in one temporary folder.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from support import needs
from support.jobs import Job, eventually

CPUS, GPUS = 4, 2  # of each node, whatever the machine has; the GPUs are only names

_CONFIGURATION = """
ClusterName=pretend
SlurmctldHost={infra.name}({infra.address})
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdSpoolDir={folder}/spool-%n
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmdLogFile={folder}/slurmd-%n.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
GresTypes=gpu
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1
ReturnToService=2
KillWait=10
{nodes}
PartitionName=all Nodes=ALL Default=YES State=UP
"""


class Slurm(contextlib.ExitStack):
    """`settings` are more lines for slurm.conf, and `gpus` the type of each GPU of a node, or "".

    Commands run on `infra`, which is also the login node.
    """

    def __init__(self, cluster, settings="", gpus=("",) * GPUS):
        super().__init__()
        for program in ("munged", "slurmctld", "slurmd", "srun"):
            needs.program(program)
        self.cluster = cluster
        with contextlib.ExitStack() as undo:
            undo.push(self)
            # Not under pytest's folder: a socket's path must be short, and munge wants it open to all.
            self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
            self.folder.chmod(0o755)
            self.env = {
                "SLURM_CONF": str(self.folder / "slurm.conf"),
                "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
            }
            self._configure(settings, gpus)
            self._start_munge()
            self._start_slurm()
            undo.pop_all()

    def _configure(self, settings, gpus):
        gres = ",".join(f"gpu:{kind}{kind and ':'}{gpus.count(kind)}" for kind in dict.fromkeys(gpus))
        nodes = "\n".join(
            f"NodeName={host.name} NodeAddr={host.address} CPUs={CPUS} Gres={gres}"
            for host in self.cluster.hosts
        )
        text = _CONFIGURATION.format(folder=self.folder, infra=self.cluster.infra, nodes=nodes)
        (self.folder / "slurm.conf").write_text(text + settings + "\n")
        (self.folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        with open(self.folder / "gres.conf", "w") as file:
            for index, kind in enumerate(gpus):
                (device := self.folder / f"gpu{index}").symlink_to(os.devnull)
                print(f"Name=gpu File={device}", kind and f"Type={kind}", file=file)
        (self.folder / "state").mkdir()

    def _start_munge(self):
        key = self.folder / "munge.key"
        key.touch(0o600)
        key.write_bytes(os.urandom(128))
        files = [f"--{kind}-file={self.folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        socket = self.folder / "munge.socket"
        daemon = self._daemon(self.cluster.infra, "munged", "--foreground", f"--socket={socket}", *files)
        eventually(socket.exists, what=lambda: f"munge's socket, after:\n{daemon.output}\n")

    def _start_slurm(self):
        self.callback(self._end_steps)
        controller = self._daemon(self.cluster.infra, "slurmctld", "-D")
        controller.expect("Running as primary controller", timeout=30)
        nodes = [self._daemon(host, "slurmd", "-D", "-N", host.name) for host in self.cluster.hosts]
        eventually(
            lambda: self.ask("sinfo", "--noheader", "--format=%T") == "idle",
            what=lambda: "idle nodes, after:\n" + "".join(daemon.output for daemon in [controller, *nodes]),
        )

    def _daemon(self, host, program, *args):
        job = self.enter_context(Job(*args, command=[needs.program(program)], wrap=host.wrap, env=self.env))
        self.callback(job.process.kill)
        return job

    def _end_steps(self):
        """slurmstepd leaves its parent, so it and its tasks are known by the namespaces that we made."""
        hosts = {os.readlink(f"/proc/{host.pid}/ns/net") for host in self.cluster.hosts}
        for process in psutil.process_iter(["name"]):
            with contextlib.suppress(OSError, psutil.Error):
                if (
                    process.info["name"] == "slurmstepd"
                    and os.readlink(f"/proc/{process.pid}/ns/net") in hosts
                ):
                    for member in [process, *process.children(recursive=True)]:
                        with contextlib.suppress(psutil.NoSuchProcess):
                            member.kill()

    def start(self, program, *args, env=None, **options):
        """Start `srun`, `salloc` or any other command, as a Job."""
        wrap, env = self.cluster.infra.wrap, {**self.env, **(env or {})}
        return self.enter_context(Job(*args, command=[program], wrap=wrap, env=env, **options))

    def run(self, *command, expect=0, **options):
        job = self.start(*command, **options)
        assert job.wait() == expect, f"exit status {job.returncode}, not {expect}:\n{job.output}"
        return job

    def ask(self, *command):
        """What a short command prints, such as `squeue` or `scancel`."""
        done = subprocess.run(
            [*self.cluster.infra.wrap, *map(str, command)],
            env={**os.environ, **self.env},
            capture_output=True,
            text=True,
            timeout=30,
        )
        assert done.returncode == 0, f"{command}\n{done.stderr}"
        return done.stdout.strip()

    def submit(self, *args):
        """`sbatch ARGS`, without waiting for the job."""
        return BatchJob(self, self.ask("sbatch", "--parsable", *args))

    def cancel_all(self):
        """Leave the nodes free for the next test."""
        if jobs := self.ask("squeue", "--noheader", "--format=%A").split():
            self.ask("scancel", *jobs)
            eventually(lambda: not self.ask("squeue", "--noheader"), what="an empty queue")


class BatchJob:
    def __init__(self, slurm, job_id):
        self._slurm, self.id = slurm, job_id
        self._file = Path(self.field("StdOut"))

    def field(self, name):
        """As `scontrol show job` gives it, such as JobState."""
        words = self._slurm.ask("scontrol", "show", "job", self.id).split()
        return next(word.partition("=")[2] for word in words if word.startswith(f"{name}="))

    @property
    def output(self):
        return self._file.read_text(errors="replace") if self._file.exists() else ""

    def expect(self, text, count=1, timeout=60):
        eventually(
            lambda: self.output.count(text) >= count,
            timeout,
            lambda: f"{text!r} x{count} in:\n{self.output}\n",
        )

    def resume(self, restarts):
        """Once it has been requeued so often. Slurm would hold it until its old credentials expire."""

        def is_requeued():
            time.sleep(0.1)  # each look costs a process
            return self.field("Restarts") == str(restarts) and self.field("JobState") == "PENDING"

        eventually(is_requeued, 60, lambda: f"a requeue, after:\n{self.output}\n")
        # The nodes refuse a start in the second in which they revoked them.
        self._slurm.ask("scontrol", "update", f"JobId={self.id}", "StartTime=now+2")

    def wait(self, timeout=90):
        """The script's exit status, or minus the signal that ended it."""
        eventually(
            self._has_ended,
            timeout,
            lambda: f"the end of a {self.field('JobState')} job, after:\n{self.output}\n",
        )
        code, signal = map(int, self.field("ExitCode").split(":"))
        return -signal or code

    def _has_ended(self):
        time.sleep(0.1)  # each look costs a process
        return self.field("JobState") not in ("PENDING", "CONFIGURING", "RUNNING", "COMPLETING")
