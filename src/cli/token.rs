//! `saltgate token`.

use std::io::{self, Write};
use std::time::{Duration, SystemTime};

use anyhow::{Context, ensure};
use clap::{Args, Subcommand};
use saltgate_core::audit::Actor;
use saltgate_core::os::clock;
use saltgate_core::store::Store;
use saltgate_core::tokens::{ListedToken, MAX_USES, Terms, TokenHash, TokenName, Tokens, millis};
use saltgate_proto::id::MinionId;
use saltgate_proto::subnet::Subnet;
use saltgate_proto::text::Escaped;
use saltgate_stock_master::front::Mode;
use serde_json::{Value, json};

use super::print::{joined, print_json, timestamp};
use super::{Common, note};
use crate::ops::minion_config::MinionConfig;

const COMMAND: &str = "saltgate token";
const LONGEST_TTL: Duration = Duration::from_secs(366 * 86_400);

#[derive(Subcommand)]
pub(super) enum Command {
    /// Make a token, and print it. It cannot be shown again
    Create(Create),
    /// List the tokens, by name
    List(Common),
    /// Remove a token. Minions that it has admitted stay
    Revoke {
        /// Its name, or the token itself
        token: String,
        #[command(flatten)]
        common: Common,
    },
}

#[derive(Args)]
pub(super) struct Create {
    #[command(flatten)]
    common: Common,
    /// How long it is good for, such as 90s, 10m or 7d
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = ttl)]
    ttl: Duration,
    /// How many minions it admits
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_USES)))]
    uses: u32,
    /// Admit only ids that match
    #[arg(long, value_name = "GLOB", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    id: Option<String>,
    /// Admit only minions from this address or subnet; may be repeated
    #[arg(long, value_name = "SUBNET", value_delimiter = ',')]
    from: Vec<Subnet>,
    /// Admit this one id, in place of its accepted key
    #[arg(long, value_name = "ID", conflicts_with = "id")]
    #[arg(value_parser = |text: &str| MinionId::offered(text.as_bytes()))]
    replace: Option<MinionId>,
    /// Print cloud-init user data that sets a minion up with the token
    #[arg(long)]
    cloud_init: bool,
    /// With --cloud-init: where minions reach saltgate; several are separated by commas [default: this host's name]
    #[arg(long, value_name = "HOST[:PORT]", requires = "cloud_init", value_delimiter = ',')]
    master: Vec<String>,
}

pub(super) fn run(command: &Command) -> anyhow::Result<()> {
    match command {
        Command::Create(wanted) => create(wanted),
        Command::List(common) => list(common),
        Command::Revoke { token, common } => revoke(token, common),
    }
}

fn tokens_of(state: &Store) -> anyhow::Result<Tokens> {
    state.tokens().context("the state folder has no place for tokens")
}

fn create(wanted: &Create) -> anyhow::Result<()> {
    ensure!(wanted.replace.is_none() || wanted.uses == 1, "a token replaces once; drop --uses");
    let deployment = wanted.common.location.resolve()?;
    let tokens = tokens_of(&deployment.open_state()?)?;
    let id = wanted.replace.as_ref().map(MinionId::as_str);
    let minion = || MinionConfig::new(&deployment, &wanted.master, id, "/etc/salt".as_ref());
    let minion = wanted.cloud_init.then(minion).transpose()?;
    let now = SystemTime::now();
    let terms = Terms {
        created: millis(now),
        expires: millis(now + wanted.ttl),
        uses: wanted.uses,
        id: wanted.id.clone(),
        from: wanted.from.clone(),
        replace: wanted.replace.as_ref().map(|id| id.as_str().into()),
    };
    let (name, token) =
        tokens.create(&terms, &Actor::this_user(COMMAND)).context("cannot make the token")?;
    let user_data =
        minion.map(|minion| minion.cloud_init(&json!({ "source": "token", "token": *token })));
    if deployment.config.mode != Mode::Answer {
        let mode = deployment.config.mode.name();
        note(format!("Join tokens have no effect in {mode} mode, since the master decides."));
    }
    if !wanted.common.json {
        note(format!("Token {name} expires at {}.", time(terms.expires)));
        return Ok(writeln!(io::stdout(), "{}", user_data.as_ref().unwrap_or(&token))?);
    }
    let mut described = describe(name, &terms, 0);
    described["token"] = token.as_str().into();
    described["cloud_init"] = user_data.into();
    print_json(&described)
}

