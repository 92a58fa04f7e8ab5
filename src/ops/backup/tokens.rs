//! Merging join tokens and autosign stubs. One comes from the backup only if it is known to be
//! neither spent nor revoked.

use std::sync::Arc;
use std::time::SystemTime;

use saltgate_core::audit::Audit;
use saltgate_core::state::{AUTOSIGN_STUBS, Disk, TOKENS};
use saltgate_core::store::Store;
use saltgate_core::tokens::{ListedToken, TOKEN_RECORD, Terms, TokenName, Tokens};
use saltgate_proto::id::MinionId;
use saltgate_stock_master::key_folder;

use super::keys::FleetMatch;
use super::later_changes::LaterChanges;
use super::plan::Target;
use super::swap::{Step, has_folder};
use super::take::token_files;

/// What a restore does to the tokens.
#[derive(Default)]
pub(super) struct TokenPlan {
    pub steps: Vec<Step>,
    /// Those that will admit minions.
    pub live: Vec<String>,
    /// The backup's that were removed from the store since.
    pub removed: usize,
    /// The backup's that may have been used or revoked since.
    pub doubtful: Vec<TokenName>,
}

/// What a merge of the tokens and the stubs goes by.
pub(super) struct TokenMerge<'a> {
    pub fleet_match: FleetMatch,
    pub later: &'a LaterChanges,
    /// Whether `later` is all that has happened.
    pub is_complete: bool,
}

impl TokenMerge<'_> {
    pub(super) fn tokens(&self, target: &Target, saved: &Arc<Disk>) -> anyhow::Result<TokenPlan> {
        let (disk, mut plan) = (&*target.state, TokenPlan::default());
        let in_files = !target.keys.is_shared();
        let keeps_own =
            !in_files || (self.fleet_match != FleetMatch::Other && has_folder(disk, TOKENS)?);
        let own = if keeps_own { target.tokens.list()? } else { Vec::new() };
        if !keeps_own {
            // Even if it stays empty, it tells the next restore that tokens are known here.
            plan.steps.extend([Step::SetAside(TOKENS.into()), Step::MakeFolder(TOKENS.into())]);
        }
        plan.live.extend(own.iter().filter(|it| is_live(it)).map(|it| it.name.to_string()));
        for token in Tokens::in_folder(Audit::new(Arc::clone(saved))).list()? {
            let folder = format!("{TOKENS}/{}", token.name);
            match own.binary_search_by_key(&token.name, |own| own.name).map(|place| &own[place]) {
                // Only the damaged record is replaced. The token's uses are other files, which
                // stay.
                Ok(own) if in_files && own.facts.is_err() && token.facts.is_ok() => {
                    if has_folder(disk, &folder)? {
                        plan.steps.push(Step::Bring(format!("{folder}/{TOKEN_RECORD}")));
                    }
                }
                Ok(_) => {}
                Err(_) if keeps_own && self.fleet_match == FleetMatch::Same => plan.removed += 1,
                Err(_) if self.is_safe(saved, &token)? => {
                    plan.live.extend(is_live(&token).then(|| token.name.to_string()));
                    plan.steps.push(Step::Bring(folder));
                }
                Err(_) => plan.doubtful.push(token.name),
            }
        }
        Ok(plan)
    }

    /// Whether the token, as the backup has it, admits nobody whom it would not admit now.
    fn is_safe(&self, saved: &Disk, token: &ListedToken) -> anyhow::Result<bool> {
        let Ok((terms, used)) = &token.facts else { return Ok(false) };
        let (name, files) = (token.name.to_string(), token_files(saved, token.name)?);
        let spent = Vec::from_iter(files.iter().filter(|(path, _)| path.ends_with(".spent")));
        // A use that was reserved at the time of the backup may be spent now, without an audit
        // line.
        let is_settled = spent.len() == *used as usize;
        let knows = |id: &String| spent.iter().any(|(_, content)| content == id.as_bytes());
        let is_unchanged = self.is_complete
            && self.later.uses_meanwhile.iter().all(|(token, id)| *token != name || knows(id));
        let is_harmless = terms.has_expired(SystemTime::now());
        let is_known = is_settled && (is_unchanged || *used >= terms.uses);
        Ok(!self.later.changed_tokens.contains(&name) && (is_harmless || is_known))
    }

    /// The steps for the stubs beside `keys`, and how many stay out for lack of a log.
    pub(super) fn stubs(&self, keys: &Store, saved: &Disk) -> anyhow::Result<(Vec<Step>, usize)> {
        let mut steps = vec![Step::MakeFolder(AUTOSIGN_STUBS.into())];
        if self.fleet_match == FleetMatch::Same && keys.disk().short_path(AUTOSIGN_STUBS).is_dir() {
            return Ok((steps, 0));
        }
        let stubs = key_folder::stubs(saved)?;
        if !self.is_complete {
            return Ok((steps, stubs.len()));
        }
        for (path, _) in stubs {
            let id = MinionId::stored(&path.as_bytes()[AUTOSIGN_STUBS.len() + 1..])?;
            if !self.later.ids.contains(&id) && !matches!(keys.current(&id), Ok(Some(_))) {
                steps.push(Step::Bring(path));
            }
        }
        Ok((steps, 0))
    }
}

pub(super) fn is_live(token: &ListedToken) -> bool {
    let has_use =
        |(terms, used): &(Terms, u32)| *used < terms.uses && !terms.has_expired(SystemTime::now());
    token.facts.as_ref().is_ok_and(has_use)
}
