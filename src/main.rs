//! The saltgate command.

fn main() {}
