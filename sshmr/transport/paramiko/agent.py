"""Keys held by an ssh-agent. paramiko's own client knows only $SSH_AUTH_SOCK."""

from __future__ import annotations

import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from paramiko import AgentKey, SSHException
from paramiko.agent import AgentSSH
from paramiko.pkey import PublicBlob

from sshmr.transport.settings import LOGIN_SECONDS


class AgentIdentity(AgentKey):
    """Names itself to the agent as the agent listed it. paramiko would strip a certificate."""

    def __init__(self, listed: AgentKey, certificate: PublicBlob | None = None) -> None:
        super().__init__(listed.agent, listed.blob, listed.comment)
        self.key_fingerprint = listed.fingerprint
        self._listed = listed
        if certificate is None and "-cert-" in self.name:
            certificate = PublicBlob(self.name, self.blob)
        self.public_blob = certificate  # type: ignore[assignment]

    def asbytes(self) -> bytes:
        return self.blob

    def certified_by(self, certificate: PublicBlob) -> AgentIdentity:
        return AgentIdentity(self._listed, certificate)


@contextmanager
def agent_identities(path: str | None) -> Iterator[list[AgentIdentity]]:
    """Each login needs its own connection, since paramiko's agent client has no lock."""
    agent = AgentSSH()
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(LOGIN_SECONDS)
        if path:
            with suppress(OSError, SSHException):  # like ssh, carry on without a dead agent
                connection.connect(path)
                agent._connect(connection)  # type: ignore[attr-defined]
        yield [AgentIdentity(key) for key in agent.get_keys()]
