"""What each key of an inventory file means."""

import hashlib
import os
import re
import textwrap
from collections.abc import Container
from dataclasses import fields, replace
from itertools import product
from typing import Any, TypeVar

from yaml import MappingNode, Node

from sshmr.errors import UsageError
from sshmr.inventory import names
from sshmr.inventory.ansible import read_ansible
from sshmr.inventory.document import EMPTY_FIX, HOST_WITH_KEYS, Document, is_null, items
from sshmr.inventory.names import EVERY_HOST, Inventory, Roster, parse_hosts
from sshmr.inventory.records import Cluster, Host

R = TypeVar("R", Host, Cluster)

MAX_BYTES = 1 << 20
MAX_INPUTS = 1000
MAX_MEMBERS = 200_000

_TOP_KEYS = ("hosts", "groups", "defaults", "shuffle", "peer_auth", "ssh_config")
_HOST_KEYS = tuple(field.name for field in fields(Host))
_DEFAULT_KEYS = tuple(key for key in _HOST_KEYS if key != "name")
_BUILT_IN = {field.name: field.default for field in (*fields(Host), *fields(Cluster))}
_GROUP_NAME = re.compile(r"\w[\w.-]*")
_OUR_KEY = re.compile(r"^(hosts|groups|defaults)\s*:", re.MULTILINE | re.IGNORECASE)
# A group with its keys under it, or the settings of a plugin.
_ANSIBLE_YAML = re.compile(r"""^plugin:|:( +#.*)?[\s{]+["']?(hosts|children|vars)["']?:""", re.M)
# A section, or a host and perhaps its variables.
_ANSIBLE_INI = re.compile(r"(\[[\w.:-]+\]|\w\S*(?<!:))\s*($|[#;]|\s\w+=)")
_UNSPACED_KEY = re.compile(rf"(?:^|\s)({'|'.join(_HOST_KEYS)}):\S")


def read_inventory(path: str) -> Inventory:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except IsADirectoryError:  # which can only be Ansible's
        data = b""
    except OSError as error:
        raise UsageError(
            f"cannot read the inventory: {error.strerror}",
            file=path,
            next="give the path of an inventory, or name the hosts with -H",
        ) from None
    plugins = _ansible_plugins(data.decode("utf-8-sig", "replace"))
    if plugins or os.path.isdir(path):
        inventory = read_ansible(path, plugins)
    elif len(data) > MAX_BYTES:
        fix = "use ranges such as web[01-20], and defaults"
        raise UsageError(f"the inventory is larger than {MAX_BYTES >> 20} MiB", file=path, next=fix)
    else:
        inventory = _Loader(Document(path, data)).inventory()
    version = hashlib.sha256(data + ascii(inventory.cluster).encode()).hexdigest()
    return replace(inventory, cluster=replace(inventory.cluster, version=version))


def _ansible_plugins(text: str) -> str | None:
    """Names the plugins of Ansible that read this text, if it is Ansible's."""
    if text.startswith("#!") and not _OUR_KEY.search(text):
        return "script,yaml,ini"
    lines = [line for line in text.splitlines() if line.strip() and line.lstrip()[0] not in "#;"]
    content = textwrap.dedent("\n".join(lines))
    if not lines or "\0" in text or _OUR_KEY.search(content):
        return None
    if _ANSIBLE_YAML.search(content):
        return "auto,yaml"
    return "ini" if _ANSIBLE_INI.match(lines[0].strip()) else None


