"""If `ssh HOST` works, so does a channel: each set-up against a real sshd."""

import os
import pty
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from sshmr.errors import HostUnreachable
from sshmr.transport.channel import Endpoint
from sshmr.transport.failures import LoginRefused
from tests.support.logins import Login, connect, new_connector, refusal
from tests.support.sshd import USER, LoopbackCluster, free_port, make_key, public_key
from tests.support.tiers import require

both_transports = pytest.mark.parametrize("transport", ["paramiko", "openssh"])


@pytest.fixture
def site(tmp_path):
    with LoopbackCluster(tmp_path, 1, trust=False) as cluster:
        yield Login(cluster)


@pytest.fixture
def agent(tmp_path_factory):
    """Loads keys into a private agent, and gives the configuration line that names it."""
    path = tmp_path_factory.mktemp("agent") / "s"
    with subprocess.Popen(["ssh-agent", "-D", "-a", path], stdout=subprocess.PIPE) as process:
        while not path.exists():
            time.sleep(0.005)

        def add(*keys):
            env = {**os.environ, "SSH_AUTH_SOCK": str(path)}
            subprocess.run(["ssh-add", "-q", *keys], env=env, check=True)
            return f"IdentityAgent {path}\n"

        yield add
        process.kill()


def certify(authority, key, *options):
    subprocess.run(["ssh-keygen", "-q", "-s", authority, "-I", "t", *options, key], check=True)
    return Path(f"{key}-cert.pub")


def fingerprint_of(key):
    return subprocess.check_output(["ssh-keygen", "-l", "-f", key], text=True).split()[1]


# Configuration and routes


@both_transports
def test_include_and_match_and_settings_meant_for_terminals(site, transport):
    (site.root / "included").write_text("Match originalhost box\n HostKeyAlias Filed # note\n")
    site.known_hosts.write_text(f"filed {site.host_key}\n")
    config = f"RequestTTY force\nRemoteCommand tmux\nInclude {site.root}/included"
    assert connect(site.host(transport, config)) == Endpoint(
        hostname="127.0.0.1",
        port=site.server.port,
        user=USER,
        host_keys=(site.host_key,),
        identity_files=(str(site.cluster.identity_file),),
    )


@both_transports
def test_the_inventory_overrules_the_configuration(site, transport):
    folder = site.root / "50% odd"
    folder.mkdir()
    host = replace(
        site.host(transport, "Port 1\nUser nobody", key=False),
        port=site.server.port,
        user=USER,
        identity_file=str(site.cluster.identity_file.rename(folder / "key")),
        known_hosts=str(site.known_hosts.rename(folder / "known")),
    )
    assert connect(host).identity_files == (host.identity_file,)


def test_broken_configuration(site):
    assert "line 1" in refusal(site.host(config="Nonsense yes")).details["ssh"]
    assert "does not exist" in refusal(replace(site.host(), identity_file="/no/key")).message


@both_transports
def test_jump_hosts_are_passed_in_order(tmp_path, transport):
    with LoopbackCluster(tmp_path, 3, trust=False) as cluster:
        site = Login(cluster)
        target, first, second = cluster.servers
        for hop, following in [(first, second), (second, target)]:
            hop.options["PermitOpen"] = f"127.0.0.1:{following.port}"
            hop.restart()
        config = f"Host box\nProxyJump one,{USER}@two:{second.port}\nHost one\nPort {first.port}"
        host = site.host(transport, config)
        assert connect(host).port == target.port
        target.stop()
        assert isinstance(refusal(host), HostUnreachable)
        first.authorized_keys.write_text("")
        connector = new_connector()
        for host_behind in (host, replace(host, port=second.port)):
            error = refusal(host_behind, connector)
            assert "jump host" in error.message
            assert not isinstance(error, HostUnreachable)
        assert first.log.read_text().count("Failed publickey") == 1


@both_transports
@pytest.mark.parametrize("jump", ["127.0.0.1", f"{USER}@127.0.0.1:PORT", "ssh://127.0.0.1:PORT"])
def test_a_numeric_jump_host(site, transport, jump):
    jump = jump.replace("PORT", str(site.server.port))
    target = f"HostName localhost\nHostKeyAlias {site.name_on_file}"  # or ssh sees a loop
    connect(site.host(transport, f"Host box\n{target}\nProxyJump {jump}"))
    assert site.server.logged("Accepted publickey") == 2


