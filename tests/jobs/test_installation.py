"""Installed outside the checkout, sshmr runs a job. Its dependencies are borrowed, not fetched."""

import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from tests.support.site import REPOSITORY


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_runs_a_job(tmp_path, origin):
    def call(*command, **options):
        return subprocess.run(
            command, check=True, stdout=subprocess.PIPE, text=True, **options
        ).stdout

    source = tmp_path / "source"
    shutil.copytree(REPOSITORY / "sshmr", source / "sshmr")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(REPOSITORY / name, source)
    offline = ("--quiet", "--no-deps", "--no-index", "--no-build-isolation")
    if origin == "wheel":
        call(sys.executable, "-m", "pip", "wheel", *offline, "-w", tmp_path, source)
        [requirement] = tmp_path.glob("*.whl")
    else:
        author = ("-c", "user.name=test", "-c", "user.email=test@localhost")
        for command in (("init", "-q"), ("add", "."), (*author, "commit", "-qm", "all")):
            call("git", *command, cwd=source)
        requirement = f"git+{source.as_uri()}"

    venv.create(home := tmp_path / "venv", symlinks=True)
    [packages] = home.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    call(home / "bin/python", "-m", "pip", "install", "--ignore-installed", *offline, requirement)
    shutil.rmtree(source)

    where = call(home / "bin/python", "-c", "import sshmr; print(sshmr.__file__)", cwd=tmp_path)
    assert where.startswith(str(packages))
    job = (home / "bin/sshmr", "run", "--upload", "-", "--aggregate", "count")
    assert call(*job, input="a\nb\na\n", cwd=tmp_path) == "a\t2\nb\t1\n"
    assert (packages / "sshmr/py.typed").exists()
