"""The manual's examples are run as they are printed."""

import gzip
import os
import re
import subprocess
import sys

import pytest

from tests.support.site import REPOSITORY
from tests.support.wheels import only_from

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("[bd]*/*.md"))]
TRANSCRIPT = re.compile(r"^\$ (.*<<'END'\n(?s:.*?)\nEND|.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (REPOSITORY / page).read_text(), re.M | re.S)


def shell(site, command):
    env = {**site.env, "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    done = subprocess.run(command, shell=True, cwd=site.folder, env=env, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


def test_the_tutorial(local):
    steps = TRANSCRIPT.findall("".join(blocks("docs/tutorial.md", "console")))
    assert len(steps) >= 2
    for command, printed in steps:
        assert shell(local, command) == printed


def test_the_twenty_servers_examples(ssh):
    line = '192.0.2.1 - - [02/Jan/2027:03:04:05 +0000] "GET {} HTTP/1.1" 200 1\n'
    for host in range(3):
        ssh.put(host, "access.log", line.format("/") + line.format(f"/{host}"))
        ssh.put(host, "access.log.2.gz", gzip.compress(line.format("/").encode()))
    job, query = (
        block.replace("-H 'web[01-20]'", f"-c {ssh.inventory}").replace("/var/log/nginx", "in")
        for block in blocks("README.md", "sh")
        if "web[01-20]" in block
    )
    counts = "/\t6\n/0\t1\n/1\t1\n/2\t1\n"
    assert shell(ssh, job) == counts
    assert shell(ssh, query) == "url\thits\tlargest\n" + counts.replace("\n", "\t1\n")


def test_the_sweep_in_the_readme(local):
    [program] = blocks("README.md", "python")
    # A plain install has no numpy, so the results must not need it.
    check = "import sys; assert 'numpy' not in sys.modules\n"
    check += "assert peaks == [trial(seed) for seed in range(200)]"
    local.write("sweep.py", program.replace('hosts="lab[1-8]", ', "") + check)
    shell(local, "python sweep.py")


def test_the_way_from_a_notebook_to_a_data_frame(make_site):
    site = make_site(2, settings={"python": sys._base_executable})
    site.env.update(only_from(site.folder, site.root / "cache"))
    cells = "\n".join(blocks("docs/library.md", "python"))
    here = cells.replace('hosts="lab[1-8]"', f"cluster={str(site.inventory)!r}")
    assert here != cells
    checks = """
assert walks.to_dict("records") == [walk(setting) for setting in settings]
pd.testing.assert_frame_equal(means, walks.groupby("drift", as_index=False)["end"].mean())
"""
    site.write("notebook.py", here + checks)
    shell(site, "python notebook.py")


def test_the_demo(local):
    recipe = (REPOSITORY / "Makefile").read_text().partition("\ndemo:")[2].split("\n")[1]
    printed = shell(local, f"cd {REPOSITORY} && {recipe.replace('$(BIN)/', '')}")
    assert re.fullmatch(r"the\t\d+\n(\w+\t\d+\n){9}", printed)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPOSITORY)))
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
