// Shows /api/tables a page at a time, with search, a filter by state and sorting.

import { badge, byId, element, setText, show } from "./dom.js";
import * as format from "./format.js";

const PAGE_ROWS = 25;
/** The states, with those that need an operator first, and the level of each. */
const STATE_LEVELS = {
  suspended: "problem",
  needs_reload: "problem",
  catching_up: "warning",
  loading: "busy",
  waiting: "warning",
  released: "warning",
  replicating: "good",
  not_captured: "quiet",
  excluded: "quiet",
};
const STATES = Object.keys(STATE_LEVELS);
const VERDICT_LEVELS = { equal: "good", different: "problem", not_judged: "warning" };

const countColumn = (title, field) => ({ title, isNumber: true, key: (row) => -row[field], cell: (row) => format.count(row[field]) });
const newestFirst = (time) => -new Date(time ?? 0);
const COLUMNS = [
  { title: "Table", key: (row) => row.table.toLowerCase(), cell: (row) => row.table },
  { title: "Target", key: (row) => row.apply ?? 0, cell: targetCell },
  { title: "State", key: (row) => STATES.indexOf(row.state), cell: stateCell },
  countColumn("Loaded", "loaded"),
  countColumn("Inserts", "inserts"),
  countColumn("Updates", "updates"),
  countColumn("Deletes", "deletes"),
  { title: "Last change", key: (row) => newestFirst(row.last_change), cell: (row) => format.ago(row.last_change, now) },
  { title: "Last comparison", key: (row) => newestFirst(row.comparison?.time), cell: comparisonCell },
];

let rows = [];
let now = null;
let page = 0;
let sorting = { column: COLUMNS[2], direction: 1 };

export function showTables(tables, serverTime) {
  rows = tables;
  now = serverTime;
  draw();
}

function targetCell({ apply, target, pipeline }) {
  return apply == null ? `${pipeline} has no apply` : [element("span", { class: "quiet" }, `apply ${apply} `), target];
}

function stateCell({ state, load }) {
  const parts = [badge(STATE_LEVELS[state], format.words(state))];
  if (load?.estimated_rows > 0) {
    const left = load.seconds_left == null ? "" : `, ${format.duration(load.seconds_left)} left`;
    parts.push(
      element("progress", { value: load.rows, max: Math.max(load.rows, load.estimated_rows), "aria-label": "Rows read" }),
      element("small", { class: "quiet" }, `${format.count(load.rows)} of about ${format.count(load.estimated_rows)}${left}`),
    );
  }
  return parts;
}

function comparisonCell({ comparison }) {
  if (comparison == null) {
    return element("span", { class: "quiet" }, "never");
  }
  const { result, differing_rows: differing, time } = comparison;
  const text = differing > 0 ? `${format.counted(differing, "row")} wrong` : format.words(result);
  return [badge(VERDICT_LEVELS[result] ?? "quiet", text), " ", element("span", { class: "quiet" }, format.ago(time, now))];
}

function matchingRows() {
  const terms = byId("search").value.toLowerCase().split(/\s+/);
  const state = byId("state-filter").value;
  const matches = (row) => {
    const text = `${row.table} ${row.target ?? ""} ${row.pipeline}`.toLowerCase();
    return (state === "" || row.state === state) && terms.every((term) => text.includes(term));
  };
  const order = (key) => (one, other) => (key(one) > key(other)) - (key(one) < key(other));
  const byColumn = order(sorting.column.key);
  return rows.filter(matches).sort(order(COLUMNS[0].key)).sort((one, other) => sorting.direction * byColumn(one, other));
}

function draw() {
  const matching = matchingRows();
  const lastPage = Math.max(0, Math.ceil(matching.length / PAGE_ROWS) - 1);
  page = Math.min(Math.max(page, 0), lastPage);
  const first = page * PAGE_ROWS;
  const shown = matching.slice(first, first + PAGE_ROWS);
  const cell = (row, column) =>
    element("td", { "data-label": column.title, class: column.isNumber ? "number" : "" }, element("span", {}, column.cell(row)));
  show(byId("tables").tBodies[0], shown.map((row) => element("tr", {}, COLUMNS.map((column) => cell(row, column)))));

  const whenEmpty = rows.length > 0 ? "No table matches." : "The tables appear once the capture has started.";
  const range = `${format.count(first + 1)} to ${format.count(first + shown.length)} of ${format.count(matching.length)}`;
  setText(byId("page-text"), shown.length > 0 ? range : whenEmpty);
  // A button that is `disabled` would lose the focus.
  byId("previous").setAttribute("aria-disabled", page === 0);
  byId("next").setAttribute("aria-disabled", page === lastPage);
  byId("previous").hidden = byId("next").hidden = lastPage === 0;
  for (const column of COLUMNS) {
    const order = sorting.direction > 0 ? "ascending" : "descending";
    column.header.setAttribute("aria-sort", column === sorting.column ? order : "none");
  }
}

function turnTo(newPage) {
  page = newPage;
  draw();
}

for (const column of COLUMNS) {
  const button = element("button", { type: "button" }, column.title);
  button.addEventListener("click", () => {
    sorting = { column, direction: column === sorting.column ? -sorting.direction : 1 };
    turnTo(0);
  });
  column.header = element("th", { scope: "col", class: column.isNumber ? "number" : "" }, button);
  byId("tables").tHead.rows[0].append(column.header);
}
byId("state-filter").append(new Option("Any state", ""), ...STATES.map((state) => new Option(format.words(state), state)));
byId("state-filter").addEventListener("change", () => turnTo(0));
byId("search").addEventListener("input", () => turnTo(0));
byId("previous").addEventListener("click", () => turnTo(page - 1));
byId("next").addEventListener("click", () => turnTo(page + 1));
