//! What the catalogue says about a source's table. The event trigger reports it in the same form.

pub(crate) mod description;
pub(crate) mod evidence;
pub(crate) mod queries;
