//! What the change stream and the tasks beside it share.

use piste_home::CaptureConfig;
use piste_model::{Column, Error, Result};
use uuid::Uuid;

use super::current_table::CurrentTable;
use super::load::TableLoader;
use super::registry::InstanceRegistry;
use crate::cdc;
use crate::connection::Connection;
use crate::server::Server;

pub(super) struct SourceContext {
    pub(super) server: Server,
    /// The id of the capture process, for the commands that messages suggest.
    pub(super) capture_id: u32,
    pub(super) registry: InstanceRegistry,
    /// Reads the values of added columns.
    pub(super) loader: TableLoader,
    accepts_size_limit: bool,
    accepts_other_code_pages: bool,
}

impl SourceContext {
    pub(super) fn new(server: &Server, config: &CaptureConfig, trail: Uuid) -> Self {
        Self {
            server: server.clone(),
            capture_id: config.id,
            registry: InstanceRegistry::new(trail, config.allows_partition_switch),
            loader: TableLoader::new(server.clone()),
            accepts_size_limit: config.accepts_size_limit,
            accepts_other_code_pages: config.accepts_other_code_pages,
        }
    }

    /// The server's limit on the size of captured values, unless the operator has accepted it.
    pub(super) async fn unaccepted_size_limit(
        &self,
        connection: &mut Connection,
    ) -> Result<Option<i32>> {
        if self.accepts_size_limit { Ok(None) } else { cdc::value_size_limit(connection).await }
    }

    /// How CDC may damage the text of these columns, unless the operator has accepted that.
    pub(super) fn unaccepted_risk(
        &self,
        current: &CurrentTable,
        columns: &[Column],
    ) -> Option<Error> {
        current.code_page_risk(columns).filter(|_| !self.accepts_other_code_pages)
    }
}
