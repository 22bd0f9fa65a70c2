// Shows /api/history as four charts, with uPlot.

import { byId, element } from "./dom.js";
import * as format from "./format.js";

const HEIGHT = 150;
/** A young pipeline's charts start where its samples do, but span at least so many steps. */
const MIN_STEPS = 8;
const COLOURS = ["#3b82f6", "#e8710a", "#0d9f6e", "#a855f7", "#e0457b", "#0e9bb5", "#a38200", "#7c8798"];
const BYTE_STEPS = Array.from({ length: 50 }, (_, power) => 2 ** power);
const CHARTS = [
  { field: "lag_seconds", title: "Lag", text: format.duration, least: 1 },
  { field: "rows_per_second", title: "Rows a second", text: format.shortCount, least: 10 },
  { field: "trail_bytes", title: "Trail size", text: format.bytes, least: 1024, steps: BYTE_STEPS },
  {
    field: "retained_bytes",
    title: "Log kept by the source",
    text: format.bytes,
    least: 1024,
    steps: BYTE_STEPS,
    whenEmpty: "Only PostgreSQL keeps its log for a capture.",
  },
];

for (const chart of CHARTS) {
  chart.area = element("div", { role: "img" });
  byId("charts").append(element("figure", { class: "card padded" }, element("figcaption", {}, chart.title), chart.area));
  new ResizeObserver(() => chart.plot?.setSize({ width: chart.area.clientWidth, height: HEIGHT })).observe(chart.area);
}
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => CHARTS.forEach((chart) => chart.plot?.redraw()));

export function showHistory({ times, processes }) {
  const firstSamples = processes.map((process) => process.rows_per_second.findIndex((value) => value != null));
  const first = Math.min(times.length - MIN_STEPS, ...firstSamples.filter((index) => index >= 0));
  for (const chart of CHARTS) {
    const lines = processes.map((process, index) => ({
      label: `${process.process} ${process.id}`,
      colour: COLOURS[index % COLOURS.length],
      values: process[chart.field].slice(first),
    }));
    draw(chart, times.slice(first), lines.filter((line) => line.values.some((value) => value != null)));
  }
}

function draw(chart, times, lines) {
  const data = [times, ...lines.map((line) => line.values)];
  const latest = lines.map((line) => `${line.label}: ${chart.text(line.values.findLast((value) => value != null))}`);
  const emptyText = chart.whenEmpty ?? "No samples yet.";
  chart.area.setAttribute("aria-label", `${chart.title}. ${latest.join(", ") || emptyText}`);
  const labels = lines.map((line) => line.label).join();
  if (chart.labels === labels) {
    chart.plot?.setData(data);
    return;
  }
  chart.labels = labels;
  chart.plot?.destroy();
  chart.area.replaceChildren(...(lines.length > 0 ? [] : [element("p", { class: "quiet" }, emptyText)]));
  chart.plot = lines.length > 0 ? new uPlot(options(chart, lines), data, chart.area) : null;
}

/** The indices of the values that have no neighbour, and so would be on no line. */
function lonePoints(plot, series) {
  const values = plot.data[series];
  return [...values.keys()].filter((at) => values[at] != null && values[at - 1] == null && values[at + 1] == null);
}

function options(chart, lines) {
  const colour = (name) => () => getComputedStyle(document.body).getPropertyValue(name);
  const axis = { stroke: colour("--quiet"), grid: { stroke: colour("--line"), width: 1 }, ticks: { show: false } };
  const clock = (seconds, withSeconds) =>
    new Date(seconds * 1000).toLocaleTimeString([], { timeStyle: withSeconds ? "medium" : "short", hourCycle: "h23" });
  const series = (line) => ({
    label: line.label,
    stroke: line.colour,
    width: 2,
    points: { show: true, size: 5, fill: line.colour, filter: lonePoints },
    // Without a cursor, the legend has the newest value.
    value: (plot, value, index, at) => chart.text(at == null ? plot.data[index].at(-1) : value),
  });
  return {
    width: chart.area.clientWidth,
    height: HEIGHT,
    cursor: { y: false, drag: { x: false } },
    scales: { y: { range: (plot, lowest, highest) => [0, Math.max(highest * 1.1, chart.least)] } },
    axes: [
      { ...axis, size: 24, space: 80, values: (plot, ticks, index, space, step) => ticks.map((tick) => clock(tick, step < 60)) },
      { ...axis, size: 62, incrs: chart.steps, values: (plot, ticks) => ticks.map(chart.text) },
    ],
    series: [{ label: "At", value: (plot, time) => (time == null ? "now" : clock(time, true)) }, ...lines.map(series)],
  };
}