class _Loader:
    def __init__(self, document: Document) -> None:
        self._document = document
        self._folder = os.path.dirname(os.path.abspath(document.path))
        self._input_lists: dict[Node, tuple[str, ...]] = {}

    def inventory(self) -> Inventory:
        document = self._document
        top = document.mapping(document.root, _TOP_KEYS)
        defaults = self._filled(Host(""), top)
        if "defaults" in top:
            defaults = self._filled(defaults, document.mapping(top["defaults"], _DEFAULT_KEYS))
        roster = Roster()
        groups = self._group_entries(top["groups"]) if "groups" in top else {}
        for entry in items(top["hosts"]) if "hosts" in top else []:
            hosts = self._hosts(entry, defaults)
            with document.blaming(entry):
                for host in hosts:
                    roster.add(host)
        members = self._members(groups, roster, None if "hosts" in top else defaults)
        if not roster.hosts():
            node = top.get("hosts", document.root)
            raise document.error(node, "the inventory lists no hosts", EMPTY_FIX)
        cluster = self._filled(Cluster(roster.hosts()), top)
        return Inventory(cluster, members)

    def _group_entries(self, node: Node) -> dict[str, Node]:
        document, example = self._document, "under `groups:`, write lines like `web: web[01-20]`"
        if not (isinstance(node, MappingNode) or is_null(node)):
            raise document.error(node, "expected lines of `name: hosts`", example)
        groups = {}
        for key, value in [] if is_null(node) else node.value:
            name = document.text(key, "a group's name")
            if name in groups:
                raise document.error(key, f"the group {name} is repeated", "keep one of them")
            if name == EVERY_HOST or not _GROUP_NAME.fullmatch(name):
                raise document.error(key, f"a group cannot be named {name!r}", example)
            groups[name] = value
        return groups

    def _members(
        self, groups: dict[str, Node], roster: Roster, defaults: Host | None
    ) -> dict[str, list[str]]:
        """Returns each group's members. With `defaults`, it also adds them to the roster."""
        members: dict[str, list[str]] = {name: [] for name in groups}
        count = 0
        for name, node in groups.items():
            for entry in items(node):
                text = self._document.text(entry, "a group's member")
                with self._document.blaming(entry):
                    for item in names.list_items(text):
                        if not item.startswith("@"):
                            found = [_enrol(host, roster, defaults) for host in parse_hosts(item)]
                        elif item[1:] in groups or item[1:] == EVERY_HOST:
                            found = [item]
                        else:
                            raise names.no_such_group(item, groups)
                        members[name] += found
                        if (count := count + len(found)) > MAX_MEMBERS:
                            raise UsageError(
                                f"the groups have more than {MAX_MEMBERS:,} members in all",
                                next="name one group in another as @NAME",
                            )
        return members

    def _hosts(self, entry: Node, defaults: Host) -> list[Host]:
        document = self._document
        nodes = self._keys(entry)
        name_node = nodes.pop("name", None) or nodes.get("address")
        if name_node is None:
            raise document.error(entry, "this host has no name", "add `name: web1`")
        own = self._filled(defaults, nodes)
        text = document.text(name_node, "a host's name")
        with document.blaming(name_node):
            hosts = parse_hosts(text)
        for key in ("address", "peer_address"):
            if len(hosts) > 1 and key in nodes and getattr(own, key):
                fix = "list them one by one: a name cannot hold a space or a comma"
                raise document.error(nodes[key], f"{len(hosts)} hosts share one {key}", fix)
        for host, key in product(hosts, nodes.keys() & {"port", "user"}):
            if getattr(host, key) not in (None, getattr(own, key)):
                raise document.error(name_node, f"the {key} is given twice", "keep one of them")
        return [_named_like(own, host, nodes) for host in hosts]

    def _keys(self, entry: Node) -> dict[str, Node]:
        if isinstance(entry, MappingNode):
            return self._document.mapping(entry, _HOST_KEYS)
        # Or `slots:4` would be one more host, with a port.
        if found := _UNSPACED_KEY.search(self._document.text(entry, "a host's name")):
            raise self._document.error(entry, f"{found[1]}: needs a space after it", HOST_WITH_KEYS)
        return {"name": entry}

    def _filled(self, record: R, nodes: dict[str, Node]) -> R:
        """Returns the record with those of the settings that are its own."""
        keys = (key for key in nodes if key != "hosts" and hasattr(record, key))
        return replace(record, **{key: self._value(key, nodes[key]) for key in keys})

    def _value(self, key: str, node: Node) -> Any:
        is_home = key in ("data_dir", "work_dir") and node.value == "~"
        if is_null(node) and not is_home:
            return _BUILT_IN[key]
        if key == "inputs":
            return self._inputs(node)
        text = self._document.text(node, key)
        with self._document.blaming(node):
            return names.parse_setting(key, text, self._folder)

    def _inputs(self, node: Node) -> tuple[str, ...]:
        if node not in self._input_lists:  # many hosts may share one list through an alias
            patterns = items(node)
            if len(patterns) > MAX_INPUTS:
                raise self._document.error(
                    node, f"there are more than {MAX_INPUTS:,} inputs", "use globs or folders"
                )
            self._input_lists[node] = tuple(self._document.text(n, "an input") for n in patterns)
        return self._input_lists[node]


def _named_like(settings: Host, host: Host, fixed: Container[str] = ()) -> Host:
    """Adds what the host's name states, such as a user or a port, except for the `fixed` keys."""
    keys = (key for key in ("name", "address", "port", "user") if key not in fixed)
    return replace(settings, **{key: getattr(host, key) for key in keys if getattr(host, key)})


def _enrol(host: Host, roster: Roster, defaults: Host | None) -> str:
    if host.name not in roster:
        if defaults is None:
            raise names.no_such_host(host.name, [known.name for known in roster.hosts()])
        roster.add(_named_like(defaults, host))
    return host.name
