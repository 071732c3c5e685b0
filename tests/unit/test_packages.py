import shutil
import subprocess
import sys
import zipfile
from importlib import metadata

import pytest

from sshmr.errors import UsageError
from sshmr.job.packages.requirements import checked, read_header
from sshmr.job.packages.resolution import resolve
from sshmr.job.packages.targets import Target
from tests.support.wheels import build_wheel, only_from


def linux(minor, machine="x86_64", system="glibc", release=(2, 36)):
    return Target((3, minor, 1), f"cpython-3{minor}", system, release, machine)


def versions(requirements, *targets):
    found = resolve(checked(requirements), targets)
    return [{package.name: package.version for package in found[target]} for target in targets]


@pytest.fixture
def wheels(tmp_path, monkeypatch):
    (folder := tmp_path / "wheels").mkdir()
    for name, value in only_from(folder, tmp_path / "cache").items():
        monkeypatch.setenv(name, value)
    return folder


def test_hosts_get_the_newest_versions_that_fit_them_all(wheels):
    build_wheel(wheels, "alpha", "3.0", python=">=3.12", requires=["beta>=2"])
    build_wheel(wheels, "alpha", "2.5", "cp38-cp38-manylinux2014_x86_64", requires=["beta"])
    build_wheel(wheels, "alpha", "2.0", requires=["beta", "gamma; python_version < '3.9'"])
    build_wheel(wheels, "alpha", "1.0")
    build_wheel(wheels, "beta", "2.0", python=">=3.9")
    build_wheel(wheels, "beta", "1.0")
    build_wheel(wheels, "gamma")
    assert versions(["Alpha"], linux(8), linux(13)) == [
        {"alpha": "2.0", "beta": "1.0", "gamma": "1.0"},
        {"alpha": "2.0", "beta": "1.0"},
    ]
    assert versions(["alpha"], linux(13)) == [{"alpha": "3.0", "beta": "2.0"}]


def test_only_the_package_that_must_differ_does(wheels):
    build_wheel(wheels, "alpha", "2.0", "cp313-cp313-manylinux_2_28_x86_64")
    build_wheel(wheels, "alpha", "1.0", "cp38-cp38-manylinux2014_x86_64")
    build_wheel(wheels, "beta", "2.0", python=">=3.9")
    build_wheel(wheels, "beta", "1.0")
    assert versions(["alpha", "beta"], linux(8), linux(13)) == [
        {"alpha": "1.0", "beta": "1.0"},
        {"alpha": "2.0", "beta": "1.0"},
    ]


@pytest.mark.parametrize(
    ("target", "tag"),
    [
        (linux(12), "manylinux_2_28_x86_64"),
        (linux(12, release=(2, 27)), "manylinux2014_x86_64"),
        (linux(12, "aarch64"), "manylinux2014_aarch64"),
        (linux(12, system="musl", release=()), "musllinux_1_2_x86_64"),
        (linux(12, "arm64", "macos", (14, 2)), "macosx_14_0_arm64"),
        (linux(12, "armv7l"), None),
        (linux(12, "arm64", "macos", (13, 0)), None),
        (linux(11), None),
    ],
)
def test_each_platform_gets_its_own_wheel_or_a_refusal_by_name(wheels, target, tag):
    for platform in (
        "manylinux_2_28_x86_64",
        "manylinux2014_x86_64",
        "manylinux2014_aarch64",
        "musllinux_1_2_x86_64",
        "macosx_14_0_arm64",
    ):
        build_wheel(wheels, "native", tag=f"cp312-cp312-{platform}")
    build_wheel(wheels, "pure")
    if tag is None:
        with pytest.raises(UsageError, match=r"^native.* has no wheel for Python 3\.1"):
            resolve(["native", "pure"], [target])
    else:
        native, _ = resolve(["native", "pure"], [target])[target]
        assert tag in zipfile.ZipFile(native.archive).read("native/__init__.py").decode()


