"""Reads an inventory file, and gives each key its meaning.

The YAML is read as a tree of text with line numbers, so `no`, `010` and `1.10` stay as typed.
"""

import hashlib
import os
import re
import textwrap
from collections import ChainMap
from collections.abc import Collection, Container, Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from itertools import product
from typing import Any, TypeVar

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from sshmr.errors import UsageError, os_errors_as
from sshmr.inventory import names
from sshmr.inventory.ansible import read_ansible
from sshmr.inventory.names import EVERY_HOST, Inventory, Roster, parse_hosts, suggest
from sshmr.inventory.records import Cluster, Host

R = TypeVar("R", Host, Cluster)

MAX_BYTES = 1 << 20
MAX_DEPTH = 16
MAX_ALIASES = 10_000
MAX_INPUTS = 1000
MAX_MEMBERS = 200_000

_PARSER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)  # libyaml is ten times as fast
_EMPTY_FIX = "write `hosts: [web1, web2]`"
_HOST_WITH_KEYS = "a host with keys starts as `- name: web1`, and the others line up under `name`"
_SYNTAX_FIX = (
    "indent with spaces, not tabs, put a plain space after each colon, "
    "and quote a value that starts with "
    "*, @ or [, or that holds a range inside [...]\n" + _HOST_WITH_KEYS
)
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
    fix, data = "give the path of an inventory, or name the hosts with -H", b""
    if not os.path.isdir(path):  # which can only be Ansible's
        problem = os_errors_as(UsageError, "cannot read the inventory", file=path, next=fix)
        with problem, open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    plugins = _ansible_plugins(data.decode("utf-8-sig", "replace"))
    if plugins or os.path.isdir(path):
        inventory = read_ansible(path, plugins)
    elif len(data) > MAX_BYTES:
        fix = "use ranges such as web[01-20], and defaults"
        raise UsageError(f"the inventory is larger than {MAX_BYTES >> 20} MiB", file=path, next=fix)
    else:
        inventory = _Reader(path).inventory(data)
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


