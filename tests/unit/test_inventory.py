import os
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sshmr.errors import UsageError
from sshmr.inventory import (
    Cluster,
    Host,
    cluster_from_hosts,
    fold_hosts,
    load_inventory,
    local_cluster,
)

EXAMPLE = Path(__file__).parents[2] / "cluster.yaml.example"
quick = settings(max_examples=150, derandomize=True, deadline=None, database=None)


@pytest.fixture
def load(tmp_path):
    def load(text):
        path = tmp_path / "cluster.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_inventory(path)

    return load


def names(cluster):
    return [host.name for host in cluster.hosts]


def test_the_example_loads_and_survives_json():
    cluster = load_inventory(EXAMPLE)
    assert len(cluster.hosts) == 22
    assert cluster.hosts[-1] == Host(
        name="big",
        address="192.0.2.7",
        port=2222,
        user="deploy",
        identity_file=os.path.expanduser("~/.ssh/id_ed25519"),
        known_hosts=os.path.expanduser("~/.ssh/known_hosts"),
        peer_address="big.internal:22",
        slots=16,
        python="/opt/python/bin/python3",
        data_dir="/srv/data",
        work_dir="/scratch",
        inputs=("logs/*.gz",),
    )
    assert msgspec.json.decode(msgspec.json.encode(cluster), type=Cluster) == cluster


def test_values_stay_as_typed(load):
    cluster = load("defaults: {user: no, port: 022, data_dir: 1.10}\nhosts: [no, 010, 1.10]")
    assert names(cluster) == ["no", "010", "1.10"]
    assert cluster.hosts[0] == Host("no", port=22, user="no", data_dir="1.10")


def test_the_most_specific_value_wins(load, tmp_path):
    cluster = load(
        "ssh_config: top\n"
        "defaults: {user: all, port: 1, slots: 2, work_dir: /scratch}\n"
        "hosts:\n"
        "  - a\n"
        "  - me@b:2\n"
        "  - {name: c, user: own, ssh_config: ../own, slots: ~, work_dir: ~}\n"
    )
    assert [(h.user, h.port, h.slots, h.work_dir, h.ssh_config) for h in cluster.hosts] == [
        ("all", 1, 2, "/scratch", str(tmp_path / "top")),
        ("me", 2, 2, "/scratch", str(tmp_path / "top")),
        ("own", 1, None, "~", str(tmp_path.parent / "own")),
    ]


def test_anchors_and_merge_keys(load):
    cluster = load("hosts:\n- &a {name: a, slots: 3, user: x}\n- {<<: *a, name: b, user: y}")
    assert cluster.hosts[1] == Host("b", slots=3, user="y")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_typed_on_windows(load, encoding):
    text = "Peer-Auth: Job_Key\r\nHOSTS:\r\n- Name: Web1\r\n  Work Dir: /é\r\n  inputs: a.log\r\n"
    host = Host("Web1", work_dir="/é", inputs=("a.log",))
    assert load(text.encode(encoding)) == Cluster((host,), peer_auth="job-key")


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("hosts:\n- name: a\n  identityfile: k", 3, "did you mean identity_file?"),
        ("hosts: [a]\nshuffle: realy", 2, "did you mean relay?"),
        ("hosts: [a]\nHosts: [b]", 2, "repeated"),
        ("hosts:\n- web[1-3]\n- WEB2", 3, "WEB2 is listed twice"),
        ("hosts:\n- -v", 2, "not a host name"),
        ("hosts:\n- {name: a, address: -v}", 2, "not a host name"),
        ("hosts:\n- {name: a, user: -v}", 2, "not a user name"),
        ("hosts:\n- {name: a, peer_address: '-v:22'}", 2, "not a host name"),
        ("hosts:\n- {name: a, address: 'b:22'}", 2, "port: 22"),
        ("hosts:\n- {name: a, port: 65536}", 2, "not a port"),
        ("hosts:\n- {name: 'a:1', port: 2}", 2, "given twice"),
        ("hosts:\n- {name: a, slots: 0}", 2, "slots cannot be"),
        ("hosts:\n- {name: a, transport: local}", 2, "transport cannot be"),
        ("hosts:\n- {name: a, python: [x]}", 2, "single value"),
        ('hosts:\n- {name: a, python: "x\\ny"}', 2, "control character"),
        ("hosts:\n- name: a[1-2]\n  address: b", 3, "2 hosts share one address"),
        ("hosts:\n- user: a", 2, "no name"),
        ("hosts:\n\t- a", 2, "invalid YAML"),
        ("hosts: [web[1-2]]", 1, "quote"),
        ("hosts: [a]\n---\nhosts: [b]", 2, "single document"),
        ("# nothing", 1, "empty"),
        ("hosts:", 1, "no hosts"),
        ("- a", 1, "key: value"),
        ("- a\n- b", 1, "the keys here are hosts"),
        ("user: me\nhosts: [a]", 1, "unknown key 'user'"),
        ("hosts:\n- name: a\n  shuffle: relay", 3, "unknown key 'shuffle'"),
        ("hosts:\n- name: a\n  hostname: b", 3, "unknown key 'hostname'"),
        ("hosts:\n- name: a\n  password: b", 3, "unknown key 'password'"),
        ("hosts:\n  Web-1:\n    port: 2", 2, "the keys here are name"),
        ("hosts:\n- a\n  port: 2", 3, "`- name: web1`"),
        ("hosts:\n- a\n  slots:4", 2, "slots: needs a space"),
        ("hosts:\n- a[1-6000]\n- b[1-6000]", 3, "more than 10,000"),
        ("hosts:\n- &a {name: a, <<: *a}", 2, "nested too deeply"),
        pytest.param("hosts: " + "[" * 5000, 1, "nest", id="deep"),
        pytest.param("hosts: [&a a" + ",*a" * 10_001 + "]", 1, "many aliases", id="aliases"),
        pytest.param("defaults: {inputs: [" + "a," * 1001 + "]}", 1, "1,000 inputs", id="inputs"),
    ],
)
def test_a_mistake_is_reported_with_its_line_and_fix(load, text, line, words):
    with pytest.raises(UsageError) as caught:
        load(text)
    assert words in str(caught.value)
    assert caught.value.details["file"].endswith(f"cluster.yaml, line {line}")
    assert caught.value.details["next"]


