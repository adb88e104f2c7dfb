// Formatting of numbers, times, positions and shell arguments.

export const METRES_PER_NAUTICAL_MILE = 1852;

const MINUTE_SECONDS = 60;
const HOUR_SECONDS = 3600;
const DAY_SECONDS = 86400;
const NUMBER_FORMAT = new Intl.NumberFormat("en");
const COMPACT_NUMBER_FORMAT = new Intl.NumberFormat("en", { notation: "compact" });

export function formatNumber(value) {
  return NUMBER_FORMAT.format(value);
}

export function formatCompactNumber(value) {
  return COMPACT_NUMBER_FORMAT.format(value);
}

export function formatCount(count, noun) {
  const suffix = count === 1 ? "" : "s";
  return `${formatNumber(count)} ${noun}${suffix}`;
}

/**
 * `time` is an ISO 8601 string or epoch milliseconds. The result includes seconds, so that it
 * selects the same instant when it is pasted into a history query.
 */
export function formatTime(time) {
  const date = new Date(time).toISOString().slice(0, 10);
  return `${date} ${formatTimeOfDay(time)}`;
}

export function formatTimeOfDay(time) {
  return `${new Date(time).toISOString().slice(11, 19)} UTC`;
}

export function computeElapsedSeconds(startTime, endTime) {
  return (Date.parse(endTime) - Date.parse(startTime)) / 1000;
}

export function formatDuration(seconds) {
  if (seconds < 1.5 * MINUTE_SECONDS) return `${Math.max(0, Math.round(seconds))} s`;
  if (seconds < 1.5 * HOUR_SECONDS) return `${Math.round(seconds / MINUTE_SECONDS)} min`;
  if (seconds < 2 * DAY_SECONDS) return `${Math.round(seconds / HOUR_SECONDS)} h`;
  return `${Math.round(seconds / DAY_SECONDS)} days`;
}

function formatAngle(degrees, [positiveHemisphere, negativeHemisphere], decimals) {
  // Rounding comes first, so that 59.9999 minutes carry into the degrees.
  const totalMinutes = Number((Math.abs(degrees) * 60).toFixed(decimals));
  const minutesWidth = decimals ? decimals + 3 : 2;
  const minutes = (totalMinutes % 60).toFixed(decimals).padStart(minutesWidth, "0");
  const hemisphere = degrees < 0 ? negativeHemisphere : positiveHemisphere;
  return `${Math.floor(totalMinutes / 60)}°${minutes}'${hemisphere}`;
}

export function formatLatitude(degrees, decimals = 3) {
  return formatAngle(degrees, "NS", decimals);
}

export function formatLongitude(degrees, decimals = 3) {
  return formatAngle(degrees, "EW", decimals);
}

export function formatDegreesMinutes([latitude, longitude]) {
  return `${formatLatitude(latitude)} ${formatLongitude(longitude)}`;
}

export function formatDecimalDegrees(position) {
  return position.map((degrees) => Number(degrees.toFixed(7))).join(", ");
}

/** Quotes `text` as one POSIX shell word, as Python's `shlex.quote` does. */
export function quoteShellArgument(text) {
  if (/^[\w@%+=:,./-]+$/.test(text)) return text;
  return `'${text.replaceAll("'", `'"'"'`)}'`;
}
