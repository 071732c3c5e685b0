"""Ansible's inventories, read by Ansible's own `ansible-inventory`."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from msgspec import convert

from sshmr.errors import UsageError, os_errors_as
from sshmr.inventory import names
from sshmr.inventory.records import Cluster, Host

_LOGIN = {"host": "address", "port": "port", "user": "user", "private_key_file": "identity_file"}
# Where a host has both spellings, as ansible_port and ansible_ssh_port, Ansible takes the latter.
_HONOURED = {
    **{f"ansible_{ssh}{name}": key for name, key in _LOGIN.items() for ssh in ("", "ssh_")},
    "ansible_python_interpreter": "python",
}
_SSH_CONNECTION = re.compile(r"(ansible\.(builtin|legacy)\.)?(ssh|smart|paramiko|paramiko_ssh)")
# These change only how Ansible's own modules travel, or ask for less checking than sshmr does.
_HARMLESS = re.compile(
    r"ansible_(ssh|paramiko)_"
    r"(pipelining|retries|timeout|transfer_method|use_tty|verbosity|host_key_checking)"
)
_REFUSED = {
    r"ansible_(\w+_)?become$|ansible_(sudo|su)$": (
        "sshmr runs as the login user: log in as a user who may read the files, "
        "or read them with --source 'sudo -n cat FILE'"
    ),
    r"ansible_(ssh_|paramiko_)?(pass|password|private_key|private_key_passphrase)$": (
        "remove it: sshmr uses key files and your agent, and asks where a host wants a password"
    ),
    r"ansible_(ssh|paramiko)_": "move the setting to ~/.ssh/config, which sshmr and Ansible read",
}
_OFF = ("", "false", "no", "off", "n", "f", "0", "none")


def read_ansible(path: str, plugins: str | None) -> names.Inventory:
    """Reads the inventory with `plugins` alone, or a faulty file may pass as another format."""
    groups = _list(path, plugins)
    variables = groups.pop("_meta", {}).get("hostvars", {})
    hosts = dict.fromkeys(name for group in groups.values() for name in group.get("hosts", ()))
    roster, unusable = names.Roster(), {}
    for name in hosts:
        try:
            host = _host(name, variables.get(name, {}))
        except UsageError as error:
            host = Host(name)
            fix = f"{error.details['next']}; or leave the host out, by naming others with -H"
            unusable[name] = UsageError(error.message, file=path, host=name, next=fix)
        roster.add(host)
    if not hosts:
        raise UsageError("the inventory lists no hosts", file=path, next="add some")
    members: dict[str, list[str]] = {}
    for name, group in groups.items():
        children = group.get("children", ())
        members[name] = [*group.get("hosts", ()), *(f"@{child}" for child in children)]
        members |= {child: [] for child in children if child not in groups}  # which are empty
    members.pop(names.EVERY_HOST, None)
    return names.Inventory(Cluster(tuple(roster.values())), members, unusable)


def _list(path: str, plugins: str | None) -> dict[str, Any]:
    settings = {
        "ANSIBLE_INVENTORY_ANY_UNPARSED_IS_FAILED": "1",
        "ANSIBLE_INVENTORY_UNPARSED_FAILED": "1",
        "ANSIBLE_INVENTORY_EXPORT": "0",  # or hosts would lack their groups' variables
        "ANSIBLE_NOCOLOR": "1",
        "LC_ALL": "en_US.UTF-8" if sys.platform == "darwin" else "C.UTF-8",  # it runs in no other
        "PYTHONWARNINGS": "ignore",
    }
    if plugins:
        settings["ANSIBLE_INVENTORY_ENABLED"] = plugins
    problem = "this is an Ansible inventory, and ansible-inventory cannot be run"
    fix = "install it (pip install ansible-core) and put it on PATH; or write an inventory "
    fix += "that starts with `hosts:`, or list the hosts with -H"
    with os_errors_as(UsageError, problem, file=path, next=fix):
        done = subprocess.run(
            ["ansible-inventory", "--list", "--inventory", os.path.abspath(path)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env={**os.environ, **settings},
        )
    with suppress(ValueError):
        if done.returncode == 0:
            # Ansible wraps the text that comes from a script or a plugin.
            listing = json.loads(done.stdout, object_hook=lambda o: o.get("__ansible_unsafe", o))
            return convert(listing, dict[str, Any])
    lines = dict.fromkeys(filter(str.strip, done.stderr.decode(errors="replace").splitlines()))
    raise UsageError(
        "ansible-inventory cannot read the inventory",
        file=path,
        ansible="\n".join(lines)[-2000:],
        next="correct it, until `ansible-inventory --list -i FILE` works",
    )


def _host(name: str, variables: Mapping[str, object]) -> Host:
    for variable, value in variables.items():
        if variable == "ansible_connection" and not _SSH_CONNECTION.fullmatch(str(value)):
            raise UsageError(f"sshmr cannot honour {variable}={value}", next="connect by ssh")
        if variable in _HONOURED or _HARMLESS.fullmatch(variable):
            continue
        for pattern, fix in _REFUSED.items():
            if re.match(pattern, variable) and str(value).lower() not in _OFF:
                raise UsageError(f"sshmr cannot honour {variable}", next=fix)
    given = (variable for variable in _HONOURED if variables.get(variable) not in (None, ""))
    settings = {_HONOURED[variable]: _setting(variable, variables[variable]) for variable in given}
    return Host(names.checked_name(name), **settings)


def _setting(variable: str, value: object) -> Any:
    key, text = _HONOURED[variable], str(value)
    if not isinstance(value, str | int) or re.search(r"\{[{%]", text) or not text.isprintable():
        raise UsageError(f"{variable} is a template, encrypted or not text", next="write it out")
    if key == "python":
        is_automatic = re.fullmatch(r"auto(_legacy)?(_silent)?", text)
        return Host.python if is_automatic else text.removeprefix("/usr/bin/env ")
    try:
        return names.parse_setting(key, text, os.curdir)
    except UsageError as error:
        raise UsageError(f"{variable}: {error.message}", **error.details) from None
