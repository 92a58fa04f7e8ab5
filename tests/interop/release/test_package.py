"""What the Debian package holds."""

import gzip
import re

import pytest

from support.debian import build_package
from support.process import REPOSITORY, run


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("package")
    package = build_package(folder)
    listing = run("dpkg-deb", "--contents", package).stdout.splitlines()
    assert {tuple(line.split()[:2]) for line in listing} == {
        (mode, "root/root") for mode in ("drwxr-xr-x", "-rwxr-xr-x", "-rw-r--r--")
    }
    run("dpkg-deb", "--raw-extract", package, folder / "root")
    package.unlink()
    return folder / "root"


def each_command(root, *words):
    """A command and all those under it, each with the flags that its help lists."""
    text = run(root / "usr/bin" / words[0], *words[1:], "-h").stdout
    yield words, re.findall(r"^  (?:-\w, |    )--([\w-]+)", text, re.MULTILINE)
    listed = text.partition("Commands:\n")[2].partition("\n\n")[0]
    for name in re.findall(r"^  (?!help )(\S+)", listed, re.MULTILINE):
        yield from each_command(root, *words, name)


@pytest.mark.parametrize(
    ("name", "sample"), [("saltgate", ("saltgate", "config", "check")), ("loadgen", ("loadgen",))]
)
def test_every_command_and_flag_is_in_the_man_pages_and_completions(root, name, sample):
    share, commands = root / "usr/share", dict(each_command(root, name))
    assert len(commands[sample]) > 1
    pages = {path.name for path in (share / "man/man1").glob(f"{name}*")}
    assert pages == {"-".join(words) + ".1.gz" for words in commands}
    bash = (share / f"bash-completion/completions/{name}").read_text()
    zsh = (share / f"zsh/vendor-completions/_{name}").read_text()
    fish = (share / f"fish/vendor_completions.d/{name}.fish").read_text()
    for words, flags in commands.items():
        page = gzip.decompress((share / f"man/man1/{'-'.join(words)}.1.gz").read_bytes()).decode()
        assert "RSA back end:" not in page
        for flag in flags:
            assert f"--{flag}" in page.replace("\\-", "-")
            assert f"--{flag}" in bash
            assert f"--{flag}" in zsh
            assert f"-l {flag}" in fish


def test_the_settings_are_a_conffile_and_no_state_belongs_to_the_package(root):
    assert (root / "DEBIAN/conffiles").read_text() == "/etc/saltgate/saltgate.toml\n"
    example = run(root / "usr/bin/saltgate", "config", "example").stdout
    assert (root / "etc/saltgate/saltgate.toml").read_text() == example
    assert not (root / "var").exists()


def test_libraries_and_licences_are_declared(root):
    assert re.search(r"^Depends: libc6 \(>= ", (root / "DEBIAN/control").read_text(), re.MULTILINE)
    notices = (root / "usr/share/doc/saltgate/copyright").read_text()
    assert re.search(r"^==== aws-lc-sys v\S+: LICENSE$", notices, re.MULTILINE)
    assert str(REPOSITORY) not in notices
    run("md5sum", "--check", "--quiet", "DEBIAN/md5sums", cwd=root)


@pytest.mark.parametrize("name", ["saltgate", "saltgate-alone"])
def test_each_service_reports_readiness_and_is_watched_and_confined(root, name):
    lines = (root / f"usr/lib/systemd/system/{name}.service").read_text().splitlines()
    assert {"Type=notify", "WatchdogSec=60", "LimitCORE=0", "NoNewPrivileges=yes"} <= set(lines)
    assert any(line.startswith("ExecStart=/usr/bin/saltgate serve") for line in lines)
    assert (root / f"usr/lib/systemd/system/{name}.socket").exists()


def test_the_redirect_has_a_confined_unit_that_starts_ahead_of_the_master(root):
    lines = (root / "usr/lib/systemd/system/saltgate-redirect.service").read_text().splitlines()
    start = "ExecStart=/usr/bin/saltgate redirect --salt-config /etc/salt"
    assert {start, "Type=notify", "Before=salt-master.service", "NoNewPrivileges=yes"} <= set(lines)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--binaries", "empty"], "has no saltgate"),
        (["--binaries"], "needs a value"),
        (["--revision", "../1"], "a revision is like"),
        (["--compression", "zip"], "unknown compression"),
        (["--fast"], "unknown argument"),
    ],
)
def test_a_mistake_is_named_and_builds_nothing(tmp_path, flags, said):
    command = (REPOSITORY / "packaging/build-deb", "--output", "out", *flags)
    done = run(*command, cwd=tmp_path, check=False)
    assert done.returncode == 1
    assert said in done.stderr
    assert list(tmp_path.iterdir()) == []
