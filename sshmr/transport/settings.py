"""A host's SSH settings, from `ssh -G`. paramiko's own parser misreads Include, Match and more."""

import math
import os
import pwd
import re
import socket
import subprocess
import threading
from collections.abc import Sequence

from sshmr.errors import HostError
from sshmr.inventory import Host
from sshmr.transport.channel import Endpoint
from sshmr.worker.openssh import parse_configuration, unattended_options

OLDEST_CLIENT = (7, 6)
CONNECT_SECONDS = 15
LOGIN_SECONDS = 60

# A busy host gets this long, however short the timeout.
MIN_CONNECT_SECONDS, MIN_LOGIN_SECONDS = 2, 5

_ASKING = threading.Lock()
_answers: dict[object, subprocess.CompletedProcess[str]] = {}  # by command and PATH


class Settings:
    def __init__(self, host: Host, options: dict[str, list[str]], timeout: float) -> None:
        """Takes what `ssh -G` printed. `timeout` shortens each of the usual waits."""
        self.host, self.options, self.timeout = host, options, timeout
        self.hostname, self.port = options["hostname"][0], int(options["port"][0])
        self.user = options["user"][0]

        usual = int(self.get("connecttimeout") or 0) or CONNECT_SECONDS
        self.connect_seconds = math.ceil(min(usual, max(timeout, MIN_CONNECT_SECONDS)))
        self.login_seconds = min(LOGIN_SECONDS, max(timeout, MIN_LOGIN_SECONDS))

        # The sshd that sees the connection first. Hosts behind a bastion share it.
        first_jump = (self.get("proxyjump") or "").split(",")[0]
        self.first_server = first_jump or self.get("proxycommand") or f"{self.hostname}:{self.port}"

        # The user's standing choice holds, unless the inventory has its own known_hosts.
        lenient = self.get("stricthostkeychecking") in ("accept-new", "false", "no")
        self.accepts_new_keys = lenient and host.known_hosts is None
        usual_files = self._path_list("userknownhostsfile")
        self.user_known_hosts = [host.known_hosts] if host.known_hosts else usual_files
        self.global_known_hosts = self._path_list("globalknownhostsfile")

        keys = options.get("identityfile", [])
        self.identity_files = self._existing_files(keys)
        # ssh lists all its defaults when no key is named, and does not mark them.
        bare = _ask_once("ssh", "-GT", "-F", os.devnull, "host").stdout if len(keys) > 3 else ""
        are_defaults = keys == parse_configuration(bare).get("identityfile")
        self.named_identity_files = [] if are_defaults else self.identity_files
        certificates = [*options.get("certificatefile", []), *(f"{key}-cert.pub" for key in keys)]
        self.certificate_files = self._existing_files(certificates)

        agent = options.get("identityagent", ["SSH_AUTH_SOCK"])[0]
        self.agent_socket = None if agent == "none" else self._expand_path(agent)
        if agent == "SSH_AUTH_SOCK" or agent.startswith("$"):
            self.agent_socket = os.environ.get(agent.removeprefix("$"))

    def get(self, option: str) -> str | None:
        value = self.options.get(option, ["none"])[0]
        return None if value == "none" else value

    def enabled(self, option: str) -> bool:
        return self.get(option) not in (None, "no", "false")

    def algorithms(self, option: str) -> list[str]:
        return [name for name in (self.get(option) or "").split(",") if name]

    def endpoint(self, host_keys: Sequence[str]) -> Endpoint:
        keys = tuple(self.named_identity_files)
        return Endpoint(self.hostname, self.port, self.user, tuple(host_keys), keys)

    def ssh_command(self, *options: str) -> list[str]:
        """Returns the start of a command line. ssh takes the first value given for an option."""
        require_recent_client()
        if self.host.transport == "auto" and (kinds := self.algorithms("kexalgorithms")):
            # sntrup761 takes several times the CPU of all the rest of a login. ML-KEM stays first.
            kinds.sort(key=lambda kind: kind.startswith("sntrup"))
            options = (*options, f"-oKexAlgorithms={','.join(kinds)}", "-oUpdateHostKeys=no")
        return [
            *("ssh", "-T", *options),
            *unattended_options(self.options),
            "-oControlMaster=no",  # uses a master that exists, but leaves none behind
            f"-oConnectTimeout={self.connect_seconds}",
        ]

    def expand_tokens(self, text: str) -> str:
        """Fills in the TOKENS of ssh_config(5), which `ssh -G` leaves in some options."""
        if "%" not in text:
            return text
        account = pwd.getpwuid(os.getuid())
        tokens = {
            "%": "%",
            "d": account.pw_dir,
            "h": self.hostname,
            "i": str(account.pw_uid),
            "k": self.get("hostkeyalias") or self.host.destination,
            "L": socket.gethostname().partition(".")[0],
            "l": socket.gethostname(),
            "n": self.host.destination,
            "p": str(self.port),
            "r": self.user,
            "u": account.pw_name,
        }
        return re.sub(r"%(.)", lambda token: tokens.get(token[1], token[0]), text)

    def _existing_files(self, patterns: Sequence[str]) -> list[str]:
        paths = map(self._expand_path, patterns)
        return list(dict.fromkeys(os.path.abspath(path) for path in paths if os.path.isfile(path)))

    def _expand_path(self, pattern: str) -> str:
        pattern = re.sub(r"^~/", "%d/", pattern)  # the account's home, whatever $HOME says
        return os.path.expanduser(os.path.expandvars(self.expand_tokens(pattern)))

    def _path_list(self, option: str) -> list[str]:
        # The paths come unquoted, so only a space before another path can be a separator.
        paths = re.split(r" (?=[/~])", self.get(option) or "")
        return [os.path.expanduser(path) for path in paths if path]


