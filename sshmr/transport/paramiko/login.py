"""One login through paramiko: keys in the order most likely to work, then a password."""

import copy
import socket
from collections.abc import Iterator
from contextlib import suppress

from paramiko import AgentKey, BadAuthenticationType, PKey, SSHException, Transport
from paramiko.agent import AgentSSH
from paramiko.pkey import PublicBlob

from sshmr.errors import HostError, LoginCutShort
from sshmr.transport import failures
from sshmr.transport.known_hosts import KnownHosts
from sshmr.transport.paramiko.credentials import Credentials
from sshmr.transport.settings import LOGIN_SECONDS, Settings


class AgentIdentity(AgentKey):
    """Names itself to the agent as the agent listed it. paramiko would strip a certificate."""

    def __init__(self, listed: AgentKey, certificate: PublicBlob | None = None) -> None:
        super().__init__(listed.agent, listed.blob, listed.comment)
        self.key_fingerprint = listed.fingerprint
        self.listed = listed
        if certificate is None and "-cert-" in self.name:
            certificate = PublicBlob(self.name, self.blob)
        self.public_blob = certificate  # type: ignore[assignment]

    def asbytes(self) -> bytes:
        return self.blob


class Login:
    """An `auth_strategy` for paramiko, whose own reports only its last error and never prompts."""

    def __init__(
        self, settings: Settings, known_hosts: KnownHosts, credentials: Credentials
    ) -> None:
        self._settings, self._known_hosts, self._credentials = settings, known_hosts, credentials
        self._may_prompt = not settings.enabled("batchmode")
        self._methods: list[str] = []
        self._tried: list[str] = []
        self._needs_second_factor = False
        self.started = False

    def authenticate(self, transport: Transport) -> None:
        key = transport.get_remote_server_key()  # Fabric has accepted it unseen
        self.host_keys = self._known_hosts.verify(key.get_name(), key.get_base64(), key.fingerprint)
        try:
            transport.auth_none(self._settings.user)  # sshd does not count this as a failure
        except BadAuthenticationType as refusal:
            self._methods = list(refusal.allowed_types)
        if preferred := self._settings.algorithms("preferredauthentications"):
            self._methods = [method for method in self._methods if method in preferred]
        self.started = True
        if self._may_use("publickey", "pubkeyauthentication"):
            self._try_keys(transport)
        if transport.is_active() and not transport.is_authenticated():
            self._try_password(transport)
        if not transport.is_authenticated():
            raise self._refusal(hung_up=not transport.is_active())

    def _may_use(self, method: str, option: str) -> bool:
        return method in self._methods and self._settings.enabled(option)

    def _try_keys(self, transport: Transport) -> None:
        """Asks the agent over a new connection, since paramiko's client for it has no lock."""
        agent = AgentSSH()  # paramiko's own Agent knows only $SSH_AUTH_SOCK
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(LOGIN_SECONDS)
            if path := self._settings.agent_socket:
                with suppress(OSError, SSHException):  # like ssh, carry on without a dead agent
                    connection.connect(path)
                    agent._connect(connection)  # type: ignore[attr-defined]
            for label, key in self._offers([AgentIdentity(key) for key in agent.get_keys()]):
                self._tried.append(label)
                with suppress(SSHException, OSError, EOFError):
                    if further_methods := transport.auth_publickey(self._settings.user, key):
                        self._methods, self._needs_second_factor = further_methods, True
                wants_key = transport.is_active() and "publickey" in self._methods
                if transport.is_authenticated() or not wants_key:
                    return

    def _offers(self, agent_keys: list[AgentIdentity]) -> Iterator[tuple[str, PKey]]:
        for label, key in self._keys(agent_keys):
            fingerprint = key.key_fingerprint if isinstance(key, AgentIdentity) else key.fingerprint
            for path in self._settings.certificate_files if key.public_blob is None else []:
                if self._credentials.key_file(path).fingerprint == fingerprint:
                    yield path, _with_certificate(key, PublicBlob.from_file(path))
            yield label, key

    def _keys(self, agent_keys: list[AgentIdentity]) -> Iterator[tuple[str, PKey]]:
        """Yields the keys named for this host first, since sshd hangs up after six wrong ones."""
        files = {path: self._credentials.key_file(path) for path in self._settings.identity_files}
        named = self._settings.named_identity_files
        in_files = {file.fingerprint for file in files.values()}
        in_agent = {key.key_fingerprint for key in agent_keys}
        on_disk = {path: file for path, file in files.items() if file.fingerprint not in in_agent}
        for path, file in files.items():
            yield from ((path, k) for k in agent_keys if k.key_fingerprint == file.fingerprint)
        ready = {path: file.key for path, file in on_disk.items() if file.key}
        yield from ((path, key) for path, key in ready.items() if path in named)
        if not self._settings.enabled("identitiesonly"):
            for agent_key in agent_keys:
                if agent_key.key_fingerprint not in in_files:
                    yield f"agent key {agent_key.comment}".strip(), agent_key
        yield from ((path, key) for path, key in ready.items() if path not in named)
        for path in (path for path in on_disk if path not in ready):
            if not on_disk[path].encrypted:
                self._tried.append(f"{path} (skipped: paramiko cannot load it)")
            elif self._may_prompt and (key := self._credentials.unlock(path)):
                yield path, key
            else:
                self._tried.append(f"{path} (skipped: it needs its passphrase, or ssh-add)")

    def _try_password(self, transport: Transport) -> None:
        user, host = self._settings.user, self._settings.host
        plain = self._may_use("password", "passwordauthentication")
        interactive = self._may_use("keyboard-interactive", "kbdinteractiveauthentication")
        if not (plain or (interactive and not self._needs_second_factor)):
            return
        password = self._may_prompt and self._credentials.password(user, host.name)
        if not password:
            self._tried.append("a password (skipped: none was given on a terminal)")
            return
        self._tried.append("a password")
        answers = [password]

        def answer(title: str, instructions: str, prompts: list[tuple[str, bool]]) -> list[str]:
            # A second question wants a one-time code, and must not get the password.
            return [answers.pop() if answers else "" for _ in prompts]

        with suppress(SSHException, OSError, EOFError):
            if plain:
                transport.auth_password(user, password, fallback=False)
            else:
                transport.auth_interactive(user, answer)

    def _refusal(self, hung_up: bool) -> HostError:
        details = {
            "user": self._settings.user,
            "tried": "\n".join(self._tried) or "nothing: no key was found",
            "accepts": ", ".join(self._methods),
        }
        if self._needs_second_factor:
            fix = "it wants a second factor: log in first with a ControlMaster, and keep it open"
        elif hung_up and len(self._tried) > 1:
            fix = "the server hung up after too many keys: name the right one as identity_file"
        else:
            fix = "check the user and identity_file, or load your key with ssh-add"
        kind = LoginCutShort if hung_up and len(self._tried) <= 1 else failures.LoginRefused
        return kind("the login was refused", **details, next=fix)


def _with_certificate(key: PKey, certificate: PublicBlob) -> PKey:
    if isinstance(key, AgentIdentity):
        return AgentIdentity(key.listed, certificate)
    certified = copy.copy(key)  # other hosts share the original
    certified.public_blob = certificate
    return certified
