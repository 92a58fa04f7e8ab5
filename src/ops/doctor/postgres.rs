//! Whether the database is fit to hold a fleet's keys.

use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use saltgate_postgres::Database;

use super::Notes;

/// Its pool, and the one that listens.
const CONNECTIONS_PER_NODE: i64 = 7;
const CLOCK_SLACK: Duration = Duration::from_secs(1);

const FACTS: &str = "SELECT
    (SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()) AS tls,
    inet_client_addr() AS client,
    master IS NOT NULL AS is_pinned,
    current_setting('fsync')::boolean AS fsync,
    current_setting('synchronous_commit') <> 'off' AS waits_for_disk,
    current_setting('synchronous_standby_names') = '' AND EXISTS (TABLE pg_stat_replication) AS standby_lags,
    (SELECT count(DISTINCT node) FROM serving) AS nodes,
    (SELECT count(DISTINCT node) FROM serving WHERE node NOT IN (SELECT node FROM recorders)) AS unrecorded,
    least(
        current_setting('max_connections')::integer
            - current_setting('superuser_reserved_connections')::integer
            - (SELECT count(*) FROM pg_stat_activity WHERE usename IS NOT NULL AND datname IS NOT NULL
                AND (usename, datname) <> (current_user, current_database())),
        (SELECT nullif(rolconnlimit, -1) FROM pg_roles WHERE rolname = current_user),
        (SELECT nullif(datconnlimit, -1) FROM pg_database WHERE datname = current_database())
    ) AS room,
    clock_timestamp() AS clock
    FROM fleet";

pub(super) fn check(notes: &mut Notes, database: &Database) -> anyhow::Result<()> {
    let (asked, facts, answered) = database.run(async |client| {
        Ok((SystemTime::now(), client.query_one(FACTS, &[]).await?, SystemTime::now()))
    })?;
    let holds = |name: &str| facts.try_get::<_, bool>(name);
    let count = |name: &str| facts.try_get::<_, i64>(name);
    let (tls, nodes, room) = (holds("tls")?, count("nodes")?, count("room")?);
    let how = if tls { "over TLS" } else { "without TLS" };
    notes.ok(format_args!("{} answers, {how}; nodes that serve: {nodes}", database.url()));
    secrecy(notes, tls, facts.try_get("client")?);
    if !holds("is_pinned")? {
        notes.warn(
            "it has no master key yet, and takes that of the first node",
            "start with the node that has the fleet's key, or run `saltgate store move-in` there",
        );
    }
    if !holds("fsync")? {
        notes.problem(
            "fsync is off, so a power cut can lose keys",
            "set fsync = on in postgresql.conf",
        );
    }
    if !holds("waits_for_disk")? {
        notes.problem(
            "synchronous_commit is off, though saltgate asks for it, so a crash can undo a revocation",
            "connect directly, or set synchronous_commit = on in postgresql.conf",
        );
    }
    if holds("standby_lags")? {
        notes.warn(
            "commits wait for no standby, so a failover can lose a key or undo a revocation",
            "name the standby in synchronous_standby_names",
        );
    }
    if room < (nodes + 1) * CONNECTIONS_PER_NODE {
        notes.warn(
            format_args!(
                "it has room for {room} connections, and a node takes up to {CONNECTIONS_PER_NODE}"
            ),
            format_args!(
                "raise max_connections, or the CONNECTION LIMIT of the user or the database, by {}",
                (nodes + 1) * CONNECTIONS_PER_NODE - room
            ),
        );
    }
    if let unrecorded @ 1.. = count("unrecorded")? {
        notes.warn(
            format_args!("nodes that keep no history, so that nothing can be pruned: {unrecorded}"),
            "set history = true on each, and see their logs",
        );
    }
    clock(notes, asked, facts.try_get("clock")?, answered);
    Ok(())
}

/// `client` is this host as the server sees it, unless they share a socket file.
fn secrecy(notes: &mut Notes, tls: bool, client: Option<IpAddr>) {
    if !tls && client.is_some_and(|client| !client.is_loopback()) {
        notes.warn(
            "whoever is on the way to it can get a key accepted",
            "turn ssl on in the server, and take sslmode=disable out of the URL",
        );
    }
}

fn clock(notes: &mut Notes, asked: SystemTime, theirs: SystemTime, answered: SystemTime) {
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
        let judge = |theirs| warnings(|notes| clock(notes, at(10), at(theirs), at(20)));
        assert_eq!([8, 9, 15, 21, 22].map(judge), [1, 0, 0, 0, 1]);
    }
}
