//! Reads a change table on loopback with the driver alone, and discards the rows.
//!
//! `cargo xtask bench` runs this to find the least CPU time that a capture could take.

use anyhow::{Result, bail, ensure};
use futures_util::TryStreamExt;
use tiberius::{AuthMethod, Client, Config, EncryptionLevel};
use tokio_util::compat::TokioAsyncWriteCompatExt;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [port, user, password, table, rows] = arguments.as_slice() else {
        bail!("usage: bare_driver PORT USER PASSWORD TABLE ROWS");
    };
    let mut config = Config::new();
    config.database("testDB");
    config.authentication(AuthMethod::sql_server(user, password));
    config.encryption(EncryptionLevel::NotSupported);
    let socket = tokio::net::TcpStream::connect(("127.0.0.1", port.parse()?)).await?;
    let mut client = Client::connect(config, socket.compat_write()).await?;
    let stream = client.simple_query(format!("SELECT * FROM {table}")).await?.into_row_stream();
    let read = stream.try_fold(0_u64, async |count, _| Ok(count + 1)).await?;
    ensure!(read == rows.parse::<u64>()?, "{read} rows were read");
    Ok(())
}
