//! When minions send, and on which connection. The clock is paused, so nothing sleeps.

use std::collections::HashSet;
use std::time::Duration;

use saltgate_proto::wire::framing::Transport;
use saltgate_proto::wire::reply::Ret;

use super::master::{Act, Flaw, Seen};
use super::{ONE_MINION, play};
use crate::backoff::Retry;
use crate::failure::Kind;
use crate::plan::{Plan, Schedule};
use crate::seed::Seed;

fn on(transport: Transport) -> Plan {
    Plan { transport, ..ONE_MINION }
}

/// The second and the connection of each request.
fn sends(seen: &[Seen]) -> Vec<(u64, usize)> {
    seen.iter().map(|request| (request.at.as_secs(), request.connection)).collect()
}

#[tokio::test(start_paused = true)]
async fn zeromq_reconnects_to_resend_seven_times_and_then_starts_afresh() {
    let (tally, seen) = play(ONE_MINION, &[Act::Silence; 7], 600).await;
    let expected = [(0, 0), (5, 1), (10, 2), (15, 3), (20, 4), (25, 5), (30, 6), (45, 7)];
    assert_eq!(sends(&seen), expected);
    assert!(seen[..7].iter().all(|it| it.nonce == seen[0].nonce && it.token == seen[0].token));
    assert!(seen[7].nonce != seen[0].nonce && seen[7].token != seen[0].token);
    assert_eq!((tally.requests, tally.retries, tally.failures_of(Kind::Timeout)), (8, 7, 7));
    assert_eq!(tally.successes[0].latency.as_secs(), 45);
}

#[tokio::test(start_paused = true)]
async fn tcp_resends_in_place_and_drops_a_late_reply() {
    let script = [Act::Silence, Act::AcceptAfter(6), Act::AcceptAfter(2)];
    let (tally, seen) = play(on(Transport::Tcp), &script, 600).await;
    assert!(seen.iter().all(|it| it.connection == 0 && it.nonce == seen[0].nonce));
    assert_eq!(seen.iter().map(|it| &it.route).collect::<HashSet<_>>().len(), 3);
    // The second request's reply came at 11 s, when the third was the one awaited.
    assert_eq!(tally.successes[0].latency.as_secs(), 13);
}

#[tokio::test(start_paused = true)]
async fn websocket_waits_for_as_long_as_it_takes() {
    let (tally, seen) = play(on(Transport::WebSocket), &[Act::AcceptAfter(300)], 600).await;
    assert_eq!((seen.len(), tally.successes[0].latency.as_secs()), (1, 300));
}

#[tokio::test(start_paused = true)]
async fn only_zeromq_misses_a_hang_up() {
    for (transport, resend) in
        [(Transport::ZeroMq, 5), (Transport::Tcp, 0), (Transport::WebSocket, 0)]
    {
        let (tally, seen) = play(on(transport), &[Act::HangUp], 600).await;
        assert_eq!(sends(&seen), [(0, 0), (resend, 1)]);
        assert_eq!(tally.failures_of(Kind::Closed), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn pending_keeps_the_connection_and_a_soft_failure_does_not() {
    let script = [Act::Answer(Ret::Wait), Act::BadLoad];
    assert_eq!(sends(&play(ONE_MINION, &script, 600).await.1), [(0, 0), (10, 0), (20, 1)]);
    let (_, seen) = play(on(Transport::WebSocket), &script, 600).await;
    assert_eq!(sends(&seen), [(0, 0), (10, 1), (20, 2)]);
}

#[tokio::test(start_paused = true)]
async fn a_minion_stops_where_a_real_one_exits_or_hangs() {
    for act in [Act::Answer(Ret::Refuse), Act::Spoil(Flaw::No("session"))] {
        let (tally, seen) = play(ONE_MINION, &[act], 600).await;
        assert_eq!((seen.len(), tally.successes.len()), (1, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn the_deadline_ends_every_kind_of_wait() {
    for act in [Act::Silence, Act::Answer(Ret::Wait)] {
        let plan = Plan { minions: 2, ..on(Transport::WebSocket) };
        let (tally, _) = play(plan, &[act; 20], 23).await;
        assert_eq!((tally.started.elapsed().as_secs(), tally.successes.len()), (23, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn backoff_follows_the_seed() {
    let times = async |seed| {
        let plan = Plan { retry: Retry::Backoff, seed: Seed(seed), ..ONE_MINION };
        let (_, seen) = play(plan, &[Act::BadLoad; 4], 600).await;
        seen.iter().map(|request| request.at.as_secs_f64()).collect::<Vec<_>>()
    };
    let first = times(1).await;
    assert_eq!(first.len(), 5);
    for (pair, ceiling) in first.windows(2).zip([1.0, 2.0, 4.0, 8.0]) {
        assert!((0.5..=1.01).contains(&((pair[1] - pair[0]) / ceiling)), "{first:?}");
    }
    assert_eq!(first, times(1).await);
    assert_ne!(first, times(2).await);
}

#[tokio::test(start_paused = true)]
async fn latency_runs_from_the_planned_start_though_the_slot_comes_later() {
    let schedule = Schedule::Steady(Duration::from_secs(3));
    let plan = Plan { minions: 3, schedule, ..ONE_MINION };
    let (tally, seen) = play(plan, &[Act::AcceptAfter(3); 3], 600).await;
    assert_eq!(sends(&seen), [(0, 0), (3, 1), (6, 2)]);
    let latencies: Vec<_> = tally.successes.iter().map(|it| it.latency.as_secs()).collect();
    assert_eq!(latencies, [3, 5, 7]);
}

#[tokio::test(start_paused = true)]
async fn a_wave_waits_for_the_slowest_of_the_one_before() {
    let script = [Act::AcceptAfter(1), Act::AcceptAfter(3)];
    let starts = async |in_waves| {
        let plan = Plan { minions: 4, in_flight: 2, in_waves, ..ONE_MINION };
        let (_, seen) = play(plan, &script, 600).await;
        seen.iter().map(|request| request.at.as_secs()).collect::<Vec<_>>()
    };
    assert_eq!(starts(true).await, [0, 0, 3, 3]);
    assert_eq!(starts(false).await, [0, 0, 1, 1]);
}

#[tokio::test(start_paused = true)]
async fn a_pending_minion_gives_up_a_scarce_slot() {
    let (_, seen) = play(Plan { minions: 2, ..ONE_MINION }, &[Act::Answer(Ret::Wait)], 600).await;
    assert_eq!(sends(&seen), [(0, 0), (0, 1), (10, 2)]);
    assert!(seen[0].id == seen[2].id && seen[0].id != seen[1].id);
}

#[tokio::test(start_paused = true)]
async fn a_stall_of_loadgen_itself_is_noticed() {
    let script = [Act::AcceptAfter(4)];
    assert_eq!(play(ONE_MINION, &script, 600).await.0.lag.as_secs(), 0);
    let stall = async {
        tokio::time::sleep(Duration::from_secs(1)).await;
        tokio::time::advance(Duration::from_millis(2500)).await;
    };
    let ((tally, _), ()) = tokio::join!(play(ONE_MINION, &script, 600), stall);
    assert_eq!(tally.lag.as_secs(), 2);
}