class _Reader:
    """Reads one of sshmr's own inventories. Its methods raise UsageError with the line at fault."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._merged: dict[Node, dict[str, Node]] = {}
        self._input_lists: dict[Node, tuple[str, ...]] = {}
        self._folder = os.path.dirname(os.path.abspath(path))

    def inventory(self, data: bytes) -> Inventory:
        top = self._mapping(root := self._parse(data), _TOP_KEYS)
        defaults = self._filled(Host(""), top)
        if "defaults" in top:
            defaults = self._filled(defaults, self._mapping(top["defaults"], _DEFAULT_KEYS))
        roster = Roster()
        groups = self._group_entries(top["groups"]) if "groups" in top else {}
        for entry in _items(top["hosts"]) if "hosts" in top else []:
            hosts = self._hosts(entry, defaults)
            with self._blaming(entry):
                roster.add(*hosts)
        members = self._members(groups, roster, None if "hosts" in top else defaults)
        if not roster:
            raise self._error(top.get("hosts", root), "the inventory lists no hosts", _EMPTY_FIX)
        return Inventory(self._filled(Cluster(tuple(roster.values())), top), members)

    def _group_entries(self, node: Node) -> dict[str, Node]:
        example = "under `groups:`, write lines like `web: web[01-20]`"
        if not (isinstance(node, MappingNode) or _is_null(node)):
            raise self._error(node, "expected lines of `name: hosts`", example)
        groups = {}
        for key, value in [] if _is_null(node) else node.value:
            name = self._text(key, "a group's name")
            if name in groups:
                raise self._error(key, f"the group {name} is repeated", "keep one of them")
            if name == EVERY_HOST or not _GROUP_NAME.fullmatch(name):
                raise self._error(key, f"a group cannot be named {name!r}", example)
            groups[name] = value
        return groups

    def _members(
        self, groups: dict[str, Node], roster: Roster, defaults: Host | None
    ) -> dict[str, list[str]]:
        """Returns each group's members. With `defaults`, it also adds them to the roster."""
        members: dict[str, list[str]] = {name: [] for name in groups}
        count = 0
        for name, node in groups.items():
            for entry in _items(node):
                text = self._text(entry, "a group's member")
                with self._blaming(entry):
                    for item in names.list_items(text):
                        if not item.startswith("@"):
                            found = [_enrol(host, roster, defaults) for host in parse_hosts(item)]
                        elif item[1:] in groups or item[1:] == EVERY_HOST:
                            found = [item]
                        else:
                            raise names.no_such("group", item, [f"@{name}" for name in groups])
                        members[name] += found
                        if (count := count + len(found)) > MAX_MEMBERS:
                            raise UsageError(
                                f"the groups have more than {MAX_MEMBERS:,} members in all",
                                next="name one group in another as @NAME",
                            )
        return members

    def _hosts(self, entry: Node, defaults: Host) -> list[Host]:
        nodes = {"name": entry}
        if isinstance(entry, MappingNode):
            nodes = self._mapping(entry, _HOST_KEYS)
        elif found := _UNSPACED_KEY.search(self._text(entry, "a host's name")):
            # Or `slots:4` would be one more host, with a port.
            raise self._error(entry, f"{found[1]}: needs a space after it", _HOST_WITH_KEYS)
        name_node = nodes.pop("name", None) or nodes.get("address")
        if name_node is None:
            raise self._error(entry, "this host has no name", "add `name: web1`")
        own = self._filled(defaults, nodes)
        text = self._text(name_node, "a host's name")
        with self._blaming(name_node):
            hosts = parse_hosts(text)
        for key in ("address", "peer_address"):
            if len(hosts) > 1 and key in nodes and getattr(own, key):
                fix = "list them one by one: a name cannot hold a space or a comma"
                raise self._error(nodes[key], f"{len(hosts)} hosts share one {key}", fix)
        for host, key in product(hosts, nodes.keys() & {"port", "user"}):
            if getattr(host, key) not in (None, getattr(own, key)):
                raise self._error(name_node, f"the {key} is given twice", "keep one of them")
        return [_named_like(own, host, nodes) for host in hosts]

    def _filled(self, record: R, nodes: dict[str, Node]) -> R:
        """Returns the record with those of the settings that are its own."""
        keys = (key for key in nodes if key != "hosts" and hasattr(record, key))
        return replace(record, **{key: self._value(key, nodes[key]) for key in keys})

    def _value(self, key: str, node: Node) -> Any:
        is_home = key in ("data_dir", "work_dir") and node.value == "~"
        if _is_null(node) and not is_home:
            return _BUILT_IN[key]
        if key == "inputs":
            return self._inputs(node)
        text = ",".join(self._text(one, key) for one in (_items(node) if key == "gpus" else [node]))
        with self._blaming(node):
            if key == "gpus" and text.isdigit() and text == node.value:
                raise UsageError(f"gpus: {text} could be a count", next="list them, as in [0, 1]")
            return names.parse_setting(key, text, self._folder)

    def _inputs(self, node: Node) -> tuple[str, ...]:
        if node not in self._input_lists:  # many hosts may share one list through an alias
            patterns = _items(node)
            if len(patterns) > MAX_INPUTS:
                raise self._error(node, f"there are over {MAX_INPUTS:,} inputs", "use globs")
            self._input_lists[node] = tuple(self._text(n, "an input") for n in patterns)
        return self._input_lists[node]

    # The tree of YAML

    def _error(self, place: Node | yaml.Event | None, message: str, fix: str) -> UsageError:
        line = place.start_mark.line if place and place.start_mark else 0
        return UsageError(message, file=f"{self._path}, line {line + 1}", next=fix)

    @contextmanager
    def _blaming(self, node: Node) -> Iterator[None]:
        """Adds the node's line to an error from code that knows no file."""
        try:
            yield
        except UsageError as error:
            raise self._error(node, error.message, error.details["next"]) from None

    def _mapping(self, node: Node, keys: Collection[str], depth: int = 0) -> dict[str, Node]:
        """Returns the values by key, with `<<` merged in."""
        if _is_null(node):
            return {}
        if not isinstance(node, MappingNode):
            fix = f"the keys here are {', '.join(keys)}"
            raise self._error(node, "expected lines of `key: value`", fix)
        values: dict[str, Node] = {}
        for key_node, value in node.value:
            typed = self._text(key_node, "a key")
            key = re.sub(r"[- ]", "_", typed.casefold())
            if key in values:
                raise self._error(key_node, f"the key {typed!r} is repeated", "keep one of them")
            if key != "<<" and key not in keys:
                raise self._error(key_node, f"unknown key {typed!r}", suggest(key, keys, "keys"))
            values[key] = value
        inherited = self._inherited(values.pop("<<"), keys, depth) if "<<" in values else {}
        return inherited | values

    def _text(self, node: Node, what: str) -> str:
        if not isinstance(node, ScalarNode):
            fix = "give one; quote it if it has [ or {"
            raise self._error(node, f"{what} must be a single value", fix)
        text: str = node.value.strip()
        if not text or not text.isprintable():
            raise self._error(
                node, f"{what} is empty, or has an invisible or control character", "type it again"
            )
        return text

    def _inherited(self, node: Node, keys: Collection[str], depth: int) -> dict[str, Node]:
        if depth == MAX_DEPTH:
            raise self._error(node, "`<<` is nested too deeply", "move shared keys to defaults")
        if node not in self._merged:  # or a few aliases could multiply the work without bound
            sources = (self._mapping(source, keys, depth + 1) for source in _items(node))
            self._merged[node] = dict(ChainMap(*sources))
        for key in self._merged[node].keys() - set(keys):
            raise self._error(node, f"the merged key {key!r} does not belong here", "remove it")
        return self._merged[node]

    def _parse(self, data: bytes) -> Node:
        try:
            self._check_limits(data)
            root: Node | None = yaml.compose(data, _PARSER)
        except yaml.MarkedYAMLError as error:
            place = yaml.Event(error.problem_mark)
            problem = ", ".join(filter(None, [error.context, error.problem]))
            raise self._error(place, f"invalid YAML: {problem}", _SYNTAX_FIX) from None
        except yaml.YAMLError:
            raise UsageError(
                "the inventory is not UTF-8 text", file=self._path, next="save it as UTF-8"
            ) from None
        if root is None:
            raise self._error(None, "the inventory is empty", _EMPTY_FIX)
        return root

    def _check_limits(self, data: bytes) -> None:
        """Checks the nesting and aliases on the flat events, since building the tree recurses."""
        depth = aliases = 0
        for event in yaml.parse(data, _PARSER):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            aliases += isinstance(event, yaml.AliasEvent)
            if depth > MAX_DEPTH:
                raise self._error(event, "the inventory is nested too deeply", "flatten it")
            if aliases > MAX_ALIASES:
                raise self._error(event, "the inventory has too many aliases", "use defaults")


def _is_null(node: Node) -> bool:
    is_plain = isinstance(node, ScalarNode) and not node.style
    return is_plain and node.value in ("", "~", "null", "Null", "NULL")


def _items(node: Node) -> list[Node]:
    """A list's items. A lone value counts as a list of one."""
    values = node.value if isinstance(node, SequenceNode) else [node]
    return [value for value in values if not _is_null(value)]


def _named_like(settings: Host, host: Host, fixed: Container[str] = ()) -> Host:
    """Adds what the host's name states, such as a user or a port, except for the `fixed` keys."""
    keys = (key for key in ("name", "address", "port", "user") if key not in fixed)
    return replace(settings, **{key: getattr(host, key) for key in keys if getattr(host, key)})


def _enrol(host: Host, roster: Roster, defaults: Host | None) -> str:
    if host.name.casefold() not in roster:
        if defaults is None:
            raise names.no_such("host", host.name, [known.name for known in roster.values()])
        roster.add(_named_like(defaults, host))
    return host.name
