"""What can be told about paramiko and the system's ssh before a host is contacted."""

from __future__ import annotations

import os
import re
import shutil

from sshmr.transport.known_hosts import KnownHosts
from sshmr.transport.settings import (
    Settings,
    default_options,
    describe_key,
    host_arguments,
    run_tool,
)

# To ignore one of these would weaken the check of the host's key, or miss the host.
_BEYOND_PARAMIKO = ("RevokedHostKeys", "ProxyUseFdpass")
# One of these may or may not matter to a login.
_BETTER_WITH_SSH = ("PKCS11Provider", "HostbasedAuthentication", "BindInterface")
_HOST_KEYS = ("ssh-ed25519 ", "ssh-rsa ", "ecdsa-sha2-")
_COMMON_KEY_TYPES = ("RSA", "DSA", "ECDSA", "ED25519")


def beyond_paramiko(settings: Settings, known_hosts: KnownHosts) -> str | None:
    """What this host needs and paramiko lacks."""
    if not known_hosts.trusted and known_hosts.has_authority:
        return "host certificates"
    if known_hosts.trusted and not any(key.startswith(_HOST_KEYS) for key in known_hosts.trusted):
        return "the type of this host's key"
    options = [*_BEYOND_PARAMIKO]
    if not known_hosts.trusted:
        options += ["KnownHostsCommand", "VerifyHostKeyDNS", "NoHostAuthenticationForLocalhost"]
    return next((option for option in options if settings.enabled(option.lower())), None)


def is_better_with_ssh(settings: Settings) -> bool:
    """Whether paramiko's login might be refused where ssh's would not."""
    return (
        any(settings.enabled(option.lower()) for option in _BETTER_WITH_SSH)
        or settings.get("addressfamily") != "any"
        or settings.has_unknown_tokens
        or any(map(_is_uncommon_key, settings.identity_files))
        or (_allows_sha1(settings.options) and not _allows_sha1(default_options()))
        or _has_live_master(settings)
    )


def has_kerberos_ticket() -> bool:
    if shutil.which("klist"):
        return run_tool(["klist", "-s"]).returncode == 0
    return "KRB5CCNAME" in os.environ or os.path.exists(f"/tmp/krb5cc_{os.getuid()}")


def _allows_sha1(options: dict[str, list[str]]) -> bool:
    """paramiko cannot sign with it, and a user turns it on for a server that takes nothing else."""
    return any("ssh-rsa" in text.split(",") for text in options.get("pubkeyacceptedalgorithms", []))


def _is_uncommon_key(path: str) -> bool:
    """Such as a FIDO or post-quantum key."""
    key = describe_key(path)
    return key is not None and key.kind.removesuffix("-CERT") not in _COMMON_KEY_TYPES


def _has_live_master(settings: Settings) -> bool:
    path = settings.get("controlpath")
    # Older clients print the path with its tokens unexpanded.
    if not path or not (re.search("[%~$]", path) or os.path.exists(path)):
        return False
    return run_tool(["ssh", "-O", "check", *host_arguments(settings.host)]).returncode == 0
