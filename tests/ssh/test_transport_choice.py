"""With no transport named, a host is reached wherever `ssh HOST` works, and refuses no login."""

import os
import shutil
import socket
import subprocess
from contextlib import closing

import pytest

from sshmr.transport import settings
from tests.support.logins import Login, connect, new_connector, refusal
from tests.support.site import wait_for
from tests.support.sshd import (
    USER,
    LoopbackCluster,
    free_port,
    installed_tool,
    make_key,
    public_key,
)
from tests.support.tiers import require


@pytest.fixture
def site(tmp_path):
    with LoopbackCluster(tmp_path, 1, False, {"LogLevel": "DEBUG1"}) as cluster:
        yield Login(cluster)


@pytest.fixture
def use_client(monkeypatch):
    """Puts a folder with another ssh first on PATH."""

    def use(folder):
        monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")

    return use


def client_that_logs_in(site, config="", key=True):
    before = len(site.server.log.read_text())
    connect(site.host("auto", config, key))
    log = site.server.log.read_text()[before:]
    assert "Failed " not in log.replace("Failed none", "")
    assert "by authenticating user" not in log or "gssapi" in log
    return log.rpartition("remote software version ")[2].partition("_")[0]


def test_ssh_is_the_first_choice(site):
    assert client_that_logs_in(site) == "OpenSSH"
    assert site.server.logged("Connection from") == 1


@pytest.mark.parametrize("transport", ["auto", "openssh"])
def test_only_auto_puts_the_slow_key_exchange_last(site, transport):
    kinds = "sntrup761x25519-sha512@openssh.com,curve25519-sha256"
    site.reconfigure(KexAlgorithms=kinds)
    connect(site.host(transport, f"KexAlgorithms {kinds}"))
    assert site.server.logged("kex: algorithm: sntrup") == (transport == "openssh")


@pytest.mark.parametrize("kex", ["sntrup761x25519-sha512@openssh.com", "curve25519-sha256"])
def test_a_key_exchange_that_paramiko_lacks(site, kex):
    site.reconfigure(KexAlgorithms=kex)
    assert client_that_logs_in(site) == "OpenSSH"


@pytest.mark.parametrize(
    "config",
    [
        "Ciphers chacha20-poly1305@openssh.com",
        "AddressFamily inet",
        "RevokedHostKeys {root}/node1/home/.ssh/authorized_keys",
        "UserKnownHostsFile /dev/null\nKnownHostsCommand /bin/cat {root}/known_hosts",
    ],
)
def test_settings_that_only_ssh_honours(site, config):
    assert client_that_logs_in(site, config.format(root=site.root)) == "OpenSSH"


def test_a_server_that_takes_only_sha1_signatures(site):
    site.reconfigure(PubkeyAcceptedAlgorithms="ssh-rsa")
    site.server.authorize(key := make_key(site.root / "rsa", "rsa"))
    config = f"IdentityFile {key}\nPubkeyAcceptedAlgorithms ssh-rsa"
    assert client_that_logs_in(site, config, key=False) == "OpenSSH"


def test_no_key_is_offered_where_only_passwords_are_preferred(site):
    assert "refused" in refusal(site.host("paramiko", "PreferredAuthentications password")).message
    assert site.server.logged("method publickey") == 0


def test_a_key_whose_path_has_a_hash_token(site):
    host = site.host("auto", f"ControlPath {site.root}/%C")
    hashed = settings.resolve(host, 60).get("controlpath")
    site.cluster.identity_file.rename(hashed)
    assert client_that_logs_in(site, f"IdentityFile {site.root}/%C", key=False) == "OpenSSH"


def test_the_agent_s_path_is_expanded_where_an_old_client_leaves_that(site):
    host = site.host()
    options = settings.resolve(host, 60).options | {"identityagent": ["~/agent-%r"]}
    expected = os.path.expanduser(f"~{USER}/agent-{USER}")
    assert settings.Settings(host, options, 60).agent_socket == expected


def test_the_newest_client_and_its_post_quantum_keys(site, use_client):
    use_client(installed_tool("openssh-newest", "ssh").parent)
    site.server.sshd = installed_tool("openssh-newest", "sshd")
    host_key = make_key(site.root / "new_host_key", "mldsa44-ed25519")
    both = {"PubkeyAcceptedAlgorithms": "+*mldsa*", "HostKeyAlgorithms": "+*mldsa*"}
    site.reconfigure(HostKey=[site.server.host_key, host_key], **both)
    site.server.authorize(key := make_key(site.root / "new", "mldsa44-ed25519"))
    assert (
        client_that_logs_in(site, f"IdentityFile {key}\nPubkeyAcceptedAlgorithms +*mldsa*")
        == "OpenSSH"
    )
    site.known_hosts.write_text(f"{site.name_on_file} {public_key(host_key)}\n")
    assert client_that_logs_in(site, "HostKeyAlgorithms +*mldsa*") == "OpenSSH"


