"""Tests that need more than Python are skipped where it is missing, but never in CI."""

import os

import pytest


def require(tier: str, available: object, how_to_get: str) -> None:
    if available:
        return
    reason = f"the {tier} tier cannot run: {how_to_get}"
    if os.environ.get("CI", "").lower() == "true":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)
