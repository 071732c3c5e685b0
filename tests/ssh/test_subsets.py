"""Every way in takes some of an inventory's hosts, and leaves the others alone."""

import json
import shutil

import sshmr
from tests.support.ansible import install_ansible_inventory
from tests.support.sshd import USER


def test_each_command_and_the_library_take_a_group(make_site):
    site = make_site(3, {"shuffle": "relay"})
    for number, name in enumerate(site.cluster.names):
        site.put(number, "a", f"{name}\n")
    (groups := site.root / "groups.yaml").write_text(
        site.inventory.read_text() + "groups: {odd: [node1, node3]}\n"
    )
    site.inventory, chosen, odd = None, ("-c", groups, "-H", "@odd"), ["node1", "node3"]

    assert sorted(site.run(*chosen, "-i", "in", "--mapper", "cat").lines) == odd
    assert sorted(line[:5] for line in site.sshmr("grep", *chosen, "node", "in/*").lines) == odd
    hosts = json.loads(site.sshmr("check", *chosen, "--json").stdout)["hosts"]
    assert [host["name"] for host in hosts] == odd
    result = sshmr.run(cluster=groups, hosts=["@odd"], input="in", aggregate="count")
    assert dict(result.pairs) == dict.fromkeys(odd, 1)
    assert site.cluster.servers[1].logged("Connection from") == 0


def test_a_job_on_an_ansible_inventory(make_site):
    site = make_site(2)
    # Ansible has no variable for a configuration file, so an ssh on PATH brings the tests' own.
    wrapper = f'#!/bin/sh\nexec {shutil.which("ssh")} -F {site.cluster.ssh_config} "$@"'
    (ssh := site.write("bin/ssh", wrapper)).chmod(0o755)
    install_ansible_inventory(ssh.parent)
    site.env["PATH"] = f"{ssh.parent}:{site.env['PATH']}"
    hosts = [f"{server.name} ansible_port={server.port}" for server in site.cluster.servers]
    shared = f"ansible_host=127.0.0.1\nansible_user={USER}"
    key = f"ansible_private_key_file={site.cluster.identity_file}"
    lines = ["desktop ansible_connection=winrm", "[web]", *hosts, "[web:vars]", shared, key]
    site.inventory, inventory = None, site.write("hosts.ini", "\n".join(lines))

    job = ("run", "-c", inventory, "--source", "echo", "--mapper", "echo $SSHMR_HOST")
    assert sorted(site.sshmr(*job, "-H", "@web").lines) == site.cluster.names
    assert "ansible_connection=winrm" in site.sshmr(*job, status=2).stderr
