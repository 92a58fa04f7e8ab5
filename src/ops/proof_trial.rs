//! Tries a proof as the daemon would, and changes nothing.

use std::path::Path;

use anyhow::Context;
use saltgate_core::joins::{Evidence, JoinRefusal};
use saltgate_core::os::files;
use saltgate_core::sign_in::{Forecast, ForecastAction};
use saltgate_core::state::{FORMAT_FILE, Folder};
use saltgate_proto::crypto::PublicKey;
use saltgate_proto::id::MinionId;
use saltgate_proto::policy::DecidedBy;
use saltgate_proto::text;

use crate::deployment::Deployment;

const MAX_FILE_BYTES: usize = 1 << 20;

/// What the proof in one file makes of a `forecast`, for the public key in the other.
pub fn try_proof(
    deployment: &Deployment,
    id: &MinionId,
    [proof, key]: [&Path; 2],
    forecast: Forecast,
) -> anyhow::Result<Forecast> {
    let read = |path: &Path| {
        let file = files::read(path, MAX_FILE_BYTES).with_context(|| path.display().to_string());
        file.map(|file| text::decode(&file.bytes).into_owned())
    };
    let (proof, pem) = (read(proof)?, read(key)?);
    let proof =
        proof.lines().map(str::trim).filter(|line| !line.starts_with('#')).collect::<String>();
    let key = PublicKey::from_pem(pem.as_bytes()).context("--key")?;
    let joins = deployment.config.rules().joins;
    joins.fetch_now();
    let is_set_up =
        deployment.config.store.is_some() || deployment.state_dir().join(FORMAT_FILE).exists();
    let keys = is_set_up.then(|| deployment.open_keys().ok()).flatten();
    let accepted = keys.as_ref().map(|keys| keys.read(Folder::Accepted, id)).transpose()?.flatten();
    let rival = accepted.and_then(|(_, text)| PublicKey::from_pem(&text).ok());
    let remark = |note: String| {
        Some(
            [forecast.note.clone(), Some(note)]
                .into_iter()
                .flatten()
                .collect::<Vec<_>>()
                .join("\n"),
        )
    };
    if rival.as_ref() == Some(&key) {
        return Ok(Forecast {
            note: remark("The proof of an accepted key is not checked.".into()),
            ..forecast
        });
    }
    let admits = || -> anyhow::Result<Result<String, JoinRefusal>> {
        let attested = match joins.attest(&Evidence::of(proof.as_bytes()), id, &key) {
            Ok(attested) => attested,
            Err(refusal) => return Ok(Err(refusal)),
        };
        let Some(state) = is_set_up.then(|| deployment.open_state()).transpose()? else {
            return Ok(Ok(attested.join));
        };
        let instances = state.instances().context("there is no record of joins")?;
        let admits = attested.admits(&*instances, (id, &key, pem.as_bytes()), rival.as_ref());
        Ok(state.wait_for(admits)?.map(|_| attested.join))
    };
    let (action, decided_by) = (forecast.action, forecast.decided_by);
    let (action, decided_by, note) = match admits()? {
        Err(refusal) if rival.is_some() => {
            (ForecastAction::Reject, DecidedBy::OtherKey, format!("The proof fails: {refusal}."))
        }
        Err(refusal) => (action, decided_by, format!("The proof fails: {refusal}.")),
        Ok(join) if rival.is_some() => {
            let note =
                format!("It replaces the accepted key by join {join}, unless a rule stops it.");
            (ForecastAction::Accept, DecidedBy::Join, note)
        }
        Ok(join)
            if decided_by == DecidedBy::Default
                || (action == ForecastAction::Accept && decided_by != DecidedBy::Master) =>
        {
            (ForecastAction::Accept, DecidedBy::Join, format!("The proof is good for join {join}."))
        }
        Ok(join) => (
            action,
            decided_by,
            format!("The proof is good for join {join}, but that does not decide."),
        ),
    };
    let rule = forecast.rule.filter(|_| decided_by == forecast.decided_by);
    Ok(Forecast { action, decided_by, rule, note: remark(note), ..forecast })
}