fn list(common: &Common) -> anyhow::Result<()> {
    let (mut sound, mut damaged) = (Vec::new(), 0);
    let store = common.location.resolve()?.open_state()?;
    for ListedToken { name, facts } in tokens_of(&store)?.list()? {
        match facts {
            Ok((terms, used)) => sound.push((name, terms, used)),
            Err(error) => {
                note(format!("saltgate: {error}"));
                damaged += 1;
            }
        }
    }
    sound.sort_by_key(|(_, terms, _)| terms.created);
    if common.json {
        let described = sound.iter().map(|(name, terms, used)| describe(*name, terms, *used));
        print_json(&Value::from_iter(described))?;
    } else {
        let mut out = io::stdout().lock();
        writeln!(out, "{:16}  {:7}  {:11}  {:20}  FOR", "NAME", "STATE", "USED", "EXPIRES")?;
        for (name, terms, used) in &sound {
            let (state, used) = (state(terms, *used), format!("{used}/{}", terms.uses));
            let (expires, whom) = (time(terms.expires), whom(terms));
            writeln!(out, "{name}  {state:7}  {used:11}  {expires}  {whom}")?;
        }
    }
    ensure!(damaged == 0, "tokens that could not be read: {damaged}");
    Ok(())
}

fn revoke(token: &str, common: &Common) -> anyhow::Result<()> {
    // What was typed may be a secret, so only the name is ever printed.
    let token = token.as_bytes();
    let name = TokenName::parse(token).unwrap_or_else(|| TokenHash::of(token).name());
    let state = common.location.resolve()?.open_state()?;
    let existed = tokens_of(&state)?.revoke(name, &Actor::this_user(COMMAND))?;
    if let Some(error) = state.audit().and_then(|audit| audit.take_unrecorded()) {
        note(format!("The token is revoked, but {error}"));
    }
    ensure!(existed, "there is no such token; `saltgate token list` gives the names");
    match common.json {
        true => print_json(&json!({"name": name.to_string(), "state": "revoked"})),
        false => Ok(writeln!(io::stdout(), "Token {name} revoked.")?),
    }
}

fn describe(name: TokenName, terms: &Terms, used: u32) -> Value {
    json!({
        "name": name.to_string(),
        "state": state(terms, used),
        "created": time(terms.created),
        "expires": time(terms.expires),
        "uses": terms.uses,
        "used": used,
        "id": terms.id,
        "from": terms.from,
        "replace": terms.replace,
    })
}

fn state(terms: &Terms, used: u32) -> &'static str {
    match (used >= terms.uses, terms.has_expired(SystemTime::now())) {
        (true, _) => "spent",
        (_, true) => "expired",
        _ => "live",
    }
}

fn whom(terms: &Terms) -> String {
    let ids = match (&terms.replace, &terms.id) {
        (Some(id), _) => format!("replacing {}", Escaped(id.as_bytes())),
        (_, pattern) => Escaped(pattern.as_deref().unwrap_or("*").as_bytes()).to_string(),
    };
    if terms.from.is_empty() { ids } else { format!("{ids} from {}", joined(&terms.from)) }
}

fn time(millis: u64) -> String {
    timestamp(clock::micros(Duration::from_millis(millis)))
}

fn ttl(text: &str) -> Result<Duration, &'static str> {
    let ttl = humantime::parse_duration(text).ok();
    ttl.filter(|ttl| !ttl.is_zero() && *ttl <= LONGEST_TTL)
        .ok_or("write a time such as 90s, 10m or 7d, of a year at most")
}
