"""Real routes between two hosts are tried in tests/launch/test_hosts.py."""

import os
import sys
from datetime import timedelta
from unittest import mock

import pytest
import torch.distributed as dist

from ductile.transport import interface
from ductile.transport.interface import VARIABLE, NoConnection, choose_interface
from ductile.transport.meeting import Meeting

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="interfaces are chosen only on Linux")
INTERFACES = {"127.0.0.1": "lo", "192.0.2.1": "slow0", "198.51.100.1": "fast0"}


@pytest.mark.parametrize(
    ("variables", "reachable", "routes", "peer", "chosen"),
    [
        ({}, False, {"first": "198.51.100.1"}, "", "fast0"),
        ({}, False, {"198.51.100.2": "198.51.100.1"}, "198.51.100.2", "fast0"),  # on the store's own host
        ({}, False, {}, "", None),  # all on one machine after all
        ({}, True, {"first": "198.51.100.1"}, "", None),
        ({VARIABLE: "slow0"}, False, {"first": "198.51.100.1"}, "", "slow0"),
        ({"LOCAL_WORLD_SIZE": "2"}, False, {"first": "198.51.100.1"}, "", None),
    ],
)
def test_gloo_is_kept_off_loopback_between_hosts(monkeypatch, variables, reachable, routes, peer, chosen):
    monkeypatch.setattr(interface, "_name_is_reachable", lambda: reachable)
    monkeypatch.setattr(interface, "_own_address_towards", routes.get)
    monkeypatch.setattr(interface, "_interfaces", lambda: INTERFACES)
    (store := dist.HashStore()).set("address/1", peer)
    store.set_timeout(timedelta(seconds=1))
    with mock.patch.dict(os.environ, {"MASTER_ADDR": "first"} | variables, clear=True):
        choose_interface(Meeting(store, 0, 2))
        assert os.environ.get(VARIABLE) == chosen


def test_the_system_names_its_loopback_interface_which_is_never_chosen():
    assert interface._interfaces()["127.0.0.1"] == "lo"
    assert interface._own_address_towards("127.0.0.1") is None


def _connect_by_a_missing_interface(group):
    with mock.patch.dict(os.environ, {VARIABLE: "missing0"}), pytest.raises(NoConnection) as caught:
        group.new_host_group()
    return str(caught.value)


def test_a_failure_to_connect_names_the_variable(ranks):
    for message in ranks.run(2, _connect_by_a_missing_interface):
        assert f"{VARIABLE} must name the network interface" in message and message.endswith("it is missing0")
