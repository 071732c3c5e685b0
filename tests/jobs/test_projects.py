"""The caller's own project, and packages without a wheel, on hosts that cannot see their files."""

import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from uv import find_uv_bin

import sshmr
from sshmr.errors import UsageError
from tests.support import wheels
from tests.support.tiers import require

PYPROJECT = """
[project]
name = "own"
version = "1.0"
dependencies = ["beta"]
[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]
"""
BACKEND = """
import pathlib, subprocess, sysconfig, wheels
def build_wheel(folder, *_, **__):
    include = sysconfig.get_path("include")
    subprocess.run(["cc", "-shared", "-fPIC", "-I", include, "-o", ".so", "fast.c"], check=True)
    files = {"own/fast.so": open(".so", "rb").read(), "own/data.txt": open("data").read()}
    tag = "py3-none-" + sysconfig.get_platform().replace("-", "_")
    folder = pathlib.Path(folder)
    return wheels.build_wheel(folder, "own", requires=["beta"], files=files, tag=tag).name
"""
EXTENSION = """
#include <Python.h>
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "fast", "compiled"};
PyMODINIT_FUNC PyInit_fast(void) { return PyModule_Create(&module); }
"""


def use_own(_):
    from importlib import resources

    import beta
    from own import fast

    return fast.__doc__, resources.files("own").joinpath("data.txt").read_text(), beta.VERSION


@pytest.fixture
def site(make_apart, monkeypatch):
    site = make_apart(1)
    wheels.build_wheel(site.root / "wheels", "beta")
    for name, value in wheels.only_from(site.root / "wheels", site.root / "cache").items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(site.folder)
    return site


def test_every_form_of_a_project(site):
    require("compiler", shutil.which("cc"), "install a C compiler")
    files = {"pyproject.toml": PYPROJECT, "backend.py": BACKEND, "fast.c": EXTENSION, "data": "a"}
    builder = Path(wheels.__file__).read_text().replace("from tests", "# ")
    for name, text in {**files, "wheels.py": builder}.items():
        site.write(f"own-1.0/{name}", text)
    site.write(
        "own-1.0/PKG-INFO", "Metadata-Version: 2.2\nName: own\nVersion: 1.0\nRequires-Dist: beta"
    )
    with tarfile.open(sdist := site.root / "wheels/own-1.0.tar.gz", "w:gz") as archive:
        archive.add("own-1.0")
    git = "git init -q && git add . && git -c user.name=t -c user.email=t@example.com commit -qm t"
    subprocess.run(git, shell=True, cwd="own-1.0", check=True)
    lock = [find_uv_bin(), "lock", "-q", "--no-index", "-f", sdist.parent, "-p", sys.executable]
    subprocess.run(lock, cwd="own-1.0", check=True)
    site.write("requirements.txt", "# ours\n-r more.txt\n")
    site.write("more.txt", "-e ./own-1.0\nbeta==1.0 \\\n  --hash=sha256:00\n")
    forms = ["./own-1.0", str(sdist), f"git+file://{site.folder}/own-1.0", "own"]
    with sshmr.connect(cluster=site.inventory) as client:
        for form in [*forms, "requirements.txt", "own-1.0/uv.lock"]:
            assert list(client.map(use_own, [0], packages=[form])) == [("compiled", "a", "1.0")]
        site.write("own-1.0/data", "b")
        assert next(client.map(use_own, [0], packages=forms[:1]))[1] == "b"
        subprocess.run(git, shell=True, cwd="own-1.0", check=True)
        assert next(client.map(use_own, [0], packages=forms[2:3]))[1] == "b"
        with pytest.raises(sshmr.ItemFailed, match="No module named 'own'"):
            list(client.map(use_own, [0], packages=["own-1.0/pyproject.toml"]))
        site.write("more.txt", "--extra-index-url https://example.com\n")
        with pytest.raises(UsageError, match="--extra-index-url"):
            client.map(use_own, [0], packages=["requirements.txt"])


def test_another_version_is_warned_of_and_its_objects_refused(site, monkeypatch):
    for version in ("1.0", "2.0"):
        code = {"gamma/things.py": "class Thing: pass"}
        wheel = wheels.build_wheel(site.root / "wheels", "gamma", version, files=code)
    shutil.unpack_archive(wheel, here := site.root / "site-packages", "zip")
    monkeypatch.syspath_prepend(here)
    from gamma.things import Thing

    options = {"cluster": site.inventory, "packages": ["gamma==1.0"], "trusted": True}
    with pytest.warns(UserWarning, match="gets gamma 1.0"), sshmr.Executor(**options) as pool:
        assert pool.submit(abs, -1).result() == 1
        assert "gamma 2.0 cannot be used with gamma 1.0" in str(
            pool.submit(id, Thing()).exception()
        )
        assert "gamma 1.0 cannot be used with gamma 2.0" in str(pool.submit(Thing).exception())


def test_a_projects_uv_settings_hold_from_outside(site, monkeypatch):
    monkeypatch.delenv("UV_NO_CONFIG")
    monkeypatch.setenv("UV_NO_INDEX", "1")

    def versions(_):
        import beta
        import delta

        return beta.VERSION, delta.VERSION

    wheels.build_wheel(site.root / "wheels", "beta", "2.0")
    wheels.build_wheel(site.root / "wheels", "delta", "9.0")
    fork = wheels.build_wheel(site.folder / "fork", "delta", "0.1")
    project = f"""project = {{name = "app", version = "1", dependencies = ["beta", "delta"]}}
        tool.uv.constraint-dependencies = ["beta<2"]
        tool.uv.sources.delta.path = "../fork/{fork.name}" """
    options = {"cluster": site.inventory, "packages": [site.write("app/pyproject.toml", project)]}
    assert list(sshmr.map(versions, [0], **options)) == [("1.0", "0.1")]
