//! `/metrics`, `/healthz` and `/readyz`.

use std::collections::BTreeMap;
use std::fs;
use std::sync::Arc;

use saltgate_core::sign_in::TestHooks;
use saltgate_proto::id::MinionId;
use saltgate_proto::outcome::{Outcome, ShedCause};

use crate::support::{
    Client, Daemon, Embedded, Key, Minion, Monitor, Reply, State, Turnstile, Wire, wait_for,
    wait_until,
};

fn sum(samples: &BTreeMap<String, f64>, family: &str) -> f64 {
    let members = samples.iter().filter(|(name, _)| name.split('{').next() == Some(family));
    members.map(|(_, value)| value).sum()
}

#[test]
fn the_routes_answer_as_documented() {
    let state = State::new("");
    let flag = ["--metrics-listen", "127.0.0.1:0"];
    let daemon = Daemon::try_start(&state, |command| _ = command.args(flag)).unwrap();
    let monitor = daemon.monitor();
    let (status, head, body) = monitor.ask("GET /metrics?name=x");
    assert!(status == 200 && head.contains("application/openmetrics-text"), "{head}");
    assert!(body.ends_with("# EOF\n"));
    for (request, status, body) in [
        ("GET /healthz", 200, "ok\n"),
        ("GET /readyz", 200, "ready\n"),
        ("HEAD /readyz", 200, ""),
        ("POST /metrics", 405, "use GET\n"),
        ("GET /", 404, "try /metrics, /healthz or /readyz\n"),
    ] {
        let answer = monitor.ask(request);
        assert_eq!((answer.0, &*answer.2), (status, body), "{request}");
    }
    drop(daemon);
    assert_eq!(Daemon::start(&state).addresses("serving metrics"), []);
}

#[test]
fn a_daemon_without_its_keys_is_healthy_but_not_ready() {
    let state = State::new(Monitor::SETTING);
    let daemon = Daemon::start(&state);
    let statuses = || ["GET /healthz", "GET /readyz"].map(|route| daemon.monitor().ask(route).0);
    fs::rename(state.dir().join("keys"), state.path("away")).unwrap();
    assert_eq!(statuses(), [200, 503]);
    fs::rename(state.path("away"), state.dir().join("keys")).unwrap();
    assert_eq!(statuses(), [200, 200]);
}

#[test]
fn a_stopping_daemon_is_not_ready_and_still_answers_what_it_took_in() {
    let (state, turnstile) = (State::new(Monitor::SETTING), Arc::<Turnstile>::default());
    let embedded = Embedded::start(&state, turnstile.before_each_job());
    let (monitor, request) = (embedded.monitor(), Minion::new("web1").request());
    let mut client = Client::connect(embedded.address, Wire::ZeroMq);
    let stuck = turnstile.catch(|| client.send(&request.bytes()).unwrap());
    let stopped = embedded.runtime.spawn(embedded.server.drain());
    wait_until("the drain", || monitor.ask("GET /readyz").0 == 503);
    drop(stuck);
    assert_eq!(request.read(&client.receive().unwrap()), Reply::Pending);
    embedded.runtime.block_on(stopped).unwrap();
}

/// Causes each outcome that has a reply, and gives the number of requests that it sent.
fn cause_answered_outcomes(state: &State, server: &Embedded) -> usize {
    let mut client = Client::connect(server.address, Wire::WebSocket);
    let requests = [
        (Outcome::Accepted, Minion::new("known").request()),
        (Outcome::BadToken, Minion::new("outdated").request().set("token", vec![1; 256])),
        (Outcome::Pending, Minion::new("new").request()),
        (Outcome::Rejected, Minion::new("rejected").request()),
        (Outcome::Denied, Minion::with_key("known", Key::nth(1)).request()),
        (Outcome::Refused, Minion::new("a/b").request()),
        (Outcome::TooOld, Minion { version: 2, ..Minion::new("known") }.request()),
        (Outcome::Malformed, Minion::new("known").request().without("pub")),
        (Outcome::Retry, Minion::new("damaged").request()),
        (Outcome::Failed, Minion::new("doomed").request()),
        (Outcome::Full, Minion::new("extra").request()),
    ];
    for (outcome, request) in &requests {
        if *outcome == Outcome::Full {
            state.configure("max_accepted_keys = 1\n[limits]\nsign_in_wait_seconds = 5");
            server.server.reload(Embedded::config(state)).unwrap();
        }
        client.exchange(&request.bytes());
        assert_eq!(server.counted(*outcome), 1, "{outcome:?}");
    }
    requests.len()
}

