"""The operator's commands, in front of a real master."""

import json
import shutil

from support.process import run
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


@each_release()
def test_a_restore_mends_damage_and_keeps_out_what_salt_key_deleted(make_site, tmp_path, release):
    site = make_site(release).start()
    minion = site.admit(site.minion())
    salt_key = site.command("salt-key")
    site.sign_in("gone")
    run(*salt_key, "-a", "gone", "-y")
    backup = tmp_path / "backup.tar.gz"
    site.front.command("backup", backup)
    minion.stop()
    site.front.terminate()
    run(*salt_key, "-d", "gone", "-y")
    site.stop_master()
    (site.master.pki_dir / "minions" / minion.id).write_text("")

    def restore(*flags: str) -> list[str]:
        report = json.loads(site.front.command("restore", backup, "-y", "--json", *flags).stdout)
        assert (report["master_files"], report["kept_master_files"]) == ([], [])
        return list(json.loads(run(*salt_key, "-l", "accepted", "--out=json").stdout)["minions"])

    assert restore() == [minion.id]
    assert restore("--bring-back", "gone") == ["gone", minion.id]
    site.start()
    site.reach(minion.start())
    site.assert_saltgate_answered()
