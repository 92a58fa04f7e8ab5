//! Which side wins where an id's files and its rows differ. Nothing here does I/O.

use super::record::Loss;
use super::{KeyCopy, Placed};
use crate::os::clock::Time;
use crate::state::Folder;

/// How far the clocks of a database and of its standby may differ, in microseconds.
const CLOCK_SLACK: Time = 2_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Winner {
    /// They agree.
    Both,
    /// Someone has changed the file, and that spreads.
    File,
    /// The database has lost a key that nobody revoked, and gets it back.
    FileOfLostRow,
    Row,
    /// The file is no key, and the database knows nothing of its id.
    Neither,
    /// The file's change is too recent to judge.
    NotYet,
    /// The file went with many others, and an operator must choose.
    Operator,
}

/// All that is known of an id's key, or of its denied key.
#[derive(Clone, Copy, Default)]
pub(super) struct Case<'a> {
    /// What both sides last had.
    pub agreed: Option<Placed>,
    pub file: Option<&'a KeyCopy>,
    pub row: Option<&'a KeyCopy>,
    pub loss: Option<Loss>,
    /// Whether the file has stayed as it is for a moment, or its change was announced.
    pub is_settled: bool,
    /// Whether a `salt/key` event has told of the change.
    pub is_announced: bool,
    /// Whether the id looks like the name of one of Salt's temporary files.
    pub may_be_temporary: bool,
    /// When the id last lost the key that the file holds, if the database knows of that.
    pub revoked: Option<Time>,
    /// When the database accepted the key on record, if that is known.
    pub accepted: Option<Time>,
    /// Whether the database still has each revocation that this master may have missed.
    pub has_all_revocations: bool,
    /// When the mirror first saw the folder of accepted keys that is there now.
    pub accepted_since: Time,
}

