"""Choosing hosts from an inventory: sshmr's own, and Ansible's through the real program."""

import os

import pytest

from sshmr.errors import UsageError
from sshmr.inventory import Host, choose_cluster, read_inventory
from tests.support.ansible import install_ansible_inventory

OURS = """
hosts: ["web[01-03]", db1, {name: db2, user: dba}]
groups:
  web: web[01-03]
  db: [db1, DB2]
  front: "@web, @front"
  empty:
"""
INI = """
; a comment
lone ansible_host=127.0.0.1 ansible_port=2222 ansible_python_interpreter=auto_silent
[web]
web[01:03] ansible_user=deploy
[db]
db-[a:b]:2200 ansible_ssh_private_key_file=keys/db
[empty]
[prod:children]
web
db
empty
[prod:vars]
ansible_python_interpreter=/opt/python
ansible_ssh_pipelining=true
ansible_become=false
"""
YAML = """
---
all:  # a comment
  hosts:
    lone: {ansible_host: 127.0.0.1, ansible_port: 2222, ansible_python_interpreter: auto_silent}
  children:
    prod:
      vars: {ansible_python_interpreter: /opt/python, ansible_connection: ssh}
      children:
        empty:
        web:
          hosts:
            web[01:03]: {ansible_user: deploy}
        db:
          hosts:
            db-[a:b]: {ansible_port: 2200, ansible_private_key_file: keys/db}
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(text, name="inventory"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


@pytest.fixture
def ansible(tmp_path, monkeypatch):
    install_ansible_inventory(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")


def names(cluster):
    return " ".join(host.name for host in cluster.hosts)


def refusal(call, *arguments):
    with pytest.raises(UsageError) as caught:
        call(*arguments)
    return str(caught.value)


@pytest.mark.parametrize(
    ("chosen", "expected"),
    [
        ("@db", "db1 db2"),
        ("db2, WEB[02-03]", "web02 web03 db2"),
        ("@front @web web01", "web01 web02 web03"),
        ("@all", "web01 web02 web03 db1 db2"),
        ("@empty,db1", "db1"),
    ],
)
def test_hosts_and_groups_are_chosen_once_each_in_the_inventory_s_order(write, chosen, expected):
    assert names(choose_cluster(write(OURS), chosen)) == expected


def test_a_chosen_host_keeps_its_settings(write):
    cluster = choose_cluster(path := write(OURS), "db2")
    assert cluster.hosts == (Host("db2", user="dba"),)
    assert cluster.named_by == f"-c {path} -H db2"


@pytest.mark.parametrize(
    ("chosen", "words"),
    [
        ("@wbe", "did you mean @web?"),
        ("web[01-04]", "has no host web04"),
        ("@empty", "there is no host in @empty"),
        ("root@db1", "cannot give db1 a user"),
        ("", "no host is named"),
    ],
)
def test_a_wrong_choice(write, chosen, words):
    assert words in refusal(choose_cluster, write(OURS), chosen)


def test_a_group_needs_an_inventory():
    assert "-c FILE" in refusal(choose_cluster, None, "@web")


def test_groups_alone_list_the_hosts(write):
    path = write("groups:\n  a: me@n[1-2]\n  b: [n2, n3]\ndefaults: {user: you}")
    users = [(host.name, host.user) for host in choose_cluster(path, None).hosts]
    assert users == [("n1", "me"), ("n2", "me"), ("n3", "you")]


@pytest.mark.parametrize(
    ("groups", "words"),
    [
        ("{a: n3}", "has no host n3"),
        ("{a: '@b'}", "has no group @b"),
        ("{a: n1, a: n2}", "repeated"),
        ("{all: n1}", "cannot be named"),
        ("[n1]", "name: hosts"),
        ("{a: {hosts: n1}}", "single value"),
    ],
)
def test_a_mistake_in_a_group_has_its_line(write, groups, words):
    error = refusal(read_inventory, write(f"hosts: [n1, n2]\ngroups: {groups}"))
    assert words in error
    assert "line 2" in error


@pytest.mark.parametrize("text", [INI, YAML], ids=["ini", "yaml"])
def test_an_ansible_inventory(ansible, write, tmp_path, text):
    inventory = read_inventory(write(text))
    key = str(tmp_path / "keys/db")
    assert set(inventory.choose().hosts) == {
        Host("lone", "127.0.0.1", 2222),
        *(Host(f"web0{n}", user="deploy", python="/opt/python") for n in (1, 2, 3)),
        *(Host(f"db-{n}", port=2200, identity_file=key, python="/opt/python") for n in "ab"),
    }
    assert names(inventory.choose("@prod")) == "db-a db-b web01 web02 web03"
    assert names(inventory.choose("@ungrouped,web[01-02]")) == "lone web01 web02"
    assert "no host in" in refusal(inventory.choose, "@empty")


def test_a_folder_with_group_variables_and_a_script(ansible, write, tmp_path):
    (tmp_path / "prod/group_vars").mkdir(parents=True)
    write("ansible_user: ops", "prod/group_vars/cloud.yml")
    listing = '{"cloud": ["c1"], "_meta": {"hostvars": {"c1": {"ansible_host": "::1"}}}}'
    (script := write(f"#!/bin/sh\necho '{listing}'", "prod/cloud")).chmod(0o755)
    for path in (script, script.parent):
        assert choose_cluster(path, "@cloud").hosts == (Host("c1", "::1", user="ops"),)


def test_a_variable_that_cannot_be_honoured_is_refused_if_its_host_is_chosen(ansible, write):
    settings = [
        "ansible_connection=winrm",
        "ansible_connection=local",
        "ansible_ssh_common_args='-J gate'",
        "ansible_ssh_executable=/opt/ssh",
        "ansible_password=sesame",
        "ansible_become=yes",
        "ansible_user='{{ admin }}'",
        "ansible_host=-oProxyCommand",
        "ansible_port=0",
    ]
    lines = [f"h{number} {setting}" for number, setting in enumerate(settings)]
    inventory = read_inventory(write("\n".join(["good", *lines])))
    assert names(inventory.choose("good")) == "good"
    for number, setting in enumerate(settings):
        error = refusal(inventory.choose, f"h{number}")
        assert setting.split("=")[0] in error
        assert "sesame" not in error
    assert "ansible_connection" in refusal(inventory.choose)


def test_ansible_s_complaint_is_shown(ansible, write):
    assert "key=value" in refusal(read_inventory, write("[web]\nweb1 oops"))


def test_a_missing_ansible_is_named(write, monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    assert "pip install ansible-core" in refusal(read_inventory, write(INI))