@both_transports
def test_proxy_command(site, transport):
    proxy = f"ssh -F {site.root}/user_config -W %h:%p gate"
    assert connect(site.host(transport, f"Host box\nProxyCommand {proxy}")).host_keys
    error = refusal(site.host(transport, "ProxyCommand no-such-proxy %h"))
    assert "no-such-proxy" in error.details["ssh"]


@both_transports
def test_ipv6(site, transport):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    site.server.address = "::1"
    site.server.restart()
    site.known_hosts.write_text(site.server.known_hosts_line)
    assert connect(site.host(transport, "HostName ::1")).hostname == "::1"


@both_transports
def test_hosts_that_cannot_be_reached(site, transport):
    error = refusal(replace(site.host(transport), port=free_port()))
    assert (type(error), error.message) == (HostUnreachable, "cannot connect: connection refused")
    # A label this long is refused without asking a name server.
    error = refusal(site.host(transport, f"HostName {'x' * 70}.invalid"))
    assert (type(error), error.message) == (HostUnreachable, "the address is unknown")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        config = f"Port {silent.getsockname()[1]}\nConnectTimeout 1"
        assert refusal(site.host(transport, config)).message == "cannot connect: timed out"


@both_transports
def test_a_timeout_overrules_a_longer_connect_timeout(site, transport):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        host = site.host(transport, f"Port {silent.getsockname()[1]}\nConnectTimeout 9999")
        assert refusal(host, timeout=1).message == "cannot connect: timed out"


@both_transports
def test_a_busy_server_is_tried_again(site, transport):
    site.reconfigure(MaxStartups=1)
    host = site.host(transport)
    with ThreadPoolExecutor() as pool:
        with socket.create_connection(("127.0.0.1", site.server.port)) as only_slot:
            only_slot.recv(100)
            assert isinstance(refusal(host, timeout=0), HostUnreachable)
            connecting = pool.submit(connect, host)
            time.sleep(0.3)  # long enough to be dropped too, though the test holds either way
        assert connecting.result()


def test_many_channels_stay_within_the_default_max_startups(site):
    site.reconfigure(MaxStartups=10, MaxSessions=1)
    host, connector = site.host(), new_connector()
    with ThreadPoolExecutor(24) as pool:
        list(pool.map(lambda _: connect(host, connector), range(24)))
    assert site.server.logged("MaxStartups") == 0
    assert site.server.logged("Accepted publickey") == 24


def test_an_existing_control_master_is_used(site, tmp_path_factory):
    control = tmp_path_factory.mktemp("cm") / "s"
    host = site.host("auto", f"ControlPath {control}")
    with subprocess.Popen(["ssh", "-F", host.ssh_config, "-MN", "box"]) as master:
        try:
            while not control.exists():
                time.sleep(0.005)
            site.server.authorized_keys.write_text("")
            assert connect(host).host_keys == (site.host_key,)
            assert site.server.logged("Connection from") == 1
        finally:
            master.kill()  # an idle master has been seen to outlive SIGTERM


# Host keys


@both_transports
def test_first_contact(site, transport):
    before = f"# kept\nother {site.host_key}"
    site.known_hosts.write_text(before)
    host = site.host(transport, "HashKnownHosts yes")
    error = refusal(host)
    assert error.message == "the host key is unknown"
    assert fingerprint_of(site.server.host_key) in error.details["fingerprint"]
    assert "--accept-new" in error.details["next"]
    assert site.known_hosts.read_text() == before
    assert site.server.logged("publickey") == 0

    assert connect(host, new_connector(accept_new=True)).host_keys == (site.host_key,)
    assert site.known_hosts.read_text().startswith(before + "\n|1|")
    connect(site.host("openssh"))
    connect(site.host("paramiko"))


