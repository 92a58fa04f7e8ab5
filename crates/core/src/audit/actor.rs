//! Who made a change, and from where.

use std::net::IpAddr;
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

/// The `via` of a key that went with its whole folder. That is damage, and nobody's decision.
pub const FOLDER_IS_GONE: &str = "its folder is gone";
/// The same for a key whose file is still there, and is no key any more.
pub const FILE_IS_DAMAGED: &str = "its file is damaged";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum By {
    /// Someone with a command, the control socket or the library.
    User,
    /// saltgate itself, as when it rotates the publish key.
    Saltgate,
    /// Another program that changed the key files, or the table of keys.
    Outside,
    /// A sign-in that nothing spoke for or against.
    Minion,
    /// `auto_accept`, a rule file, a stub or a grain.
    Autosign,
    OpenMode,
    Rule,
    Token,
    /// A `[[join]]`. Its name is followed by that of the instance.
    Join,
    /// The policy hook, or the admission rule of a program that embeds the node.
    Hook,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Actor {
    pub by: By,
    /// Which user, rule or token. Never a secret.
    pub name: Option<String>,
    pub uid: Option<u32>,
    /// Who ran sudo, according to the environment.
    pub sudo_user: Option<String>,
    /// What a user worked through, such as `saltgate key`.
    pub via: Option<String>,
    /// The minion's address, or that of a user's SSH client.
    pub address: Option<IpAddr>,
}

impl Actor {
    pub fn new(by: By) -> Self {
        Self { by, name: None, uid: None, sudo_user: None, via: None, address: None }
    }

    /// What decided on a sign-in from `address`.
    pub fn sign_in(by: By, address: IpAddr) -> Self {
        Self { address: Some(address), ..Self::new(by) }
    }

    pub fn named(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    pub fn user(uid: u32, via: &str) -> Self {
        let name = uzers::get_user_by_uid(uid).map(|user| user.name().to_string_lossy().into());
        Self { name, uid: Some(uid), via: Some(via.into()), ..Self::new(By::User) }
    }

    /// Whoever runs this process, working through `via`.
    pub fn this_user(via: &str) -> Self {
        // Looked up once, because a name service may be slow.
        static USER: LazyLock<Actor> = LazyLock::new(|| {
            let client = std::env::var("SSH_CONNECTION").unwrap_or_default();
            Actor {
                sudo_user: std::env::var("SUDO_USER").ok().filter(|name| name.len() <= 256),
                address: client.split(' ').next().and_then(|address| address.parse().ok()),
                ..Actor::user(rustix::process::getuid().as_raw(), "")
            }
        });
        Self { via: Some(via.into()), ..USER.clone() }
    }
}
