//! Whether the running master is a member of the cluster that its settings name.

use std::path::Path;

use crate::engine::Hello;
use crate::settings::{Cluster, MasterSettings};

impl Hello {
    /// Whether the running master is set to be a member of a cluster.
    pub fn has_cluster_id(&self) -> bool {
        self.settings.get("cluster_id").is_some_and(|id| !id.is_null())
    }

    /// Why saltgate cannot rely on what this engine says of its cluster.
    pub fn cluster_obstacle(&self) -> Option<&'static str> {
        if !self.has_cluster_id() {
            None
        } else if self.release().is_some_and(|release| !release.has_clusters()) {
            Some("cluster_id is set, but this release of Salt has no clusters; remove the setting")
        } else if !self.settings.contains_key("cluster_pki_dir") {
            Some(
                "the master's engine is too old for a master with a cluster_id; run `saltgate \
                 salt-setup`, and restart the master",
            )
        } else {
            None
        }
    }
}

impl MasterSettings {
    /// Whether a daemon can work on the key files. In a cluster, only the running master can say
    /// that it uses the shared folder.
    pub fn can_serve_from_files(&self, hello: Option<&Hello>) -> bool {
        let is_in_use = |cluster: &Cluster| {
            let hello = hello.filter(|it| it.has_cluster_id() && it.cluster_obstacle().is_none());
            let theirs = hello.and_then(|it| it.settings["cluster_pki_dir"].as_str());
            !cluster.is_isolated
                && theirs.is_some_and(|theirs| cluster.pki_dir == Path::new(theirs))
        };
        self.plain_key_files && self.cluster.as_ref().is_none_or(is_in_use)
    }
}
