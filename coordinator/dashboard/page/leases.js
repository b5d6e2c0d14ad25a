// The table of each agent's leases.

import { makeBar, makeLiteral, makeTable } from './dom.js';
import { formatCount, formatDuration, formatRate } from './format.js';
import { sum } from './history.js';

/** @param {Lease[]} leases Of one or more buckets. */
export function makeLeasesTable(leases) {
  const total = sum(leases.map((lease) => lease.rate_per_second || lease.unspent));
  const agents = [...new Set(leases.map((lease) => lease.agent))].sort();
  const rows = agents.map((agent) => {
    const agentLeases = leases.filter((lease) => lease.agent === agent);
    return [
      makeLiteral(agent),
      // Only a token bucket leases out its rate. The other kinds lease out tokens.
      makeBar(sum(agentLeases.map((lease) => lease.rate_per_second || lease.unspent)), total,
        'Share'),
      formatRate(sum(agentLeases.map((lease) => lease.rate_per_second))),
      formatRate(sum(agentLeases.map((lease) => lease.demand_per_second))),
      formatCount(sum(agentLeases.map((lease) => lease.unspent))),
      formatDuration(Math.max(...agentLeases.map((lease) => lease.age_ms))),
    ];
  });
  return makeTable(['Agent', 'Share', 'Rate', 'Demand', 'Tokens held', 'Lease age'], rows,
    'No leases. The coordinator decides each check on a cold bucket.');
}
