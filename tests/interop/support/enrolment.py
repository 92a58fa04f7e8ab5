"""Join tokens for real minions."""

import json

from support.gate import BINARY
from support.process import run
from support.releases import program
from support.site import edit_settings

YAML_TO_JSON = "import json, sys, yaml; json.dump(yaml.safe_load(sys.argv[1]), sys.stdout)"


def set_up_with_token(minion, server, *flags):
    """Do with the user data what cloud-init would, and give the token."""
    master = f"{server.host}:{server.port}"
    printed = run(BINARY, "token", "create", "--cloud-init", "--master", master, *flags).stdout
    user_data = run(program(minion.release, "python"), "-c", YAML_TO_JSON, printed).stdout
    settings = json.loads(user_data)["salt_minion"]["conf"]
    assert settings["master_finger"]
    edit_settings(minion.root / "minion", **settings)
    return settings["grains"]["saltgate_token"]
