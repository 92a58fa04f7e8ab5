//! Join tokens, ordered rules and the policy hook.

mod hook;
mod rules;
mod token_command;
mod tokens;
