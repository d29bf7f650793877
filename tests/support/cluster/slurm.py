"""A Slurm of one node, from Debian's slurmctld, slurmd, slurm-client and munge. It needs root.

It runs in a network namespace of its own, with its own key and files, so it is apart from any real Slurm.
"""

import os
import secrets
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager

from tests.support.cluster.hosts import network

PROGRAMS = "munged", "slurmctld", "slurmd", "sbatch"

_SETTINGS = """
ClusterName=test
SlurmctldHost={name}(127.0.0.1)
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SchedulerParameters=sched_interval=1,batch_sched_delay=0
NodeName={name} NodeAddr=127.0.0.1 CPUs=2
PartitionName=test Nodes=ALL Default=YES State=UP
"""


class Slurm:
    def __init__(self, host, folder):
        self.prefix, self.environment = host.prefix, os.environ | {"SLURM_CONF": str(folder / "slurm.conf")}

    def run(self, *command, **variables):
        """Run one of Slurm's commands, and return what it prints."""
        command = [*self.prefix, *map(str, command)]
        return subprocess.check_output(command, env=self.environment | variables, text=True, timeout=60).strip()

    def job(self, number):
        """The fields of `scontrol show job`."""
        return dict(word.split("=", 1) for word in self.run("scontrol", "show", "job", number).split() if "=" in word)


@contextmanager
def one_node_slurm(folder):
    for name in ("state", "spool"):
        (folder / name).mkdir(parents=True)
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # None is used, and detecting them would fail.
    (folder / "slurm.conf").write_text(_SETTINGS.format(name=socket.gethostname().partition(".")[0], folder=folder))
    (folder / "munge.key").write_bytes(secrets.token_bytes(128))
    (folder / "munge.key").chmod(0o600)
    files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
    munged = ["munged", "--foreground", "--force", *(f"--{flag}={folder}/munge.{end}" for flag, end in files.items())]
    with network(1) as (host,), ExitStack() as stack:
        slurm, log = Slurm(host, folder), stack.enter_context(open(folder / "daemons.log", "w"))

        def start(*command):
            daemon = subprocess.Popen([*host.prefix, *command], env=slurm.environment, stdout=log, stderr=log)
            stack.callback(daemon.wait, 60)
            stack.callback(daemon.terminate)

        def until(condition):
            deadline = time.monotonic() + 60
            while not condition():
                assert time.monotonic() < deadline, (folder / "daemons.log").read_text()
                time.sleep(0.2)

        def cancel_all():
            slurm.run("scancel", "--partition=test")
            until(lambda: not slurm.run("squeue", "--noheader"))

        start(*munged)
        until((folder / "munge.socket").exists)
        start("slurmctld", "-D")
        start("slurmd", "-D")
        until(lambda: slurm.run("sinfo", "--noheader", "--format=%t") == "idle")
        stack.callback(cancel_all)
        yield slurm
