import gc
import os
import signal
import subprocess
from contextlib import ExitStack, closing

import pytest

from tests.support.forkserver import ForkServers
from tests.support.site import REPOSITORY, Site, user_environment
from tests.support.sshd import LoopbackCluster, hiding
from tests.support.tiers import require

# A script's `pytest &` starts with SIGINT ignored, and every job would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_make_parametrize_id(val, argname):
    """An archive holds the time of its making, and parallel runners must agree on tests' names."""
    return argname if isinstance(val, bytes) and not val.isascii() else None


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The modules and the tests stay to the end, so no search for garbage need look at them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def fork_servers():
    with closing(ForkServers(user_environment())) as servers:
        Site.fork_servers = None if os.environ.get("SSHMR_TEST_FRESH") else servers
        yield


@pytest.fixture(autouse=True)
def private_state(tmp_path, monkeypatch):
    """Jobs that a test runs in its own process stay out of the user's records."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


@pytest.fixture
def local(tmp_path):
    yield (site := Site(tmp_path / "local"))
    site.stop()


@pytest.fixture
def make_site(tmp_path):
    """make_site(count, settings={...}, **LoopbackCluster's options)"""
    with ExitStack() as stack:

        def make(count=3, settings=None, **options):
            cluster = stack.enter_context(LoopbackCluster(tmp_path, count, **options))
            site = Site(tmp_path / "ssh", cluster, **settings or {})
            stack.callback(site.stop)
            return site

        yield make


@pytest.fixture
def ssh(make_site):
    """Three hosts that trust each other."""
    return make_site()


@pytest.fixture
def make_apart(make_site, tmp_path):
    """As make_site, with hosts that see neither the site's folder nor the tests."""

    def make(count=3, settings=None):
        folder = tmp_path / "ssh" / "user"
        return make_site(count, settings, login_script=hiding(folder, REPOSITORY / "tests"))

    return make


@pytest.fixture
def apart(make_apart):
    return make_apart()


@pytest.fixture(params=["local", "ssh"])
def site(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["local", "direct", "relay", "openssh"])
def any_transport(request, make_site):
    if request.param == "local":
        return request.getfixturevalue("local")
    if request.param == "relay":
        return make_site(trust=False)
    transport = "openssh" if request.param == "openssh" else "paramiko"
    return make_site(settings={"shuffle": "direct", "transport": transport})


@pytest.fixture
def german_locale(tmp_path):
    """The LOCPATH under which de_DE.UTF-8 exists."""
    made = ["localedef", "-i", "de_DE", "-f", "UTF-8", tmp_path / "de_DE.UTF-8"]
    require("shells", subprocess.run(made).returncode == 0, "install locales")
    return f"{tmp_path}:/usr/lib/locale"
