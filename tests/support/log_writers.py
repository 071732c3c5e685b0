"""The real nginx, Apache, rsyslog and BusyBox, each run in a folder of the test's."""

import os
import shutil
import socket
import subprocess
from contextlib import contextmanager, suppress

from tests.support.site import wait_for
from tests.support.sshd import free_port
from tests.support.tiers import require

_APACHE_MODULES = ("mpm_prefork", "authn_core", "authn_file", "authz_core", "authz_user")


def program(name):
    found = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    require("log", found, f"install {name}, as .ci/install does")
    return found


@contextmanager
def _running(command, is_ready, **variables):
    environment = {**os.environ, **variables}
    # Apache stops its whole process group.
    process = subprocess.Popen(command, env=environment, start_new_session=True)
    try:
        wait_for(lambda: process.poll() is not None or is_ready(), f"{command[0]} to start")
        assert process.poll() is None
        yield
    finally:
        process.terminate()
        process.wait()


def _wait_for_lines(logs, count):
    def has_all(log):
        return log.exists() and log.read_bytes().count(b"\n") >= count

    wait_for(lambda: all(map(has_all, logs)), "the log's lines")


def _serve(command, port, requests, logs):
    def listens():
        with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
            return True

    with _running(command, listens):
        for count, request in enumerate(requests, 1):
            with socket.create_connection(("127.0.0.1", port)) as connection:
                connection.sendall(request)
                while connection.recv(4096):
                    pass
            _wait_for_lines(logs, count)


def nginx(folder, formats, requests):
    """Logs the requests in each of the `formats`, which are by the log's name."""
    port = free_port()
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    settings = [f"{kind}_temp_path {folder}/nginx-temp;" for kind in kinds]
    for name, text in formats.items():
        settings += [f"log_format of_{name} '{text}';", f"access_log {folder}/{name} of_{name};"]
    (config := folder / "nginx.conf").write_text(f"""
        daemon off; master_process off; pid {folder}/nginx.pid; events {{}}
        http {{ {" ".join(settings)} server {{ listen 127.0.0.1:{port}; return 200 hello; }} }}""")
    logs = [folder / name for name in formats]
    _serve([program("nginx"), "-e", "stderr", "-c", config], port, requests, logs)


def apache(folder, formats, requests):
    """As `nginx`. It asks for a password, since only then does it log a user's name."""
    port = free_port()
    modules = (*_APACHE_MODULES, "auth_basic")
    lines = [f"LoadModule {m}_module /usr/lib/apache2/modules/mod_{m}.so" for m in modules]
    lines += [f"CustomLog {folder}/{name} '{text}'" for name, text in formats.items()]
    lines += [f"Listen 127.0.0.1:{port}", "ServerName test", "PidFile apache.pid"]
    lines += ["ErrorLog apache.errors", "DefaultRuntimeDir .", "User #65534", "Group #65534"]
    lines += ["<Location />", "AuthType Basic", "AuthName test", "AuthUserFile /dev/null"]
    lines += ["Require valid-user", "</Location>"]
    (config := folder / "apache.conf").write_text("\n".join([*lines, ""]))
    logs = [folder / name for name in formats]
    _serve([program("apache2"), "-X", "-d", folder, "-f", config], port, requests, logs)


def _send(path, messages):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        for message in messages:
            sender.sendto(message, str(path))


def rsyslog(folder, templates, messages, zone):
    """Logs the messages with each of the `templates`, which are by the log's name."""
    path, config = folder / "socket", folder / "rsyslog.conf"
    lines = ['module(load="imuxsock" SysSock.Use="off")']
    lines.append(f'input(type="imuxsock" Socket="{path}" IgnoreTimestamp="off")')
    for name, template in templates.items():
        lines.append(f'action(type="omfile" file="{folder}/{name}" template="{template}")')
    config.write_text("\n".join(['global(processInternalMessages="off")', *lines, ""]))
    with _running([program("rsyslogd"), "-n", "-iNONE", "-f", config], path.exists, TZ=zone):
        _send(path, messages)
        _wait_for_lines([folder / name for name in templates], len(messages))


def busybox_syslogd(folder, name, messages, zone, *options):
    """Its socket is always /dev/log, so it gets a folder of its own as /dev."""
    unshare = [program("unshare"), "--map-root-user", "--mount"]
    require("log", not subprocess.call([*unshare, "true"]), "allow user namespaces")
    (devices := folder / f"{name}-dev").mkdir()
    script = 'mount --bind "$0" /dev && mount -t tmpfs run /run && exec "$@"'
    syslogd = [program("busybox"), "syslogd", "-n", "-O", folder / name, *options]
    with _running(
        [*unshare, "sh", "-c", script, devices, *syslogd], (devices / "log").exists, TZ=zone
    ):
        _send(devices / "log", messages)
        _wait_for_lines([folder / name], 1 + len(messages))  # it says that it has started
