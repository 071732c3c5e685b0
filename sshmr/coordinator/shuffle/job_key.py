"""`peer_auth: job-key`: a key that exists for one run of one job, and is never stored here."""

import asyncio
import time
from collections import defaultdict

from sshmr.transport.session import Session
from sshmr.worker.runtime.calls import Request
from sshmr.worker.shuffle.job_key import admit, revoke

# Only a new login needs the key, so it is renewed then. What is left of its life is always over
# an hour, which a change of daylight saving time can take away.
LIFETIME_SECONDS = 2 * 3600
RENEWAL_SECONDS = 30 * 60
EDIT_SECONDS = 60


class JobKey:
    def __init__(self) -> None:
        from cryptography.hazmat.primitives import serialization as forms
        from cryptography.hazmat.primitives.asymmetric import ec

        key = ec.generate_private_key(ec.SECP256R1())  # a host in FIPS mode refuses Ed25519
        self.private = key.private_bytes(
            forms.Encoding.PEM, forms.PrivateFormat.OpenSSH, forms.NoEncryption()
        ).decode()
        self._public = (
            key.public_key().public_bytes(forms.Encoding.OpenSSH, forms.PublicFormat.OpenSSH)
        ).decode()
        self._admitted: dict[Session, float] = {}
        self._locks: dict[Session, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def admit_at(self, target: Session) -> None:
        """Makes sure that the key can log in there now."""
        async with self._locks[target]:
            now = time.time()  # the monotonic clock stops while a laptop sleeps
            if now - self._admitted.get(target, 0) > RENEWAL_SECONDS:
                request = Request(admit, self._public, LIFETIME_SECONDS)
                await target.call(request, timeout=EDIT_SECONDS)
                self._admitted[target] = now


async def revoke_at(target: Session) -> None:
    await target.call(Request(revoke), timeout=EDIT_SECONDS)
