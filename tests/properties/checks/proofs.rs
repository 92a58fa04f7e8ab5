//! What a minion sends as its proof.

use std::sync::Arc;

use saltgate_core::joins::{Evidence, Join, Joins};
use saltgate_core::tokens::TokenOffer;
use saltgate_proto::crypto::PublicKey;
use saltgate_proto::id::MinionId;

/// `web1.example` with the key `minion.pub` has a good proof of each kind here.
pub const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/proofs");

pub struct FrozenJoins {
    joins: Arc<Joins>,
    key: PublicKey,
    pub good: [Vec<u8>; 2],
    _folder: tempfile::TempDir,
}

impl FrozenJoins {
    pub fn start() -> Self {
        let fixture = FIXTURE.replace("/fuzz/tests/", "/tests/");
        let (folder, read) = (tempfile::tempdir().unwrap(), |name| {
            std::fs::read(format!("{fixture}/{name}")).unwrap()
        });
        // A checkout may be open to its group, and such a file would not be used.
        let private = |name| {
            let (mut file, path) =
                tempfile::NamedTempFile::new_in(&folder).unwrap().keep().unwrap();
            std::io::Write::write_all(&mut file, &read(name)).map(|()| path).unwrap()
        };
        let tables = [
            format!(
                "name = 'a'\nkind = 'jwt'\nissuer = 'i'\nid = '{{k.io.name|basename}}.example'\n\
                 require = {{ project = 'prod' }}\njwks_file = {:?}",
                private("issuer.json")
            ),
            format!("name = 'b'\nkind = 'x509'\nca_certs = {:?}", private("ca.crt")),
        ];
        let joins = Joins::new(&tables.map(|text| toml::from_str::<Join>(&text).unwrap()), 0);
        let key = PublicKey::from_pem(&read("minion.pub")).unwrap();
        Self { joins, key, good: [read("good.jwt"), read("good.x509")], _folder: folder }
    }

    /// Nothing is taken that does not start with a good proof. An unused certificate may follow.
    pub fn check(&self, bytes: &[u8]) -> bool {
        let _ = TokenOffer::signed(bytes).map(|offer| offer.name());
        let id = MinionId::offered(b"web1.example").unwrap();
        match self.joins.attest(&Evidence::of(bytes), &id, &self.key) {
            Ok(_) => assert!(self.good.iter().any(|good| bytes.starts_with(good))),
            Err(refusal) => {
                let text = refusal.to_string();
                assert!(text.len() < 2000 && !text.contains(char::is_control), "{text:?}");
                return false;
            }
        }
        true
    }
}
