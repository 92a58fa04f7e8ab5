//! One round of the redirect: ask saltgate, tell the kernel, and move minions' connections.

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use saltgate_core::net::probe::{self, Answer, Reach};
use tokio::time::timeout;

use super::connections::{self, Connection};
use super::plan::{LEASE_SECONDS, RedirectPlan};
use super::{Lease, LeaseState};
use crate::host::firewall::nft;

/// Short, so that silence on IPv4 cannot make the lease of IPv6 run out, or the other way round.
const PROBE_DEADLINE: Duration = Duration::from_secs(2);
const LEASE: Duration = Duration::from_secs(LEASE_SECONDS as u64);

pub(super) struct Renewer {
    plan: RedirectPlan,
    /// Whether the master's port is closed to the subnets, so that a lapse lets nobody reach it.
    pub(super) closes: bool,
    /// A new value for `closes` from the settings files, until it has been applied.
    pub(super) news: Option<bool>,
    /// For each route.
    tracks: Vec<Track>,
    has_failed_to_move: bool,
}

#[derive(Clone, Default)]
struct Track {
    renewed: Option<Instant>,
    reported: Option<(Result<(), String>, bool)>,
}

impl Track {
    fn is_leased(&self) -> bool {
        self.renewed.is_some_and(|at| at.elapsed() < LEASE)
    }

    /// Logs the state of the route to `to`, if that has changed.
    fn report(&mut self, port: u16, to: SocketAddr, state: Result<(), String>, closes: bool) {
        let now = (state, closes);
        match &now {
            _ if self.reported.as_ref() == Some(&now) => {}
            (Ok(()), lapse_closes_port) => {
                tracing::info!(port, %to, lapse_closes_port, "redirecting");
            }
            (Err(reason), false) => {
                tracing::warn!(%to, reason, "no lease; minions go to the master");
            }
            (Err(reason), true) => tracing::error!(
                %to,
                reason,
                "no lease; the port is held closed, since the master would accept keys that saltgate \
                 stops; start saltgate, or run `saltgate doctor`"
            ),
        }
        self.reported = Some(now);
    }
}

impl Renewer {
    pub(super) async fn install(mut plan: RedirectPlan, closes: bool) -> anyhow::Result<Self> {
        if nft::run(&plan.install(closes)).await.is_err() {
            // Some kernels let no container change a packet.
            plan.shows_masters_port = false;
            nft::run(&plan.install(closes)).await?;
            tracing::warn!("this host's firewall sees saltgate's port, so allow that port in it");
        }
        tracing::info!(table = plan.table(), lease_seconds = LEASE_SECONDS, "installed");
        let tracks = vec![Track::default(); plan.routes.len()];
        Ok(Self { plan, closes, news: None, tracks, has_failed_to_move: false })
    }

    /// Puts the table of another plan in place of this one's, in one step.
    pub(super) async fn change_to(&mut self, plan: RedirectPlan) -> anyhow::Result<()> {
        *self = Self { news: self.news, ..Self::install(plan, self.closes).await? };
        Ok(())
    }

    pub(super) fn lease(&self) -> Lease {
        let is_leased = self.tracks.iter().all(Track::is_leased);
        let state = if is_leased { LeaseState::Active } else { LeaseState::Lapsed };
        Lease { port: self.plan.port, state, lapse_closes_port: self.closes }
    }

