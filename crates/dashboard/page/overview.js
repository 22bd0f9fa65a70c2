// Shows /api/overview: the verdict, the diagram, the problems, the merge tables and the schema changes.

import { badge, byId, copyable, element, setText, show, table } from "./dom.js";
import * as format from "./format.js";

const MAX_PROBLEMS = 20;
const STATE_LEVELS = {
  running: "good",
  loading: "busy",
  starting: "busy",
  prepared: "warning",
  stopped: "warning",
  retrying: "warning",
};

export function showOverview(overview) {
  const { pipelines, merge_controllers: controllers, schema_changes: changes } = overview;
  const notices = overview.problems.filter((problem) => problem.severity === "notice");
  const problems = overview.problems.filter((problem) => problem.severity !== "notice");
  const isEmpty = pipelines.length + controllers.length === 0;

  showVerdict(isEmpty, problems, pipelines);
  byId("empty").hidden = !isEmpty;
  show(byId("empty"), isEmpty ? emptyState(overview) : []);
  showSection("pipelines", pipelines.map(pipelineDiagram));
  showSection("problems", problemCards(problems));
  showSection("merges", controllers.map(mergeTables));
  showSection("changes", changes.length > 0 ? [schemaChanges(changes)] : []);
  showSection("notices", problemCards(notices));
  setText(byId("notices-section").querySelector("summary"), format.counted(notices.length, "notice"));
  byId("charts-section").hidden = byId("tables-section").hidden = pipelines.length === 0;
}

function showSection(name, children) {
  byId(`${name}-section`).hidden = children.length === 0;
  show(byId(name), children);
}

function showVerdict(isEmpty, problems, pipelines) {
  const severe = problems.filter((problem) => problem.severity === "problem").length;
  const nodes = pipelines.flatMap((pipeline) => [pipeline.capture, ...pipeline.applies]);
  const hasState = (state) => nodes.some((node) => node?.state === state);
  let verdict = ["good", "All is well"];
  if (isEmpty) {
    verdict = ["quiet", "Nothing is set up"];
  } else if (severe > 0) {
    verdict = ["problem", format.counted(severe, "problem")];
  } else if (problems.length > 0) {
    verdict = ["warning", format.counted(problems.length, "warning")];
  } else if (hasState("starting")) {
    verdict = ["busy", "Starting"];
  } else if (hasState("loading")) {
    verdict = ["busy", "Loading"];
  }
  const [level, text] = verdict;
  byId("verdict").className = `badge ${level}`;
  setText(byId("verdict"), text);
  document.title = `${text} · piste`;
}

function emptyState({ home, home_flag: flag }) {
  const init = "piste init source=postgres://USER@HOST/DATABASE target=postgres://USER@HOST/DATABASE";
  return [
    element(
      "div",
      { class: "card padded" },
      element("h2", {}, "No pipeline yet"),
      element("p", {}, `Nothing is set up in ${home}. These two commands start a pipeline, which then appears here.`),
      copyable(init + flag),
      copyable(`piste run${flag}`),
      element("p", { class: "quiet" }, "A source may also be sqlserver://, and a target sqlserver:// or snowflake://. For another home, start the dashboard with --home."),
    ),
  ];
}

function levelOf(node) {
  const level = STATE_LEVELS[node.state] ?? "problem";
  const isAtWork = node.state === "running" || node.state === "loading";
  return isAtWork && !node.healthy ? "problem" : level;
}

function figures(pairs) {
  const figure = ([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, value));
  return element("dl", {}, pairs.filter(Boolean).map(figure));
}