impl Case<'_> {
    pub(super) fn winner(&self) -> Winner {
        let [file, row] = [self.file, self.row].map(|copy| copy.map(KeyCopy::placed));
        match (self.loss, row) {
            // That file is about to be removed, or else announced.
            (Some(Loss::Revoked(_)), _) if file == self.agreed => return Winner::NotYet,
            (Some(Loss::Withdrawn(key)), Some((Folder::Accepted, mark)))
                if key == mark && file.is_none() =>
            {
                return Winner::File;
            }
            _ => {}
        }
        if file == row {
            return Winner::Both;
        }
        if file == self.agreed {
            let is_lost = self.file.is_some_and(|it| it.is_key && it.folder() == Folder::Accepted)
                && self.is_row_undecided()
                && self.revoked.is_none_or(|revoked| self.accepted > Some(revoked + CLOCK_SLACK))
                && self.has_all_revocations;
            return if is_lost { Winner::FileOfLostRow } else { Winner::Row };
        }
        let winner = self.after_change_of_file(row);
        // Salt's tools take several steps, and `rm -r` removes the files ahead of their folder.
        let only_adds = winner == Winner::File
            && !self.may_be_temporary
            && self.file.is_some_and(|file| file.is_key && file.folder() != Folder::Rejected)
            && !matches!(self.agreed, Some((Folder::Accepted | Folder::Rejected, _)));
        let is_safe = only_adds || matches!(winner, Winner::Neither | Winner::Operator);
        if self.is_settled || is_safe { winner } else { Winner::NotYet }
    }

    fn after_change_of_file(&self, row: Option<Placed>) -> Winner {
        let agreed = match self.loss {
            Some(Loss::Held) if row == self.agreed => return Winner::Operator,
            Some(Loss::Held | Loss::Overruled) => return Winner::Row,
            Some(Loss::FolderGone) => None,
            Some(Loss::Revoked(_) | Loss::Withdrawn(_)) | None => self.agreed,
        };
        let spreads = match self.file.map(|file| (file.folder(), file)) {
            Some((_, file)) if file.is_damaged() && self.agreed.or(row).is_none() => {
                return Winner::Neither;
            }
            Some((_, file)) if file.is_damaged() => false,
            Some((Folder::Accepted, file)) if self.is_outdated(file) => false,
            _ if row == agreed => true,
            // From here on, both sides have changed.
            Some((Folder::Accepted, _)) => self.is_row_undecided(),
            Some((Folder::Rejected, file)) => {
                let is_same_key = row.is_some_and(|(_, mark)| mark == file.mark);
                self.is_row_undecided() || is_same_key || self.is_announced
            }
            Some((Folder::Pending | Folder::Denied, _)) => row.is_none(),
            None => false,
        };
        if spreads { Winner::File } else { Winner::Row }
    }

    fn is_row_undecided(&self) -> bool {
        self.row.is_none_or(KeyCopy::is_mere_offer)
    }

    /// Whether an accepted file holds a revoked key, and nobody has accepted that again since. Such
    /// a file comes from a backup, or from a master that had not heard of the revocation.
    fn is_outdated(&self, file: &KeyCopy) -> bool {
        let Some(revoked) = self.revoked else { return false };
        let is_later = |nanoseconds: i64| nanoseconds / 1000 > revoked;
        let was_moved = self.loss.is_none() && self.agreed == Some((Folder::Rejected, file.mark));
        let is_new = is_later(file.seen.identity.modified) && self.accepted_since < revoked;
        !(is_later(file.seen.identity.changed) && (self.is_announced || was_moved || is_new))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::os::files::Identity;
    use crate::store::KeyVersion;

    /// `a1` is key 1, accepted. `p`, `r` and `d` are the other folders. Key 0 is no key.
    fn copy(name: &str) -> Option<KeyCopy> {
        let &[folder, key] = name.as_bytes() else { return None };
        let folder = Folder::ALL.into_iter().find(|it| it.name().as_bytes()[0] == folder)?;
        let identity = Identity { inode: 1, changed: 300_000, modified: 100_000, size: 1 };
        let (seen, is_key) = (KeyVersion { folder, identity }, key != b'0');
        Some(KeyCopy { seen, text: Vec::new(), mark: [key; 16], is_key })
    }

    fn winner(sides: &str, change: impl Fn(&mut Case<'_>)) -> Winner {
        let sides = Vec::from_iter(sides.split(' ').map(copy));
        let mut case = Case {
            agreed: sides[0].as_ref().map(KeyCopy::placed),
            file: sides[1].as_ref(),
            row: sides[2].as_ref(),
            is_settled: true,
            has_all_revocations: true,
            ..Case::default()
        };
        change(&mut case);
        case.winner()
    }

    #[test]
    fn the_side_that_changed_wins_and_of_two_changes_the_safer() {
        let table = [
            (Winner::Both, &["- - -", "p1 a1 a1", "a1 - -"][..]),
            (Winner::File, &["- a1 -", "p1 a1 p1", "a1 - a1", "a1 a2 a1", "a1 r0 a1", "- d1 -"]),
            (Winner::File, &["- a1 p2", "p1 a1 -", "p1 r1 a1", "a1 r1 -", "a1 p2 -"]),
            (Winner::Row, &["- - a1", "a1 a1 a2", "a1 a1 r1", "a1 a1 p0", "r1 r1 -", "p1 p1 -"]),
            (Winner::Row, &["- a1 a2", "p1 a1 r1", "- a1 p0", "p1 - a1", "a1 r1 a2", "- p1 a2"]),
            (Winner::Row, &["a1 a0 a1", "a1 a0 -", "- a0 p1", "d1 d2 d3"]),
            (Winner::FileOfLostRow, &["a1 a1 -", "a1 a1 p2"]),
            (Winner::Neither, &["- a0 -", "- d0 -"]),
        ];
        for (expected, cases) in table {
            cases.iter().for_each(|sides| assert_eq!(winner(sides, |_| {}), expected, "{sides}"));
        }
    }

    #[test]
    fn only_a_new_key_spreads_before_its_file_has_settled() {
        let early = |sides| winner(sides, |case| case.is_settled = false);
        assert_eq!(["- a1 -", "p1 a1 p1", "- p1 -"].map(early), [Winner::File; 3]);
        let others = ["a1 - a1", "p1 - p1", "a1 a2 a1", "a1 a0 a1", "- r0 -", "- a1 a2"];
        assert_eq!(others.map(early), [Winner::NotYet; 6]);
        let temporary = |it: &mut Case<'_>| (it.is_settled, it.may_be_temporary) = (false, true);
        assert_eq!(winner("- a1 -", temporary), Winner::NotYet);
    }

    #[test]
    fn a_revoked_key_comes_back_only_by_a_later_decision() {
        // The file was written at 100, and moved at 300.
        let judge = |sides, revoked, is_announced, accepted_since| {
            winner(sides, |case| {
                case.revoked = Some(revoked);
                (case.is_announced, case.accepted_since) = (is_announced, accepted_since);
            })
        };
        assert_eq!(judge("a1 a1 -", 50, false, 0), Winner::Row);
        assert_eq!(judge("- a1 -", 50, false, 0), Winner::File);
        assert_eq!(judge("- a1 -", 50, false, 60), Winner::Row, "in a folder that was made anew");
        assert_eq!(judge("p1 a1 p1", 200, false, 0), Winner::Row, "from a backup");
        assert_eq!(judge("p1 a1 p1", 200, true, 0), Winner::File);
        assert_eq!(judge("r1 a1 r1", 200, false, 0), Winner::File);
        assert_eq!(judge("p1 a1 p1", 400, true, 0), Winner::Row, "accepted while cut off");
        let lost = |at| winner("a1 a1 -", |it| (it.revoked, it.accepted) = (Some(0), Some(at)));
        assert_eq!([CLOCK_SLACK, 2 * CLOCK_SLACK].map(lost), [Winner::Row, Winner::FileOfLostRow]);
        assert_eq!(winner("a1 a1 -", |case| case.has_all_revocations = false), Winner::Row);
    }

    #[test]
    fn a_loss_that_nobody_meant_does_not_spread() {
        let judge = |sides, loss| winner(sides, |case| case.loss = Some(loss));
        assert_eq!(judge("a1 - a1", Loss::FolderGone), Winner::Row);
        assert_eq!(judge("a1 a2 a1", Loss::FolderGone), Winner::Row);
        assert_eq!(judge("a1 a2 a1", Loss::Held), Winner::Operator);
        assert_eq!(judge("a1 a2 -", Loss::Held), Winner::Row);
        assert_eq!(judge("a1 r1 a1", Loss::Overruled), Winner::Row);
        assert_eq!(judge("a1 - a1", Loss::Revoked(0)), Winner::File);
        assert_eq!(judge("a1 a1 a1", Loss::Revoked(0)), Winner::NotYet);
        assert_eq!(judge("p1 - a1", Loss::Withdrawn([b'1'; 16])), Winner::File);
        assert_eq!(judge("p1 - a2", Loss::Withdrawn([b'1'; 16])), Winner::Row);
    }
}
