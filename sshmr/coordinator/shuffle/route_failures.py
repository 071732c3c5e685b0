"""Why one worker cannot scp to another. The words leave out the hosts, so that equal ones fold."""

from typing import NamedTuple

from sshmr.scheduler.messages import Problem

REASON_CHARACTERS = 300


class RouteFailure(NamedTuple):
    reason: str
    fix: str


REFUSED = RouteFailure(
    "the login is refused",
    "set peer_auth: job-key in the inventory, or give the workers keys for each other",
)
REFUSED_EARLIER = RouteFailure(
    "the login was refused in an earlier job, and only sshmr check tries it again", REFUSED.fix
)
JOB_KEY_REFUSED = RouteFailure(
    "the job key is refused",
    "it needs OpenSSH 7.7 or later, and an AuthorizedKeysFile that includes .ssh/authorized_keys",
)
UNREACHABLE = RouteFailure(
    "the peer cannot be reached",
    "set peer_address to where other workers find its sshd, or open the firewall between them",
)
NO_HOST_KEY = RouteFailure(
    "the peer's host key is not known", "add its plain key to known_hosts on this machine"
)
UNSAFE_PATH = RouteFailure(
    "the peer's work_dir has characters that scp cannot be trusted with",
    "choose a work_dir of letters, digits, dots, dashes and underscores",
)
SLOW_LOGIN = RouteFailure("the login was slow", UNREACHABLE.fix)
NOT_WHOLE = RouteFailure(
    "scp did not deliver the file whole",
    "check that peer_address leads to that host, and that scp there is OpenSSH's",
)
_WRONG_KEY = RouteFailure(
    "a server with another host key answers",
    "set peer_address to where other workers find this very host",
)
_DROPPED = RouteFailure(
    "the peer drops connections", "raise MaxStartups in its sshd, or check peer_address"
)
_BY_CAUSE = {
    "refused": REFUSED,
    "unreachable": UNREACHABLE,
    "unknown-address": UNREACHABLE,
    "changed-key": _WRONG_KEY,
    "unknown-key": _WRONG_KEY,
    "dropped": _DROPPED,
    "silent": _DROPPED,
    "noisy": RouteFailure(
        "the peer's login script prints, which breaks scp",
        "have it print in interactive shells only",
    ),
    "no-scp": RouteFailure(
        "ssh or scp is not installed", "install the OpenSSH client on both hosts"
    ),
}


def route_failure_of(problem: Problem) -> RouteFailure:
    cause, fix = problem.details.get("cause", ""), "try scp between these hosts by hand"
    if cause == "read-only":
        fix = "make it and the home folder writable, or give the workers keys for each other"
    return _BY_CAUSE.get(cause, RouteFailure(problem.message[:REASON_CHARACTERS], fix))
