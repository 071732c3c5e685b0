"""Ansible's own program, wherever the tests' Python has it installed."""

import importlib.util
import sys

from tests.support.tiers import require


def install_ansible_inventory(folder):
    require("Ansible", importlib.util.find_spec("ansible"), "pip install ansible-core")
    program = folder / "ansible-inventory"
    home = f'ANSIBLE_HOME="{folder}/ansible"'
    program.write_text(f'#!/bin/sh\n{home} exec "{sys.executable}" -m ansible inventory "$@"\n')
    program.chmod(0o755)
