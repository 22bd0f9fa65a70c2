//! The status in Prometheus's text format.

use std::net::SocketAddr;

use piste_home::Home;
use piste_model::{Error, Result};
use prometheus::{GaugeVec, Opts, Registry, TextEncoder};

use crate::{ProcessStatus, Status};

type Reading = fn(&ProcessStatus) -> Option<f64>;

const GAUGES: [(&str, &str, Reading); 16] = [
    ("up", "1 if the process is running", |status| Some(status.pid.is_some().into())),
    ("healthy", "1 if it needs no operator", |status| Some(status.healthy.into())),
    ("lag_seconds", "Age of the oldest source transaction that may not have arrived", |status| {
        status.lag_seconds
    }),
    ("source_lag_seconds", "The part of the lag before the trail", |status| {
        status.source_lag_seconds
    }),
    ("handling_lag_seconds", "The part of the lag after the trail", |status| {
        status.handling_lag_seconds
    }),
    ("rows_per_second", "Changes and load rows over the last ten seconds", |status| {
        status.rows_per_second
    }),
    ("backlog", "Changes or staged rows that wait", |status| {
        status.backlog.map(|rows| rows as f64)
    }),
    ("sequence", "Its sequence number in the trail", |status| {
        status.sequence.map(|seq| seq as f64)
    }),
    ("suspended_tables", "Tables that stand still", |status| Some(status.suspended.len() as f64)),
    ("trail_bytes", "Size of the trail", |status| {
        status.trail.as_ref().map(|trail| trail.bytes as f64)
    }),
    ("free_bytes", "Free space on the trail's disk", |status| {
        status.trail.as_ref().map(|trail| trail.free_bytes as f64)
    }),
    ("disk_full_seconds", "Time until the capture pauses for lack of disk", |status| {
        status.seconds_until_disk_full
    }),
    ("purge_seconds", "Time until the source may purge unread changes", |status| {
        status.seconds_until_purge
    }),
    ("slot_retained_bytes", "WAL that the source keeps for the replication slot", |status| {
        status.slot.as_ref().map(|slot| slot.retained_bytes as f64)
    }),
    ("slot_safe_bytes", "WAL that may still be written before the slot is lost", |status| {
        Some(status.slot.as_ref()?.safe_bytes? as f64)
    }),
    ("slot_lost", "1 if the source has given up the replication slot", |status| {
        status.slot.as_ref().map(|slot| (slot.state == "lost").into())
    }),
];

pub fn text(processes: &[ProcessStatus]) -> Result<String> {
    let encode = || {
        let registry = Registry::new();
        for (name, help, reading) in GAUGES {
            let gauge = GaugeVec::new(
                Opts::new(name, help).namespace("piste"),
                &["process", "id", "name"],
            )?;
            for (status, value) in
                processes.iter().filter_map(|status| Some((status, reading(status)?)))
            {
                let labels = [
                    status.process.kind.to_string(),
                    status.process.id.to_string(),
                    status.name.clone().unwrap_or_default(),
                ];
                gauge.get_metric_with_label_values(&labels)?.set(value);
            }
            registry.register(Box::new(gauge))?;
        }
        TextEncoder::new().encode_to_string(&registry.gather())
    };
    encode().map_err(Error::data)
}

/// Answers `GET /metrics` on a thread of its own. Returns the address that it listens on.
pub fn serve(home: &Home, address: SocketAddr) -> Result<String> {
    let server = tiny_http::Server::http(address)
        .map_err(|cause| Error::config(format!("--listen: cannot listen on {address}: {cause}")))?;
    let (home, bound) = (home.clone(), server.server_addr().to_string());
    let kind = tiny_http::Header::from_bytes("Content-Type", prometheus::TEXT_FORMAT)
        .map_err(|()| Error::data("bad content type"))?;
    std::thread::spawn(move || {
        for request in server.incoming_requests() {
            let (code, body) = match request.url().split('?').next() {
                Some("/metrics") => Status::of(&home, |_| true, None)
                    .and_then(|status| text(&status.processes))
                    .map_or_else(|error| (500, error.to_string()), |text| (200, text)),
                _ => (404, "The metrics are at /metrics\n".to_owned()),
            };
            // A scraper that has gone away will come again.
            let _ = request.respond(
                tiny_http::Response::from_string(body)
                    .with_status_code(code)
                    .with_header(kind.clone()),
            );
        }
    });
    Ok(bound)
}
