//! tiberius 0.13 takes NTLM from sspi 0.18, which pins release candidates of the RustCrypto crates
//! and so cannot be built beside their final versions. The part that tiberius uses is the same in
//! later releases.

pub use newer::*;