/// Sheds a request for each cause, and gives the number of requests that it sent.
fn cause_shedding(state: &State, server: &Embedded, turnstile: &Turnstile) -> usize {
    let shed = |cause| server.counted(Outcome::Shed(cause));
    let request = Minion::new("known").request().bytes();
    let send = || {
        let mut client = Client::connect(server.address, Wire::WebSocket);
        client.send(&request).unwrap();
        client
    };
    let queued = || server.monitor().scrape()["saltgate_queue_depth"];
    let mut first = None;
    let stuck = turnstile.catch(|| first = Some(send()));
    let leaving = send();
    wait_until("a queued request", || queued() == 1.0);
    send().receive().unwrap();
    assert_eq!(shed(ShedCause::QueueFull), 1);
    drop(leaving);
    wait_until("the hang-up", || shed(ShedCause::Abandoned) == 1);
    send().receive().unwrap();
    assert_eq!((shed(ShedCause::Expired), queued()), (1, 0.0));
    drop(stuck);
    first.unwrap().receive().unwrap();

    state.configure("[limits]\nnew_keys_per_second = 1");
    server.server.reload(Embedded::config(state)).unwrap();
    let mut client = Client::connect(server.address, Wire::WebSocket);
    let is_shed = |n: &usize| {
        client.exchange(&Minion::new(&format!("new{n}")).request().bytes());
        shed(ShedCause::RateLimited) == 1
    };
    4 + (1..500).find(is_shed).unwrap()
}

#[test]
fn the_outcomes_add_up_to_the_requests() {
    let state =
        State::in_memory(&format!("{}\nrsa_threads = 1\n[limits]\nqueue = 1", Monitor::SETTING));
    for id in ["known", "outdated", "doomed"] {
        state.put_key("accepted", id, &Key::nth(0).public_pem);
    }
    state.put_key("rejected", "rejected", &Key::nth(0).public_pem);
    state.put_key("accepted", "damaged", "junk");
    let turnstile = Arc::<Turnstile>::default();
    let in_worker = Arc::clone(&turnstile);
    let work = Arc::new(move |id: Option<&MinionId>| {
        in_worker.pass();
        assert!(id.is_none_or(|id| id.as_str() != "doomed"), "injected fault");
    });
    let server = Embedded::start(&state, TestHooks { work: Some(work), ..TestHooks::default() });
    let series_at_start = server.monitor().scrape().into_keys();

    let mut bystander = Client::connect(server.address, Wire::Tcp);
    bystander.send(&Minion::new("known").request().set("cmd", "_pillar").bytes()).unwrap();
    let sent =
        cause_answered_outcomes(&state, &server) + cause_shedding(&state, &server, &turnstile);

    let samples = server.monitor().scrape();
    assert_eq!(samples["saltgate_sign_in_requests_total"], sent as f64);
    assert_eq!(sum(&samples, "saltgate_sign_ins_total"), sent as f64);
    let of = |outcome: &str| samples[&format!("saltgate_sign_ins_total{{outcome={outcome}}}")];
    for outcome in Outcome::ALL.into_iter().filter(|&outcome| outcome != Outcome::Passed) {
        let sample = match outcome {
            Outcome::Shed(why) => samples[&format!("saltgate_shed_total{{cause={}}}", why.name())],
            _ => of(outcome.name()),
        };
        assert!(sample >= 1.0 && sample == server.counted(outcome) as f64, "{outcome:?}");
    }
    assert_eq!(sum(&samples, "saltgate_shed_total"), of("shed"));
    let worked_on = sent as f64 - of("shed") - of("malformed") - of("too_old");
    assert_eq!(samples["saltgate_sign_in_duration_seconds_count"], worked_on);
    assert_eq!(samples["saltgate_queue_wait_seconds_count"], worked_on);
    assert!(samples["saltgate_sign_in_duration_seconds_sum"] > 4.0, "one waited for an expiry");
    assert_eq!(samples["saltgate_worker_restarts_total{worker=rsa}"], 1.0);
    assert_eq!(samples["saltgate_other_requests_total"], 1.0);
    assert!(series_at_start.eq(samples.into_keys()), "no request adds a series");
}

