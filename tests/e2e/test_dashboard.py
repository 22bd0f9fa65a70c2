"""The dashboard's JSON, and its page in Chromium, against running pipelines."""

import base64
import json
import re
import shlex
import time

import pytest
from playwright.sync_api import expect

from harness.browser import chromium
from harness.dashboard import Dashboard
from harness.matrix import postgres
from harness.servers import PASSWORD
from harness.system import ROOT, wait_for

HOSTILE = "<img src=x onerror=alert(1)> it's"
TOKEN = "a-token-of-some-length"
API = ["/api/status", "/api/overview", "/api/tables", "/api/history?range=day", "/metrics"]


@pytest.fixture
def page():
    """It fails the test on an error in a script, on a dialog, and on a request to another host."""
    expect.set_options(timeout=60_000)
    with chromium() as browser:
        page = browser.new_context(permissions=["clipboard-read", "clipboard-write"]).new_page()
        faults = []
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or faults.append(request.url))
        yield page
        assert not faults


def files_of(home):
    return {path: path.stat().st_mtime_ns for path in home.path("").rglob("*")}


@postgres
def test_the_json_reads_files_only_and_has_no_secret(simple):
    home = simple.home
    simple.alter("capture", ddlinclude="dbo.%")
    simple.sync()
    simple.source.run("ALTER TABLE dbo.t ADD w int; INSERT INTO dbo.t VALUES (2, 'b', 1)")
    simple.sync()
    simple.target.run("DELETE FROM dbo.t WHERE id = 1")
    home.piste("compare id=1", code=1)
    before, dashboard = files_of(home), Dashboard(home)

    def without_lags(status):
        return [
            {name: value for name, value in one.items() if "seconds" not in name and name != "trail"}
            for one in status["processes"]
        ]

    assert without_lags(dashboard.json("/api/status")) == without_lags(home.json("status"))
    [table] = dashboard.json("/api/tables")["tables"]
    assert (table["target"], table["state"], table["inserts"]) == ("dbo.t", "waiting", 1) and table["last_change"]
    assert (table["comparison"]["result"], table["comparison"]["differing_rows"]) == ("different", 1)
    overview = dashboard.json("/api/overview")
    assert [change["change"] for change in overview["schema_changes"]] == ["added column w integer"]
    assert overview["problems"][0]["commands"][0]["text"] == f"piste compare id=1 --repair --home {home.path('')}"
    assert not any(PASSWORD in dashboard.request(path)[1] for path in API)
    assert dashboard.request("/api/status", "POST")[0] == 405 and dashboard.request("/../config/apply-1.toml")[0] == 404
    assert dashboard.request("/api/history?range=week")[0] == 400
    assert files_of(home) == before


@postgres
def test_samples_outlast_the_workers_and_the_dashboard(simple):
    file = simple.home.path("state/capture-1/samples-v1.jsonl")
    assert json.loads(file.read_text().splitlines()[-1])["trail"] > 0
    with file.open("a") as samples:
        print(json.dumps({"time": int(time.time()) - 7200, "lag": 77777.0, "rate": 5}), file=samples)
    dashboard = Dashboard(simple.home)
    hour, day = (dashboard.json(f"/api/history?range={name}")["processes"][0] for name in ("hour", "day"))
    assert 77777 in day["lag_seconds"] and 77777 not in hour["lag_seconds"] and hour["retained_bytes"][-1] is not None


def test_the_host_is_checked_and_a_token_is_demanded(home):
    assert "needs a token" in home.piste("dashboard --listen 0.0.0.0:0", code=2)
    assert "at least 16" in home.piste("dashboard --listen 0 --token short", code=78)
    open_to_loopback = Dashboard(home, "--allow-host", "ops.test")
    for host, status in [("localhost", 200), ("ops.test:80", 200), ("other.test", 403)]:
        assert [open_to_loopback.request(path, Host=host)[0] for path in ("/", *API)] == [status] * 6

    home.environment["TOKEN"] = TOKEN
    guarded = Dashboard(home, "--token", "env:TOKEN")
    basic = "Basic " + base64.b64encode(f"me:{TOKEN}".encode()).decode()
    for header, status in [("", 401), ("Bearer wrong", 401), (f"Bearer {TOKEN}", 200), (basic, 200)]:
        assert [guarded.request(path, Authorization=header)[0] for path in ("/", *API)] == [status] * 6
    assert TOKEN not in guarded.worker.stop()

    supervised = Dashboard(home, "--token", "env:TOKEN", command="supervise")
    assert supervised.request("/metrics", Host="scraper.test")[0] == 200 and supervised.request("/")[0] == 401
    assert supervised.request("/api/status", Authorization=basic) == (200, '{"healthy":false,"processes":[]}')


