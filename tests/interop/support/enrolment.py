"""Sets real minions up from what saltgate prints for them."""

import json
import re
from pathlib import Path

from support.gate import BINARY
from support.process import run
from support.releases import program
from support.site import edit_settings

YAML_TO_JSON = "import json, sys, yaml; json.dump(yaml.safe_load(sys.argv[1]), sys.stdout)"


def apply_user_data(minion, printed):
    """Do what cloud-init would, with the minion's own folder in place of /etc/salt."""
    printed = printed.replace("/etc/salt", str(minion.root))
    user_data = json.loads(
        run(program(minion.release, "python"), "-c", YAML_TO_JSON, printed).stdout
    )
    for file in user_data["write_files"]:
        Path(file["path"]).parent.mkdir(parents=True, exist_ok=True)
        Path(file["path"]).write_text(file["content"])
    settings = user_data["salt_minion"]["conf"]
    assert settings["master_finger"]
    edit_settings(minion.root / "minion", **settings)


def set_up_with_token(minion, server, *flags):
    """Gives the token, which is in none of the minion's settings."""
    master = f"{server.host}:{server.port}"
    printed = run(BINARY, "token", "create", "--cloud-init", "--master", master, *flags).stdout
    apply_user_data(minion, printed)
    assert "sgt_" not in (minion.root / "minion").read_text()
    return re.search(r"sgt_\w+", printed)[0]