    /// A daemon's answer outranks `news`, so that applies only if no daemon answers.
    pub(super) async fn round(&mut self) {
        let asked = Vec::from_iter(self.plan.routes.iter().map(|it| tokio::spawn(ask(it.to))));
        let mut answers = Vec::new();
        for answer in asked {
            answers.push(answer.await.unwrap_or_else(|error| Err(error.into())));
        }
        let said = answers.iter().flatten().map(|it| it.lapse_closes_port).max();
        self.closes = said.or(self.news).unwrap_or(self.closes);
        // A daemon that is only slow may come back with its old settings.
        if said == self.news || answers.iter().all(|it| it.as_ref().is_err_and(is_refusal)) {
            self.news = None;
        }
        for (index, answer) in answers.into_iter().enumerate() {
            let (route, track) = (&self.plan.routes[index], &mut self.tracks[index]);
            let is_silent = answer.is_err();
            let is_gone = answer.as_ref().is_err_and(is_refusal);
            let mut script = self.plan.rules(self.closes);
            match answer {
                Ok(_) => script += &self.plan.renew(route),
                Err(_) if is_gone => script += &self.plan.end(route),
                Err(_) => {}
            }
            let state = apply(&self.plan, self.closes, &script).await.and(answer.map(drop));
            if state.is_ok() || is_gone {
                track.renewed = state.is_ok().then(Instant::now);
            }
            let state = state.map_err(|error| format!("{error:#}"));
            track.report(self.plan.port, route.to, state, self.closes);
            self.move_connections(index, is_silent);
        }
    }

    /// Ends connections: only new ones are redirected, and a minion never reconnects by itself.
    fn move_connections(&mut self, index: usize, is_silent: bool) {
        let (route, track) = (&self.plan.routes[index], &mut self.tracks[index]);
        let is_its = |it: &Connection| route.covers(it.peer, it.local);
        let (to, ended) = if track.is_leased() {
            ("saltgate", connections::end(self.plan.port, |it| is_its(it) && it.is_idle))
        } else if is_silent && track.renewed.is_some() && !self.closes {
            // saltgate hangs. If it had died, the kernel would have closed its connections.
            ("the master", connections::end(route.to.port(), is_its))
        } else {
            return;
        };
        match ended {
            Ok(0) => {}
            Ok(count) => tracing::info!(count, "moved minions' connections to {to}"),
            Err(_) if self.has_failed_to_move => {}
            Err(error) => {
                self.has_failed_to_move = true;
                tracing::warn!(
                    %error,
                    "cannot end connections, so minions come to {to} only when they connect \
                     again; the kernel needs CONFIG_INET_DIAG_DESTROY"
                );
            }
        }
    }

    /// Ends the leases. A closed port stays closed, or every restart would open it.
    pub(super) async fn finish(self) -> anyhow::Result<()> {
        if !self.closes && self.news != Some(true) {
            return self.remove().await;
        }
        let ends = self.plan.routes.iter().map(|route| self.plan.end(route));
        apply(&self.plan, true, &(self.plan.rules(true) + &ends.collect::<String>())).await?;
        let port = self.plan.port;
        tracing::warn!(
            "port {port} stays closed, since the master would accept keys that saltgate stops; \
             to open it, run `saltgate redirect --port {port} --remove`"
        );
        Ok(())
    }

    pub(super) async fn remove(self) -> anyhow::Result<()> {
        let removed = nft::run(&self.plan.remove()).await;
        removed.context("cannot remove the table; its lease will run out")?;
        tracing::info!(table = self.plan.table(), "removed");
        Ok(())
    }
}

async fn ask(to: SocketAddr) -> anyhow::Result<Answer> {
    let answer = timeout(PROBE_DEADLINE, probe::ask(to)).await;
    let answer = answer.context("saltgate does not answer")?.context("cannot probe saltgate")?;
    ensure!(
        answer.reach == Reach::Everywhere || !to.ip().is_loopback(),
        "saltgate listens on loopback, where no minion can be sent"
    );
    Ok(answer)
}

/// Whether nothing listens. Then the lease ends at once, while a slow daemon keeps it.
fn is_refusal(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_some_and(|it: &io::Error| it.kind() == io::ErrorKind::ConnectionRefused)
}

async fn apply(plan: &RedirectPlan, closes: bool, script: &str) -> anyhow::Result<()> {
    if nft::run(script).await.is_err() {
        // Reloading a firewall often flushes every table.
        nft::run(&(plan.install(closes) + script)).await?;
        tracing::info!(table = plan.table(), "installed again");
    }
    Ok(())
}