@both_transports
def test_the_user_may_accept_new_keys_unless_the_inventory_names_the_file(site, transport):
    site.known_hosts.write_text("")
    host = site.host(transport, "StrictHostKeyChecking accept-new")
    assert "unknown" in refusal(replace(host, known_hosts=str(site.known_hosts))).message
    connect(host)
    assert site.known_hosts.read_text() == site.server.known_hosts_line


@both_transports
@pytest.mark.parametrize("problem", ["changed", "revoked"])
def test_a_changed_or_revoked_key_is_never_accepted(site, transport, problem):
    text = {
        "changed": f"{site.name_on_file} {public_key(site.cluster.identity_file)}\n",
        "revoked": f"{site.server.known_hosts_line}@revoked * {site.host_key}\n",
    }[problem]
    site.known_hosts.write_text(text)
    error = refusal(
        site.host(transport, "StrictHostKeyChecking no"), new_connector(accept_new=True)
    )
    assert problem in error.message
    assert fingerprint_of(site.server.host_key) in error.details["fingerprint"]
    assert site.known_hosts.read_text() == text
    assert site.server.logged("publickey") == 0


@pytest.mark.parametrize(
    "lines",
    [
        "[127.0.0.?]:* {key}",
        "127.0.0.1 {key}",
        "{name} {other}\n{name}  {key} comment",
        "*,!{name} {other}\n#{name} {other}\n|1|?|? {other}\n\t other,{name}\t{key}\r\n",
        "corrupt line\n@cert-authority *.example {other}\n@revoked * {other}\n{name} {key}",
    ],
)
def test_known_hosts_lines_that_paramiko_alone_misreads(site, lines):
    other = public_key(site.cluster.identity_file)
    site.known_hosts.write_text(
        lines.format(name=site.name_on_file, key=site.host_key, other=other)
    )
    assert site.host_key in connect(site.host()).host_keys


@pytest.mark.parametrize("kind", ["rsa", "ecdsa"])
def test_the_server_is_asked_for_the_key_on_file(site, kind):
    key = make_key(site.root / kind, kind)
    site.reconfigure(HostKey=[site.server.host_key, key])
    site.known_hosts.write_text(f"{site.name_on_file} {public_key(key)}\n")
    assert connect(site.host()).host_keys == (public_key(key),)


def test_a_host_certificate_needs_openssh_which_gives_its_plain_key(site):
    authority = make_key(site.root / "ca")
    site.reconfigure(
        HostCertificate=certify(authority, site.server.host_key, "-h", "-n", "127.0.0.1")
    )
    site.known_hosts.write_text(f"@cert-authority * {public_key(authority)}\n")
    assert "host certificates" in str(refusal(site.host(), new_connector(accept_new=True)))
    [key] = connect(site.host("auto")).host_keys
    site.known_hosts.write_text(f"{site.name_on_file} {key}\n")
    assert connect(site.host("openssh")).host_keys == (site.host_key,)


def test_algorithms_that_paramiko_lacks(site):
    site.reconfigure(Ciphers="chacha20-poly1305@openssh.com")
    assert "transport: paramiko" in refusal(site.host()).details["next"]
    screen = on_a_terminal(site.host(), [])
    assert screen.split() == ["ok", "ok", "ok", "finished"]  # paramiko would log a traceback


# Logins


@both_transports
def test_a_failed_login_is_not_tried_again(site, transport):
    site.server.authorized_keys.write_text("")
    error = refusal(site.host(transport))
    assert (type(error), error.message) == (LoginRefused, "the login was refused")
    assert site.server.logged("Connection from") == 1


@both_transports
def test_the_agent_is_used_but_never_forwarded(site, agent, transport):
    config = agent(site.cluster.identity_file) + "ForwardAgent yes"
    host = site.host(transport, config, key=False)
    with closing(new_connector().open(host, ["sh", "-c", 'echo "[$SSH_AUTH_SOCK]"'])) as channel:
        assert channel.recv(100) == b"[]\n"
        assert channel.endpoint.identity_files == ()


