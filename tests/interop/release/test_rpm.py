"""The RPM: its binaries on a real glibc 2.28, and its scripts under a real rpm and systemd."""

import os
import re
import shutil
from pathlib import Path

import pytest

from support.debian import COMPILE_TIME, DebianHost, build_package, need
from support.gate import BINARY, Saltgate
from support.on_host import RELEASE, sign_in
from support.process import REPOSITORY, run

pytestmark = pytest.mark.slow

BUILD_RPM = REPOSITORY / "packaging/build-rpm"
OLD_GLIBC = REPOSITORY / "packaging/with-glibc-2.28"
SETTINGS = "/etc/saltgate/saltgate.toml"
ALONE = "saltgate-alone.service"

# Debian's rpm knows of nothing that is installed. This tells it what RHEL 8 would have.
BASE_SPEC = """
Name: base
Version: 1
Release: 1
Summary: base
License: none
Provides: /bin/sh nftables shadow-utils rtld(GNU_HASH) {libraries}
%description
%files
"""


@pytest.fixture(scope="module", autouse=True)
def _tools():
    need(rpmbuild="rpm", cpio="cpio")


@pytest.fixture(scope="module")
def binaries():
    """`SALTGATE_TEST_RPM_BINARIES=target/glibc-2.28/release` tries the package as it ships."""
    if ready := os.environ.get("SALTGATE_TEST_RPM_BINARIES"):
        return REPOSITORY / ready
    target = BINARY.parents[1] / "glibc-2.28"
    build = ("cargo", "build", "--locked", "--workspace", "--target-dir", target)
    run(OLD_GLIBC, *build, cwd=REPOSITORY, timeout=COMPILE_TIME)
    return target / "debug"


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    """A folder with glibc 2.28 and libgcc, and nothing else."""
    folder = tmp_path_factory.mktemp("glibc") / "lib64"

    def ask_compiler(flag):
        return Path(run(OLD_GLIBC, "sh", "-c", f"$CC {flag}", timeout=COMPILE_TIME).stdout.strip())

    shutil.copytree(ask_compiler("-print-sysroot") / "lib64", folder, symlinks=True)
    shutil.copy(ask_compiler("-print-file-name=libgcc_s.so.1"), folder)
    return folder


@pytest.fixture(scope="module")
def packages(tmp_path_factory, binaries):
    command = (BUILD_RPM, "--binaries", binaries, "--output", tmp_path_factory.mktemp("packages"))
    return [
        Path(run(*command, "--revision", revision, "--compression", compression).stdout.strip())
        for revision, compression in ((1, "none"), (2, "gzip"))
    ]


@pytest.fixture(scope="module")
def root(tmp_path_factory, packages):
    folder = tmp_path_factory.mktemp("unpacked")
    run("sh", "-c", 'rpm2cpio "$0" | cpio --extract --make-directories', packages[0], cwd=folder)
    return folder


def test_a_real_minion_signs_in_on_glibc_2_28(owned, tmp_path, make_minion, root, libraries):
    loader = (libraries / "ld-2.28.so", "--inhibit-cache", "--library-path", libraries)
    assert "release version 2.28" in run(*loader, libraries / "libc.so.6").stdout

    class OnOldGlibc(Saltgate):
        def spawn(self, _, *arguments):
            super().spawn("env", "LD_BIND_NOW=1", *loader, root / "usr/bin/saltgate", *arguments)

    gate = owned(OnOldGlibc(tmp_path / "gate")).start(auto_accept=True)
    make_minion(RELEASE, gate).start().assert_signs_in(gate)
    fleet = ("--target", f"{gate.host}:{gate.port}", "--minions", 3, "--json")
    assert re.search(r'"signed_in": ?3\b', run(*loader, root / "usr/bin/loadgen", *fleet).stdout)
    maps = Path(f"/proc/{gate.process.pid}/maps").read_text()
    assert {Path(path).parent for path in re.findall(r"/\S+\.so\S*", maps)} == {libraries}


def test_it_holds_what_the_debian_package_holds(tmp_path, binaries, packages, root):
    run("dpkg-deb", "--extract", build_package(tmp_path, "--binaries", binaries), tmp_path / "deb")

    def files(folder):
        found = (path for path in folder.rglob("*") if path.is_file())
        return {str(path.relative_to(folder)): path.read_bytes() for path in found}

    ours, theirs = files(root), files(tmp_path / "deb")
    assert {name for name in ours | theirs if ours.get(name) != theirs.get(name)} == {
        "usr/share/doc/saltgate/copyright",
        "usr/share/licenses/saltgate/LICENSE",
        *(
            f"usr/share/zsh/{folder}/_{name}"
            for folder in ("site-functions", "vendor-completions")
            for name in ("saltgate", "loadgen")
        ),
    }
    assert b"/usr/share/licenses/saltgate/LICENSE" in ours["usr/share/doc/saltgate/copyright"]
    listing = run("rpm", "--dbpath", tmp_path, "-qlvp", packages[0]).stdout.splitlines()
    assert {(words[0], *words[2:4]) for words in map(str.split, listing)} == {
        (mode, "root", "root") for mode in ("drwxr-xr-x", "-rwxr-xr-x", "-rw-r--r--")
    }


