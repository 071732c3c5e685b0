"""An inventory's hosts and groups, and the choice of some of them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from sshmr.errors import UsageError
from sshmr.inventory.names import list_items, parse_hosts, suggest
from sshmr.inventory.records import Cluster, Host

EVERY_HOST = "all"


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
        members = []
        for item in list_items(text):
            if item.startswith("@") or item.casefold() in known:
                members.append(item)
            else:
                members += (_plain_name(host, known) for host in parse_hosts(item))
        chosen = self.only(self._expand(members, known))
        if not chosen.hosts:
            raise UsageError(f"there is no host in {text}", next="name other hosts with -H")
        return chosen

    def only(self, names: Collection[str]) -> Cluster:
        """Returns those of the named hosts that it has, in its own order."""
        hosts = tuple(host for host in self.cluster.hosts if host.name in names)
        for host in hosts:
            if host.name in self.unusable:
                raise self.unusable[host.name]
        return replace(self.cluster, hosts=hosts)

    def _expand(self, members: list[str], known: Mapping[str, str]) -> set[str]:
        groups = {EVERY_HOST: list(known.values()), **self.groups}
        names, seen = set(), set()
        while members:
            member = members.pop()
            if member in seen:
                continue
            seen.add(member)
            if not member.startswith("@"):
                names.add(known[member.casefold()])
            elif member[1:] in groups:
                members += groups[member[1:]]
            else:
                raise no_such_group(member, groups)
        return names


def _plain_name(host: Host, known: Mapping[str, str]) -> str:
    if host.name.casefold() not in known:
        raise no_such_host(host.name, known.values())
    if host.user:
        raise UsageError(
            f"with an inventory, -H cannot give {host.name} a user", next="set it in the inventory"
        )
    return host.name


def no_such_group(member: str, groups: Collection[str]) -> UsageError:
    names = [f"@{name}" for name in groups]
    return UsageError(f"the inventory has no group {member}", next=suggest(member, names, "groups"))


def no_such_host(name: str, hosts: Collection[str]) -> UsageError:
    return UsageError(f"the inventory has no host {name}", next=suggest(name, hosts, "hosts"))
