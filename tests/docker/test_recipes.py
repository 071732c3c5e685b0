"""The recipe of docs/incidents.md that needs Docker."""

import os
import shlex
import shutil
import uuid

from tests.grep.test_recipes import recipe
from tests.support.compose import build_image, require_engine, run


def test_docker_logs(make_site):
    require_engine()
    build_image()
    site, name = make_site(1), f"sshmr-test-{uuid.uuid4().hex[:8]}"
    # The recipe's container is called app, and the login lacks this process's variables.
    variables = [f"{key}={value}" for key, value in os.environ.items() if key.startswith("DOCKER_")]
    docker = shlex.join(["env", *variables, shutil.which("docker")])
    wrapper = f'#!/bin/bash\nexec {docker} "${{@/#app/{name}}}"\n'
    site.write(site.cluster.servers[0].bin_dir / "docker", wrapper).chmod(0o755)
    try:
        options = ("--name", name, "--network", "none", "--entrypoint", "sh")
        run("docker", "run", *options, "sshmr-worker", "-c", "echo req-7f3a failed >&2")
        assert recipe(site, "docker logs") == [
            "node1:docker logs --since 1h app 2>&1:1:req-7f3a failed"
        ]
        run("docker", "rm", name)
        run("docker", "run", *options, "sshmr-worker", "-c", "printf '%40000s\\n' é; echo b >&2")
        path = run("docker", "inspect", "--format", "{{.LogPath}}", name).strip()
        query = f"select stream, length(message) from read_container_log('{path}') order by 1"
        assert site.sshmr("sql", "--since", "1h", query).lines[1:] == ["stderr\t1", "stdout\t39999"]
    finally:
        run("docker", "rm", "--force", name)
