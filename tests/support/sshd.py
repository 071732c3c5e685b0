"""Real sshd servers on loopback, with their own keys, configuration and folders."""

from __future__ import annotations

import glob
import os
import pwd
import re
import shlex
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from tests.support.pythons import bare_python
from tests.support.tiers import require

USER = pwd.getpwuid(os.getuid()).pw_name

# Workers share this machine's files, so a server without trust must not see others' keys.
_SSH_WRAPPER = """#!/bin/sh
own={own}
left=$#
while [ "$left" -gt 0 ]; do
    word=$1; shift; left=$((left - 1))
    case $word in -i|-o) word=$word$1; shift; left=$((left - 1));; esac
    case $word in
        -i"$own"*|-i[!/]*|-oIdentityFile*"$own"*) ;;
        -i*|-oIdentityFile*) continue;;
    esac
    set -- "$@" "$word"
done
exec {ssh} -F {config} "$@"
"""


def find_sshd() -> str | None:
    search_path = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin", "/usr/local/sbin"])
    found = shutil.which(os.environ.get("SSHMR_TEST_SSHD") or "sshd", path=search_path)
    return os.path.abspath(found) if found else None


def require_sshd() -> str:
    sshd = find_sshd()
    require(
        "ssh",
        sshd and shutil.which("ssh"),
        "install openssh-server and openssh-client, or set SSHMR_TEST_SSHD to an sshd",
    )
    return sshd


def installed_tool(environment: str, program: str) -> Path:
    """A program that .ci/install has fetched."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    path = cache / "sshmr-ci" / environment / "bin" / program
    require(environment, path.exists(), "run .ci/install conda")
    return path


def make_key(path: Path, kind: str = "ed25519", passphrase: str = "") -> Path:
    size = ["-b", "2048"] if kind == "rsa" else []
    keygen = ["ssh-keygen", "-q", "-a", "1", "-t", kind, *size, "-C", path.name]
    subprocess.run([*keygen, "-N", passphrase, "-f", path], check=True)
    return path


def _make_plain_key(path: Path) -> Path:
    """As make_key, without a process for each of a cluster's seven keys."""
    key, formats = Ed25519PrivateKey.generate(), serialization
    private = formats.Encoding.PEM, formats.PrivateFormat.OpenSSH, formats.NoEncryption()
    public = key.public_key().public_bytes(formats.Encoding.OpenSSH, formats.PublicFormat.OpenSSH)
    path.touch(0o600)
    path.write_bytes(key.private_bytes(*private))
    Path(f"{path}.pub").write_text(f"{public.decode()} {path.name}\n")
    return path


def public_key(private_key: Path) -> str:
    """As "type base64"."""
    return " ".join(Path(f"{private_key}.pub").read_text().split()[:2])


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _client_config(identity: Path, known_hosts: Path) -> str:
    """Replaces every default that would lead ssh to the user's own files."""
    return (
        "Host *\n"
        f'  IdentityFile "{identity}"\n'
        f'  UserKnownHostsFile "{known_hosts}"\n'
        "  GlobalKnownHostsFile /dev/null\n"
        "  IdentityAgent none\n"
        "  UpdateHostKeys no\n"
    )


