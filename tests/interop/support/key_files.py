"""Direct access to the two layouts of minion key files."""

import hashlib

SALT_FOLDERS = {
    "accepted": "minions",
    "pending": "minions_pre",
    "rejected": "minions_rejected",
    "denied": "minions_denied",
}


class KeyFiles:
    def __init__(self, root):
        self.root = root

    def put(self, state, minion_id, text):
        path = self.folder(state, minion_id) / minion_id
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())

    def files(self):
        return [(state, path) for state in SALT_FOLDERS for path in self.paths(state)]

    def listing(self):
        """Map each (state, id) to the text stored for it."""
        return {(state, path.name): path.read_bytes().decode() for state, path in self.files()}

    def clear(self):
        for _, path in self.files():
            path.unlink()


class FlatKeyFiles(KeyFiles):
    """A Salt master's pki folder."""

    def folder(self, state, minion_id):
        return self.root / SALT_FOLDERS[state]

    def paths(self, state):
        return self.root.glob(f"{SALT_FOLDERS[state]}/*")


class ShardedKeyFiles(KeyFiles):
    """A saltgate state folder."""

    def folder(self, state, minion_id):
        return self.root / "keys" / hashlib.sha256(minion_id.encode()).hexdigest()[:2] / state

    def paths(self, state):
        return self.root.glob(f"keys/*/{state}/*")
