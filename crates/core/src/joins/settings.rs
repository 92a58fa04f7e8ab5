//! One `[[join]]` table. `config/saltgate.toml` describes each setting.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Deserialize;
use serde_json::json;

use super::claims::Template;
use super::fetch::check_url;

/// Each proof may be tried against them all.
pub const MAX_JOINS: usize = 100;

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "Table")]
pub struct Join {
    pub name: String,
    pub kind: JoinKind,
    pub(super) replace: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum JoinKind {
    Jwt(JwtTerms),
    X509(X509Terms),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JwtTerms {
    pub issuer: String,
    pub(super) jwks_file: Option<PathBuf>,
    pub(super) jwks_url: Option<String>,
    /// For the issuer's web server.
    pub(super) ca_certs: Option<PathBuf>,
    pub(super) id: Template,
    pub(super) instance: Option<Template>,
    /// Each claim must match one of its globs.
    pub(super) require: BTreeMap<String, Vec<String>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct X509Terms {
    pub(super) ca_certs: PathBuf,
    pub(super) crl_file: Option<PathBuf>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
    Jwt,
    X509,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Table {
    name: String,
    kind: Kind,
    issuer: Option<String>,
    jwks_file: Option<PathBuf>,
    jwks_url: Option<String>,
    ca_certs: Option<PathBuf>,
    crl_file: Option<PathBuf>,
    id: Option<String>,
    instance: Option<String>,
    require: Option<toml::Table>,
    #[serde(default)]
    replace: bool,
}

impl TryFrom<Table> for Join {
    type Error = String;

    fn try_from(table: Table) -> Result<Self, String> {
        let (name, replace) = (table.name.clone(), table.replace);
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
        if !(1..=64).contains(&name.len()) || !name.bytes().all(is_plain) {
            return Err("join.name: use 1 to 64 letters, digits, dots, - and _".into());
        }
        let kind = match table.kind {
            Kind::Jwt => table.jwt().map(JoinKind::Jwt),
            Kind::X509 => table.x509().map(JoinKind::X509),
        };
        Ok(Self { kind: kind.map_err(|fault| format!("join {name}: {fault}"))?, name, replace })
    }
}

impl Table {
    fn jwt(self) -> Result<JwtTerms, String> {
        let issuer =
            self.issuer.filter(|it| !it.is_empty()).ok_or("set issuer to the proofs' iss")?;
        let template =
            |name, text| Template::parse(text).map_err(|remedy| format!("{name}: {remedy}"));
        let id = template("id", self.id.ok_or("set id to the id that a proof may take")?)?;
        let instance = self.instance.map(|text| template("instance", text)).transpose()?;
        let mut require = BTreeMap::new();
        flatten("", self.require.unwrap_or_default(), &mut require)?;
        // These two are checked anyway, and are the same for all of an issuer's customers.
        let narrows = |(claim, globs): (&String, &Vec<String>)| {
            !["iss", "aud"].contains(&claim.as_str())
                && globs.iter().all(|it| it.contains(|c| c != '*'))
        };
        let fault = match (&self.jwks_file, &self.jwks_url) {
            _ if !require.iter().any(narrows) => {
                "an issuer signs for all its customers, so set require to a claim that only your \
                 machines have, such as require = { project = \"prod\" }"
            }
            _ if self.replace && !instance.as_ref().is_some_and(Template::has_claims) => {
                "replace needs instance: a claim that is new for each machine, such as \"{instance.id}\""
            }
            _ if self.crl_file.is_some() => "crl_file goes with kind = \"x509\"",
            (Some(_), Some(_)) => "set jwks_file or jwks_url, and not both",
            (Some(_), None) if self.ca_certs.is_some() => "ca_certs has no use with jwks_file",
            (None, Some(url)) if check_url(url).is_err() => "jwks_url: write https://HOST/PATH",
            (None, None) if check_url(&issuer).is_err() => {
                "without jwks_file or jwks_url, the issuer must be a URL such as https://HOST"
            }
            _ => {
                let (jwks_file, jwks_url, ca_certs) =
                    (self.jwks_file, self.jwks_url, self.ca_certs);
                return Ok(JwtTerms {
                    issuer,
                    jwks_file,
                    jwks_url,
                    ca_certs,
                    id,
                    instance,
                    require,
                });
            }
        };
        Err(fault.into())
    }

    fn x509(self) -> Result<X509Terms, String> {
        let of_jwt = [
            ("issuer", self.issuer.is_some()),
            ("jwks_file", self.jwks_file.is_some()),
            ("jwks_url", self.jwks_url.is_some()),
            ("id", self.id.is_some()),
            ("instance", self.instance.is_some()),
            ("require", self.require.is_some()),
        ];
        if let Some((name, _)) = of_jwt.into_iter().find(|(_, is_set)| *is_set) {
            return Err(format!("{name} goes with kind = \"jwt\"; a certificate names its own id"));
        }
        let ca_certs = self.ca_certs.ok_or("set ca_certs to the file of the authority")?;
        Ok(X509Terms { ca_certs, crl_file: self.crl_file })
    }
}

/// TOML reads a dotted name without quotes as a table in a table.
fn flatten(
    prefix: &str,
    table: toml::Table,
    globs: &mut BTreeMap<String, Vec<String>>,
) -> Result<(), String> {
    use toml::Value::*;
    let glob = |value| match value {
        String(text) => Some(text),
        Integer(number) => Some(number.to_string()),
        Boolean(truth) => Some(truth.to_string()),
        _ => None,
    };
    for (name, value) in table {
        let path = format!("{prefix}{name}");
        let listed: Option<Vec<_>> = match value {
            Table(inner) => {
                flatten(&format!("{path}."), inner, globs)?;
                continue;
            }
            Array(values) => values.into_iter().map(glob).collect(),
            value => glob(value).map(|it| vec![it]),
        };
        let listed = listed.filter(|it| !it.is_empty());
        let listed =
            listed.ok_or("require: give each claim a text in quotes, or a list of those")?;
        if globs.insert(path, listed).is_some() {
            return Err("require: it names one claim twice".into());
        }
    }
    Ok(())
}

impl Join {
    pub fn paths_mut(&mut self) -> Vec<&mut PathBuf> {
        match &mut self.kind {
            JoinKind::Jwt(it) => it.jwks_file.iter_mut().chain(&mut it.ca_certs).collect(),
            JoinKind::X509(it) => it.crl_file.iter_mut().chain([&mut it.ca_certs]).collect(),
        }
    }

    /// Nodes compare their joins in this form, so it must stay the same from one release to the next.
    pub(super) fn summary(&self) -> String {
        let terms = match &self.kind {
            JoinKind::Jwt(JwtTerms { issuer, jwks_url, id, instance, require, .. }) => {
                json!([issuer, jwks_url, id.0, instance.as_ref().map(|it| &it.0), require])
            }
            JoinKind::X509(terms) => json!(["x509", terms.crl_file.is_some()]),
        };
        json!([self.name, self.replace, terms]).to_string()
    }
}
