//! Names of files that editors and packagers leave behind. They hold old rules, or drafts.

/// What follows the last dot.
const ENDINGS: [&str; 20] = [
    "apk-new", "backup", "bak", "bck", "bkp", "disabled", "new", "old", "orig", "pacnew",
    "pacorig", "pacsave", "rej", "rpmnew", "rpmorig", "rpmsave", "save", "swo", "swp", "tmp",
];
/// How that starts for Debian's tools, as in `dpkg-old` and `ucf-dist`.
const FAMILIES: [&str; 2] = ["dpkg-", "ucf-"];

pub(super) fn is_leftover(name: &str) -> bool {
    // Some tools number their copies, as in `uuid.save.1` and `uuid.bak2`.
    let unnumbered = name.trim_end_matches(|c: char| c.is_ascii_digit() || ".-_".contains(c));
    let is_marked = |(_, ending): (&str, &str)| {
        let ending = ending.to_ascii_lowercase();
        ENDINGS.contains(&ending.as_str()) || FAMILIES.iter().any(|it| ending.starts_with(it))
    };
    name.starts_with(['.', '#'])
        || name.ends_with('~')
        || unnumbered.rsplit_once('.').is_some_and(is_marked)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copies_are_told_from_names() {
        let copies = "uuid~ .uuid.swp #uuid# .#uuid uuid.~1~ uuid.bak uuid.BAK uuid.orig \
            uuid.dpkg-old uuid.ucf-dist uuid.rpmsave uuid.save.1 uuid.bak-2026-01-31";
        assert_eq!(copies.split(' ').find(|name| !is_leftover(name)), None);
        let names = "uuid bak old1 web1.example.com web.old.example.com 10.0.0.1 db.gold a~b";
        assert_eq!(names.split(' ').find(|name| is_leftover(name)), None);
    }
}