def test_an_agent_with_many_keys(site, agent):
    key = site.cluster.identity_file
    wrong_keys = [make_key(site.root / f"wrong{number}") for number in range(7)]
    connect(site.host(config=agent(*wrong_keys)))
    config = agent(key)
    assert "too many keys" in str(refusal(site.host(config=config, key=False)))
    key.unlink()
    connect(site.host(config=f"{config}IdentityFile {key}.pub", key=False))
    error = refusal(site.host(config=f"{config}IdentitiesOnly yes", key=False))
    assert error.details["tried"] == "nothing: no key was found"


def test_a_dead_agent_and_an_unusable_file_do_not_hide_a_good_key(site):
    connect(site.host(config=f"IdentityAgent {site.root}/gone\nIdentityFile {site.known_hosts}"))


@pytest.mark.parametrize("kind", ["ed25519", "rsa"])
@pytest.mark.parametrize("place", ["beside", "named", "agent", "key-in-agent"])
def test_user_certificates(site, agent, kind, place):
    authority, key = make_key(site.root / "ca"), make_key(site.root / "certified", kind)
    site.reconfigure(TrustedUserCAKeys=f"{authority}.pub")
    certificate = certify(authority, key, "-n", USER)
    named = ""
    if place in ("named", "key-in-agent"):
        named = f"CertificateFile {certificate.rename(site.root / 'elsewhere')}\n"
    source = agent(key) if "agent" in place else f"IdentityFile {key}\n"
    connect(site.host(config=source + named, key=False))


def test_a_second_factor_names_the_control_master(site):
    site.reconfigure(
        KbdInteractiveAuthentication="yes", AuthenticationMethods="publickey,keyboard-interactive"
    )
    assert "ControlMaster" in refusal(site.host()).details["next"]


CONNECT_THREE_TIMES = """
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from sshmr.inventory import Host
from sshmr.transport.connector import Connector

if sys.argv[2] == "terminal":
    import fcntl, termios
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
connector = Connector(Path(sys.argv[1]).with_name("logins"))
def connect(_):
    try:
        channel = connector.open(Host("box", ssh_config=sys.argv[1]), ["printf", "ok"])
        return channel.recv(60).decode()
    except Exception as error:
        return str(error)
print(*ThreadPoolExecutor().map(connect, range(3)), "finished")
"""


def on_a_terminal(host, answers, mode="terminal"):
    """Connects three times at once, types an answer at each prompt, and gives the screen."""
    keyboard, terminal = pty.openpty()
    argv = [sys.executable, "-c", CONNECT_THREE_TIMES, host.ssh_config, mode]
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
    screen, answers = b"", iter(answers)
    with subprocess.Popen(argv, start_new_session=True, **streams):
        os.close(terminal)
        with open(keyboard, "r+b", buffering=0) as user:
            while b"finished" not in screen:
                screen += user.read(4096)
                if screen.endswith(b": ") and screen.splitlines()[-1].startswith(b"Pass"):
                    user.write(next(answers, "").encode() + b"\n")
    return screen.decode()


def test_a_passphrase_is_asked_for_once(site):
    key = make_key(site.root / "locked", passphrase="open sesame")
    site.server.authorize(key)
    host = site.host(config=f"IdentityFile {key}", key=False)
    screen = on_a_terminal(host, ["typo", "open sesame"])
    assert screen.count("Passphrase for") == 2
    assert "ok ok ok" in screen
    assert "sesame" not in screen
    assert "needs its passphrase" in on_a_terminal(host, [], mode="detached")


def test_a_password_is_asked_for_once_and_tried_once(site):
    require("password", shutil.which("openssl"), "install openssl")
    crypt = subprocess.check_output(["openssl", "passwd", "-6", "sesame"], text=True).strip()
    site.server.use_own_account("tester", crypt)
    site.reconfigure(PasswordAuthentication="yes")
    host = site.host(config="User tester", key=False)
    screen = on_a_terminal(host, ["sesame"])
    assert (screen.count("Password for"), "sesame" in screen) == (1, False)
    assert "ok ok ok" in screen
    before = site.server.logged("Connection from")
    assert "ok ok ok" in on_a_terminal(host, ["sesame"])
    assert site.server.logged("Connection from") == before + 3  # ssh is not refused again
    assert on_a_terminal(host, ["typo"]).count("the login was refused") == 3
    assert site.server.logged("Failed password") == 3
