//! Rules in a stock master's files that only Python can apply.

use saltgate_proto::id::MinionId;
use saltgate_proto::policy::patterns::Patterns;
use saltgate_proto::text::Escaped;
use saltgate_proto::wire::value::Map;

use super::Autosign;
use super::rule_file::RuleFile;

const FOREIGN: &str = "only Python can apply this regular expression";
const LOOSE: &str = "only Python can apply this regular expression, and Salt would match its \
    branches against the start of an id, so it admits nobody; put the whole line in parentheses";
const MAY_BE_IGNORED: &str = "only Python can apply this regular expression, and Salt may ignore \
    a file that its group can write, so no new key is accepted by rule; chmod the file to 644";

impl Autosign {
    /// The first foreign line of each file, as a sentence.
    pub fn foreign_lines(&self) -> Vec<String> {
        [&self.files.reject, &self.files.accept]
            .into_iter()
            .filter_map(|it| self.foreign(it))
            .collect()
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

    /// Whether a stock master is sure to apply the autoreject file to `id`.
    pub fn master_can_screen(&self, id: &MinionId) -> bool {
        self.matches(&self.files.reject, id).is_some() && self.ignorable_reject_line().is_none()
    }

    /// The foreign lines that cannot be left to the master either.
    pub(super) fn unsafe_foreign_lines(&self) -> impl Iterator<Item = String> {
        self.ignorable_reject_line().into_iter().chain(self.loose_accept_line())
    }

    pub(super) fn loose_accept_line(&self) -> Option<String> {
        let file = self.files.accept.as_ref()?;
        Some(file.about(file.read(self.effort).rules()?.loose_line?, LOOSE))
    }

    fn ignorable_reject_line(&self) -> Option<String> {
        let file = self.files.reject.as_ref()?;
        let line = file.read(self.effort).rules()?.foreign_line?;
        file.is_group_writable().then(|| file.about(line, MAY_BE_IGNORED))
    }

    fn foreign(&self, file: &Option<RuleFile<Patterns>>) -> Option<String> {
        let file = file.as_ref()?;
        Some(file.about(file.read(self.effort).rules()?.foreign_line?, FOREIGN))
    }
}
