import itertools
import os
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata

import msgspec
import pytest
from uv import find_uv_bin

from sshmr.errors import UsageError
from sshmr.job.packages.requirements import Target, checked, read_header
from sshmr.job.packages.resolution import resolve
from sshmr.job.packages.solver import are_installed
from sshmr.worker.packages.cache import describe_platform
from sshmr.worker.packages.imports import SITE_PACKAGES
from tests.support.wheels import build_wheel, only_from

MACHINE = os.uname().machine
FOR_POWER = "power; platform_machine == 'ppc64le'"


def linux(minor, machine="x86_64", system="glibc", release=(2, 36)):
    return Target((3, minor, 1), f"cpython-3{minor}", system, release, machine)


def read(package, name):
    return zipfile.ZipFile(package.archive).read(f"{SITE_PACKAGES}/{name}").decode()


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
        (linux(12, release=(2, 23)), "manylinux2014_x86_64"),
        (linux(12, "aarch64"), "manylinux2014_aarch64"),
        (linux(12, system="musl", release=()), "musllinux_1_2_x86_64"),
        (linux(12, "arm64", "macos", (14, 2)), "macosx_14_0_arm64"),
        (linux(12, "armv7l"), "manylinux_2_31_armv7l"),
        (linux(12, "ppc64le"), "manylinux2014_ppc64le"),
        (linux(12, release=(2, 24)), "manylinux_2_24_x86_64"),
        (Target((3, 13, 1), "cpython-313t", "glibc", (2, 36), "x86_64"), "cp313t-linux_x86_64"),
        (Target((3, 12, 1), "cpython-312", "freebsd14", (), "amd64"), None),
        (linux(12, "armv7l", release=(2, 28)), None),
        (linux(12, "s390x"), None),
        (linux(12, "mips64"), None),
        (linux(12, "i86pc", "sunos5", ()), None),
        (linux(13), None),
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
        "manylinux_2_24_x86_64",
        "manylinux_2_31_armv7l",
        "manylinux2014_ppc64le",
    ):
        build_wheel(wheels, "native", tag=f"cp312-cp312-{platform}")
    build_wheel(wheels, "native", tag="cp313-cp313t-linux_x86_64")
    build_wheel(wheels, "pure")
    if tag is None:
        assert versions(["pure"], target) == [{"pure": "1.0"}]
        with pytest.raises(UsageError, match=r"^native.* has no wheel for Python 3\.1"):
            resolve(["native", "pure"], [target])
    else:
        native, _ = resolve(["native", "pure"], [target])[target]
        assert tag in read(native, "native/__init__.py")


def test_a_version_without_a_wheel_for_the_host_gives_way_to_an_older_one(wheels):
    build_wheel(wheels, "native", "2.0", "cp38-abi3-manylinux2014_x86_64")
    build_wheel(wheels, "native", "1.5", "cp313-cp313t-manylinux2014_x86_64")
    build_wheel(wheels, "native", "1.0", "cp38-abi3-manylinux2014_ppc64le", requires=[FOR_POWER])
    build_wheel(wheels, "power")
    free_threaded = Target((3, 13, 1), "cpython-313t", "glibc", (2, 36), "x86_64")
    assert versions(["native"], free_threaded) == [{"native": "1.5"}]
    assert versions(["native"], linux(13, "ppc64le")) == [{"native": "1.0", "power": "1.0"}]


def install(wheel, monkeypatch, from_index=False):
    """Installs it beside sshmr, as far as this process can tell."""
    prefix = wheel.parent.with_name(f"prefix-{wheel.stem}")
    source = ["-f", wheel.parent, wheel.name.partition("-")[0]] if from_index else [wheel]
    options = ["--no-deps", "--no-index", "--python", sys.executable, "--prefix", prefix]
    subprocess.run([find_uv_bin(), "pip", "install", "-q", *options, *source], check=True)
    monkeypatch.syspath_prepend(folder := next(prefix.glob("lib/*/site-packages")))
    return folder


