"""The choice of an address, on a made-up host. `tests/cluster/test_networks.py` has real interfaces."""

import socket

import psutil
import pytest

from zckpt.torch.ranks import network
from zckpt.torch.ranks.interfaces import Interface, list_interfaces

ADDRESSES = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "eth10": "10.0.10.5", "eth1": "10.0.1.5", "ib0": "10.2.0.5"}


def chosen(monkeypatch, *, gloo="", nccl="", name="127.0.1.1", route="127.0.0.1", is_only_host=False):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", gloo)
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", nccl)
    monkeypatch.setattr(network, "list_interfaces", lambda: [Interface(*one) for one in ADDRESSES.items()])
    monkeypatch.setattr(network, "_resolve", lambda host: [ADDRESSES.get(name, name)])
    monkeypatch.setattr(network, "_routes_to", lambda hosts: [ADDRESSES.get(route, route)])
    return network.choose_address(["store"], is_only_host=is_only_host)


@pytest.mark.parametrize(
    ("host", "interface"),
    [
        ({"gloo": "ib0,eth1", "nccl": "eth"}, "ib0"),
        ({"nccl": "ib", "name": "eth1"}, "ib0"),
        ({"nccl": "eth1"}, "eth10"),
        ({"nccl": "=eth1"}, "eth1"),
        ({"nccl": "^eth"}, "ib0"),
        ({"nccl": "^=eth10,eth"}, "eth1"),
        ({"nccl": "^docker,lo", "route": "ib0"}, "ib0"),
        ({"nccl": "bond", "name": "eth1"}, "eth1"),
        ({"name": "eth1", "route": "ib0"}, "eth1"),
        ({"name": "10.7.7.7", "route": "ib0"}, "ib0"),
        ({"route": "ib0"}, "ib0"),
        ({}, "eth10"),
        ({"name": "eth1", "is_only_host": True}, "lo"),
    ],
    ids=str,
)
def test_the_first_rule_that_gives_an_address_decides(monkeypatch, host, interface):
    assert chosen(monkeypatch, **host) == ADDRESSES[interface]


def test_an_interface_that_does_not_exist_is_refused_with_those_that_do(monkeypatch):
    with pytest.raises(OSError, match=r"GLOO_SOCKET_IFNAME is 'eth'.* one of lo, docker0, eth10, eth1, ib0"):
        chosen(monkeypatch, gloo="eth")


def test_the_interfaces_are_those_that_psutil_finds():
    found = set(list_interfaces())
    everything = [(name, one) for name, addresses in psutil.net_if_addrs().items() for one in addresses]
    running = {name for name, status in psutil.net_if_stats().items() if status.isup}
    assert found <= {(name, one.address) for name, one in everything}
    assert found >= {
        (name, one.address) for name, one in everything if one.family == socket.AF_INET and name in running
    }
    assert "127.0.0.1" in [interface.address for interface in found]
