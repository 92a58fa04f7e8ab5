//! What would be single files of a state folder, and has to be the same for all nodes.

use saltgate_core::state::StoreError;

use crate::connection::Database;

impl Database {
    /// The content of a document, if there is one.
    pub fn document(&self, name: &str) -> Result<Option<Vec<u8>>, StoreError> {
        self.run_slow(async |client| {
            let query = "SELECT content FROM documents WHERE name = $1";
            Ok(client.query_opt(query, &[&name]).await?.map(|row| row.try_get(0)).transpose()?)
        })
    }

    /// Writes a document durably over any older one, or removes it.
    pub fn set_document(&self, name: &str, content: Option<&[u8]>) -> Result<(), StoreError> {
        let write = "INSERT INTO documents VALUES ($1, $2)
            ON CONFLICT (name) DO UPDATE SET content = excluded.content";
        self.run_slow(async |client| {
            match content {
                Some(content) => client.execute(write, &[&name, &content]).await?,
                None => client.execute("DELETE FROM documents WHERE name = $1", &[&name]).await?,
            };
            Ok(())
        })
    }
}