@pytest.mark.slow
@postgres
def test_the_page_says_why_a_table_has_stopped_and_what_to_type(pipe, page):
    home, table = pipe.home, f'dbo."{HOSTILE}"'
    dashboard = Dashboard(home)
    page.goto(dashboard.url)
    expect(page.locator("#empty")).to_contain_text("piste init source=")

    pipe.source.run(f"CREATE TABLE {table} (id int PRIMARY KEY); CREATE TABLE dbo.t (id int PRIMARY KEY)")
    pipe.prepare({"ddlinclude": "dbo.%"})
    pipe.start()
    expect(page.locator("#verdict")).to_have_text("All is well")
    expect(page.locator('[data-process="apply 1"]')).to_contain_text("running")
    expect(page.locator("#charts canvas")).to_have_count(4)

    pipe.target.run(f"ALTER TABLE {table} ADD CONSTRAINT small CHECK (id < 5)")
    pipe.source.run(f"INSERT INTO {table} VALUES (7); ALTER TABLE dbo.t ADD note text")
    expect(page.locator("#verdict")).to_have_text("1 problem")
    problem = page.locator("#problems article")
    expect(problem).to_contain_text(f"dbo.{HOSTILE} has stopped")
    expect(problem).to_contain_text('violates check constraint "small"')
    expect(page.locator("#tables tbody tr").first).to_contain_text(re.compile(f"{re.escape(HOSTILE)}.*suspended"))
    expect(page.locator("#changes")).to_contain_text("added column note text")
    assert page.locator("img").count() == 0

    pipe.target.run(f"ALTER TABLE {table} DROP CONSTRAINT small")
    problem.get_by_role("button", name="Copy: piste resume").press("Enter")
    expect(problem).to_contain_text("Copied")
    home.run(*shlex.split(page.evaluate("navigator.clipboard.readText()")))
    expect(page.locator("#verdict")).to_have_text("All is well")
    assert pipe.target.run(f"SELECT id FROM {table}") == [(7,)]

    dashboard.worker.stop()
    expect(page.locator("#verdict")).to_have_text("Out of date")
    expect(page.locator("#stale")).to_contain_text("This page shows the state of")
    Dashboard(home, port=dashboard.port)
    expect(page.locator("#stale")).to_be_hidden()


@pytest.mark.slow
@postgres
def test_two_thousand_tables_on_a_phone_in_the_dark_and_by_keyboard(simple, page):
    dashboard = Dashboard(simple.home)
    [row] = dashboard.json("/api/tables")["tables"]
    rows = [row | {"table": f"dbo.table_with_a_long_name_{number:04}", "inserts": number} for number in range(2000)]
    page.route("**/api/tables", lambda route: route.fulfill(json={"tables": rows}))
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto(dashboard.url)
    expect(page.locator("#page-text")).to_have_text("1 to 25 of 2,000")
    expect(page.locator("#charts canvas")).to_have_count(4)
    assert page.evaluate("document.documentElement.scrollWidth") == 360

    def tab_to(condition):
        for _ in range(40):
            page.keyboard.press("Tab")
            if page.evaluate(f"document.activeElement.{condition}"):
                return
        raise AssertionError(f"no element with {condition} takes the focus")

    tab_to("id === 'search'")
    page.keyboard.type("NAME_19")
    expect(page.locator("#page-text")).to_have_text("1 to 25 of 100")
    tab_to("textContent === 'Inserts'")
    page.keyboard.press("Enter")
    tab_to("id === 'next'")
    page.keyboard.press("Space")
    expect(page.locator("#tables tbody tr").first).to_contain_text("name_1974")

    backgrounds = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2


@pytest.mark.slow
def test_merge_tables_are_shown_with_their_schedules(m, page):
    m.create()
    m.home.once("merge")
    page.goto(Dashboard(m.home).url)
    expect(page.locator("#merges tbody")).to_contain_text(re.compile(r"every \d+"))


@postgres
def test_the_monitoring_examples_use_only_metrics_that_exist(simple):
    documented = set(re.findall(r"piste_[a-z_]+", (ROOT / "docs/operations.md").read_text()))
    simple.start()
    wait_for(lambda: "piste_slot_retained_bytes" in simple.home.piste("status --prometheus"), "the slot")
    served = set(re.findall(r"(?m)^piste_[a-z_]+", simple.home.piste("status --prometheus")))
    assert served <= documented
    for name in ("grafana-dashboard.json", "alert-rules.yml"):
        used = set(re.findall(r"piste_[a-z_]+", (ROOT / "examples/monitoring" / name).read_text()))
        assert len(used & served) > 5 and used <= documented
