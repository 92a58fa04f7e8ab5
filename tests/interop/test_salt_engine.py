"""The engine that salt-setup installs, inside a real master."""

import contextlib
import json
import socket
import stat

from support.client import Connection, SignIn, oaep, unpack
from support.gate import BINARY
from support.keys import private_key
from support.process import PATIENCE, REPOSITORY, Daemon, free_port, run
from support.releases import each_release, program

MAX_CLIENTS = 64

USERS_ENGINE = """
import pathlib, time

def start(path):
    pathlib.Path(path).touch()
    time.sleep(600)
"""


class Client(contextlib.ExitStack):
    def __init__(self, path):
        super().__init__()
        self.socket = self.enter_context(socket.socket(socket.AF_UNIX))
        self.socket.connect(str(path))
        self.socket.settimeout(PATIENCE)
        self.stream = self.enter_context(self.socket.makefile("rb"))
        self.hello = self.stream.readline()

    def keys(self, count=1):
        self.socket.sendall(b"?" * count)
        return self.stream.read(76 * count)


def key_from_sign_in(master):
    key = private_key("minion")
    with Connection(master.port) as connection:
        reply = connection.exchange(SignIn(master.public_pem(), "web1", key).message)
    return key.decrypt(unpack(reply["load"])["aes"], oaep("OAEP-SHA1"))


def salt_setup(master, *flags):
    return run(BINARY, "salt-setup", "--salt-config", master.root, *flags).stdout


@each_release("3008.7")
def test_engine_serves_the_live_key_and_dies_with_its_master(release, make_master, tmp_path):
    (tmp_path / "mine.py").write_text(USERS_ENGINE)
    mine = {"engines": [{"mine": {"path": f"{tmp_path}/ran"}}], "engines_dirs": [str(tmp_path)]}
    master = make_master(
        release, auto_accept=True, signing_key_pass="hunter2", loop_interval=1, **mine
    )
    master.port = free_port()
    salt_setup(master, "--master-port", master.port, "-y")
    path = master.root / "s/saltgate.ipc"
    master.start().wait_until("both engines", lambda: path.exists() and (tmp_path / "ran").exists())
    assert stat.S_IMODE(path.stat().st_mode) == 0o600

    with Client(path) as client:
        hello = json.loads(client.hello)
        assert (hello["version"], hello["salt"], hello["id"]) == (1, release, "testmaster")
        assert b"hunter2" not in client.hello
        assert hello["can_hurry"] is True
        assert json.loads(salt_setup(master, "--compare", json.dumps(hello)))["differences"] == []

        first = key_from_sign_in(master)
        assert client.keys() == first

        with contextlib.ExitStack() as stack:
            others = [stack.enter_context(Client(path)) for _ in range(MAX_CLIENTS)]
            assert [bool(other.hello) for other in others] == [True] * (MAX_CLIENTS - 1) + [False]
            # More answers than a socket holds, to a client that is not reading yet.
            others[0].socket.sendall(b"?" * 20_000)
            assert [client.keys() for _ in range(200)] == [first] * 200
            assert others[0].stream.read(76 * 20_000) == first * 20_000

        master.key("-d", "web1", "-y")
        master.wait_until("a rotation", lambda: client.keys() != first)
        second = key_from_sign_in(master)
        assert client.keys() == second

        master.process.kill()
        master.process.wait(PATIENCE)
        assert client.stream.read() == b"", "it hangs up without being asked"

    assert first.decode() not in master.log()
    assert second.decode() not in master.log()

    salt_setup(master, "--undo", "-y")
    assert not (master.root / "saltgate").exists()


# The engine under a bare parent, since a cluster does not start without peers.
IN_A_CLUSTER = """
import multiprocessing, runpy, sys
opts = {"__role": "master", "id": "m", "cluster_id": "c", "sock_dir": sys.argv[2]}
engine = runpy.run_path(sys.argv[1], {"__opts__": opts})
import salt.master
salt.master.SMaster.secrets["aes"] = {"secret": multiprocessing.Array("c", b"k" * 76)}
salt.master.SMaster.secrets["cluster_aes"] = {"secret": multiprocessing.Array("c", b"c" * 76)}
multiprocessing.get_context("fork").Process(target=engine["start"]).start()
"""


def test_a_new_engine_has_a_new_socket_and_in_a_cluster_gives_that_key(owned, tmp_path_factory):
    folder = tmp_path_factory.mktemp("engine")
    path = folder / "saltgate.ipc"
    with socket.socket(socket.AF_UNIX) as earlier:
        earlier.bind(str(path))
    inode = path.stat().st_ino
    parent = owned(Daemon(folder / "log"))
    engine = REPOSITORY / "config/engine/saltgate.py"
    parent.spawn(program("3008.7", "python"), "-c", IN_A_CLUSTER, engine, folder)
    parent.wait_until("a new socket", lambda: path.stat().st_ino != inode)
    with Client(path) as client:
        assert json.loads(client.hello)["settings"]["cluster_id"] == "c"
        assert client.keys() == b"c" * 76
