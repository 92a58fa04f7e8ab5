//! The Salt job that reports a minion's pin, and swaps it if nothing is in the way.
//!
//! It is a template, so the check and the swap are one job. It needs no pillar and no file server.

use saltgate_proto::crypto::PublicKey;
use saltgate_proto::id::MinionId;
use saltgate_proto::wire::pack::{Dialect, Packer};
use saltgate_proto::wire::value::Value;
use serde_json::json;

use super::{Hindrance, Pin, Record};

/// The most minions whose pin one job swaps.
pub const MINIONS_PER_JOB: usize = 200;
const TEMPLATE: &str = include_str!("pin_job.jinja");

pub struct PinJob<'a> {
    pub jid: &'a str,
    pub minions: &'a [MinionId],
    /// Without one, the job only reports.
    pub change: Option<&'a Record>,
    pub fetches_pillar: bool,
}

impl PinJob<'_> {
    /// The job as a msgpack map, with `more` fields of text.
    pub fn packed(&self, more: &[(&str, &[u8])]) -> Vec<u8> {
        let mut job = Packer::new(Dialect::Typed);
        job.map(6 + more.len()).text("fun").text("slsutil.renderer").text("arg").array(1).map(3);
        job.text("__kwarg__").boolean(true).text("default_renderer").text("jinja|json");
        job.text("string").text(self.template()).text("jid").text(self.jid).text("ret").text("");
        job.text("tgt_type").text("list").text("tgt").array(self.minions.len());
        self.minions.iter().for_each(|id| _ = job.text(id.as_str()));
        more.iter().fold(&mut job, |job, (name, value)| job.text(name).text(value)).finish()
    }

    /// No text from a minion is in it.
    fn template(&self) -> String {
        let key = |is_wanted: bool| {
            let side = |it: &Record| if is_wanted { it.wanted } else { it.wanted.other() };
            json!(self.change.map_or("", |record| &record.half(side(record)).pub_key))
        };
        let values = [
            ("wanted", key(true)),
            ("leaving", key(false)),
            ("draft_name", json!(format!("{:016x}", rand::random::<u64>()))),
            ("fetches_pillar", json!(self.fetches_pillar)),
        ];
        values.map(|(name, value)| format!("{{%- set {name} = {value} -%}}\n")).concat() + TEMPLATE
    }
}

/// What a minion has returned for such a job.
#[derive(Clone)]
pub struct Finding {
    /// The keys in `minion_master.pub` and `syndic_master.pub`.
    keys: Vec<PublicKey>,
    pub hindrances: Vec<Hindrance>,
}

impl Finding {
    pub fn of(returned: Value<'_>) -> Self {
        let read = || {
            let found = returned.map().ok()??;
            let texts = |name| found.get(name)?.items()?.take(8).map(Value::bytes).collect();
            let (pins, settings): (Vec<_>, Vec<_>) = Option::zip(texts("pins"), texts("settings"))?;
            let is_set = |it: &Hindrance| settings.contains(&it.name().as_bytes());
            Some(Self {
                keys: pins.into_iter().filter_map(|pem| PublicKey::from_pem(pem).ok()).collect(),
                hindrances: Hindrance::SETTINGS.into_iter().filter(is_set).collect(),
            })
        };
        read().unwrap_or_else(|| Self { keys: Vec::new(), hindrances: vec![Hindrance::JobFailed] })
    }

    /// A host with a syndic has two pins, and has moved only if neither is the leaving key.
    pub fn apply(&self, record: &Record, pin: &mut Pin) {
        let has = |&side: &_| self.keys.iter().any(|key| record.side_of(key) == Some(side));
        let side = [record.wanted.other(), record.wanted].into_iter().find(has);
        pin.doubted_at = None;
        pin.hindrances.clone_from(&self.hindrances);
        if side.is_none() && pin.hindrances.is_empty() {
            pin.hindrances.push(Hindrance::OtherKey);
        }
        (pin.key, pin.proven_at) = (side.or(pin.key), side.map(|_| record.serial));
    }
}