def resolve(host: Host, timeout: float) -> Settings:
    if host.identity_file and not os.path.isfile(host.identity_file):
        raise HostError(
            "the identity_file does not exist",
            file=host.identity_file,
            next="correct it in the inventory, or leave it out to use your agent and usual keys",
        )
    result = run_tool(["ssh", "-G", "-T", *host_arguments(host)])
    if result.returncode != 0:
        require_recent_client()
        raise HostError(
            "ssh cannot read its configuration",
            ssh=result.stderr.strip(),
            next="correct the file that it names",
        )
    return Settings(host, parse_configuration(result.stdout), timeout)


def require_recent_client() -> None:
    if client_version() < OLDEST_CLIENT:
        found, needed = ("{}.{}".format(*numbers) for numbers in (client_version(), OLDEST_CLIENT))
        raise HostError(
            f"the ssh on this machine is too old: OpenSSH {found}, where sshmr needs {needed}",
            next="install a newer OpenSSH client, and put it first on PATH",
        )


def client_version() -> tuple[int, int]:
    """One that does not tell is taken for the oldest that will do."""
    found = re.search(r"OpenSSH_(\d+)\.(\d+)", _ask_once("ssh", "-V").stderr)
    return (int(found[1]), int(found[2])) if found else OLDEST_CLIENT


def config_arguments(host: Host) -> list[str]:
    return ["-F", host.ssh_config] if host.ssh_config else []


def host_arguments(host: Host) -> list[str]:
    """What the inventory says about a host, as the last arguments before ssh's command."""
    arguments = config_arguments(host)
    for flag, value in (("-p", host.port), ("-l", host.user)):
        arguments += [flag, str(value)] if value else []
    files = {"IdentityFile": host.identity_file, "UserKnownHostsFile": host.known_hosts}
    arguments += (f"-o{name}={_quote_path(path)}" for name, path in files.items() if path)
    return [*arguments, "--", host.destination]


def _quote_path(path: str) -> str:
    return '"' + re.sub(r'(["\\])', r"\\\1", path).replace("%", "%%") + '"'


def _ask_once(*argv: str) -> subprocess.CompletedProcess[str]:
    """Runs a tool whose answer is the same for every host. Other threads wait for that answer."""
    with _ASKING:
        if (question := (argv, os.environ.get("PATH"))) not in _answers:
            _answers[question] = run_tool(argv)
        return _answers[question]


def run_tool(argv: Sequence[str]) -> subprocess.CompletedProcess[str]:
    """Runs one of OpenSSH's programs to its end."""
    try:
        return subprocess.run(
            argv,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="surrogateescape",
            timeout=LOGIN_SECONDS,
        )
    except (FileNotFoundError, PermissionError) as error:
        raise HostError(
            f"cannot start {argv[0]} on this machine: {error.strerror}",
            next="install the OpenSSH client (openssh-client on Debian and Ubuntu)",
        ) from None
    except subprocess.TimeoutExpired:
        raise HostError(
            f"{argv[0]} did not finish in {LOGIN_SECONDS} s",
            next="look for a `Match exec` command that hangs in your SSH configuration",
        ) from None
