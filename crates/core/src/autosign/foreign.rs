//! Where the master behind this node reads the rule files otherwise than saltgate does. A foreign
//! line is one that only Python can apply.

use saltgate_proto::id::MinionId;
use saltgate_proto::policy::RuleFiles;
use saltgate_proto::policy::patterns::Patterns;
use saltgate_proto::text::Escaped;
use saltgate_proto::wire::value::Map;

use super::rule_file::RuleFile;
use super::{Autosign, Stub, is_leftover};
use crate::state::Disk;

const FOREIGN: &str = "only Python can apply this regular expression";
const LOOSE: &str = "only Python can apply this regular expression, and Salt would match its \
    branches against the start of an id, so it admits nobody; put the whole line in parentheses";
const MAY_BE_IGNORED: &str = "only Python can apply this regular expression, and Salt may ignore \
    a file that its group can write, so no new key is accepted by rule; chmod the file to 644";

impl Autosign {
    /// The first foreign line of each file, as a sentence.
    pub fn foreign_lines(&self) -> Vec<String> {
        let first = |file: &RuleFile<Patterns>| {
            Some(file.about(file.read(self.effort).rules()?.foreign_line?, FOREIGN))
        };
        self.files.reject.iter().chain(&self.files.accept).filter_map(first).collect()
    }

    /// The rule that only the master can apply, if it may decide on an `id` that is otherwise held.
    pub fn doubt(&self, id: &MinionId, odd_grain: Option<&str>) -> Option<String> {
        let of_grain = |name: &str| {
            let name = Escaped(name.as_bytes());
            format!("a minion offers the grain {name} as a list, a map or a fraction")
        };
        let doubt = self.foreign_lines().into_iter().next().or_else(|| odd_grain.map(of_grain))?;
        (self.master_can_screen(id) && self.loose_accept_line().is_none()).then_some(doubt)
    }

    /// A grain that has a file, and whose value only Python can compare with the lines there.
    pub fn odd_grain(&self, offered: &Map<'_>) -> Option<String> {
        self.files.grains.as_ref()?.odd_grain(offered, self.effort)
    }

    /// Whether the master, which reads the same files more widely, might accept a minion that
    /// saltgate does not. `disk` is its key folder.
    pub fn master_is_wider(
        &self,
        disk: Option<&Disk>,
        id: &MinionId,
        offered: Option<&Map<'_>>,
    ) -> bool {
        let has_skipped_stub = |disk: &Disk| {
            is_leftover(id.as_str()) && !matches!(disk.stat(&Stub::path(id)), Ok(None))
        };
        let grains = self.files.grains.as_ref().zip(offered);
        let is_in_doubt = self.matches(&self.files.accept, id) != Some(false)
            || self.loose_accept_line().is_some()
            || disk.is_some_and(has_skipped_stub)
            || grains.is_some_and(|(dir, offered)| dir.salt_might_admit(offered, self.effort));
        let is_vouched_for = || {
            let stub = disk.and_then(|disk| self.stub(disk, id).ok()?);
            stub.is_some_and(|stub| stub.valid) || offered.is_some_and(|it| self.grains_admit(it))
        };
        is_in_doubt
            && self.rejects(id) != Some(true)
            && !(self.auto_accept || is_vouched_for() || self.admits(id))
    }

    /// Whether the master is sure to apply the autoreject file to `id`.
    pub fn master_can_screen(&self, id: &MinionId) -> bool {
        self.matches(&self.files.reject, id).is_some() && self.ignorable_reject_line().is_none()
    }

    /// The foreign lines that cannot be left to the master either.
    pub(super) fn unsafe_foreign_lines(&self) -> impl Iterator<Item = String> {
        self.ignorable_reject_line().into_iter().chain(self.loose_accept_line())
    }

    fn loose_accept_line(&self) -> Option<String> {
        let file = self.files.accept.as_ref()?;
        Some(file.about(file.read(self.effort).rules()?.loose_line?, LOOSE))
    }

    fn ignorable_reject_line(&self) -> Option<String> {
        let file = self.files.reject.as_ref()?;
        let line = file.read(self.effort).rules()?.foreign_line?;
        file.is_group_writable().then(|| file.about(line, MAY_BE_IGNORED))
    }

    /// Whether a line matches as Salt reads it, if that is sure.
    fn matches(&self, file: &Option<RuleFile<Patterns>>, id: &MinionId) -> Option<bool> {
        let Some(file) = file else { return Some(false) };
        file.read(self.effort).rules()?.matches(id.as_str())
    }
}
