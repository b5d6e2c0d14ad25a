// The agents' page, which also lists a cluster's coordinators.

import { getAgents, getCoordinators } from './api.js';
import { h, makeBadge, makeCard, makeLiteral, makeNote, makeTable, patch } from './dom.js';
import { formatCount, formatDuration } from './format.js';

/**
 * @param {Agent[]} agents
 * @param {string} state
 * @param {string} style
 */
const makeAgentRows = (agents, state, style) =>
  agents.sort((a, b) => a.name.localeCompare(b.name)).map((agent) => [
    makeLiteral(agent.name),
    makeBadge(state, style),
    `${formatDuration(agent.silent_ms)} ago`,
    makeLiteral(agent.version),
    h('code', {}, agent.incarnation),
  ]);

/** @param {Coordinators} cluster */
function makeCoordinatorsCard({ clustered, in_touch, coordinators, unowned_shards }) {
  const rows = coordinators.map(({ url, shards, self }) => [
    h('span', {}, makeLiteral(url), self && makeBadge('serves this page')),
    formatCount(shards),
  ]);
  const warnings = [
    !in_touch && 'This coordinator is disconnected from etcd, so this page may be outdated.',
    unowned_shards > 0 && `Shards with no owner: ${unowned_shards}. on_outage decides their checks.`,
  ];
  return makeCard('Coordinators', makeNote(clustered ? 'A cluster, on etcd' : 'One, on SQLite'),
    ...warnings.map((text) => text && h('p', { class: 'notice' }, text)),
    makeTable(['Coordinator', 'Shards'], rows, 'No coordinator has joined.'));
}

/** @implements {View} */
export class AgentsView {
  title = 'Agents';
  #summary = makeNote();
  #list = h('div', { id: 'agents', class: 'card' });
  #coordinators = h('div', { id: 'coordinators' });
  element = h('div', { class: 'stack' },
    h('div', {}, h('h1', {}, 'Agents'), this.#summary),
    this.#list,
    makeNote('A lost agent disconnected without a shutdown. If it still runs, each budget’s ' +
      'on_outage decides its checks. It stays listed for ten minutes.'),
    this.#coordinators);

  async refresh() {
    const [{ agents, lost, rejected = [] }, cluster] =
      await Promise.all([getAgents(), getCoordinators()]);
    patch(this.#coordinators, makeCoordinatorsCard(cluster));
    patch(this.#summary, `${formatCount(agents.length)} connected, ${formatCount(lost.length)} lost` +
      (rejected.length === 0 ? '' : `, ${formatCount(rejected.length)} rejected because their ` +
        'budgets are from another store. If this store is the right one, run allotctl adopt.'));
    patch(this.#list, makeTable(['Agent', 'State', 'Last message', 'Version', 'Incarnation'],
      [...makeAgentRows(rejected, 'rejected', 'denied'), ...makeAgentRows(lost, 'lost', 'denied'),
       ...makeAgentRows(agents, 'connected', 'allowed')],
      'No agent is connected.'));
  }
}
