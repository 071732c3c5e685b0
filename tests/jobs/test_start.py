"""A worker starts without installed packages, and loads them for a job that may need them."""

import sshmr


def test_a_python_job_after_a_command_job_finds_installed_packages(tmp_path):
    (lines := tmp_path / "lines").write_text("a\n")

    def mapper(key, value):
        import yaml

        assert callable(exit)  # which site adds, when it sets up the packages
        yield yaml.safe_load(value), 1

    with sshmr.connect() as client:
        assert client.run(input=lines, mapper="cat", aggregate="count").pairs == [("a", 1)]
        assert client.run(input=lines, mapper=mapper).pairs == [("a", 1)]
