"""Salt 3008's own driver for key files, with a quicker listing of the minion keys.

`saltgate salt-setup --key-listing fast` installs this file and overwrites any change to it.

Before 3008.7, Salt resolves the whole path of each key file, twice for each job. This file has the
name of Salt's driver, so Salt loads it in that one's place. It passes every other call on, so the
master's own keys never come near it.
"""

import importlib
import inspect
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

__opts__: Mapping[str, Any]  # Salt's loader provides it.
__func_alias__ = {"list_": "list"}

# If an id is in two folders, the later one counts, as in Salt.
STATES = {"minions": "accepted", "minions_pre": "pending", "minions_rejected": "rejected"}

try:
    _salts: Any = importlib.import_module("salt.cache.localfs_key")
except ImportError:
    _salts = None


def __virtual__() -> bool:
    """Releases before 3008 have no such driver, and need none."""
    return _salts is not None


def _passing_on(name: str) -> Callable[..., Any]:
    def call(*arguments: object, **options: object) -> object:
        _salts.__opts__ = __opts__
        return getattr(_salts, name)(*arguments, **options)

    return call


for _name, _function in inspect.getmembers(_salts, inspect.isfunction) if _salts else []:
    if _function.__module__ == _salts.__name__ and not _name.startswith("_"):
        globals()[_name] = _passing_on(_name)


def list_all(bank: str, cachedir: str, include_data: bool = False, **options: object) -> object:
    """Each minion's state. A linked folder is left to Salt, whose releases differ about it."""
    folders = {Path(cachedir, name): state for name, state in STATES.items()}
    if bank != "keys" or include_data or any(folder.is_symlink() for folder in folders):
        return _passing_on("list_all")(bank, cachedir, include_data=include_data, **options)
    found = {}
    try:
        for folder, state in folders.items():
            with os.scandir(folder) as entries:
                for entry in entries:
                    is_id = not entry.name.startswith(".") and "\\" not in entry.name
                    if is_id and entry.is_file(follow_symlinks=False):
                        found[entry.name] = {"state": state}
    except OSError:
        return _passing_on("list_all")(bank, cachedir, **options)
    return found
