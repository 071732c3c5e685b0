"""Functions for executors. They need only the standard library, as on a bare host."""

import os
import time

_state = []


class OwnError(Exception):
    pass


class Trap:
    """Makes a file wherever it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def look_up(key):
    return {}[key]


def fail_in_its_own_way():
    raise OwnError(7)


def wait_for_file(path, number):
    open(os.path.join(os.path.dirname(path), f"ran-{number}"), "w").close()
    while not os.path.exists(path):
        time.sleep(0.01)
    return number


def initialize(value):
    _state.append(value)
    os.environ["STAGE"] = "set"
    os.chdir("/usr")


def state(_):
    return [*_state, os.environ["STAGE"], os.getcwd()]


def return_a_trap(paths):
    with open(paths[1], "a") as runs:
        runs.write("x")
    return Trap(paths[0])


def raise_a_trap(paths):
    raise ValueError(Trap(paths[0]))
