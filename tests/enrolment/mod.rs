//! Join tokens, ordered rules and the policy hook.

mod hook;
mod hook_trust;
mod rules;
mod token_command;
mod tokens;
