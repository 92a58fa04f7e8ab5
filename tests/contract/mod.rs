//! One set of scenarios, each run against every store and every mode.
//!
//! `docs/daemon.md` has the table that they prove. A scenario never skips a mode: where a feature
//! does not work, it checks that saltgate says so by name.

mod enrolment;
mod operating;
mod requests;
mod revocation;
mod rig;
mod sign_in;

/// Makes ten tests of each scenario, such as `contract::sign_in::SCENARIO::alone_with_files`.
macro_rules! in_every_mode {
    ($($scenario:ident),* $(,)?) => {
        $(mod $scenario {
            $crate::contract::in_every_mode!($scenario:
                alone_with_files = Alone(Files),
                alone_with_postgres = Alone(Postgres),
                upstream_with_files = Upstream(Files),
                upstream_with_postgres = Upstream(Postgres),
                front_answering = Answer,
                front_with_postgres = Mirror,
                front_in_shadow_mode = Shadow,
                front_in_pass_mode = Pass,
                library_with_files = Library(Files),
                library_with_postgres = Library(Postgres)
            );
        })*
    };
    ($scenario:ident: $($test:ident = $mode:ident $(($store:ident))?),*) => {
        $(#[test]
        fn $test() {
            super::$scenario($crate::contract::Mode::$mode $(($crate::contract::Store::$store))?);
        })*
    };
}
use in_every_mode;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Store {
    Files,
    Postgres,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Mode {
    /// The daemon, with nowhere to send other requests. With PostgreSQL it is a node.
    Alone(Store),
    /// The daemon with `--upstream`.
    Upstream(Store),
    /// In front of a stock master, which has the keys. So are the next three.
    Answer,
    /// Its key folders mirror a database.
    Mirror,
    Shadow,
    Pass,
    /// A program that calls `Gate::serve`.
    Library(Store),
}

impl Mode {
    /// `None` if the keys are a stock master's.
    fn store(self) -> Option<Store> {
        match self {
            Self::Alone(store) | Self::Upstream(store) | Self::Library(store) => Some(store),
            Self::Answer | Self::Mirror | Self::Shadow | Self::Pass => None,
        }
    }

    fn has_database(self) -> bool {
        self == Self::Mirror || self.store() == Some(Store::Postgres)
    }

    /// Whether saltgate answers sign-ins itself.
    fn answers(self) -> bool {
        !matches!(self, Self::Shadow | Self::Pass)
    }

    /// The value of the setting `mode`.
    fn setting(self) -> &'static str {
        match self {
            Self::Shadow => "shadow",
            Self::Pass => "pass",
            _ => "answer",
        }
    }
}