def test_the_name_of_a_wheel_counts_and_not_the_tag_inside(wheels, monkeypatch):
    here, other = linux(12, MACHINE, release=(2, 99)), linux(12, "ppc64le")
    for machine in (MACHINE, "ppc64le"):
        tag, files = f"py3-none-manylinux2014_{machine}", {"browser/node": f"\x7fELF {machine}"}
        build_wheel(wheels, "browser", tag=tag, inner_tag="py3-none-any", files=files)
        build_wheel(wheels, "video", tag=tag, inner_tag="cp36-cp36m-manylinux2010_x86_64")
    install(next(wheels.glob(f"browser-*{MACHINE}.whl")), monkeypatch, from_index=True)
    for target, (browser, video) in resolve(["browser", "video"], [here, other]).items():
        assert read(browser, "browser/node") == f"\x7fELF {target.machine}"
        assert target.machine in read(video, "video/__init__.py")


def test_a_wheel_built_here_or_installed_from_a_file_is_the_one_sent(wheels, monkeypatch):
    here, other = linux(12, MACHINE, release=(2, 99)), linux(12, "ppc64le")
    built = build_wheel(wheels / "dist", "mine", tag=f"py3-none-linux_{MACHINE}", requires=["beta"])
    build_wheel(wheels, "beta")
    for stranger in ("1.0", "9.0"):
        build_wheel(wheels, "mine", stranger)
    assert versions([str(built)], here) == [{"beta": "1.0", "mine": "1.0"}]

    folder = install(built, monkeypatch)
    _, mine = resolve(["mine"], [here])[here]
    assert "linux_" in read(mine, "mine/__init__.py")
    assert not any("direct_url" in name for name in zipfile.ZipFile(mine.archive).namelist())
    assert versions(["mine>=2"], here) == [{"mine": "9.0"}]
    for unlike in (other, linux(12, MACHINE, release=(2, 5))):
        with pytest.raises(UsageError, match="mine was not installed from an index"):
            resolve(["mine"], [unlike])

    editable = '{"url": "file:///src/mine", "dir_info": {"editable": true}}'
    (folder / "mine-1.0.dist-info" / "direct_url.json").write_text(editable)
    with pytest.raises(UsageError, match="mine was not installed from an index"):
        resolve(["mine==1.0"], [here])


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


@pytest.mark.parametrize("place", ["path", "variable", "uv.toml", "index", "installed"])
def test_a_rebuilt_wheel_is_sent_anew(wheels, tmp_path, monkeypatch, place):
    folder = tmp_path / "my wheels" / "mine"
    build_wheel(wheels, "top", requires=["mine"])
    monkeypatch.chdir(wheels)
    if place == "variable":
        monkeypatch.setenv("UV_FIND_LINKS", f"{wheels},{folder}")
    elif place == "index":
        monkeypatch.setenv("UV_DEFAULT_INDEX", folder.parent.as_uri())
    elif place == "uv.toml":
        monkeypatch.delenv("UV_NO_CONFIG")
        (tmp_path / "uv.toml").write_text('find-links = ["my wheels/mine"]')
    for content in ("first", "again"):
        path = build_wheel(folder, "mine", files={"mine/data": content})
        (folder / "index.html").write_text(f'<a href="{path.name}">{path.name}</a>')
        if place == "installed":
            install(path, monkeypatch)
        wanted = {"path": str(path), "installed": "mine"}.get(place, "top")
        mine, *_ = resolve(checked([wanted]), [linux(9)])[linux(9)]
        assert read(mine, "mine/data") == content