class Server:
    """One sshd. After changing an attribute such as `options` or `shell`, call `restart`."""

    def __init__(self, name: str, root: Path, options: Mapping[str, object]) -> None:
        self.name = name
        self.root = root
        self.options = dict(options)
        self.sshd = require_sshd()
        self.shell: str | None = None
        self.login_script = ""
        self.env: dict[str, str] = {}
        self.address = "127.0.0.1"
        self.port = 0
        self.home = root / "home"
        self.data_dir = root / "data"
        self.work_dir = root / "work"
        self.bin_dir = root / "bin"
        self.log = root / "sshd.log"
        self.authorized_keys = self.home / ".ssh" / "authorized_keys"
        for folder in (self.authorized_keys.parent, self.data_dir, self.work_dir, self.bin_dir):
            folder.mkdir(parents=True)
        self.host_key = _make_plain_key(root / "host_key")
        self.peer_key = self.home / ".ssh" / "id_ed25519"
        self._process: subprocess.Popen[bytes] | None = None
        self._furnish_home()

    @property
    def pid(self) -> int:
        """The listening process. Each connection is served by a child of it."""
        return self._process.pid

    @property
    def known_hosts_line(self) -> str:
        return f"[{self.address}]:{self.port} {public_key(self.host_key)}\n"

    def authorize(self, private_key: Path) -> None:
        with self.authorized_keys.open("a") as file:
            file.write(public_key(private_key) + "\n")

    def logged(self, text: str) -> int:
        return self.log.read_text().count(text)

    def share_home_with(self, other: Server) -> None:
        self.home, self.authorized_keys = other.home, other.authorized_keys
        self.restart()

    def use_own_account(self, name: str = USER, crypt: str = "*", shell: str = "/bin/sh") -> None:
        """Gives this sshd alone a user database, for a password or a true login shell."""
        libraries = glob.glob("/usr/lib*/**/libnss_wrapper.so") + glob.glob(
            "/usr/lib*/libnss_wrapper.so"
        )
        require("accounts", libraries, "install libnss-wrapper")
        passwd, group = self.root / "passwd", self.root / "group"
        passwd.write_text(
            f"{name}:{crypt}:{os.getuid()}:{os.getgid()}::{self.home}:{shell}\n"
            "sshd:*:65533:65533::/:/bin/false\n"
        )
        group.write_text(f"{name}:x:{os.getgid()}:\n")
        self.env = {
            "LD_PRELOAD": libraries[0],
            "NSS_WRAPPER_PASSWD": str(passwd),
            "NSS_WRAPPER_GROUP": str(group),
        }
        self.restart()

    def start(self) -> None:
        """Listens on the same port as before, if there was one."""
        keeps_port = bool(self.port)
        for _ in range(5):
            self.port = self.port if keeps_port else free_port()
            output = self._launch()
            if self._process.poll() is None:
                return
            if missing := re.search(r"Missing privilege separation directory: (\S+)", output):
                os.makedirs(missing[1], 0o755, exist_ok=True)  # only root's sshd needs one
            elif "Address already in use" not in output:
                break
        raise RuntimeError(f"sshd did not start:\n{output}")

    def stop(self) -> None:
        """Stops listening and cuts every connection. Commands see the end of their stdin."""
        _stop([self])

    def restart(self) -> None:
        self.stop()
        self.start()

    def connection_pids(self) -> list[int]:
        """This server's sshd processes that serve connections, without the commands they run."""
        return _connection_pids([self.pid])

    def drop_connections(self) -> None:
        _kill(self.connection_pids())

    def _launch(self) -> str:
        """Returns what sshd logged until it listened or gave up."""
        config = self.root / "sshd_config"
        config.write_text(self._config())
        with self.log.open("ab") as log:
            offset = log.tell()
            self._process = subprocess.Popen(
                [self.sshd, "-D", "-f", config, "-E", self.log],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={"PATH": os.defpath, **self._library_path(), **self.env},
            )
        while True:
            has_exited = self._process.poll() is not None
            output = self.log.read_bytes()[offset:].decode(errors="replace")
            if has_exited or "Server listening on" in output:
                return output
            time.sleep(0.005)

    @staticmethod
    def _library_path() -> dict[str, str]:
        """An unpacked sshd may need it."""
        return {name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"}

    def _config(self) -> str:
        options = {
            "ListenAddress": self.address,
            "Port": self.port,
            "HostKey": f'"{self.host_key}"',
            "AuthorizedKeysFile": f'"{self.authorized_keys}"',
            "PidFile": "none",
            "StrictModes": "no",
            "UsePAM": "no",
            "PermitRootLogin": "yes",
            "PermitUserRC": "no",
            "PasswordAuthentication": "no",
            "KbdInteractiveAuthentication": "no",
            "KexAlgorithms": "curve25519-sha256,curve25519-sha256@libssh.org",  # the fastest
            "LogLevel": "VERBOSE",
            "Subsystem": f"sftp {_sftp_server()}",
            "SetEnv": f'"HOME={self.home}" "PATH={self.bin_dir}:/usr/bin:/bin"',
            "ForceCommand": self._login_command(),
            **self.options,
        }
        lines = []
        for option, value in options.items():
            values = value if isinstance(value, list) else [value]
            lines += [f"{option} {each}\n" for each in values if each is not None]
        return "".join(lines)

    def _login_command(self) -> str | None:
        if not self.shell and not self.login_script:
            return None  # a ForceCommand would overrule those in authorized_keys
        script = self.root / "login"
        shell = self.shell or "/bin/sh"
        script.write_text(
            f'cd\n{self.login_script}\nexec {shlex.quote(shell)} -c "$SSH_ORIGINAL_COMMAND"\n'
        )
        return f"exec /bin/sh {shlex.quote(str(script))}"

    def _furnish_home(self) -> None:
        # sshd starts commands in the account's real home.
        for startup_file in (".bashrc", ".zshenv"):
            (self.home / startup_file).write_text("cd\n")
        config = self.home / ".ssh" / "config"
        config.write_text(_client_config(self.peer_key, self.home / ".ssh" / "known_hosts"))
        words = {"own": f"{self.root}/", "ssh": shutil.which("ssh"), "config": config}
        wrapper = self.bin_dir / "ssh"
        wrapper.write_text(
            _SSH_WRAPPER.format(**{name: shlex.quote(str(word)) for name, word in words.items()})
        )
        wrapper.chmod(0o755)
        bare_python(self.bin_dir)


def _connection_pids(listeners: list[int]) -> list[int]:
    listing = subprocess.check_output(["ps", "-A", "-o", "pid=,ppid=,comm="], text=True)
    rows = [line.split(None, 2) for line in listing.splitlines() if "sshd" in line]
    family = list(listeners)
    for parent in family:
        family += [int(row[0]) for row in rows if int(row[1]) == parent]
    return family[len(listeners) :]


def _kill(pids: list[int]) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def _stop(servers: list[Server]) -> None:
    running = [s._process for s in servers if s._process and s._process.poll() is None]
    for listener in running:
        listener.send_signal(signal.SIGSTOP)  # so that it forks no child after the listing
    if running:
        _kill(_connection_pids([listener.pid for listener in running]))
    for listener in running:
        listener.kill()
        listener.wait()


def _sftp_server() -> str:
    """The program where there is one, since internal-sftp cannot follow a login script."""
    prefix = Path(require_sshd()).parent.parent
    folders = ("lib/openssh", "libexec/openssh", "libexec", "lib/ssh")
    programs = (prefix / folder / "sftp-server" for folder in folders)
    return next((str(program) for program in programs if program.exists()), "internal-sftp")


def hiding(*folders: Path) -> str:
    """A login script after which the folders are empty, as on a machine of its own."""
    unshare = ["unshare", "-m" if os.getuid() == 0 else "-rm"]
    is_allowed = shutil.which("unshare") and not subprocess.run([*unshare, "true"]).returncode
    require("mount namespaces", is_allowed, "run as root, or allow user namespaces")
    mounts = "".join(f"mount -t tmpfs none {shlex.quote(str(folder))} && " for folder in folders)
    return shlex.join(["exec", *unshare, "sh", "-c", mounts + 'exec sh -c "$SSH_ORIGINAL_COMMAND"'])


class LoopbackCluster:
    """Servers named node1, node2 and so on, which run inside a `with` block.

    With `trust`, they can log in to each other. In `sshd_options`, None removes an option and a
    list repeats it. `login_script` is sh code that runs before each command, and `shell` stands
    in for the login shell.
    """

    def __init__(
        self,
        tmp_path: Path,
        count: int,
        trust: bool = True,
        sshd_options: Mapping[str, object] | None = None,
        shell: str | None = None,
        login_script: str = "",
    ) -> None:
        require_sshd()
        self.root = tmp_path / "cluster"
        self.root.mkdir(parents=True)
        self.identity_file = _make_plain_key(self.root / "client_key")
        self.known_hosts = self.root / "known_hosts"
        self.ssh_config = self.root / "ssh_config"
        self.ssh_config.write_text(_client_config(self.root / "no_key", self.known_hosts))
        names = [f"node{number}" for number in range(1, count + 1)]
        self.servers = [Server(name, self.root / name, sshd_options or {}) for name in names]
        peer_keys = [_make_plain_key(server.peer_key) for server in self.servers] if trust else []
        for server in self.servers:
            server.shell, server.login_script = shell, login_script
            for key in (self.identity_file, *peer_keys):
                server.authorize(key)

    @property
    def names(self) -> list[str]:
        return [server.name for server in self.servers]

    def __enter__(self) -> LoopbackCluster:
        try:
            for server in self.servers:
                server.start()
        except BaseException:
            self.__exit__()
            raise
        self.known_hosts.write_text("".join(server.known_hosts_line for server in self.servers))
        return self

    def __exit__(self, *exception: object) -> None:
        _stop(self.servers)

    def inventory(
        self, per_host: Mapping[str, Mapping[str, object]] | None = None, **overrides: object
    ) -> Path:
        """Writes a new inventory. Overrides are top-level keys, or host keys for every host."""
        top = {key: overrides.pop(key) for key in ("shuffle", "peer_auth") if key in overrides}
        hosts = [
            {
                "name": server.name,
                "address": server.address,
                "port": server.port,
                "user": USER,
                "identity_file": self.identity_file,
                "known_hosts": self.known_hosts,
                "ssh_config": self.ssh_config,
                "data_dir": server.data_dir,
                "work_dir": server.work_dir,
                **overrides,
                **(per_host or {}).get(server.name, {}),
            }
            for server in self.servers
        ]
        hosts = [
            {key: str(value) if isinstance(value, Path) else value for key, value in host.items()}
            for host in hosts
        ]
        path = self.root / f"cluster-{len(list(self.root.glob('cluster-*.yaml')))}.yaml"
        path.write_text(yaml.safe_dump({**top, "hosts": hosts}, sort_keys=False))
        return path
