"""Fetches one part from its host, or has the host keep it."""

import asyncio
import os
from contextlib import aclosing
from pathlib import Path

from sshmr.coordinator.fleet import Fleet
from sshmr.coordinator.nodes import Node
from sshmr.coordinator.output.parts import PartStore
from sshmr.scheduler.messages import Collect, Problem, Won
from sshmr.transport.session import CallFailed
from sshmr.worker.host.storage import keep_part
from sshmr.worker.runtime.calls import Request


async def collect(fleet: Fleet, parts: PartStore, order: Collect, content: bytes | None) -> None:
    """`content` is a small part that came with its task's reply."""
    node = fleet.nodes[order.host]
    if fleet.job.keep_remote:
        folder = fleet.kept_folder(node)
        await node.session.call(
            Request(keep_part, order.attempt, order.produced.digest, folder, order.task)
        )
        return
    path = parts.folder / order.transfer
    try:
        if content is None:
            await _fetch(node, f"out/{order.attempt}", order.produced.size, path)
            intact = await asyncio.to_thread(parts.is_intact, path, order.produced)
        else:
            path.write_bytes(content)
            intact = parts.is_intact(path, order.produced)
        if not intact:
            raise CallFailed(Problem(node.name, "damaged", "a part is missing or damaged"))
        path.rename(parts.folder / order.attempt)
    except OSError as error:
        raise parts.cannot_write(error) from None
    finally:
        path.unlink(missing_ok=True)


def remote_path(fleet: Fleet, won: Won) -> str:
    """Where a part that stays on its host is."""
    node = fleet.nodes[won.host]
    work_dir = os.path.dirname(node.root) or node.host.work_dir
    return os.path.join(work_dir, fleet.kept_folder(node), won.task)


async def _fetch(node: Node, remote: str, size: int, path: Path) -> None:
    if not (node.host.is_local and _link(Path(node.root, remote), path)):
        with open(path, "xb") as part:
            async with aclosing(node.session.download(remote, size)) as chunks:
                async for chunk in chunks:
                    part.write(chunk)


def _link(source: Path, target: Path) -> bool:
    try:
        if source.stat().st_nlink > 1:
            return False  # the cache has it, and an edit to the result must not reach that
        os.link(source, target)
    except OSError:  # another file system
        return False
    return True