def test_a_choice_is_remembered_until_the_source_changes(wheels, monkeypatch):
    build_wheel(wheels, "alpha")
    assert versions(["alpha"], linux(9), linux(12)) == [{"alpha": "1.0"}] * 2
    with monkeypatch.context() as patched:
        patched.setattr(subprocess, "run", None)
        assert versions(["alpha"], linux(12), linux(9)) == [{"alpha": "1.0"}] * 2
    build_wheel(wheels, "alpha", "1.1")
    assert versions(["alpha"], linux(9), linux(12)) == [{"alpha": "1.1"}] * 2
    shutil.rmtree(wheels)
    assert versions(["alpha"], linux(12)) == [{"alpha": "1.1"}]


def test_a_rebuilt_wheel_is_sent_anew(wheels):
    for content in ("first", "again"):
        path = build_wheel(wheels / "dist", "mine", files={"mine/data": content})
        [package] = resolve(checked([str(path)]), [linux(9)])[linux(9)]
        assert zipfile.ZipFile(package.archive).read("mine/data").decode() == content


def test_what_is_installed_here_needs_no_index(wheels):
    here = {name: metadata.version(name) for name in ("markdown-it-py", "mdurl")}
    assert versions(["markdown_it_py"], linux(13)) == [here]
    build_wheel(wheels, "alpha")
    exact = f"mdurl=={here['mdurl']}"
    assert versions(["alpha", exact], linux(13)) == [{"alpha": "1.0", "mdurl": here["mdurl"]}]
    other_python = linux(sys.version_info[1] + 1)
    with pytest.raises(UsageError, match=r"^msgspec.* has no wheel"):
        versions(["msgspec"], other_python)


@pytest.mark.parametrize("setting", ["pip.conf", "PIP_INDEX_URL", "UV_DEFAULT_INDEX", "uv.toml"])
def test_the_users_index_is_used(wheels, tmp_path, monkeypatch, setting):
    wheel = build_wheel(tmp_path / "simple" / "alpha", "alpha", "7.0")
    (wheel.parent / "index.html").write_text(f'<a href="{wheel.name}">{wheel.name}</a>')
    url, file = (tmp_path / "simple").as_uri(), tmp_path / setting
    monkeypatch.setenv("UV_OFFLINE", "1")
    if setting.startswith(("pip", "PIP")):
        monkeypatch.delenv("PIP_NO_INDEX")  # otherwise it stays, and uv's own setting must win
    if setting == "pip.conf":
        file.write_text(f"[global]\nindex_url = {url}\n")
        monkeypatch.setenv("PIP_CONFIG_FILE", str(file))
    elif setting == "uv.toml":
        file.write_text(f'[[index]]\nurl = "{url}"\ndefault = true\n')
        monkeypatch.setenv("UV_CONFIG_FILE", str(file))
    else:
        monkeypatch.setenv(setting, url)
    assert versions(["alpha"], linux(12)) == [{"alpha": "7.0"}]


HEADER = '# /// script\n# dependencies = [\n#   "Pillow >= 11",\n#\n#   "sshmr",\n# ]\n# ///\n'


@pytest.mark.parametrize(
    "text", [HEADER, "\ufeff" + HEADER.replace("\n", " \r\n"), f'"""Doc."""\n\n{HEADER}# more\n']
)
def test_a_header_as_editors_save_it(tmp_path, text):
    (path := tmp_path / "job.py").write_bytes(text.encode())
    assert checked(read_header(str(path)).dependencies) == ("pillow>=11",)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (HEADER.removesuffix("# ///\n"), "ends it"),
        (HEADER + "\n" + HEADER, "two such blocks"),
        ('# /// script\n# dependencies = "numpy"\n# ///\n', "dependencies"),
        ("# /// script\n# dependencies = [numpy]\n# ///\n", "not valid"),
        ('# /// script\n# requires-python = "3.9"\n# ///\n', "3.9"),
    ],
)
def test_a_bad_header_is_explained(tmp_path, text, reason):
    (path := tmp_path / "job.py").write_text(text)
    with pytest.raises(UsageError, match=reason):
        read_header(str(path))


@pytest.mark.parametrize("text", ["", "numpy pandas", "numpy,pandas", "--index-url=x", "a\n-e ."])
def test_what_is_no_requirement_never_reaches_uv(text):
    with pytest.raises(UsageError, match="is not a requirement"):
        checked([text])
