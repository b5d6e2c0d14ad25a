// Formats numbers, durations and limits.

const exactFormat = new Intl.NumberFormat('en');
const compactFormat =
  new Intl.NumberFormat('en', { notation: 'compact', maximumSignificantDigits: 3 });

/** @param {number} value */
export const formatCount = (value) => exactFormat.format(value);

/** @param {number} value */
export const formatCompact = (value) => compactFormat.format(value);

/** @param {number | undefined} perSecond Undefined until it has been measured. */
export const formatRate = (perSecond) =>
  (perSecond === undefined ? '…' : `${formatCompact(perSecond)}/s`);

/** @type {[string, number][]} */
const units = [['d', 86_400_000], ['h', 3_600_000], ['min', 60_000], ['s', 1000]];

/** @param {number | null} ms Null for never. */
export function formatDuration(ms) {
  if (ms === null) return 'never';
  const [unit, size] = units.find(([, unitMs]) => ms >= unitMs) ?? ['ms', 1];
  return `${formatCount(Math.round((ms / size) * 10) / 10)} ${unit}`;
}

/**
 * Formats the local time `ms` from now.
 * @param {number} ms
 */
export function formatTimeAfter(ms) {
  const time = new Date(Date.now() + ms);
  return time.toDateString() === new Date().toDateString()
    ? time.toLocaleTimeString() : time.toLocaleString();
}

/** @param {Budget} budget */
export function formatLimit({ limit, per, per_key }) {
  return `${formatCount(limit)} ${per ? `per ${per}` : 'at once'}${per_key ? ', each key' : ''}`;
}

/** @param {Usage} usage */
export const getCapacity = (usage) => usage.burst ?? usage.limit;
