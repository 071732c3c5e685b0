"""How people type hosts: ranges, groups, `user@`, `:port` and settings."""

import ipaddress
import itertools
import math
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from sshmr.errors import UsageError
from sshmr.inventory.records import Cluster, Host
from sshmr.wording import parse_size

MAX_HOSTS = 10_000
MAX_NAME_LENGTH = 255
MAX_SUGGESTIONS = 20
MAX_SLOTS = 4096

_EXAMPLE = "write hosts like web1, web[01-20], deploy@db:2222 or [2001:db8::7]:2222"
_CHOICES = {
    "shuffle": ("auto", "direct", "relay"),
    "peer_auth": ("existing", "job-key"),
    "transport": ("auto", "paramiko", "openssh"),
}
# Names reach ssh's arguments and ProxyCommand's shell: no leading dash, no shell syntax.
_NAME = re.compile(r"\w[\w.+-]*")
_USER = re.compile(r"\w[\w.+@\\-]*")
_ZONE = re.compile(r"[\w.-]*")
_LIST_ITEM = re.compile(r"(?:\[[^\[\]]*\]|[^,\s])+")
_BRACKETS = re.compile(r"\[([^\[\]]*)\]")
_SPAN = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9})(?:/([1-9][0-9]{0,8}))?)?")
_FOLDABLE = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.:-]*")

EVERY_HOST = "all"


class Roster(dict[str, Host]):
    """Hosts in order, by their names in lower case. One listed twice would be counted twice."""

    def add(self, *hosts: Host) -> None:
        for host in hosts:
            if host.name.casefold() in self:
                advice = "remove one, or give each its own name and address in an inventory"
                raise UsageError(f"the host {host.name} is listed twice", next=advice)
            if len(self) == MAX_HOSTS:
                raise _too_many_hosts()
            self[host.name.casefold()] = host


def list_items(text: str) -> list[str]:
    """Splits at commas and spaces, except inside a range."""
    if items := _LIST_ITEM.findall(text):
        return items
    raise UsageError("no host is named", next=_EXAMPLE)


def parse_hosts(text: str) -> list[Host]:
    hosts: list[Host] = []
    for item in list_items(text):
        hosts += _parse_item(item)
        if len(hosts) > MAX_HOSTS:
            raise _too_many_hosts()
    return hosts


def suggest(word: str, choices: Collection[str], plural: str) -> str:
    import difflib

    for match in difflib.get_close_matches(word[:100], choices, n=1):
        return f"did you mean {match}?"
    listed = ", ".join(itertools.islice(choices, MAX_SUGGESTIONS))
    return f"the {plural} here are {listed}{', ...' if len(choices) > MAX_SUGGESTIONS else ''}"


def split_address(text: str) -> tuple[str, int | None]:
    """Splits `host`, `host:22`, `::1` or `[::1]:22` into the host and the port."""
    address, colon, port = text.rpartition(":")
    has_port = colon and "]" not in port and not _is_ipv6(text)
    address = address if has_port else text
    if address.startswith("[") and address.endswith("]") and _is_ipv6(address[1:-1]):
        address = address[1:-1]
    return address, _port(port) if has_port else None


def _port(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,5}", text) or not 0 < int(text) < 65536:
        raise UsageError(f"{text!r} is not a port", next="give a number from 1 to 65535")
    return int(text)


def checked_name(name: str) -> str:
    if len(name) > MAX_NAME_LENGTH or not (_NAME.fullmatch(name) or _is_ipv6(name)):
        raise UsageError(f"{name[:MAX_NAME_LENGTH]!r} is not a host name", next=_EXAMPLE)
    return name


def _checked_user(user: str) -> str:
    if not _USER.fullmatch(user):
        raise UsageError(f"{user!r} is not a user name", next="give the login name, like deploy")
    return user


def parse_setting(key: str, text: str, folder: str) -> Any:
    """Checks and converts the value of an inventory's key. Paths here start from `folder`."""
    match key:
        case "shuffle" | "peer_auth" | "transport":
            if (choice := re.sub(r"[_ ]", "-", text.casefold())) in _CHOICES[key]:
                return choice
            fix = suggest(choice, _CHOICES[key], "values")
            raise UsageError(f"{key} cannot be {text!r}", next=fix)
        case "identity_file" | "known_hosts" | "ssh_config":
            return os.path.abspath(os.path.join(folder, os.path.expanduser(text)))
        case "port":
            return _port(text)
        case "slots":
            if re.fullmatch(r"[0-9]{1,9}", text) and 0 < int(text) <= MAX_SLOTS:
                return int(text)
            fix = f"give a number from 1 to {MAX_SLOTS}, or leave it out to use every core"
            raise UsageError(f"slots cannot be {text!r}", next=fix)
        case "gpus":
            if re.fullmatch(r"[0-9]{1,3}( *, *[0-9]{1,3})*|", text):
                return tuple(map(int, re.findall("[0-9]+", text)))
            raise UsageError(f"gpus cannot be {text!r}", next="list their numbers, as in [0, 1]")
        case "ram":
            if (amount := parse_size("ram:", text)) >= 1 << 20:
                return amount
            raise UsageError(f"ram cannot be {text!r}", next="give a unit, as in 64G")
        case "user":
            return _checked_user(text)
        case "address":
            address, port = split_address(text)
            if port is None:
                return checked_name(address)
            raise UsageError("an address cannot hold a port", next=f"add `port: {port}` beside it")
        case "peer_address":
            checked_name(split_address(text)[0])
    return text


