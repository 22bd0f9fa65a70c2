//! The apply loop: from a trail to a [`piste_connector::Target`]. It knows no database.
//!
//! A batch goes through three stages. [`read`] gathers it from the trail, [`transform`] turns it
//! into steps for the target's tables, and [`write`] commits those together with the checkpoint.
//! While one batch commits, the next is read and prepared. DDL ends a batch, and goes through
//! [`schema`]. A reload's last step runs beside the batches, in [`publisher`].
//!
//! After any failure the loop rolls back, has [`retry`] decide what to do differently, and reads
//! again from the target's checkpoint.

mod bindings;
mod context;
mod failure;
mod failure_handling;
mod neighbors;
mod publisher;
mod read;
mod requests;
mod retry;
mod run;
mod schema;
mod stored;
mod transform;
mod turn;
mod wake;
mod write;

pub use bindings::{bind_table, check_rounds_nothing, column_of};
pub use neighbors::{Neighbors, tables_in_trail};
pub use read::batch::{Piece, TrailChanges};
pub use read::batch_reader::read_all_changes;
pub use read::reset::reset;
pub use read::rule_changes::{abandoned_column_notices, note_rule_changes};
pub use read::start::check_trail_continues;
pub use run::{RunEnd, run};
pub use schema::meta_columns::marker_of_other_past;
pub use schema::plan::check_names_differ;
pub use stored::{run_with_store, while_store_stays};
pub use transform::membership::{Membership, SubsetJudge};
pub use transform::route::Route;
pub use transform::routes::Routes;
pub use transform::rule_sql::refused_rule_sql;
pub use transform::transfer::USUAL_INLINE_REASONS;
