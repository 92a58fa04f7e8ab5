//! The master's main file and its includes, merged in Salt's order.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use anyhow::{Context, ensure};
use saltgate_core::os::files;
use saltgate_proto::text;
use zeroize::Zeroizing;

use super::value::Value;
use super::{paths, yaml};

const MAX_FILE_BYTES: usize = 16 << 20;
const MAX_TOTAL_BYTES: usize = 64 << 20;
const MAX_FILES: usize = 10_000;
const MAX_INCLUDE_DEPTH: usize = 32;

/// The settings that are kept. All others are parsed and forgotten.
const KNOWN: &str = "append_domain auth_events auth_events_autosign_grains auth_mode auto_accept \
    autoreject_file autosign_file autosign_grains_dir autosign_timeout cachedir cluster_id \
    cache_dirs cluster_isolated_filesystem cluster_key_pass cluster_pki_dir \
    default_include disable_aes_with_tls engines engines_dirs fips_mode hash_type id include interface \
    ipc_mode key_pass keys.cache_driver master_pubkey_signature master_sign_key_name \
    master_sign_pubkey master_use_pubkey_signature max_minions minimum_auth_version open_mode \
    peer permissive_pki_access pki_dir preserve_minion_cache publish_port publish_session \
    reactor ret_port root_dir rotate_aes_key signing_key_pass sock_dir ssl transport transport_opts user \
    encryption_algorithm key_type signing_algorithm symmetric_algorithm \
    worker_pools worker_pools_enabled worker_threads";

/// Those that say where the master, its keys and its rules are, or that switch the rules off.
/// A mistake about one is not to be risked.
const LOCATING: &str = "autoreject_file autosign_file autosign_grains_dir cachedir cluster_id \
    cluster_isolated_filesystem cluster_pki_dir \
    include interface keys.cache_driver open_mode pki_dir publish_port ret_port root_dir sock_dir \
    ssl transport transport_opts";

fn is_known(name: &str) -> bool {
    static NAMES: LazyLock<HashSet<&str>> = LazyLock::new(|| KNOWN.split(' ').collect());
    NAMES.contains(name)
}

/// A top-level setting, and the last place that set it.
#[derive(Clone)]
pub struct Setting {
    pub value: Value,
    pub file: PathBuf,
    /// `None` if no file is its source.
    line: Option<usize>,
}

impl Setting {
    /// The file and line, for a message.
    pub fn place(&self) -> String {
        let in_file = |line| format!("{}, line {line}", self.file.display());
        self.line.map_or_else(|| "as the master has loaded it".into(), in_file)
    }
}

type Settings = BTreeMap<String, Setting>;

/// A file to read as if it held `text`, whether it exists or not.
#[derive(Clone, Copy)]
pub struct Pretend<'a> {
    pub path: &'a Path,
    pub text: &'a str,
}

/// All that a master's files set.
#[derive(Clone)]
pub struct Sources {
    settings: Settings,
    /// The patterns of the main file's `default_include`, then those of its `include`.
    pub patterns: Vec<PathBuf>,
    /// Each file that could not be read, as a sentence that says what came of that.
    pub unread: Vec<String>,
    /// Whether Salt may have read one of those.
    has_doubtful_file: bool,
}

impl Sources {
    /// As in Salt, an included file that is not a YAML map is skipped.
    pub fn read<'a>(
        etc: &Path,
        pretend: impl IntoIterator<Item = Pretend<'a>>,
    ) -> anyhow::Result<Self> {
        Self::gather(etc, Vec::from_iter(pretend), false)
    }

    /// Takes from a file that cannot be read whatever can be made out. Good only for finding the
    /// running master, which can tell the rest.
    pub(super) fn guess(etc: &Path, pretend: Option<Pretend<'_>>) -> anyhow::Result<Self> {
        Self::gather(etc, Vec::from_iter(pretend), true)
    }

    fn gather(etc: &Path, pretend: Vec<Pretend<'_>>, guesses: bool) -> anyhow::Result<Self> {
        let etc = paths::absolute(etc)?;
        let folder = etc.metadata().with_context(|| format!("cannot read {}", etc.display()))?;
        ensure!(folder.is_dir(), "{} is not a folder; name one such as /etc/salt", etc.display());
        let main = etc.join("master");
        let mut reader = Reader { pretend, guesses, ..Reader::default() };
        let exists = main.try_exists().with_context(|| format!("cannot read {}", main.display()));
        let mut settings = if exists? { reader.file(&main, false)? } else { Settings::new() };
        let drop_ins = match settings.get("default_include") {
            None => vec![etc.join("master.d/*.conf")],
            set => patterns(set)?,
        };
        let groups = [drop_ins, patterns(settings.get("include"))?];
        for group in &groups {
            settings.extend(reader.group(group, 1)?);
        }
        let Reader { unread, has_doubtful_file, .. } = reader;
        Ok(Self { settings, patterns: groups.concat(), unread, has_doubtful_file })
    }

    /// Whether the master may have loaded something else.
    pub(super) fn is_in_doubt(&self) -> bool {
        let mut texts = self.settings.values().filter_map(|setting| setting.value.text());
        self.has_doubtful_file || texts.any(|text| text.starts_with("sdb://"))
    }

    pub(super) fn forget(&mut self, name: &str) {
        self.settings.remove(name);
    }

    pub(super) fn set_as_reported(&mut self, name: &str, value: Value) {
        self.settings.insert(name.into(), Setting { value, file: PathBuf::new(), line: None });
    }

    /// Whether one of the main file's patterns matches `path`.
    pub fn includes(&self, path: &Path) -> bool {
        let mut patterns = self.patterns.iter().filter_map(|pattern| paths::absolute(pattern).ok());
        patterns.any(|pattern| paths::matches(&pattern, path))
    }

    pub fn get(&self, name: &str) -> Option<&Setting> {
        debug_assert!(is_known(name), "{name} is never kept");
        self.settings.get(name)
    }

    pub fn value(&self, name: &str) -> Option<&Value> {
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

#[derive(Default)]
struct Reader<'a> {
    pretend: Vec<Pretend<'a>>,
    guesses: bool,
    files: usize,
    bytes: usize,
    unread: Vec<String>,
    has_doubtful_file: bool,
}

