//! A temporary copy of the capture's slot, from which the second half of a round is read.
//!
//! A slot serves one query at a time, and the server sends nothing of a query until it has gathered
//! all. With a copy, it gathers the second half while it gathers and sends the first.

use piste_model::Result;
use uuid::Uuid;

use super::round::connect_for_round;
use super::shared::SharedContext;
use crate::client::Client;

/// The copy never takes the server's last slot, which a load or another program may need.
const MIN_FREE_SLOTS: usize = 2;

/// The server drops it when its connection ends.
pub(super) struct SlotCopy {
    pub(super) client: Client,
    pub(super) name: String,
}

impl SlotCopy {
    /// Copies the slot of the server that `client` is connected to. `None` if that is not safe.
    pub(super) async fn create(
        shared: &SharedContext,
        client: &mut Client,
    ) -> Result<Option<Self>> {
        let original = &shared.publication.name;
        // Behind a pooler the copy would outlast the connection. And only a failover slot holds
        // changes back until the standbys have them, which its copy is not.
        let is_allowed = format!(
            "SELECT current_setting('max_replication_slots')::int - count(*) >= {MIN_FREE_SLOTS} \
               AND coalesce(current_setting('synchronized_standby_slots', true), '') = '' \
             FROM pg_replication_slots"
        );
        if client.is_pooled() || !client.is_true(&is_allowed).await? {
            return Ok(None);
        }
        let mut own_client = connect_for_round(shared, client).await?;
        let name = format!("piste_round_{}", Uuid::new_v4().simple());
        let copy = format!("SELECT pg_copy_logical_replication_slot('{original}', '{name}', true)");
        own_client.run(&copy).await?;
        Ok(Some(Self { client: own_client, name }))
    }
}
