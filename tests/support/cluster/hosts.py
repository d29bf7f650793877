"""Hosts that are network namespaces of this machine, joined only to each other. It needs root and iproute2."""

import ctypes
import os
import secrets
import shutil
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass

_CLONE_NEWNET = 0x40000000  # from Linux's sched.h


class NoNamespaces(Exception):
    pass


@dataclass(frozen=True)
class Host:
    name: str
    address: str

    @property
    def prefix(self):
        """What runs a command on this host."""
        return ["ip", "netns", "exec", self.name]

    def enter(self):
        """Move this process, which must have one thread, to this host."""
        with open(f"/run/netns/{self.name}") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) == 0

    def set_cable(self, state):
        _ip(f"-n {self.name} link set cable {state}")


@contextmanager
def network(count):
    """Yields that many hosts. Each has an interface named `cable`, which leads to a switch that they share."""
    switch = f"ductile-{os.getpid()}-{secrets.token_hex(2)}"
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", switch], capture_output=True).returncode:
        raise NoNamespaces("network namespaces cannot be made here: that needs root and iproute2")
    hosts = [Host(f"{switch}-{index}", f"10.0.0.{index + 1}") for index in range(count)]
    try:
        _ip(f"-n {switch} link add switch up type bridge")
        for index, host in enumerate(hosts):
            _ip(f"netns add {host.name}")
            _ip(f"-n {switch} link add port{index} type veth peer name cable netns {host.name}")
            _ip(f"-n {switch} link set port{index} master switch up")
            for step in (f"addr add {host.address}/24 dev cable", "link set cable up", "link set lo up"):
                _ip(f"-n {host.name} {step}")
        yield hosts
    finally:
        for name in (*(host.name for host in hosts), switch):
            subprocess.run(["ip", "netns", "delete", name])


def _ip(command):
    subprocess.run(["ip", *command.split()], check=True)