@pytest.fixture
def host(owned, tmp_path, tmp_path_factory, packages, libraries):
    folder = tmp_path_factory.mktemp("base")
    provided = run("/usr/lib/rpm/elfdeps", "--provides", *libraries.iterdir()).stdout.split()
    (folder / "base.spec").write_text(BASE_SPEC.format(libraries=" ".join(provided)))
    places = (f"--define=_topdir {folder}", f"--define=_dbpath {folder}/database")
    run("rpmbuild", "-bb", *places, folder / "base.spec")
    host = owned(DebianHost(tmp_path, folder, packages[0].parent)).boot()
    refused = host.run("rpm", "--install", packages[0], check=False).stderr
    assert "nftables is needed" in refused
    assert "libc.so.6(GLIBC_2.28)(64bit) is needed" in refused
    host.run("rpm", "--install", *folder.glob("RPMS/*/*.rpm"))
    return host


def rpm(host, *arguments):
    done = host.run("rpm", *arguments)
    assert "failed" not in done.stderr.lower()
    return done.stdout


def test_the_state_survives_upgrade_and_removal(host, packages):
    assert "saltgate is not started" in rpm(host, "--install", packages[0])
    assert rpm(host, "--verify", "saltgate") == ""
    assert (host.state(ALONE), host.show(ALONE, "UnitFileState")) == ("inactive", "disabled")
    host.write(SETTINGS, "auto_accept = true\n")
    host.systemctl("enable", "--now", "saltgate-alone.socket", ALONE)
    sign_in(host, seed=1)
    key = host.path("/var/lib/saltgate/master.pem").read_text()

    # From here on only stored keys get in.
    host.write(SETTINGS, "# edited\n")
    before = host.show(ALONE, "MainPID"), host.show("saltgate-alone.socket", "InvocationID")
    assert rpm(host, "--upgrade", packages[1]) == ""
    assert rpm(host, "--query", "--queryformat=%{RELEASE}", "saltgate") == "2"
    assert (host.state(ALONE), host.show(ALONE, "UnitFileState")) == ("active", "enabled")
    assert host.show(ALONE, "MainPID") != before[0]
    assert host.show("saltgate-alone.socket", "InvocationID") == before[1]
    assert host.state("saltgate.service") == "inactive"
    assert host.path(SETTINGS).read_text() == "# edited\n"
    sign_in(host, seed=1)

    assert "/var/lib/saltgate is kept" in rpm(host, "--erase", "saltgate")
    assert host.state(ALONE) == host.state("saltgate-alone.socket") == "inactive"
    assert host.run("find", "/usr", "/etc/systemd", "-name", "*saltgate*").stdout == ""
    assert host.path(f"{SETTINGS}.rpmsave").read_text() == "# edited\n"

    rpm(host, "--install", packages[1])
    host.systemctl("start", ALONE)
    sign_in(host, seed=1)
    assert host.path("/var/lib/saltgate/master.pem").read_text() == key


def test_removal_opens_a_port_that_the_redirect_held_closed(host, packages):
    rpm(host, "--install", packages[0])
    host.write("/etc/salt/master", "auto_accept: true\n")
    host.write(SETTINGS, "max_accepted_keys = 10\n")
    host.run("saltgate", "salt-setup", "--salt-config", "/etc/salt", "-y")
    host.systemctl("enable", "--now", "saltgate-redirect")
    host.systemctl("stop", "saltgate-redirect")
    assert "saltgate_4506" in host.run("nft", "list tables").stdout
    rpm(host, "--erase", "saltgate")
    assert host.run("nft", "list tables").stdout == ""


@pytest.mark.parametrize("name", ["saltgate", "loadgen"])
@pytest.mark.parametrize(
    ("compiler", "said"),
    [
        (["cc"], r"needs GLIBC_2\.3\d, but RHEL 8 has glibc 2\.28"),
        ([OLD_GLIBC, "sh", "-c", '$CC -Wl,-rpath,/opt "$@"', "sh"], "looks for libraries in"),
    ],
)
def test_a_binary_that_rhel_8_cannot_run_is_refused(tmp_path, binaries, name, compiler, said):
    run(*compiler, "-xc", "-", "-o", tmp_path / name, stdin="int main() {}")
    [other] = {"saltgate", "loadgen"} - {name}
    (tmp_path / other).symlink_to(binaries / other)
    done = run(BUILD_RPM, "--binaries", tmp_path, "--output", tmp_path / "out", check=False)
    assert done.returncode == 1
    assert re.search(f"/{name} {said}", done.stderr)
    assert not (tmp_path / "out").exists()
