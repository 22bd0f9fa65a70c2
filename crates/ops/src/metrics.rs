//! Gives the status in Prometheus's text format.

use piste_model::{Error, Result};
use prometheus::{GaugeVec, Opts, Registry, TextEncoder};

use crate::status::ProcessStatus;

/// The content type under which Prometheus expects [`text`].
pub const CONTENT_TYPE: &str = prometheus::TEXT_FORMAT;

/// One metric, with a value for each process that has one.
struct Gauge {
    name: &'static str,
    help: &'static str,
    value: fn(&ProcessStatus) -> Option<f64>,
}

const GAUGES: &[Gauge] = &[
    Gauge {
        name: "up",
        help: "1 if the process is running",
        value: |status| Some(status.pid.is_some().into()),
    },
    Gauge {
        name: "healthy",
        help: "1 if it needs no operator",
        value: |status| Some(status.healthy.into()),
    },
    Gauge {
        name: "lag_seconds",
        help: "Age of the oldest source transaction that may not have arrived",
        value: |status| status.lag_seconds,
    },
    Gauge {
        name: "source_lag_seconds",
        help: "The part of the lag before the trail",
        value: |status| status.source_lag_seconds,
    },
    Gauge {
        name: "handling_lag_seconds",
        help: "The part of the lag after the trail",
        value: |status| status.handling_lag_seconds,
    },
    Gauge {
        name: "rows_per_second",
        help: "Changes and load rows over the last ten seconds",
        value: |status| status.rows_per_second,
    },
    Gauge {
        name: "backlog",
        help: "Changes or staged rows that wait",
        value: |status| Some(status.backlog? as f64),
    },
    Gauge {
        name: "sequence",
        help: "Its sequence number in the trail",
        value: |status| Some(status.sequence? as f64),
    },
    Gauge {
        name: "suspended_tables",
        help: "Tables that stand still",
        value: |status| Some(status.suspended.len() as f64),
    },
    Gauge {
        name: "trail_bytes",
        help: "Size of the trail",
        value: |status| Some(status.trail.as_ref()?.bytes as f64),
    },
    Gauge {
        name: "store_bytes",
        help: "Size of the trail in its store",
        value: |status| Some(status.store.as_ref()?.bytes as f64),
    },
    Gauge {
        name: "free_bytes",
        help: "Free space on the trail's disk",
        value: |status| Some(status.trail.as_ref()?.free_bytes as f64),
    },
    Gauge {
        name: "disk_full_seconds",
        help: "Time until the capture pauses for lack of disk",
        value: |status| status.seconds_until_disk_full,
    },
    Gauge {
        name: "purge_seconds",
        help: "Time until the source may purge unread changes",
        value: |status| status.seconds_until_purge,
    },
    Gauge {
        name: "slot_retained_bytes",
        help: "WAL that the source keeps for the replication slot",
        value: |status| Some(status.slot.as_ref()?.retained_bytes as f64),
    },
    Gauge {
        name: "slot_safe_bytes",
        help: "WAL that may still be written before the slot is lost",
        value: |status| Some(status.slot.as_ref()?.safe_bytes? as f64),
    },
    Gauge {
        name: "slot_lost",
        help: "1 if the source has given up the replication slot",
        value: |status| Some((status.slot.as_ref()?.state == "lost").into()),
    },
];

/// The metrics of these processes, as Prometheus reads them.
pub fn text(processes: &[ProcessStatus]) -> Result<String> {
    encode(processes).map_err(Error::internal)
}

fn encode(processes: &[ProcessStatus]) -> prometheus::Result<String> {
    let registry = Registry::new();
    for gauge in GAUGES {
        let options = Opts::new(gauge.name, gauge.help).namespace("piste");
        let series = GaugeVec::new(options, &["process", "id", "name"])?;
        for status in processes {
            let Some(value) = (gauge.value)(status) else { continue };
            let labels = [
                status.process.kind.to_string(),
                status.process.id.to_string(),
                status.name.clone().unwrap_or_default(),
            ];
            series.get_metric_with_label_values(&labels)?.set(value);
        }
        registry.register(Box::new(series))?;
    }
    TextEncoder::new().encode_to_string(&registry.gather())
}

#[cfg(test)]
mod tests {
    use piste_home::Process;

    use super::*;

    #[test]
    fn a_process_has_a_labelled_sample_of_each_value_that_it_knows() {
        let status = ProcessStatus {
            process: Process::apply(2),
            name: Some("shop".into()),
            pid: Some(77),
            lag_seconds: Some(1.5),
            ..ProcessStatus::default()
        };
        let text = text(&[status]).unwrap();
        let samples: Vec<_> = text.lines().filter(|line| !line.starts_with('#')).collect();
        let expected = [
            r#"piste_healthy{id="2",name="shop",process="apply"} 0"#,
            r#"piste_lag_seconds{id="2",name="shop",process="apply"} 1.5"#,
            r#"piste_suspended_tables{id="2",name="shop",process="apply"} 0"#,
            r#"piste_up{id="2",name="shop",process="apply"} 1"#,
        ];
        assert_eq!(samples, expected);
    }
}
