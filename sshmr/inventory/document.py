"""YAML read as a tree of text with line numbers, so `no`, `010` and `1.10` stay as typed."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from sshmr.errors import UsageError
from sshmr.inventory.names import suggest

MAX_DEPTH = 16
MAX_ALIASES = 10_000

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)  # libyaml is ten times as fast
EMPTY_FIX = "write `hosts: [web1, web2]`"
HOST_WITH_KEYS = "a host with keys starts as `- name: web1`, and the others line up under `name`"
_SYNTAX_FIX = (
    "indent with spaces, not tabs, put a plain space after each colon, "
    "and quote a value that starts with "
    "*, @ or [, or that holds a range inside [...]\n" + HOST_WITH_KEYS
)


class Document:
    """An inventory file. Its methods raise UsageError with the line at fault."""

    def __init__(self, path: str, data: bytes) -> None:
        self.path = path
        self._merged: dict[Node, dict[str, Node]] = {}
        self.root = self._parse(data)

    def error(self, node: Node, message: str, fix: str) -> UsageError:
        return self._error_at(node.start_mark.line, message, fix)

    @contextmanager
    def blaming(self, node: Node) -> Iterator[None]:
        """Adds the node's line to an error from code that knows no file."""
        try:
            yield
        except UsageError as error:
            raise self.error(node, error.message, error.details["next"]) from None

    def mapping(self, node: Node, keys: Collection[str], depth: int = 0) -> dict[str, Node]:
        """Returns the values by key, with `<<` merged in."""
        if is_null(node):
            return {}
        if not isinstance(node, MappingNode):
            raise self.error(
                node, "expected lines of `key: value`", f"the keys here are {', '.join(keys)}"
            )
        values: dict[str, Node] = {}
        for key_node, value in node.value:
            typed = self.text(key_node, "a key")
            key = re.sub(r"[- ]", "_", typed.casefold())
            if key in values:
                raise self.error(key_node, f"the key {typed!r} is repeated", "keep one of them")
            if key != "<<" and key not in keys:
                raise self.error(key_node, f"unknown key {typed!r}", suggest(key, keys, "keys"))
            values[key] = value
        inherited = self._inherited(values.pop("<<"), keys, depth) if "<<" in values else {}
        return inherited | values

    def text(self, node: Node, what: str) -> str:
        if not isinstance(node, ScalarNode):
            raise self.error(
                node, f"{what} must be a single value", "give one; quote it if it has [ or {"
            )
        text: str = node.value.strip()
        if not text or not text.isprintable():
            raise self.error(
                node, f"{what} is empty, or has an invisible or control character", "type it again"
            )
        return text

    def _inherited(self, node: Node, keys: Collection[str], depth: int) -> dict[str, Node]:
        if depth == MAX_DEPTH:
            raise self.error(node, "`<<` is nested too deeply", "move shared keys to defaults")
        if node not in self._merged:  # or a few aliases could multiply the work without bound
            values: dict[str, Node] = {}
            for source in items(node):
                values = self.mapping(source, keys, depth + 1) | values
            self._merged[node] = values
        for key in self._merged[node].keys() - set(keys):
            raise self.error(node, f"the merged key {key!r} does not belong here", "remove it")
        return self._merged[node]

    def _parse(self, data: bytes) -> Node:
        try:
            self._check_limits(data)
            root: Node | None = yaml.compose(data, _LOADER)
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line if error.problem_mark else 0
            problem = ", ".join(filter(None, [error.context, error.problem]))
            raise self._error_at(line, f"invalid YAML: {problem}", _SYNTAX_FIX) from None
        except yaml.YAMLError:
            raise UsageError(
                "the inventory is not UTF-8 text", file=self.path, next="save it as UTF-8"
            ) from None
        if root is None:
            raise self._error_at(0, "the inventory is empty", EMPTY_FIX)
        return root

    def _check_limits(self, data: bytes) -> None:
        """Checks the nesting and aliases on the flat events, since building the tree recurses."""
        depth = aliases = 0
        for event in yaml.parse(data, _LOADER):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            aliases += isinstance(event, yaml.AliasEvent)
            line = event.start_mark.line if event.start_mark else 0
            if depth > MAX_DEPTH:
                raise self._error_at(line, "the inventory is nested too deeply", "flatten it")
            if aliases > MAX_ALIASES:
                raise self._error_at(line, "the inventory has too many aliases", "use defaults")

    def _error_at(self, line_index: int, message: str, fix: str) -> UsageError:
        return UsageError(message, file=f"{self.path}, line {line_index + 1}", next=fix)


def is_null(node: Node) -> bool:
    return (
        isinstance(node, ScalarNode)
        and not node.style
        and node.value in ("", "~", "null", "Null", "NULL")
    )


def items(node: Node) -> list[Node]:
    """A list's items. A lone value counts as a list of one."""
    values = node.value if isinstance(node, SequenceNode) else [node]
    return [value for value in values if not is_null(value)]