def fold_hosts(names: Iterable[str]) -> str:
    """Writes web03 and web07 as `web[03,07]`. Names that do not fold are listed as they are."""
    unique = sorted(set(names))
    regular = [name for name in unique if _FOLDABLE.fullmatch(name)]
    if len(regular) > 1:
        from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet, NodeSetException

        with suppress(NodeSetException, ValueError):  # as for a name with a very long number
            folded = str(NodeSet(",".join(regular), resolver=RESOLVER_NOGROUP))
            return ",".join([folded, *(name for name in unique if not _FOLDABLE.fullmatch(name))])
    return ",".join(unique)


def _parse_item(item: str) -> list[Host]:
    if item.startswith("@"):
        advice = "choose a group with -H, together with the inventory that has it: -c FILE"
        raise UsageError(f"{item} is a group, and not a host", next=advice)
    login, at, rest = item.rpartition("@")
    if ":" in login or "://" in rest:
        raise UsageError("a host cannot be a URL or hold a password", next=_EXAMPLE)
    user = _checked_user(login) if at else None
    pattern, port = split_address(rest)
    addresses = [checked_name(name) for name in _expand(pattern)]
    if port is None:
        return [Host(address, user=user) for address in addresses]
    # The port is part of the name, since one address may lead to several machines.
    return [
        Host(f"[{address}]:{port}" if ":" in address else f"{address}:{port}", address, port, user)
        for address in addresses
    ]


def _expand(pattern: str) -> list[str]:
    pieces = _BRACKETS.split(pattern)
    ranges = ["".join(text.split()) for text in pieces[1::2]]
    if not ranges or len(pieces) > MAX_NAME_LENGTH:
        return [pattern]
    if math.prod(map(_range_size, ranges)) > MAX_HOSTS:
        raise _too_many_hosts()
    checked_name("0".join(pieces[::2]))
    from ClusterShell.RangeSet import RangeSet, RangeSetParseError

    choices = [[piece] for piece in pieces]
    try:
        choices[1::2] = [list(RangeSet(text).striter()) for text in ranges]
    except RangeSetParseError as error:
        raise _bad_range(error.part) from None
    return ["".join(parts) for parts in itertools.product(*choices)]


def _range_size(text: str) -> int:
    """Counts a range without expanding it, so that a slip of the finger cannot fill the memory."""
    size = 0
    for part in text.split(","):
        span = _SPAN.fullmatch(part)
        if span is None or int(span[2] or span[1]) < int(span[1]):
            raise _bad_range(text)
        size += (int(span[2] or span[1]) - int(span[1])) // int(span[3] or 1) + 1
    return size


def _is_ipv6(text: str) -> bool:
    try:
        return bool(_ZONE.fullmatch(ipaddress.IPv6Address(text).scope_id or ""))
    except ValueError:
        return False


def _bad_range(text: str) -> UsageError:
    return UsageError(
        f"[{text}] is not a range of hosts",
        next="write rising numbers with equal padding, like web[01-20] or web[1,3,7-9]",
    )


def _too_many_hosts() -> UsageError:
    return UsageError(f"there are more than {MAX_HOSTS:,} hosts", next="check the ranges")


@dataclass(frozen=True)
class Inventory:
    """A group's members are host names, and other groups as `@NAME`.

    `unusable` says what is wrong with some of the hosts, which matters only if they are chosen.
    """

    cluster: Cluster
    groups: Mapping[str, Sequence[str]]
    unusable: Mapping[str, UsageError] = field(default_factory=dict)

    def choose(self, text: str = f"@{EVERY_HOST}") -> Cluster:
        """Takes a list such as `@db,web[01-03]`. A host that it names twice is chosen once."""
        known = {host.name.casefold(): host.name for host in self.cluster.hosts}
        every = {EVERY_HOST: list(known.values()), **self.groups}
        groups = {f"@{name}": members for name, members in every.items()}
        items, names = list_items(text), set()
        for item in items:  # which grows by the members of each group, once
            if item.casefold() in known:
                names.add(known[item.casefold()])
            elif item in groups:
                items += groups[item]
                groups[item] = ()
            elif item.startswith("@"):
                raise no_such("group", item, groups)
            else:
                for host in parse_hosts(item):
                    if (name := known.get(host.name.casefold())) is None:
                        raise no_such("host", host.name, known.values())
                    if host.user:
                        fault = f"with an inventory, -H cannot give {host.name} a user"
                        raise UsageError(fault, next="set it in the inventory")
                    names.add(name)
        if not names:
            raise UsageError(f"there is no host in {text}", next="name other hosts with -H")
        return self.only(names)

    def only(self, names: Collection[str]) -> Cluster:
        """Returns those of the named hosts that it has, in its own order."""
        hosts = tuple(host for host in self.cluster.hosts if host.name in names)
        for host in hosts:
            if host.name in self.unusable:
                raise self.unusable[host.name]
        return replace(self.cluster, hosts=hosts)


def no_such(kind: str, name: str, choices: Collection[str]) -> UsageError:
    advice = suggest(name, choices, f"{kind}s")
    return UsageError(f"the inventory has no {kind} {name}", next=advice)
