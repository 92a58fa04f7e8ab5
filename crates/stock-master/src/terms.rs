//! What a master takes from minions, going by its release and by what its engine reports.

use saltgate_core::sign_in::Rules;
use saltgate_proto::crypto::Hash;
use saltgate_proto::handshake::Algorithms;
use saltgate_proto::text::Escaped;

use crate::engine::Hello;
use crate::release::Release;
use crate::settings::{CryptoSettings, MasterSettings};

/// The terms of one run of a master.
pub struct Terms {
    /// The oldest protocol version.
    pub minimum_version: u8,
    algorithms: Algorithms,
    /// Whether the engine has a publish key that saltgate can use.
    pub gives_publish_key: bool,
    /// Why saltgate cannot answer for this master, however often it is restarted.
    pub obstacle: Option<String>,
}

impl Terms {
    /// `hello` is `None` while the engine does not answer.
    pub fn of(settings: &MasterSettings, hello: Option<&Hello>) -> Self {
        let release = hello.and_then(Hello::release);
        let reported = hello.and_then(|hello| CryptoSettings::reported(&hello.settings));
        let is_fixed = release.is_some_and(Release::fixes_algorithms);
        let usual = CryptoSettings::default();
        // An older master ignores these settings. Without an engine, the files are all there is.
        let crypto = match release {
            Some(_) if !is_fixed => &usual,
            _ => reported.as_ref().unwrap_or(&settings.crypto),
        };
        let is_guess = is_fixed && reported.is_none() && *crypto != usual;
        let are_checked = is_fixed && !is_guess;
        let names = |own: &String, name: fn(Hash) -> &'static str| {
            let older = [Hash::Sha1, Hash::Sha224].map(name).into_iter();
            let older = older.filter(|older| !are_checked && older != own).map(String::from);
            std::iter::once(own.clone()).chain(older).collect()
        };
        let obstacle = hello.and_then(|hello| match release {
            Some(release) if release.has_session_keys() && is_guess => Some(
                "the master's engine is too old to report its algorithms; run `saltgate \
                 salt-setup`, and restart the master"
                    .into(),
            ),
            Some(release) if release.has_session_keys() => crypto.obstacle(),
            _ => Some(format!(
                "the master is Salt {}, and saltgate answers sign-ins only for masters from \
                 3006.12, 3007.4 and 3008.0",
                Escaped(hello.salt.as_bytes())
            )),
        });
        let of_cluster = hello.and_then(Hello::cluster_obstacle);
        let has_minimum = hello.is_none() || release.is_some_and(Release::has_minimum_auth_version);
        Self {
            minimum_version: if has_minimum { settings.minimum_auth_version } else { 0 },
            algorithms: Algorithms {
                encryption: names(&crypto.encryption_algorithm, Hash::encryption_name),
                signing: names(&crypto.signing_algorithm, Hash::signature_name),
                are_checked,
            },
            gives_publish_key: crypto.symmetric_algorithm == usual.symmetric_algorithm
                && of_cluster.is_none(),
            obstacle: of_cluster.map(String::from).or(obstacle),
        }
    }

    /// For encryption and for signatures. FIPS mode refuses the weakest.
    pub(crate) fn strongest_algorithms(&self) -> (&str, &str) {
        let Algorithms { encryption, signing, .. } = &self.algorithms;
        (encryption.last().map_or("", String::as_str), signing.last().map_or("", String::as_str))
    }

    /// `rules`, on these terms.
    pub fn applied_to(&self, rules: Rules) -> Rules {
        let algorithms = Some(self.algorithms.clone());
        Rules { minimum_version: self.minimum_version, algorithms, ..rules }
    }
}
