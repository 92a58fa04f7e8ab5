//! A sign-in server for Salt minions.
