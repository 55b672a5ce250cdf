"""Skipping, or failing in CI, when a component is missing."""

import os

import pytest


def skip_or_fail(requirement):
    if os.environ.get("CI"):
        pytest.fail(f"needs {requirement}")
    pytest.skip(f"needs {requirement}")


def is_isolated_as_root():
    """Return whether root started the tests through scripts/isolate."""
    return os.environ.get("ECO_ISOLATED_AS") == "0"


def require_mount_permission():
    if not is_isolated_as_root():
        skip_or_fail("permission to mount file systems, with scripts/test run as root")
