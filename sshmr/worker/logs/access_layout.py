"""Refuses an access log whose user, referrer or agent is not where the usual formats have it.

No one line can tell, since a client may send anything as these. So lines from each block vote.
"""

import re
from typing import Collection, Iterator

from sshmr.worker.errors import BadInput
from sshmr.worker.inputs import SplitReader

TAIL_COLUMNS = {"referrer", "agent", "rest"}
_VOTERS = 12
_QUOTED = re.compile(rb' "([^"\\]*(?:\\.[^"\\]*)*)"')
_AGENT = re.compile(rb"[A-Za-z][\w .-]*/v?\d")
_REFERRER = re.compile(rb"-?$|[\w-]+://")
_ADDRESS_OR_NUMBER = re.compile(rb"[\da-f]*[.:][\da-f.:, ]+$|\d+$")
# The user's name is several words, one of which is a dash, an address, or in brackets or quotes.
_FURTHER_FIELD = re.compile(rb'(?:^| )(?:-|[\da-f]*[.:][\da-f.:]+,?|[\["]\S*)(?: |$)')


def with_layout_checked(
    reader: SplitReader, blocks: Iterator[bytes], used: Collection[str]
) -> Iterator[bytes]:
    """Checks the parts of the layout that the `used` columns depend on."""
    votes = [_vote_on_user] * ("user" in used) + [_vote_on_tail] * bool({*used} & TAIL_COLUMNS)
    lead = 0
    for block in blocks:
        places = range(0, len(block), len(block) // _VOTERS + 1)
        starts = sorted({block.rfind(b"\n", 0, place) + 1 for place in places})
        lines = [block[start : block.find(b"\n", start)] for start in starts]
        cast = [min((vote(line) for vote in votes), default=0) for line in lines]
        # The lead that is kept outweighs a short burst, but not a change of the format.
        if (lead := min(lead, 4 * _VOTERS) + sum(cast)) < 0:
            odd = lines[cast.index(-1)]
            raise BadInput(
                "there are further fields beside the user, before the time"
                if "user" in used and _vote_on_user(odd) < 0
                else "the first quoted fields after the size are not the referrer and the agent",
                input=reader.split["file"]["path"],
                found=repr(odd.decode()[:300]),
                next="give the server's log_format, or leave out user, referrer, agent and rest",
            )
        yield block


def _vote_on_user(line: bytes) -> int:
    user = line.partition(b'] "')[0].rpartition(b" [")[0].partition(b" - ")[2]
    return -1 if b" " in user and _FURTHER_FIELD.search(user) else 1


def _vote_on_tail(line: bytes) -> int:
    fields = _QUOTED.findall(line, max(0, line.find(b'] "')))[1:]
    referrer, agent = [*fields, b"", b""][:2]
    if _AGENT.match(agent):
        return 1
    if len(fields) == 1:
        return 0 if _REFERRER.match(referrer) else -1
    if _ADDRESS_OR_NUMBER.match(agent) or (fields[2:] and _ADDRESS_OR_NUMBER.match(referrer)):
        return -1
    return -any(map(_AGENT.match, fields)) if _REFERRER.match(agent) else 1
