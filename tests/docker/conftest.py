from pathlib import Path

import pytest

from tests.support.compose import DockerCluster, require_engine


@pytest.hookimpl(wrapper=True)  # before xdist reads the marks
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.xdist_group("docker"))
    return (yield)


@pytest.fixture
def docker_cluster(tmp_path_factory):
    require_engine()
    with DockerCluster(tmp_path_factory.mktemp("docker")) as cluster:
        yield cluster