def test_default_keys_are_those_that_the_client_lists(site, use_client):
    """A stand-in lists files that exist, since the real defaults are in the user's own home."""
    keys = [make_key(site.root / f"id_{kind}") for kind in ("a", "b", "c", "d")]
    listing = "".join(f"identityfile {key}\n" for key in keys)
    (client := site.root / "ssh").write_text(f"#!/bin/sh\nprintf '{listing}'")
    client.chmod(0o755)
    use_client(site.root)
    options = {"hostname": ["h"], "port": ["22"], "user": ["u"]}
    for listed, named in [(keys, []), (keys[::-1], keys[::-1])]:
        found = settings.Settings(site.host(), {**options, "identityfile": [*map(str, listed)]}, 60)
        assert found.named_identity_files == [*map(str, named)]


def test_a_client_before_7_6_is_refused_only_where_it_is_needed(site, use_client):
    """A stand-in that refuses the options which that version lacks."""
    (client := site.root / "ssh").write_text(
        '#!/bin/sh\ncase "$*" in\n-V) echo OpenSSH_7.4p1, OpenSSL 1.0.2k >&2;;\n'
        "*[Rr]emote[Cc]ommand*|*accept-new*) echo Bad configuration option >&2; exit 255;;\n"
        f'*) exec {shutil.which("ssh")} "$@";;\nesac'
    )
    client.chmod(0o755)
    use_client(site.root)
    connect(site.host("auto"))
    for host in (site.host("openssh"), site.host("auto", "Host box\nProxyJump gate")):
        assert "OpenSSH 7.4, where sshmr needs 7.6" in refusal(host).message


def test_a_server_written_in_go(site):
    site.server.stop()
    server = site.server
    argv = [installed_tool("rclone", "rclone"), "serve", "sftp", server.data_dir]
    argv += ["--addr", f"127.0.0.1:{server.port}", "--key", server.host_key]
    argv += ["--authorized-keys", server.authorized_keys, "--config", os.devnull]
    with subprocess.Popen(argv, env={"HOME": server.home}, stderr=subprocess.PIPE) as rclone:
        try:
            assert any(b"listening" in line for line in rclone.stderr)
            # It knows a few commands of its own, and no `exec`: the login is all that can work.
            wrong = make_key(site.root / "wrong")
            with closing(
                new_connector().open(site.host("auto", f"IdentityFile {wrong}"), ["df"])
            ) as c:
                assert c.endpoint.host_keys == (site.host_key,)
        finally:
            rclone.kill()


KRB5_CONF = """
[libdefaults]
default_realm = TEST
dns_lookup_kdc = false
dns_canonicalize_hostname = false
qualify_shortname = ""
rdns = false
[kdcdefaults]
kdc_listen = 127.0.0.1:{port}
kdc_tcp_listen = 127.0.0.1:{port}
[realms]
TEST = {{
  kdc = 127.0.0.1:{port}
  database_name = {root}/principals
  key_stash_file = {root}/stash
}}
"""


def test_kerberos_is_used(site, monkeypatch):
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:/usr/sbin")
    require("Kerberos", shutil.which("krb5kdc"), "install krb5-kdc, krb5-admin-server, krb5-user")
    root, port = site.root, free_port()
    (root / "krb5.conf").write_text(KRB5_CONF.format(root=root, port=port))
    site.server.env = {
        **dict.fromkeys(["KRB5_CONFIG", "KRB5_KDC_PROFILE"], f"{root}/krb5.conf"),
        "KRB5CCNAME": f"FILE:{root}/tickets",
        "KRB5_KTNAME": f"{root}/keytab",
        "KRB5RCACHETYPE": "none",
    }
    for name, value in site.server.env.items():
        monkeypatch.setenv(name, value)
    subprocess.run(["kdb5_util", "create", "-s", "-P", "master"], check=True)
    for name in (USER, "host/127.0.0.1"):
        subprocess.run(["kadmin.local", "addprinc", "-randkey", name], check=True)
        subprocess.run(["kadmin.local", "ktadd", "-k", root / "keytab", name], check=True)
    site.reconfigure(GSSAPIAuthentication="yes", GSSAPIStrictAcceptorCheck="no")
    site.server.authorized_keys.write_text("")
    with subprocess.Popen(["krb5kdc", "-n"]) as kdc, socket.socket() as probe:
        try:
            wait_for(lambda: probe.connect_ex(("127.0.0.1", port)) == 0, "the KDC")
            subprocess.run(["kinit", "-k", "-t", root / "keytab", USER], check=True)
            assert client_that_logs_in(site, "GSSAPIAuthentication yes") == "OpenSSH"
        finally:
            kdc.kill()
    assert site.server.logged("Accepted gssapi-with-mic") == 1
