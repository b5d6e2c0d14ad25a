// Describes whether a check would be allowed and, if not, why and until when.

import { formatCount, formatDuration, formatRate, formatTimeAfter, getCapacity } from './format.js';
import { sum } from './history.js';

/** @param {Usage} usage */
function formatLimitSource(usage) {
  if (usage.overridden) return 'its override';
  return usage.tier ? `the tier ${usage.tier}` : 'the budget';
}

/**
 * @param {Budget} budget
 * @param {Usage} usage
 */
function formatDenialEnd(budget, { retry_after_ms }) {
  if (budget.kind === 'concurrency') return 'until a ticket is settled or expires';
  if (retry_after_ms === null) return 'until it is refilled or its limit is raised';
  return `for ${formatDuration(retry_after_ms)}, until ${formatTimeAfter(retry_after_ms)}`;
}

/**
 * A bucket that is spent as fast as it refills often holds a token, yet denies most checks.
 * @param {Usage} usage
 */
function describeThrottling({ holders, remaining }) {
  const demand = sum(holders.map((lease) => lease.demand_per_second));
  const supply = sum(holders.map((lease) => lease.rate_per_second));
  const throttled = supply > 0 && demand > supply * 1.1 && remaining < demand;
  return throttled && `asks for ${formatRate(demand)}, and gets ${formatRate(supply)}`;
}

/**
 * Returns the status for a check that costs one token.
 * @param {Budget} budget
 * @param {Usage} usage
 * @returns {{allowed: boolean, headline: string, reason: string}}
 */
export function getKeyStatus(budget, usage) {
  const [capacity, source] = [getCapacity(usage), formatLimitSource(usage)];
  const deniedLabel = budget.shadow ? 'Would be refused' : 'Refused';
  const spent =
    `It has used ${formatCount(usage.used)} of the ${formatCount(capacity)} that ${source} allows`;
  if (usage.unlimited) {
    return { allowed: true, headline: 'Allowed', reason: `It is unlimited, by ${source}.` };
  }
  if (capacity === 0) {
    return { allowed: false, headline: `${deniedLabel} always`,
             reason: `It is blocked by ${source}.` };
  }
  if (budget.enforcement === 'local') {
    const reason = 'Each agent counts by itself, so the coordinator does not know what is left.';
    return { allowed: true, headline: 'Decided at each agent', reason };
  }
  const throttled = (usage.retry_after_ms ?? Infinity) <= 1000 && describeThrottling(usage);
  if (throttled) {
    const headline = `${deniedLabel} in part, until it slows down`;
    return { allowed: false, headline, reason: `It ${throttled}. ${spent}.` };
  }
  if (usage.remaining > 0) {
    const reason =
      `${spent}. A check that costs more than ${formatCount(usage.remaining)} does not fit.`;
    return { allowed: true, headline: 'Allowed now', reason };
  }
  const debt = usage.used > capacity ? `, and is ${formatCount(usage.used - capacity)} in debt` : '';
  const headline = `${deniedLabel} ${formatDenialEnd(budget, usage)}`;
  return { allowed: false, headline, reason: `${spent}${debt}.` };
}
