//! The `saltgate` command.

fn main() -> std::process::ExitCode {
    saltgate::internal::main()
}
