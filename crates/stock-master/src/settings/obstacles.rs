//! Settings that change sign-in in a way that saltgate does not implement.

use super::value::Value;

pub(super) struct Unsupported {
    pub name: &'static str,
    /// Whether a value leaves sign-in as it is by default.
    pub harmless: fn(&Value) -> bool,
    /// What any other value does.
    pub effect: &'static str,
}

/// With another than Salt's usual one, the keys are not in the key folders.
pub(super) const KEY_DRIVER: &str = "keys.cache_driver";

pub(super) const UNSUPPORTED: [Unsupported; 7] = [
    Unsupported {
        name: KEY_DRIVER,
        harmless: |value| value.text() == Some("localfs_key"),
        effect: "is not localfs_key, so the keys are not in the key folders",
    },
    Unsupported {
        name: "max_minions",
        harmless: |value| matches!(value, Value::Integer(..=0)),
        effect: "limits connected minions, which only the master can count",
    },
    Unsupported {
        name: "auth_mode",
        harmless: |value| *value == Value::Integer(1),
        effect: "is not 1, the only mode that saltgate implements",
    },
    Unsupported {
        name: "ipc_mode",
        harmless: |value| value.text() == Some("ipc"),
        effect: "is not ipc, so the event bus has no Unix socket",
    },
    Unsupported {
        name: "auth_events_autosign_grains",
        harmless: Value::is_blank,
        effect: "asks for grains in salt/auth events, which saltgate leaves out",
    },
    Unsupported {
        name: "fips_mode",
        harmless: Value::is_blank,
        effect: "asks for validated cryptography, which saltgate's is not",
    },
    Unsupported {
        name: "disable_aes_with_tls",
        harmless: Value::is_blank,
        effect: "ties requests to client certificates, which the master cannot see through a relay",
    },
];
