// Computes rates from the coordinator's cumulative counters in successive polls.

export const HISTORY_MS = 300_000;
// Agents report about once a second, so a shorter window would be noisy.
const WINDOW_MS = 5000;
const MAX_BUDGETS = 500;

/** @typedef {{at: number, counts: Counts}} Sample */

export class History {
  /** @type {Sample[]} */
  #totals = [];
  /**
   * Rates per second, oldest first.
   * @type {Sample[]}
   */
  rates = [];
  #basis = '';

  /**
   * @param {Counts} counts
   * @param {string} basis Changes when `counts` is summed over another set of coordinators.
   */
  add(counts, basis, at = performance.now()) {
    const last = this.#totals.at(-1);
    // A coordinator restart resets the counters.
    const restarted = last && (counts.allowed < last.counts.allowed ||
                               counts.refused < last.counts.refused);
    if (restarted || basis !== this.#basis) this.#totals = [];
    this.#basis = basis;
    this.#totals = [...this.#totals.filter((old) => at - old.at <= WINDOW_MS), { at, counts }];
    if (at - this.#totals[0].at < 1000) return;
    const rates = mapCounts((name) => computeSlope(this.#totals, name));
    this.rates = [...this.rates.filter((old) => at - old.at <= HISTORY_MS), { at, counts: rates }];
  }

  get latest() {
    const last = this.rates.at(-1);
    return last && performance.now() - last.at <= WINDOW_MS ? last.counts : undefined;
  }
}

/**
 * @param {(name: keyof Counts) => number} value
 * @returns {Counts}
 */
export const mapCounts = (value) => ({
  allowed: value('allowed'),
  refused: value('refused'),
  allowed_tokens: value('allowed_tokens'),
  refused_tokens: value('refused_tokens'),
});

/** @param {number[]} values */
export const sum = (values) => values.reduce((a, b) => a + b, 0);

/**
 * Uses least squares, which is less sensitive to one late report than a difference is.
 * @param {Sample[]} samples
 * @param {keyof Counts} name
 */
function computeSlope(samples, name) {
  const meanTime = sum(samples.map(({ at }) => at)) / samples.length;
  const first = samples[0].counts[name];
  const covariance = sum(samples.map(({ at, counts }) => (at - meanTime) * (counts[name] - first)));
  return (1000 * covariance) / sum(samples.map(({ at }) => (at - meanTime) ** 2));
}

/**
 * Least recently polled first.
 * @type {Map<string, History>}
 */
const histories = new Map();

/**
 * Adds a poll to its budget's history, which persists across navigation.
 * @param {Summary} summary
 * @param {Coverage} coverage
 */
export function recordPoll({ budget, counts }, { basis = '' }) {
  const history = histories.get(budget.name) ?? new History();
  histories.delete(budget.name);
  histories.set(budget.name, history);
  const [oldestName] = histories.keys();
  if (histories.size > MAX_BUDGETS) histories.delete(oldestName);
  history.add(counts, basis);
  return history;
}