impl Reader<'_> {
    /// The files of one include merge with each other. What a file includes replaces its own.
    fn group(&mut self, group: &[PathBuf], depth: usize) -> anyhow::Result<Settings> {
        let mut merged = Settings::new();
        for pattern in group {
            for path in self.expand(pattern).or_else(|error| self.give_up(error))? {
                let mut settings = self.file(&path, true)?;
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
        let pattern = paths::absolute(pattern)?;
        for path in self.pretend.iter().map(|it| it.path).filter(|it| paths::matches(&pattern, it))
        {
            found.retain(|other| paths::absolute(other).ok().as_deref() != Some(path));
            found.push(path.into());
        }
        // Salt sorts whole paths as text, not folder by folder.
        found.sort_by(|a, b| a.as_os_str().cmp(b.as_os_str()));
        Ok(found)
    }

    /// Gives nothing in place of what cannot be read, if a guess will do.
    fn give_up<T: Default>(&mut self, error: anyhow::Error) -> anyhow::Result<T> {
        if !self.guesses {
            return Err(error);
        }
        self.unread.push(format!("{error:#}; saltgate goes by what the running master has loaded"));
        Ok(T::default())
    }

    fn file(&mut self, path: &Path, is_included: bool) -> anyhow::Result<Settings> {
        let bytes = self.contents(path).or_else(|error| self.give_up(error))?;
        self.files += 1;
        self.bytes += bytes.len();
        ensure!(
            self.files <= MAX_FILES && self.bytes <= MAX_TOTAL_BYTES,
            "{}: the includes come to more than {MAX_FILES} files or {MAX_TOTAL_BYTES} bytes",
            path.display()
        );
        let in_file = |error: &dyn std::fmt::Display| format!("{}, {error}", path.display());
        let entries = match text::decode_strictly(&bytes).map(|it| (yaml::parse(&it, is_known), it))
        {
            Ok((Ok(entries), _)) => entries,
            Ok((Err(error), _)) if is_included && error.salt_agrees => {
                self.unread.push(format!("{}; the file is skipped, as in Salt", in_file(&error)));
                Vec::new()
            }
            Ok((Err(error), text)) if is_included && !self.guesses && !may_locate(&text) => {
                self.unread.push(format!("{}; the file is skipped", in_file(&error)));
                self.has_doubtful_file = true;
                Vec::new()
            }
            Ok((Err(error), text)) => {
                self.give_up::<()>(anyhow::Error::msg(in_file(&error)))?;
                salvage(&text)
            }
            Err(error) => {
                self.give_up::<()>(anyhow::Error::msg(in_file(&error)))?;
                salvage(&text::decode(&bytes))
            }
        };
        let setting =
            |(name, value, line)| (name, Setting { value, file: path.into(), line: Some(line) });
        Ok(entries.into_iter().map(setting).collect())
    }

    fn contents(&self, path: &Path) -> anyhow::Result<Zeroizing<Vec<u8>>> {
        Ok(Zeroizing::new(match self.pretend.iter().rfind(|it| it.path == path) {
            Some(pretend) => pretend.text.into(),
            // The usual way to switch a drop-in off.
            _ if path.canonicalize().is_ok_and(|real| real == Path::new("/dev/null")) => Vec::new(),
            _ => {
                let file = files::read(path, MAX_FILE_BYTES);
                file.with_context(|| format!("cannot read {}", path.display()))?.bytes
            }
        }))
    }
}

/// Whether a file that cannot be parsed seems to set one of [`LOCATING`].
fn may_locate(text: &str) -> bool {
    let is_part_of_name = |c: char| c.is_ascii_alphanumeric() || "_.".contains(c);
    let lines = text.lines().filter(|line| !line.trim_start().starts_with('#'));
    let before_colons = lines.flat_map(|line| line.rsplit(':').skip(1));
    let mut names = before_colons.filter_map(|before| {
        before.trim_end_matches([' ', '\t', '"', '\'']).rsplit(|c| !is_part_of_name(c)).next()
    });
    names.any(|name| LOCATING.split(' ').any(|locating| locating == name))
}

/// The settings that can be parsed one by one: each starts a line, and the rest of it is indented.
fn salvage(text: &str) -> Vec<yaml::Entry> {
    let (mut entries, mut lines) = (Vec::new(), (0..).zip(text.lines()).peekable());
    while let Some((above, first)) = lines.next() {
        let name = first.split(':').next().unwrap_or_default().trim_matches(['"', '\'']);
        if !is_known(name.trim_end()) {
            continue;
        }
        let mut block = Zeroizing::new(first.to_owned());
        let goes_on = |line: &str| line.is_empty() || line.starts_with([' ', '#', '-']);
        while let Some((_, line)) = lines.next_if(|(_, line)| goes_on(line)) {
            block.extend(["\n", line]);
        }
        // Only the last of one name counts.
        for (name, value, line) in yaml::parse(&block, is_known).into_iter().flatten() {
            entries.retain(|(earlier, ..): &yaml::Entry| *earlier != name);
            entries.push((name, value, above + line));
        }
    }
    entries
}
