// Puts figures in words. An unknown figure is a dash.

const NONE = "–";
const known = (format) => (value) => (value == null ? NONE : format(value));
const rounded = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });

export const count = known((value) => Math.round(value).toLocaleString("en"));

export const shortCount = known((value) => value.toLocaleString("en", { notation: "compact" }));

export const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

export const bytes = known((value) => {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(value, 1)) / 10), units.length - 1);
  return `${rounded(value / 1024 ** power)} ${units[power]}`;
});

export const duration = known((seconds) => {
  const units = [[86400, "d"], [3600, "h"], [60, "min"]];
  const [size, name] = units.find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${rounded(seconds / size)} ${name}`;
});

/** How long before `now` a time was. Both are by the server's clock. */
export function ago(time, now) {
  if (time == null) {
    return NONE;
  }
  const seconds = (new Date(now) - new Date(time)) / 1000;
  return seconds < 10 ? "just now" : `${duration(Math.floor(seconds))} ago`;
}

export const moment = known((time) => new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" }));

export const words = (name) => name.replaceAll("_", " ");
