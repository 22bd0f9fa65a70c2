"""Prometheus evaluates the example alert rules and Grafana queries over the metrics of a real pipeline."""

import json
import subprocess

import pytest

from harness.matrix import postgres
from harness.prometheus import promtool
from harness.system import ROOT, wait_for

pytestmark = [postgres, pytest.mark.short]

EXAMPLES = ROOT / "examples/monitoring"


def evaluate(home, expected):
    """Holds today's metrics for a quarter of an hour. Each query must then give its expected value."""
    lines = home.piste("status --prometheus").splitlines()
    samples = [line.rsplit(" ", 1) for line in lines if line.startswith("piste_")]
    test = {
        "interval": "1m",
        "input_series": [{"series": name, "values": f"{value}+0x15"} for name, value in samples],
        "promql_expr_test": [
            {"expr": query, "eval_time": "15m", "exp_samples": [{"labels": "{}", "value": value}]}
            for query, value in expected.items()
        ],
    }
    file = home.folder / "rules-test.json"
    file.write_text(json.dumps({"rule_files": [str(EXAMPLES / "alert-rules.yml")], "tests": [test]}))
    done = subprocess.run([promtool(), "test", "rules", file], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def assert_firing(home, *alerts):
    """Each of the alerts fires for one process, and no other alert does."""
    each = {f'count(ALERTS{{alertstate="firing", alertname="{name}"}})': 1 for name in alerts}
    evaluate(home, each | {"count(ALERTS) or vector(0)": len(alerts)})


def test_the_alerts_fire_for_a_suspended_table_and_a_stopped_process(pipe):
    assert_firing(pipe.home, "PisteMetricsMissing")
    pipe.create("dbo.t", "id int PRIMARY KEY")
    pipe.prepare()
    capture, _ = pipe.start()
    pipe.wait_until_equal("dbo.t")
    wait_for(lambda: "piste_slot_retained_bytes" in pipe.home.piste("status --prometheus"), "the slot")
    assert_firing(pipe.home)

    panels = json.loads((EXAMPLES / "grafana-dashboard.json").read_text())["panels"]
    queries = [target["expr"].replace("$pipeline", ".*") for panel in panels for target in panel["targets"]]
    assert queries
    evaluate(pipe.home, {f"group({query})": 1 for query in queries})

    pipe.target.run("ALTER TABLE dbo.t ADD CHECK (id < 5)")
    pipe.source.run("INSERT INTO dbo.t VALUES (7)")
    wait_for(lambda: pipe.home.status("apply")["suspended"], "the suspension")
    assert_firing(pipe.home, "PisteTableSuspended")
    capture.stop()
    assert_firing(pipe.home, "PisteTableSuspended", "PisteProcessDown")
