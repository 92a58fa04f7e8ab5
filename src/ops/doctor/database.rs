//! Whether the database is fit to hold a fleet's keys.

use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use saltgate_postgres::Database;
use saltgate_postgres::checks::ServerFacts;
use saltgate_proto::fault::Cause;
use saltgate_proto::text::Escaped;

use super::Notes;

/// A node's pool, and the connection on which it listens.
const CONNECTIONS_PER_NODE: i64 = 7;
const CLOCK_SLACK: Duration = Duration::from_secs(1);

pub(super) fn check(notes: &mut Notes, database: &Database) -> anyhow::Result<()> {
    let facts @ ServerFacts { tls, nodes, room, unrecorded, .. } = database.server_facts()?;
    let how = if tls { "over TLS" } else { "without TLS" };
    notes.ok(format_args!("{} answers, {how}; nodes that serve: {nodes}", database.url()));
    secrecy(notes, tls, facts.client);
    if !facts.is_pinned {
        notes.warn(
            "it has no master key yet, and takes that of the first node",
            "start with the node that has the fleet's key, or run `saltgate store move-in` there",
        );
    }
    if !facts.fsync {
        let remedy = "set fsync = on in postgresql.conf";
        notes.problem("fsync is off, so a power cut can lose keys", remedy);
    }
    if !facts.waits_for_disk {
        notes.problem(
            "synchronous_commit is off, though saltgate asks for it, so a crash can undo a revocation",
            "connect directly, or set synchronous_commit = on in postgresql.conf",
        );
    }
    if facts.standby_lags {
        notes.warn(
            "commits wait for no standby, so a failover can lose a key or undo a revocation",
            "name the standby in synchronous_standby_names",
        );
    }
    if let lacking @ 1.. = (nodes + 1) * CONNECTIONS_PER_NODE - room {
        notes.warn(
            format_args!(
                "it has room for {room} connections, and a node takes up to {CONNECTIONS_PER_NODE}"
            ),
            format_args!(
                "raise max_connections, or the CONNECTION LIMIT of the user or the database, \
                 by {lacking}"
            ),
        );
    }
    if unrecorded > 0 {
        notes.warn(
            format_args!("nodes that keep no history, so that nothing can be pruned: {unrecorded}"),
            "set history = true on each, and see their logs",
        );
    }
    clock(notes, facts.clocks);
    Ok(())
}

/// A daemon that `is_served` reports its own master's missing key files itself.
pub(super) fn masters(
    notes: &mut Notes,
    database: &Database,
    is_served: bool,
) -> anyhow::Result<()> {
    for master in database.masters()? {
        let (is_own, name) =
            (Some(&*master.name) == database.master_name(), Escaped(master.name.as_bytes()));
        if !master.connected && !is_own {
            notes.warn(
                format_args!("the master {name} is not connected, so it hears of no revocation"),
                format_args!("start its saltgate, or if it is gone for good, run `saltgate store forget {name}`"),
            );
        }
        let what =
            format_args!("{} key files were removed at once on the master {name}", master.missing);
        match (master.missing, is_own) {
            (1.., true) if !is_served => notes.problem(what, Cause::Missing.remedy()),
            (1.., false) => notes.warn(what, "run `saltgate store missing` there"),
            _ => {}
        }
    }
    Ok(())
}

fn secrecy(notes: &mut Notes, tls: bool, client: Option<IpAddr>) {
    if !tls && client.is_some_and(|client| !client.is_loopback()) {
        notes.warn(
            "anyone who can change the traffic to it can get a key accepted",
            "turn ssl on in the server, and take sslmode=disable out of the URL",
        );
    }
}

fn clock(notes: &mut Notes, [asked, theirs, answered]: [SystemTime; 3]) {
    let apart = theirs.duration_since(answered).or_else(|_| asked.duration_since(theirs));
    if let Some(apart) = apart.ok().filter(|&apart| apart > CLOCK_SLACK) {
        notes.warn(
            format_args!("its clock and this host's are {:.1} s apart", apart.as_secs_f64()),
            "keep both in step with NTP",
        );
    }
}

#[cfg(test)]
mod tests {
    use super::super::Report;
    use super::*;

    fn warnings(judge: impl FnOnce(&mut Notes)) -> usize {
        let mut report = Report::default();
        report.check("database", |notes| {
            judge(notes);
            Ok(())
        });
        report.0.len()
    }

    #[test]
    fn plain_text_is_faulted_only_between_hosts_and_a_slow_answer_is_no_wrong_clock() {
        let (near, far) = (Some([127, 0, 0, 1].into()), Some([192, 0, 2, 7].into()));
        let ways = [(false, far), (true, far), (false, near), (false, None)];
        assert_eq!(ways.map(|(tls, client)| warnings(|it| secrecy(it, tls, client))), [1, 0, 0, 0]);
        let at = |seconds| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
        let judge = |theirs| warnings(|notes| clock(notes, [10, theirs, 20].map(at)));
        assert_eq!([8, 9, 15, 21, 22].map(judge), [1, 0, 0, 0, 1]);
    }
}
