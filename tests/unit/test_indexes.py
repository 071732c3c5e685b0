"""Which index a package comes from. A stranger has `corp` 9.0 on the default one."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from sshmr.errors import UsageError
from sshmr.job.packages import without_secrets
from sshmr.job.packages.requirements import Target, wanted_packages
from sshmr.job.packages.resolution import resolve
from sshmr.job.packages.settings import pip_settings
from tests.support.indexes import only_index, serving
from tests.support.wheels import build_wheel

HOST = Target((3, 12, 1), "cpython-312", "glibc", (2, 36), "x86_64")
SECRET = "hunter2"
PINNED = """
[tool.uv.sources]
{name} = {{ index = "own" }}
sshmr = {{ path = "../sshmr", editable = true }}
[[tool.uv.index]]
name = "own"
url = "PRIVATE"
explicit = true
"""


@pytest.fixture
def indexes(tmp_path, monkeypatch):
    for name, version in ("corp", "9.0"), ("dep", "1.0"), ("dep", "2.0"):
        build_wheel(tmp_path / "public" / name, name, version)
    build_wheel(tmp_path / "private" / "corp", "corp", requires=["dep"])
    build_wheel(tmp_path / "private" / "dep", "dep", "0.5")
    build_wheel(tmp_path / "private" / "mdurl", "mdurl", "0.0.1")
    build_wheel(tmp_path / "job" / "dist", "corp", "3.0")
    monkeypatch.chdir(tmp_path)
    with serving(tmp_path / "public") as public, serving(tmp_path / "private", SECRET) as private:
        for name, value in only_index(f"http://{public}", tmp_path).items():
            monkeypatch.setenv(name, value)
        yield SimpleNamespace(public=f"http://{public}", private=f"http://bob:{SECRET}@{private}")


def chosen(*requirements, script=None):
    job = wanted_packages(requirements, script)
    return {p.name: p.version for p in resolve(job["packages"], [HOST], job["uv_table"])[HOST]}


def with_header(tables, indexes, name="corp"):
    lines = [f'dependencies = ["{name}", "sshmr"]', *tables.split("\n")]
    text = "".join(f"# {line}\n" for line in ["/// script", *lines, "///"])
    with open(script := os.path.abspath("job/job.py"), "w") as file:
        file.write(text.replace("PRIVATE", indexes.private))
    return chosen(script=script)


@pytest.mark.parametrize(
    ("tables", "expected"),
    [
        ("[tool.ruff]\nfix = true", {"corp": "9.0"}),
        (PINNED.format(name="Corp"), {"corp": "1.0", "dep": "2.0"}),
        ('[[tool.uv.index]]\nurl = "PRIVATE"', {"corp": "1.0", "dep": "0.5"}),
        ('[[tool.uv.index]]\nurl = "PRIVATE"\ndefault = true', {"corp": "1.0", "dep": "0.5"}),
        ('[tool.uv]\nindex-url = "PRIVATE"', {"corp": "1.0", "dep": "0.5"}),
        ('[tool.uv]\nno-index = true\nfind-links = ["dist"]', {"corp": "3.0"}),
        ('[tool.uv.sources]\ncorp.path = "dist/corp-3.0-py3-none-any.whl"', {"corp": "3.0"}),
        (
            '[tool.uv.sources]\ncorp.url = "PRIVATE/corp/corp-1.0-py3-none-any.whl"',
            {"corp": "1.0", "dep": "2.0"},
        ),
        (
            '[tool.uv]\nconstraint-dependencies = ["dep<2"]' + PINNED.format(name="corp"),
            {"corp": "1.0", "dep": "1.0"},
        ),
    ],
)
def test_a_headers_tables_are_honoured(indexes, tables, expected):
    assert with_header(tables, indexes) == expected


def test_a_headers_source_counts_before_what_is_installed_or_remembered(indexes):
    assert chosen("mdurl") != {"mdurl": "0.0.1"}
    assert with_header(PINNED.format(name="mdurl"), indexes, "mdurl") == {"mdurl": "0.0.1"}


def test_a_headers_tables_add_to_the_settings_of_the_current_folder(indexes, tmp_path):
    (tmp_path / "uv.toml").write_text(f'[[index]]\nurl = "{indexes.private}"\n')
    assert with_header('[tool.uv]\nprerelease = "allow"', indexes)["corp"] == "1.0"


@pytest.mark.parametrize(
    "tables",
    [
        '[tool.uv]\nindex-ur = "PRIVATE"',
        '[tool.uv]\nresolution = "typo"\n[[tool.uv.index]]\nurl = "PRIVATE"',
        '[tool.uv]\nindex = "PRIVATE"',
        '[tool.uv.sources]\ncorp = { index = "undefined" }',
        '[tool.uv.sources]\ncorp = { path = "dist" }',
        '[tool.uv.sources]\ncorp = "PRIVATE"',
    ],
)
def test_tables_that_cannot_be_honoured_are_refused(indexes, tmp_path, tables):
    (tmp_path / "uv.toml").write_text(f'[[index]]\nurl = "{indexes.public}"\ndefault = true\n')
    with pytest.raises(UsageError) as refusal:
        with_header(tables, indexes)
    assert SECRET not in str(refusal.value)


@pytest.fixture
def pip_conf(indexes, tmp_path, monkeypatch):
    """The file that pip reads last. Its index is the default one, for a start."""
    monkeypatch.delenv("PIP_INDEX_URL")
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", (tmp_path / "job").as_uri())  # not this machine's
    monkeypatch.setenv("PIP_CONFIG_FILE", str(path := tmp_path / "pip.conf"))
    path.write_text(f"[global]\nindex-url = {indexes.public}\n")
    return path


@pytest.mark.parametrize(
    "text",
    [
        "[global]\n--index-url = URL",
        "\ufeff[global]\r\nIndex_URL: URL\r\n",
        "[global]\npypi-url = URL",
        "[install]\nindex-url = URL\n[global]\nindex-url = file:///missing",
        "[global]\nindex-url = URL\n[install]\nindex-url =\n[download]\nindex-url = file:///missing",
    ],
)
def test_pips_index_is_used_however_it_is_written(indexes, pip_conf, text):
    pip_conf.write_text(text.replace(" URL", f" {indexes.private}"))
    assert chosen("corp")["corp"] == "1.0"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("index-url = URL", "utf-8"),
        ("[global]\nindex-url = URL\nindex-url = URL", "utf-8"),
        ("[global]\nURL\nstray", "utf-8"),
        ("[global]\nindex-url = URL", "utf-16"),
    ],
)
def test_a_file_that_pip_refuses_is_refused_even_after_an_earlier_choice(
    indexes, pip_conf, text, encoding
):
    assert chosen("corp") == {"corp": "9.0"}
    pip_conf.write_text(text.replace("URL", indexes.private), encoding)
    with pytest.raises(UsageError, match=r"(?s)pip's configuration.*pip\.conf") as refusal:
        chosen("corp")
    assert SECRET not in str(refusal.value)


def test_pips_files_rank_as_in_pip(tmp_path, monkeypatch):
    pytest.importorskip("pip")
    places = {"XDG_CONFIG_DIRS": "shared", "HOME": "home", "XDG_CONFIG_HOME": "user"}
    for variable, folder in places.items():
        monkeypatch.setenv(variable, str(tmp_path / folder))
    monkeypatch.delenv("PIP_CONFIG_FILE", raising=False)
    keys = ["a-a", "b_b", "--c-c", "d-d"]
    for rank, folder in enumerate(["shared/pip", "home/.pip", "user/pip", "home/.config/pip"]):
        (tmp_path / folder).mkdir(parents=True)
        lines = [f"{key} = {folder}" for key in keys[rank:]]
        (tmp_path / folder / "pip.conf").write_text("\n".join(["[global]", *lines]))
    listed = subprocess.check_output([sys.executable, "-m", "pip", "config", "list"], text=True)
    for key in ("a-a", "b-b", "c-c", "d-d"):
        assert f"global.{key}={pip_settings()[key]!r}" in listed


@pytest.mark.parametrize("file", ["pip.conf", "uv.toml", "pyproject.toml"])
def test_a_choice_does_not_outlast_the_naming_of_another_index(indexes, pip_conf, tmp_path, file):
    text = {
        "pip.conf": "[global]\nindex-url = {}",
        "uv.toml": 'index-url = "{}"',
        "pyproject.toml": '[tool.uv]\nindex-url = "{}"',
    }[file]
    assert chosen("corp") == {"corp": "9.0"}
    (tmp_path / file).write_text(text.format(indexes.private.replace(SECRET, "wrong")))
    with pytest.raises(UsageError):
        chosen("corp")
    (tmp_path / file).write_text(text.format(indexes.private))
    assert chosen("corp")["corp"] == "1.0"


def test_pips_folders_of_wheels_add_to_those_of_uv(indexes, tmp_path, monkeypatch):
    (tmp_path / "uv.toml").write_text('no-index = true\nfind-links = ["private/corp"]')
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "private" / "dep"))
    monkeypatch.chdir(tmp_path / "job")
    assert chosen("corp") == {"corp": "1.0", "dep": "0.5"}


@pytest.mark.parametrize(
    "text",
    [
        "corp @ http://bob:SECRET@HOST/corp/corp-7.0-py3-none-any.whl",
        "corp @ http://SECRET@HOST/corp/corp-7.0-py3-none-any.whl",
        "corp @ http://HOST/corp/corp-7.0-py3-none-any.whl?token=SECRET",
        "corp @ http://HOST/SECRET/corp-7.0-py3-none-any.whl",
        "corp @ http://bob:SECRET@HOST/corp/corp-7.0-cp38-cp38-win32.whl",
        'corp @ http://bob:a"SECRET@HOST/corp/corp-7.0-py3-none-any.whl',
        "corp @ http://bob:a@SECRET@HOST/corp/corp.whl",
        "http://bob:SECRET@HOST/corp/corp-1.0-py3-none-any.whl",
        "corp @ http://bob:my SECRET@HOST/corp/corp-1.0-py3-none-any.whl",
    ],
)
def test_no_refusal_shows_a_secret(indexes, text):
    with pytest.raises(UsageError) as refusal:
        chosen(text.replace("SECRET", SECRET).replace("HOST", indexes.private.partition("@")[2]))
    assert SECRET not in str(refusal.value)


@pytest.mark.parametrize("odd", [*"\"'@/?#\\:%", " ", "@a/", "\xe9"])
def test_a_url_is_cut_to_its_host_whatever_its_secrets_hold(odd):
    token = odd.strip(" @")
    url = f"https://bob:a{odd}{SECRET}@pypi.example:8443/a{token}{SECRET}.whl"
    for text in (f"corp @ {url}", json.dumps({"index": [{"url": url}]})):
        assert without_secrets(text).partition("://")[2] == "pypi.example:8443/****"


def test_a_wheel_that_its_server_lacks_is_not_blamed_on_the_host(indexes):
    with pytest.raises(UsageError, match=r"(?s)^the packages could not be fetched.*404"):
        chosen(f"corp @ {indexes.public}/corp/corp-7.0-py3-none-any.whl")
