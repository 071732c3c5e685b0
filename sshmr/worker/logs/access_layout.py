"""Refuses an access log whose first two quoted fields are not the referrer and the agent.

No one line can tell, since a client may send anything as either. So lines from each block vote.
"""

from __future__ import annotations

import re
from typing import Iterator

from sshmr.worker.errors import BadInput
from sshmr.worker.inputs import SplitReader

_VOTERS = 12
_QUOTED = re.compile(rb' "([^"\\]*(?:\\.[^"\\]*)*)"')
_AGENT = re.compile(rb"[A-Za-z][\w .-]*/v?\d")
_REFERRER = re.compile(rb"-?$|[\w-]+://")
_ADDRESS_OR_NUMBER = re.compile(rb"[\da-f]*[.:][\da-f.:, ]+$|\d+$")


def with_layout_checked(reader: SplitReader, blocks: Iterator[bytes]) -> Iterator[bytes]:
    lead = 0
    for block in blocks:
        places = range(0, len(block), len(block) // _VOTERS + 1)
        starts = sorted({block.rfind(b"\n", 0, place) + 1 for place in places})
        voters = [block[start : block.find(b"\n", start)] for start in starts]
        # The lead that is kept outweighs a short burst, but not a change of the format.
        lead = min(lead, 4 * _VOTERS) + sum(map(_vote, voters))
        if lead < 0:
            raise BadInput(
                "the first two quoted fields after the size are not the referrer and the agent",
                input=reader.split["file"]["path"],
                found=repr(min(voters, key=_vote).decode()[:300]),
                next="read this layout with read_regex, or leave out referrer, agent and rest",
            )
        yield block


def _vote(line: bytes) -> int:
    fields = _QUOTED.findall(line, max(0, line.find(b'] "')))[1:]
    referrer, agent = [*fields, b"", b""][:2]
    if _AGENT.match(agent):
        return 1
    if len(fields) == 1:
        return 0 if _REFERRER.match(referrer) else -1
    if _ADDRESS_OR_NUMBER.match(agent) or (fields[2:] and _ADDRESS_OR_NUMBER.match(referrer)):
        return -1
    return -any(map(_AGENT.match, fields)) if _REFERRER.match(agent) else 1
