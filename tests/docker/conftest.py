from pathlib import Path

import pytest

from tests.support.compose import DockerCluster, engine_answers
from tests.support.tiers import require


@pytest.hookimpl(wrapper=True)  # before xdist reads the marks
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.xdist_group("docker"))
    return (yield)


@pytest.fixture
def docker_cluster(tmp_path_factory):
    require("docker", engine_answers(), "start Docker with Compose 2, or use .ci/with-docker")
    with DockerCluster(tmp_path_factory.mktemp("docker")) as cluster:
        yield cluster
