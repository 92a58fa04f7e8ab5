"""The operator's commands, before a real master."""

import json
import shutil

from support.releases import each_release


@each_release()
def test_a_site_is_examined_lost_and_restored(make_site, tmp_path, release):
    site = make_site(release).start()
    minion = site.admit(site.minion())
    status = json.loads(site.front.command("status", "--json").stdout)
    assert (status["keys"]["accepted"], status["master"]["passing"]) == (1, None)
    findings = json.loads(site.front.command("doctor", "--json").stdout)["findings"]
    levels = {(finding["check"], finding["level"]) for finding in findings}
    for check in ("daemon", "engine", "files", "keys", "back_port"):
        assert {level for name, level in levels if name == check} == {"ok"}, findings

    backup = tmp_path / "backup.tar.gz"
    taken = json.loads(site.front.command("backup", backup, "--json").stdout)
    assert taken["warnings"] == []
    minion.stop()
    site.front.terminate()
    site.stop_master()
    for folder in (site.master.pki_dir, site.root / "var/lib/saltgate"):
        shutil.rmtree(folder)

    site.front.command("restore", backup, "--signed-by", taken["signed_by"], "-y")
    site.start()
    site.reach(minion.start())
    site.assert_saltgate_answered()