#[test]
fn keys_by_state_follow_changes_made_by_other_processes() {
    let state = State::new(Monitor::SETTING);
    let daemon = Daemon::start(&state);
    let counts = || {
        let samples = daemon.monitor().scrape();
        ["accepted", "pending", "rejected", "denied"]
            .map(|state| samples[&format!("saltgate_keys{{state={state}}}")])
    };
    assert_eq!(counts(), [0.0; 4]);
    for key in [0, 1] {
        Minion::with_key("web1", Key::nth(key)).sign_in(daemon.address);
    }
    assert_eq!(counts(), [0.0, 1.0, 0.0, 1.0]);
    for id in ["db1", "db2", "db3"] {
        state.put_key("rejected", id, &Key::nth(0).public_pem);
    }
    state.put_key("accepted", "web1", &Key::nth(0).public_pem);
    fs::remove_file(state.key_path("pending", "web1")).unwrap();
    assert_eq!(counts(), [1.0, 0.0, 3.0, 1.0]);
    // Old enough by then for its folder's count to be remembered.
    std::thread::sleep(std::time::Duration::from_millis(50));
    counts();
    fs::remove_file(state.key_path("rejected", "db2")).unwrap();
    assert_eq!(counts(), [1.0, 0.0, 2.0, 1.0]);
}

#[test]
fn a_key_is_a_cache_miss_once_and_a_hit_from_then_on() {
    let state = State::new(Monitor::SETTING);
    state.put_key("pending", "web1", &Key::nth(0).public_pem);
    let daemon = Daemon::start(&state);
    (0..5).for_each(|_| assert_eq!(Minion::new("web1").sign_in(daemon.address), Reply::Pending));
    let samples = daemon.monitor().scrape();
    let lookups = |result| samples[&format!("saltgate_key_cache_lookups_total{{result={result}}}")];
    assert_eq!((lookups("miss"), lookups("hit")), (1.0, 4.0));
}

#[test]
fn process_metrics_agree_with_the_kernel() {
    let now = || std::time::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    let (state, before_start) = (State::new(Monitor::SETTING), now());
    let daemon = Daemon::start(&state);
    let proc = |name: &str| format!("/proc/{}/{name}", daemon.pid());
    let number = |file, label: &str| {
        let text = fs::read_to_string(proc(file)).unwrap();
        let rest = text.lines().find_map(|line| line.strip_prefix(label)).unwrap();
        rest.split_whitespace().next().unwrap().parse::<f64>().unwrap()
    };
    let clients = [(); 7].map(|()| Client::connect(daemon.address, Wire::ZeroMq));
    let open = daemon.usage()[0] as f64;
    let samples = daemon.monitor().scrape();
    assert_eq!(samples["process_open_fds"], open + 1.0, "one is the scrape's own");
    assert_eq!(samples["saltgate_connections"], clients.len() as f64);
    assert_eq!(samples["process_max_fds"], number("limits", "Max open files"));
    assert_eq!(samples["process_threads"], number("status", "Threads:"));
    let resident = samples["process_resident_memory_bytes"] / (number("status", "VmRSS:") * 1024.0);
    assert!((0.7..1.3).contains(&resident), "{resident}");
    assert!((before_start..now()).contains(&samples["process_start_time_seconds"]));

    let cpu = || daemon.monitor().scrape()["process_cpu_seconds_total"];
    let used = wait_for("CPU time to be used", || Some(cpu()).filter(|&seconds| seconds > 0.0));
    assert!(used <= (now() - before_start) * samples["process_threads"]);
    drop(clients);
    wait_until("the hang-ups", || daemon.monitor().scrape()["saltgate_connections"] == 0.0);
}
