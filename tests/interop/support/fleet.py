"""Two real masters with one key, which share a database."""

import shutil

from support.link import Link
from support.process import free_port

RULES = """rotation_merge_seconds = 0
[[rule]]
action = "accept"
id = ["loadgen-*", "guest*"]
"""


class Fleet:
    def __init__(self, make_site, server, releases):
        self.server, self.database = server, server.database()
        # A minion that checks its connections tells its masters apart by their addresses alone.
        ports = {"ret_port": free_port(), "publish_port": free_port()}
        self.publish_port = ports["publish_port"]
        self.sites = [
            make_site(release, id=f"salt{number}", interface=f"127.0.0.{number}", **ports)
            for number, release in enumerate(releases, 2)
        ]
        first, second = self.sites
        first.start_master()
        first.master.wait_until("its key", (first.master.pki_dir / "master.pub").exists)
        for name in ("master.pem", "master.pub"):
            shutil.copy(first.master.pki_dir / name, second.master.pki_dir)
        second.start_master()
        for site in self.sites:
            site.links = [site.own(Link(port)) for port in server.ports]
            url = server.url(self.database.name, ports=[link.port for link in site.links])
            site.front.store = ("--store", url)
            site.front.config.write_text(RULES)
            site.front.command("store move-in")
            site.front.start().wait_until_answering()

    def rows(self):
        return set(self.database.sql("SELECT state || '/' || id FROM saltgate.keys").split())

    def minion(self, name, release, **settings):
        masters = [site.front.host for site in self.sites]
        # Without this, a 3007 minion starts anew each second once a master has restarted.
        settings["publish_port"] = self.publish_port
        return self.sites[0].minion(name, release, master=masters, **settings)
