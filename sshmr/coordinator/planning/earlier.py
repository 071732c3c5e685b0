"""--from: an earlier job's parts as input, found and checked through its manifest."""

import asyncio
import json
import os
from collections import defaultdict

import msgspec
from msgspec import Struct

from sshmr.coordinator.fleet import Fleet
from sshmr.coordinator.nodes import Node
from sshmr.coordinator.output.parts import MANIFEST
from sshmr.errors import UsageError
from sshmr.inventory import LOCAL, fold_hosts
from sshmr.job.plan import COORDINATOR
from sshmr.worker.host.discovery import checked_parts, list_parts
from sshmr.worker.inputs import Listing
from sshmr.worker.runtime.calls import Request


class _Part(Struct):
    name: str
    host: str
    sha256: str
    path: str | None = None  # on its host, after --keep-remote


class _Manifest(Struct):
    complete: bool
    parts: list[_Part]


class EarlierParts:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._partial: list[str] = []  # the folders of jobs that went without some input
        self.digests: dict[str, dict[str, str]] = defaultdict(dict)  # by host and path
        for folder in fleet.job.earlier:
            manifest = _read_manifest(folder)
            if not manifest.complete:
                self._partial.append(folder)
            for part in manifest.parts:
                is_here = part.path is None or part.host == LOCAL
                path = part.path or os.path.join(folder, part.name)
                self.digests[COORDINATOR if is_here else part.host][path] = part.sha256
        if strangers := self.digests.keys() - fleet.nodes.keys() - {COORDINATOR}:
            raise UsageError(
                f"--from needs parts that were kept on {fold_hosts(strangers)}",
                next="name those hosts with -c or -H, as the earlier job did",
            )

    async def list_host(self, node: Node) -> Listing:
        return await self._fleet.ask(node, Request(list_parts, self.digests[node.name]))

    async def list_here(self) -> Listing:
        digests, input_format = self.digests[COORDINATOR], self._fleet.job.input_format
        listing = await asyncio.to_thread(checked_parts, digests, input_format)
        for folder in self._partial:
            reason = "the job that wrote it went without some of its input"
            listing["unreadable"].append({"path": folder, "reason": reason})
        return listing


def _read_manifest(folder: str) -> _Manifest:
    try:
        with open(os.path.join(folder, MANIFEST), "rb") as file:
            return msgspec.convert(json.load(file), _Manifest)
    except (OSError, ValueError) as error:
        raise UsageError(
            f"{folder} is not the output of a job",
            cause=f"{MANIFEST}: {error.strerror if isinstance(error, OSError) else error}",
            next="give --from the folder that -o named; other files are read with -i or --upload",
        ) from None
