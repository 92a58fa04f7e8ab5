//! The master's main file and its includes, merged in Salt's order.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use zeroize::Zeroizing;

use super::value::Value;
use super::{paths, yaml};
use crate::{files, text};

const MAX_FILE_BYTES: usize = 16 << 20;
const MAX_TOTAL_BYTES: usize = 64 << 20;
const MAX_FILES: usize = 10_000;
const MAX_INCLUDE_DEPTH: usize = 32;

/// The settings that are kept. All others are parsed and forgotten.
const KNOWN: &str = "append_domain auth_events auth_events_autosign_grains auth_mode auto_accept \
    autoreject_file autosign_file autosign_grains_dir autosign_timeout cachedir cluster_id \
    default_include disable_aes_with_tls engines engines_dirs fips_mode hash_type id include interface \
    ipc_mode key_pass keys.cache_driver master_pubkey_signature master_sign_key_name \
    master_sign_pubkey master_use_pubkey_signature max_minions minimum_auth_version open_mode \
    peer permissive_pki_access pki_dir preserve_minion_cache publish_port publish_session \
    ret_port root_dir rotate_aes_key signing_key_pass sock_dir ssl transport transport_opts user \
    encryption_algorithm key_type signing_algorithm symmetric_algorithm \
    worker_pools worker_pools_enabled worker_threads";

fn is_known(name: &str) -> bool {
    KNOWN.split(' ').any(|known| known == name)
}

/// A top-level setting, and the last place that set it.
pub(crate) struct Setting {
    pub value: Value,
    pub file: PathBuf,
    line: usize,
}

impl Setting {
    /// The file and line, for a message.
    pub(crate) fn place(&self) -> String {
        format!("{}, line {}", self.file.display(), self.line)
    }
}

type Settings = BTreeMap<String, Setting>;

/// A file to read as if it held `text`, whether it exists or not.
#[derive(Clone, Copy)]
pub(crate) struct Pretend<'a> {
    pub path: &'a Path,
    pub text: &'a str,
}

/// All that a master's files set.
pub(crate) struct Sources {
    settings: Settings,
    /// The patterns of the main file's `default_include`, then those of its `include`.
    pub patterns: Vec<PathBuf>,
}

impl Sources {
    pub(crate) fn read(etc: &Path, pretend: Option<Pretend<'_>>) -> anyhow::Result<Self> {
        let etc = paths::absolute(etc)?;
        let folder = etc.metadata().with_context(|| format!("cannot read {}", etc.display()))?;
        ensure!(folder.is_dir(), "{} is not a folder; name one such as /etc/salt", etc.display());
        let main = etc.join("master");
        let mut reader = Reader { pretend, files: 0, bytes: 0 };
        let exists = main.try_exists().with_context(|| format!("cannot read {}", main.display()));
        let mut settings = if exists? { reader.file(&main)? } else { Settings::new() };
        let drop_ins = match settings.get("default_include") {
            None => vec![etc.join("master.d/*.conf")],
            set => patterns(set)?,
        };
        let groups = [drop_ins, patterns(settings.get("include"))?];
        for group in &groups {
            settings.extend(reader.group(group, 1)?);
        }
        Ok(Self { settings, patterns: groups.concat() })
    }

    /// Whether one of the main file's patterns matches `path`.
    pub(crate) fn includes(&self, path: &Path) -> bool {
        let mut patterns = self.patterns.iter().filter_map(|pattern| paths::absolute(pattern).ok());
        patterns.any(|pattern| paths::matches(&pattern, path))
    }

    pub(crate) fn get(&self, name: &str) -> Option<&Setting> {
        debug_assert!(is_known(name), "{name} is never kept");
        self.settings.get(name)
    }

    pub(crate) fn value(&self, name: &str) -> Option<&Value> {
        self.get(name).map(|setting| &setting.value)
    }
}

fn patterns(setting: Option<&Setting>) -> anyhow::Result<Vec<PathBuf>> {
    let Some(setting) = setting.filter(|setting| !setting.value.is_blank()) else {
        return Ok(Vec::new());
    };
    let items = match &setting.value {
        Value::List(items) => items.as_slice(),
        one => std::slice::from_ref(one),
    };
    let pattern = |item: &Value| Some(paths::include_pattern(&setting.file, item.text()?));
    let all: Option<_> = items.iter().map(pattern).collect();
    all.with_context(|| format!("{}: an include is a path or a list of paths", setting.place()))
}

struct Reader<'a> {
    pretend: Option<Pretend<'a>>,
    files: usize,
    bytes: usize,
}

impl Reader<'_> {
    /// The files of one include merge with each other. What a file includes replaces its own.
    fn group(&mut self, group: &[PathBuf], depth: usize) -> anyhow::Result<Settings> {
        let mut merged = Settings::new();
        for pattern in group {
            for path in self.expand(pattern)? {
                let mut settings = self.file(&path)?;
                if let Some(include) = settings.get("include") {
                    let place = include.place();
                    ensure!(depth < MAX_INCLUDE_DEPTH, "{place}: includes loop or nest too deeply");
                    settings.extend(self.group(&patterns(Some(include))?, depth + 1)?);
                }
                for (name, mut later) in settings {
                    if let Some(Setting { mut value, .. }) = merged.remove(&name) {
                        value.merge(later.value);
                        later.value = value;
                    }
                    merged.insert(name, later);
                }
            }
        }
        Ok(merged)
    }

    fn expand(&self, pattern: &Path) -> anyhow::Result<Vec<PathBuf>> {
        let mut found = paths::expand(pattern)?;
        if let Some(Pretend { path, .. }) = self.pretend
            && paths::matches(&paths::absolute(pattern)?, path)
        {
            found.retain(|other| paths::absolute(other).ok().as_deref() != Some(path));
            found.push(path.into());
        }
        // Salt sorts whole paths as text, not folder by folder.
        found.sort_by(|a, b| a.as_os_str().cmp(b.as_os_str()));
        Ok(found)
    }

    fn file(&mut self, path: &Path) -> anyhow::Result<Settings> {
        let bytes = Zeroizing::new(match self.pretend {
            Some(pretend) if pretend.path == path => pretend.text.into(),
            // The usual way to switch a drop-in off.
            _ if path.canonicalize().is_ok_and(|real| real == Path::new("/dev/null")) => Vec::new(),
            _ => {
                let file = files::read(path, MAX_FILE_BYTES);
                file.with_context(|| format!("cannot read {}", path.display()))?.bytes
            }
        });
        self.files += 1;
        self.bytes += bytes.len();
        ensure!(
            self.files <= MAX_FILES && self.bytes <= MAX_TOTAL_BYTES,
            "{}: the includes come to more than {MAX_FILES} files or {MAX_TOTAL_BYTES} bytes",
            path.display()
        );
        let entries =
            text::decode_strictly(&bytes).map_err(Into::into).and_then(|text| yaml::parse(&text));
        let entries = entries.map_err(|error| anyhow::anyhow!("{}, {error}", path.display()))?;
        let named = entries.into_iter().filter_map(|(key, value, line)| {
            let name = key.text().filter(|name| is_known(name))?;
            Some((name.to_owned(), Setting { value, file: path.into(), line }))
        });
        Ok(named.collect())
    }
}
