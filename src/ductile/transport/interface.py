"""The network interface that gloo listens on. GPU ranks need it too, since their messages go through gloo.

By default gloo uses the address of the hostname. That is often a loopback address, which other hosts cannot reach.
"""

import fcntl
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ductile.errors import RankError
from ductile.transport.meeting import Meeting

VARIABLE = "GLOO_SOCKET_IFNAME"
_SIOCGIFADDR = 0x8915  # from Linux's sockios.h


class NoConnection(RankError):
    """The ranks have met at their launcher's store, and cannot reach each other."""


def choose_interface(meeting: Meeting) -> None:
    """If gloo would listen on loopback, choose the interface that leads to the other hosts. All ranks must call it."""
    if sys.platform != "linux" or int(os.environ.get("LOCAL_WORLD_SIZE", 1)) >= meeting.world:
        return
    mine = _own_address_towards(os.environ.get("MASTER_ADDR", "localhost"))
    meeting.store.set(f"address/{meeting.rank}", mine or "")
    if VARIABLE in os.environ or _name_is_reachable():
        return
    # The store's own host reaches the store by loopback, so it looks up the route to another rank instead.
    for rank in range(meeting.world):
        if not mine and (theirs := meeting.store.get(f"address/{rank}").decode()):
            mine = _own_address_towards(theirs)
    if mine and (name := _interfaces().get(mine)):
        os.environ[VARIABLE] = name


@contextmanager
def explaining_gloo() -> Iterator[None]:
    """Turn a failure to create a gloo process group into a `NoConnection` that says what to set."""
    try:
        yield
    except RuntimeError as error:
        setting = f"it is {os.environ[VARIABLE]}" if VARIABLE in os.environ else "it is not set"
        cause = str(error).strip().partition("\n")[0].rpartition("] ")[2][:200]
        raise NoConnection(
            f"gloo could not connect the ranks ({cause}). On each host, {VARIABLE} must name the network interface "
            f"that reaches the others, and here {setting}"
        ) from error


def _name_is_reachable() -> bool:
    """Whether gloo would listen on an outside address. It takes the hostname's first address that it can bind."""
    with suppress(OSError):
        for family, kind, _, _, address in socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.bind(address)
                return not _is_loopback(str(address[0]))
    return False


def _own_address_towards(host: str) -> str | None:
    """This host's IPv4 address on the route to `host`, or None for loopback. Connecting by UDP sends nothing."""
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))
        return None if _is_loopback(address := probe.getsockname()[0]) else address
    return None


def _is_loopback(address: str) -> bool:
    return address.startswith("127.") or address == "::1"


def _interfaces() -> dict[str, str]:
    """The names of the network interfaces, by IPv4 address."""
    found = {}
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # The interface has no IPv4 address.
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))
                found[socket.inet_ntoa(reply[20:24])] = name
    return found
