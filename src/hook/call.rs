//! The policy hook: asks a program or an HTTP service what is to become of a key.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use saltgate_core::sign_in::{HostRule, Offer, PolicyHook};
use saltgate_proto::crypto::Fingerprint;
use saltgate_proto::policy::RuleAction;
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::HookSettings;
use super::http::Service;
use super::program::Program;

pub(crate) const MAX_ANSWER_BYTES: usize = 4096;
/// The most calls that wait for a turn. Each holds a minion's connection open.
const MAX_WAITING: usize = 256;
/// The longest wait for a turn. Even with the longest call, this leaves time to store the key and
/// to answer its minion.
const LONGEST_WAIT: Duration = Duration::from_secs(1);

/// What a hook is told.
#[derive(Serialize)]
struct Question<'a> {
    version: u32,
    id: &'a str,
    address: IpAddr,
    fingerprint: String,
    public_key: &'a str,
    grains: BTreeMap<&'a str, &'a str>,
    /// The name of a join token that would admit the minion.
    token: Option<String>,
}

#[derive(Deserialize)]
struct Answer {
    /// Not an enum, for which serde would take `{"accept": null}` too.
    action: String,
}

enum Callee {
    Program(Program),
    Service(Service),
}

/// A hook that is ready to be asked.
pub struct Hook {
    callee: Arc<Callee>,
    deadline: Duration,
    running: Arc<Semaphore>,
    waiting: Semaphore,
}

impl Hook {
    /// Checks the settings and reads the files that they name. Nothing is called yet.
    /// A file of the user `state_owner` is trusted, as are root's and our own.
    pub fn new(settings: &HookSettings, state_owner: u32) -> anyhow::Result<Self> {
        let callee = match (&settings.program, &settings.url) {
            (Some(path), None) => {
                let for_http = settings.ca_certs.is_some() || settings.bearer_file.is_some();
                ensure!(!for_http, "hook: ca_certs and bearer_file go with url; remove them");
                let named = || format!("hook.program {}", path.display());
                let program = Program::new(path, &settings.arguments, state_owner);
                Callee::Program(program.with_context(named)?)
            }
            (None, Some(url)) => {
                ensure!(settings.arguments.is_empty(), "hook.arguments: they go with program");
                Callee::Service(Service::new(&url.0, settings, state_owner)?)
            }
            _ => bail!("hook: set either program or url"),
        };
        Ok(Self {
            callee: callee.into(),
            deadline: Duration::from_millis(settings.timeout_ms),
            running: Semaphore::new(settings.concurrency).into(),
            waiting: Semaphore::new(MAX_WAITING),
        })
    }

    /// What the hook says, or `None` if it abstains.
    async fn ask(&self, question: &Question<'_>) -> anyhow::Result<Option<RuleAction>> {
        let busy = || anyhow!("too many calls are under way");
        let place = self.waiting.try_acquire().map_err(|_| busy())?;
        let turn = timeout(LONGEST_WAIT, Arc::clone(&self.running).acquire_owned()).await;
        let turn = turn.map_err(|_| busy())??;
        drop(place);
        let mut input = serde_json::to_vec(question)?;
        input.push(b'\n');
        let (callee, deadline) = (Arc::clone(&self.callee), self.deadline);
        // A task of its own, so that a minion that hangs up frees no turn and leaves no child.
        let call = tokio::spawn(async move {
            let turn = Arc::new(turn);
            match &*callee {
                Callee::Program(program) => program.call(&input, deadline).await,
                Callee::Service(service) => within(deadline, service.call(input, &turn)).await,
            }
        });
        read_answer(&call.await??)
    }
}

pub(crate) async fn within<T>(
    deadline: Duration,
    work: impl Future<Output = anyhow::Result<T>>,
) -> anyhow::Result<T> {
    let late = |_| anyhow!("no answer within {} ms", deadline.as_millis());
    timeout(deadline, work).await.map_err(late)?
}

/// The answer is not quoted, since it may repeat a grain.
fn read_answer(output: &[u8]) -> anyhow::Result<Option<RuleAction>> {
    // serde would take a list for a struct too.
    let is_object = output.trim_ascii_start().starts_with(b"{");
    let answer = serde_json::from_slice::<Answer>(output).ok().filter(|_| is_object);
    Ok(match answer.as_ref().map(|answer| &*answer.action) {
        Some("accept") => Some(RuleAction::Accept),
        Some("reject") => Some(RuleAction::Reject),
        Some("hold") => Some(RuleAction::Hold),
        Some("abstain") => None,
        _ => {
            bail!("its answer is not a JSON object whose action is accept, reject, hold or abstain")
        }
    })
}

impl HookSettings {
    /// The hook in the form that sign-ins call. A hook that cannot be set up fails at each call.
    pub fn policy_hook(&self) -> PolicyHook {
        let settings = self.clone();
        let start = move |state_owner| -> HostRule {
            let hook = Hook::new(&settings, state_owner).map_err(|error| format!("{error:#}"));
            let hook = Arc::new(hook);
            Arc::new(move |offer| Box::pin(ask(Arc::clone(&hook), offer)))
        };
        PolicyHook { summary: self.summary(), start: Arc::new(start) }
    }

    /// Who is asked, without the part of a URL that may hold a password.
    fn summary(&self) -> String {
        let url = self.url.as_ref().and_then(|url| url.0.split('?').next());
        let program = self.program.as_ref().map(|path| path.to_string_lossy());
        serde_json::json!([program, self.arguments, url]).to_string()
    }
}

async fn ask(hook: Arc<Result<Hook, String>>, offer: Offer) -> Result<Option<RuleAction>, String> {
    let Offer { id, text, address, grains, token } = offer;
    let question = Question {
        version: 1,
        id: id.as_str(),
        address,
        fingerprint: Fingerprint::of_file(&text).map(|it| it.to_string()).unwrap_or_default(),
        public_key: &String::from_utf8_lossy(&text),
        grains: grains.iter().map(|(name, value)| (&**name, &**value)).collect(),
        token: token.map(|name| name.to_string()),
    };
    (*hook).as_ref()?.ask(&question).await.map_err(|error| format!("{error:#}"))
}