function processBox(node, role, moreFigures) {
  const level = levelOf(node);
  return element(
    "div",
    { class: `box ${level}`, "data-process": `${node.process} ${node.id}` },
    element("div", { class: "top" }, element("span", { class: "quiet" }, `${role} · ${node.process} ${node.id}`), badge(level, node.state)),
    element("strong", {}, node.dbname ?? "–"),
    element("span", { class: "quiet" }, [node.database, node.server].filter(Boolean).join(" at ")),
    node.host && element("span", { class: "quiet" }, `Runs on ${node.host}`),
    figures([
      ["Lag", format.duration(node.lag_seconds)],
      ["Rows/s", format.count(node.rows_per_second)],
      ...moreFigures,
      node.loading_tables > 0 && ["Loading", format.counted(node.loading_tables, "table")],
      node.suspended_tables > 0 && ["Stopped", format.counted(node.suspended_tables, "table")],
    ]),
  );
}

function pipelineDiagram({ name, capture, applies }) {
  const missing = (text) => element("div", { class: "box missing quiet" }, text);
  const retained = capture?.retained_bytes;
  const source = capture
    ? processBox(capture, "Source", [retained != null && ["Log kept", format.bytes(retained)]])
    : missing(`No capture is named ${name}`);
  const trail = element(
    "div",
    { class: "box" },
    element("span", { class: "quiet" }, "Trail"),
    element("strong", {}, name ?? "–"),
    capture?.store && element("span", { class: "quiet" }, capture.store),
    figures([["Size", format.bytes(capture?.trail_bytes)], !capture?.host && ["Disk free", format.bytes(capture?.free_bytes)]]),
  );
  const targets = applies.map((apply) => processBox(apply, "Target", [["Waiting", format.count(apply.backlog)]]));
  const linked = (box) => element("div", { class: "linked" }, box);
  const targetList = element("div", { class: "targets" }, (targets.length > 0 ? targets : [missing("No target yet")]).map(linked));
  return element("div", { class: "pipeline", role: "group", "aria-label": `Pipeline ${name}` }, source, linked(trail), targetList);
}

function problemCards(problems) {
  const cards = problems.slice(0, MAX_PROBLEMS).map(problemCard);
  if (problems.length > MAX_PROBLEMS) {
    cards.push(element("p", { class: "quiet" }, `And ${problems.length - MAX_PROBLEMS} more. piste status lists them all.`));
  }
  return cards;
}

function problemCard({ severity, title, cause, commands, process, id, table }) {
  const label = (command) => (command.kind === "sql" ? `SQL, in the ${process === "capture" ? "source" : "target"}` : "");
  return element(
    "article",
    { class: `card padded issue ${severity}` },
    element("h3", {}, title, table != null && element("span", { class: "quiet" }, ` in ${process} ${id}`)),
    element("p", {}, cause),
    commands.map((command) => copyable(command.text, label(command))),
  );
}

function scheduleInWords(schedule) {
  const minutes = /^(\d+) MINUTES$/.exec(schedule)?.[1];
  return minutes ? `every ${format.duration(minutes * 60)}` : schedule?.replace("USING CRON", "cron") ?? "–";
}

function mergeTables(controller) {
  const row = (merge) => [
    merge.table,
    merge.suspended ? badge("warning", "suspended") : scheduleInWords(merge.schedule),
    merge.pending_rows == null ? "no stream" : format.count(merge.pending_rows),
    merge.last_merge ?? "never",
  ];
  const name = `merge ${controller.id}`;
  return element(
    "div",
    { class: "card" },
    element("h3", { class: "padded" }, `${name} · ${controller.dbname ?? "–"} `, badge(levelOf(controller), controller.state)),
    scrolling(`The tables of ${name}`, table(["Table", "Schedule", "Rows waiting", "Last merge (UTC)"], controller.tables.map(row))),
  );
}

function schemaChanges(changes) {
  const rows = changes.map((change) => [change.table, change.change, change.pipeline ?? "–", format.moment(change.time)]);
  return element("div", { class: "card" }, scrolling("Schema changes", table(["Table", "Change", "Pipeline", "When"], rows)));
}

const scrolling = (label, content) => element("div", { class: "scrolling", tabindex: 0, role: "region", "aria-label": label }, content);
