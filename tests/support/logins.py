"""One login at a time, for the tests of how hosts are reached."""

import math
import os
from contextlib import closing
from pathlib import Path

import pytest

from sshmr.errors import HostError
from sshmr.inventory import Host
from sshmr.transport.connector import Connector
from tests.support.sshd import public_key


def new_connector(accept_new=False):
    """One that remembers nothing of earlier logins."""
    return Connector(Path(os.devnull), accept_new)


class Login:
    """One server, and a user who reaches it through an SSH configuration alone."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.server = cluster.servers[0]
        self.root = cluster.root
        self.known_hosts = cluster.known_hosts
        self.name_on_file = f"[127.0.0.1]:{self.server.port}"
        self.host_key = public_key(self.server.host_key)

    def host(self, transport="paramiko", config="", key=True):
        path = self.root / "user_config"
        identity = f"IdentityFile {self.cluster.identity_file}" if key else ""
        path.write_text(
            f"{config}\nHost *\nHostName 127.0.0.1\nPort {self.server.port}\n{identity}\n"
            + self.cluster.ssh_config.read_text()
        )
        return Host("box", ssh_config=str(path), transport=transport)

    def reconfigure(self, **options):
        self.server.options.update(options)
        self.server.restart()


def connect(host, connector=None, timeout=math.inf):
    with closing((connector or new_connector()).open(host, ["echo", "ok"], timeout)) as channel:
        assert channel.recv(60) == b"ok\n"
        return channel.endpoint


def refusal(host, connector=None, timeout=math.inf):
    with pytest.raises(HostError) as caught:
        connect(host, connector, timeout)
    assert host.name not in caught.value.message
    assert caught.value.details["next"]
    return caught.value