@pytest.mark.parametrize("setting", ["UV_CONSTRAINT", "PIP_CONSTRAINT", "UV_OVERRIDE", "pip.conf"])
def test_constraints_hold_whatever_is_remembered(wheels, tmp_path, monkeypatch, setting):
    for version in ("1.0", "2.0"):
        build_wheel(wheels, "alpha", version)
    (outer := tmp_path / "outer.txt").write_text("-r inner.txt\n")
    if setting == "pip.conf":
        (tmp_path / setting).write_text(f"[install]\nconstraint = {outer}\n")
        setting, outer = "PIP_CONFIG_FILE", tmp_path / setting
    monkeypatch.setenv(setting, str(outer))
    for limit, version in ("alpha<2", "1.0"), ("alpha<3", "2.0"):
        (tmp_path / "inner.txt").write_text(limit)
        assert versions(["alpha"], linux(12)) == [{"alpha": version}]
    (tmp_path / "inner.txt").write_text("alpha<1")
    with pytest.raises(UsageError, match="has no wheel"):
        versions(["alpha"], linux(12))


def test_constraints_hold_for_what_is_installed(wheels, tmp_path, monkeypatch):
    build_wheel(wheels, "mdurl", "0.0.1")
    monkeypatch.setenv("PIP_CONSTRAINT", str(file := tmp_path / "constraints.txt"))
    here = msgspec.convert(describe_platform(), Target)
    for limit, version in ("mdurl<99", metadata.version("mdurl")), ("mdurl<0.1", "0.0.1"):
        file.write_text(limit)
        assert versions(["mdurl"], here) == [{"mdurl": version}]
        assert are_installed.__wrapped__(("mdurl",), here) == (version != "0.0.1")


def test_pips_other_settings_are_followed_or_refused(wheels, monkeypatch):
    for version in ("1.0", "2.0rc1"):
        build_wheel(wheels, "alpha", version)
    for allowed, version in ("1", "2.0rc1"), ("no", "1.0"):
        monkeypatch.setenv("PIP_PRE", allowed)
        assert versions(["alpha"], linux(12)) == [{"alpha": version}]
    monkeypatch.setenv("PIP_NO_DEPS", "1")
    with pytest.raises(UsageError, match="cannot follow pip's setting no-deps"):
        versions(["alpha"], linux(12))


def test_a_file_that_several_wheels_hold_is_the_one_that_pip_leaves(wheels, tmp_path):
    pytest.importorskip("pip")
    needs = {"a": [], "b": ["c", "a; extra == 'x'"], "c": [], "d": ["b"], "e": ["a"], "f": []}
    shared = {f"{x}{y}.txt": (x, y) for x, y in itertools.combinations(needs, 2)}
    for name, requires in needs.items():
        files = {file: name for file, holders in shared.items() if name in holders}
        build_wheel(wheels, name, requires=requires, files=files)
    pip = [sys.executable, "-m", "pip", "install", "-q", "--target", tmp_path / "pip"]
    subprocess.run([*pip, "d", "e", "f"], check=True)
    packages = {p.name: p for p in resolve(["d", "e", "f"], [linux(12)])[linux(12)]}
    for file, holders in shared.items():
        sent = {read(packages[name], file) for name in holders}
        assert sent == {(tmp_path / "pip" / file).read_text()}, file


def test_builds_of_one_version_agree(wheels, monkeypatch):
    monkeypatch.setenv("UV_COMPILE_BYTECODE", "1")
    build_wheel(wheels, "alpha", "1.0+cpu", "py3-none-manylinux2014_x86_64")
    build_wheel(wheels, "alpha", "1.0", "py3-none-manylinux2014_aarch64")
    found = versions(["alpha"], linux(12), linux(12, "aarch64"))
    assert found == [{"alpha": "1.0+cpu"}, {"alpha": "1.0"}]


def test_a_refusal_names_the_requirements_that_clash(wheels):
    for name, requires in ("alpha", ["beta<1"]), ("beta", []), ("gamma", []):
        build_wheel(wheels, name, requires=requires)
    build_wheel(wheels, "beta", "0.5")
    with pytest.raises(UsageError, match=r"^alpha and beta>=1 cannot be had together"):
        versions(["alpha", "beta>=1", "gamma"], linux(12))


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
