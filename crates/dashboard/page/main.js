// Asks the server again and again, and says so when what the page shows is out of date.

import { showHistory } from "./charts.js";
import { byId, setText } from "./dom.js";
import * as format from "./format.js";
import { showOverview } from "./overview.js";
import { showTables } from "./tables.js";

const OVERVIEW_MS = 2000;
const TABLES_MS = 3000;
const HISTORY_MS = 10000;
const TIMEOUT_MS = 10000;

let range = "hour";
let serverTime = new Date();
let updatedAt = null;
/** Why the last request failed, by what it asked for. */
const failures = new Map();

async function get(path) {
  // The page's own address may have a login in it, which a request must not.
  const url = new URL(path, location.origin + location.pathname);
  const response = await fetch(url, { signal: AbortSignal.timeout(TIMEOUT_MS) }).catch(() => {
    throw new Error("The dashboard does not answer. It may have been stopped.");
  });
  if (!response.ok) {
    throw new Error(await response.text());
  }
  return response.json();
}

async function updateOverview() {
  const overview = await get("api/overview");
  serverTime = overview.time;
  showOverview(overview);
  updatedAt = new Date();
}

async function updateTables() {
  showTables((await get("api/tables")).tables, serverTime);
}

async function updateHistory() {
  const asked = range;
  const history = await get(`api/history?range=${asked}`);
  if (asked === range) {
    showHistory(history);
  }
}

async function attempt(update) {
  try {
    await update();
    failures.delete(update);
  } catch (error) {
    failures.set(update, error.message);
  }
  showFreshness();
}

function showFreshness() {
  const [failure] = failures.values();
  const isStale = failures.has(updateOverview);
  const since = updatedAt && isStale ? `This page shows the state of ${format.moment(updatedAt)}.` : "Part of this page is out of date.";
  byId("stale").hidden = failure == null;
  setText(byId("stale"), failure == null ? "" : `${since} ${failure}`);
  setText(byId("updated"), updatedAt ? `Updated ${updatedAt.toLocaleTimeString()}` : "");
  document.body.classList.toggle("stale", isStale);
  if (isStale) {
    byId("verdict").className = "badge quiet";
    setText(byId("verdict"), "Out of date");
    document.title = "Out of date · piste";
  }
}

async function repeat(update, pause) {
  await attempt(update);
  // A tab in the background needs only the verdict in its title.
  do {
    await new Promise((resolve) => setTimeout(resolve, failures.has(update) ? OVERVIEW_MS : pause));
  } while (document.hidden && update !== updateOverview);
  repeat(update, pause);
}

for (const button of byId("ranges").children) {
  button.addEventListener("click", () => {
    range = button.value;
    for (const other of byId("ranges").children) {
      other.setAttribute("aria-pressed", other === button);
    }
    attempt(updateHistory);
  });
}
repeat(updateOverview, OVERVIEW_MS);
repeat(updateTables, TABLES_MS);
repeat(updateHistory, HISTORY_MS);
