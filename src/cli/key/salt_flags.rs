//! salt-key's flags that are about Salt's own process, and not about keys.

use anyhow::bail;
use clap::Args;
use clap::error::ErrorKind;
use saltgate_proto::text::Escaped;

use crate::deployment::Deployment;

const LOG_LEVELS: [&str; 11] = [
    "all", "garbage", "trace", "debug", "profile", "info", "warn", "warning", "error", "critical",
    "quiet",
];

#[derive(Args)]
#[command(next_help_heading = "For scripts that were written for salt-key")]
pub(super) struct SaltFlags {
    /// Print saltgate's release
    #[arg(short = 'V', long, visible_alias = "versions-report")]
    pub version: bool,
    /// Must be you, or the master's user. Key files always belong to the owner of their folder
    #[arg(short, long)]
    user: Option<String>,
    /// No effect: this command keeps no log, and its changes are in the audit log
    #[arg(long, value_name = "LEVEL", value_parser = LOG_LEVELS, hide_possible_values = true)]
    log_level: Option<String>,
    /// No effect
    #[arg(long, value_name = "FILE")]
    log_file: Option<String>,
    /// No effect
    #[arg(long, value_name = "LEVEL", value_parser = LOG_LEVELS, hide_possible_values = true)]
    log_file_level: Option<String>,
    /// No effect: every error gives a message and the exit status 1
    #[arg(long)]
    hard_crash: bool,
    /// No effect, as in salt-key
    #[arg(long, alias = "state_output", value_name = "STYLE")]
    state_output: Option<String>,
    /// No effect, as in salt-key
    #[arg(long, alias = "state_verbose", value_name = "BOOL")]
    state_verbose: Option<String>,
    #[arg(long, hide = true)]
    saltfile: Option<String>,
    #[arg(long, aliases = ["eauth", "external-auth"], hide = true)]
    auth: Option<String>,
    #[arg(short = 'T', long, hide = true)]
    make_token: bool,
    #[arg(long, hide = true)]
    username: Option<String>,
    #[arg(long, hide = true, allow_hyphen_values = true)]
    password: Option<String>,
}

impl SaltFlags {
    /// Names a flag that cannot be honoured.
    pub(super) fn refuse_unsupported(&self) -> Result<(), clap::Error> {
        let no_eauth = "saltgate has no external authentication; run this as root or as the \
                        master's user, or use salt-key";
        let flags = [
            (self.saltfile.is_some(), "--saltfile", "give its options as flags, or use salt-key"),
            (self.auth.is_some(), "--auth (or --eauth, --external-auth)", no_eauth),
            (self.make_token, "--make-token (or -T)", no_eauth),
            (self.username.is_some(), "--username", no_eauth),
            (self.password.is_some(), "--password", no_eauth),
        ];
        flags.into_iter().find(|(is_given, ..)| *is_given).map_or(Ok(()), |(_, flag, remedy)| {
            let problem = format!("{flag} is not supported: {remedy}\n");
            Err(clap::Error::raw(ErrorKind::UnknownArgument, problem))
        })
    }

    /// Fails if the work would not be done as `--user`. `keys` is where it is done, if among keys.
    pub(super) fn check_user(&self, keys: Option<&Deployment>) -> anyhow::Result<()> {
        let Some(user) = &self.user else { return Ok(()) };
        let master = keys.map(Deployment::master).transpose()?.flatten();
        if master.is_some_and(|master| master.user == *user)
            || uzers::get_effective_username().is_some_and(|name| name == **user)
        {
            return Ok(());
        }
        bail!("--user cannot switch to {}; run this command as that user", Escaped(user.as_bytes()))
    }
}
