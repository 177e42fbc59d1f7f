// Values as people read them. Times are seconds since the epoch; a missing value is a dash.

const orDash = (format) => (value) => (value == null ? "–" : format(value));
const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const precise = new Intl.NumberFormat("en", { maximumSignificantDigits: 4 });
const rough = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const timeOfDay = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
const day = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric" });

export const number = orDash((value) => {
  if (typeof value !== "number") return String(value);
  const size = Math.abs(value);
  if (size >= 1e15 || (size > 0 && size < 1e-4)) return value.toExponential(2);
  return (size >= 1000 ? whole : precise).format(value);
});

export const percent = orDash((fraction) => `${whole.format(100 * fraction)}%`);

export const bytes = orDash((count) => {
  const power = Math.max(0, Math.min(4, Math.floor(Math.log2(count) / 10)));
  return `${rough.format(count / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
});

export const duration = orDash((seconds) => {
  if (seconds <= 0) return "0 s";
  if (seconds < 1e-3) return `${rough.format(seconds * 1e6)} µs`;
  if (seconds < 1) return `${rough.format(seconds * 1e3)} ms`;
  if (seconds < 60) return `${rough.format(seconds)} s`;
  const minutes = Math.floor(seconds / 60);
  if (minutes < 60) return `${minutes} min ${Math.floor(seconds % 60)} s`;
  const hours = Math.floor(minutes / 60);
  return hours < 48 ? `${hours} h ${minutes % 60} min` : `${Math.floor(hours / 24)} days`;
});

export const clock = orDash((time) => {
  const date = new Date(time * 1000);
  const isToday = date.toDateString() === new Date().toDateString();
  return (isToday ? "" : `${day.format(date)} `) + timeOfDay.format(date);
});

export const ago = orDash((time) => {
  const seconds = Math.round(Date.now() / 1000 - time);
  return seconds < 1 ? "just now" : `${duration(seconds)} ago`;
});

export const shortId = orDash((id) => id.slice(0, 16));