def test_files_that_cannot_be_read(load, tmp_path):
    with pytest.raises(UsageError, match="No such file"):
        load_inventory(tmp_path / "missing.yaml")
    with pytest.raises(UsageError, match="larger than 1 MiB"):
        load("#" * (2 << 20))
    with pytest.raises(UsageError, match="UTF-8"):
        load("hosts: [é]".encode("latin-1"))


def test_merges_of_merges_do_not_multiply(load):
    levels = [
        f"- &n{n} {{name: n{n}, <<: [{', '.join([f'*n{n - 1}'] * 30)}]}}" for n in range(1, 12)
    ]
    cluster = load("\n".join(["hosts:", "- &n0 {name: n0, slots: 5}", *levels]))
    assert cluster.hosts[-1] == Host("n11", slots=5)


def test_a_host_list():
    assert cluster_from_hosts("w[09-10, 3], me@corp@db:2222 ::1,[::2]:22,r[1-2]n[1-3/2]").hosts == (
        *map(Host, ["w3", "w09", "w10"]),
        Host("db:2222", "db", 2222, "me@corp"),
        Host("::1"),
        Host("[::2]:22", "::2", 22),
        *map(Host, ["r1n1", "r1n3", "r2n1", "r2n3"]),
    )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (" , ", "no host"),
        ("a,a", "twice"),
        ("web[3-1]", "not a range"),
        ("web[a-c]", "not a range"),
        ("web[01-100]x[001-02]", "not a range"),
        ("web[1-3", "not a host name"),
        ("a;b", "not a host name"),
        ("a:", "not a port"),
        ("web[1-999999999]", "more than 10,000"),
        ("a[1-999]b[1-999]", "more than 10,000"),
        ("me:secret@a", "password"),
    ],
)
def test_a_bad_host_list(text, words):
    with pytest.raises(UsageError, match=words) as caught:
        cluster_from_hosts(text)
    assert "secret" not in str(caught.value)


def test_folding():
    assert fold_hosts(["web07", "web03", "web07"]) == "web[03,07]"
    assert fold_hosts(["a1", "[::1]:22", "a2", "@x"]) == "a[1-2],@x,[::1]:22"
    assert fold_hosts([]) == ""


@quick
@given(st.sets(st.from_regex(r"(web|db)[0-9]{1,3}(\.r[0-9])?", fullmatch=True), min_size=1))
def test_folded_names_expand_to_the_same_hosts(hosts):
    assert set(names(cluster_from_hosts(fold_hosts(hosts)))) == hosts


@quick
@given(st.lists(st.text("a019-.:[],@!*% é", min_size=1) | st.just("n" + "9" * 30), min_size=1))
def test_odd_names_fold_and_parse_without_a_crash(odd):
    assert fold_hosts(odd)
    try:
        assert cluster_from_hosts(",".join(odd)).hosts
    except UsageError as error:
        assert error.details["next"]


def test_the_local_cluster_works_in_tmpdir(monkeypatch):
    monkeypatch.setenv("TMPDIR", "/fast")
    assert local_cluster().hosts == (
        Host("local", transport="local", python=sys.executable, work_dir="/fast"),
    )
    monkeypatch.delenv("TMPDIR")
    assert local_cluster().hosts[0].work_dir == "/var/tmp"


def test_a_local_run_imports_no_slow_library():
    code = (
        "import sys; from sshmr import inventory; from sshmr.transport import connector\n"
        "connector.Connector(None).open(inventory.local_cluster().hosts[0], ['true']).close()\n"
        "print({'yaml', 'ClusterShell', 'paramiko', 'fabric'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
