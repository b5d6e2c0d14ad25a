// One budget's page.

import {
  getErrorMessage, getKeys, getOverview, getUsage, makeBudgetPath, Problem, sendRequest,
} from './api.js';
import { h, makeButton, makeCard, makeGapsNotice, makeNote, makeStats, patch } from './dom.js';
import { editBudget } from './editor.js';
import { formatCompact, formatCount, formatDuration, formatLimit, formatRate } from './format.js';
import { recordPoll } from './history.js';
import { KeysPanel } from './keys.js';
import { makeLeasesTable } from './leases.js';
import { TrafficChart } from './traffic.js';
import { getKeyStatus } from './key_status.js';

/** @param {Budget} budget */
function formatSettings(budget) {
  return [
    formatLimit(budget),
    budget.burst !== undefined && `burst ${formatCount(budget.burst)}`,
    budget.kind.replace('_', ' '),
    budget.time_zone,
    budget.enforcement,
    `on outage: ${budget.on_outage}`,
    budget.shadow && 'shadow: denials are only counted',
  ].filter(Boolean).join(' · ');
}

/**
 * Returns the limit per second, or undefined unless the fleet shares one rate-limited bucket.
 * @param {Summary} summary
 */
function getFleetLimit({ budget, limit_per_second }) {
  const shared = !budget.per_key && budget.enforcement !== 'local';
  return shared && budget.kind !== 'concurrency' ? limit_per_second : undefined;
}

/** @implements {View} */
export class BudgetView {
  #settings = makeNote();
  #errorNotice = h('p', { class: 'notice', role: 'alert' });
  #stats = h('div', { class: 'stack' });
  #chart = new TrafficChart();
  #keys;
  #leases = h('div', { id: 'leases' });
  #leasesNote = makeNote();

  /** @param {string} name */
  constructor(name) {
    this.title = name;
    this.#keys = new KeysPanel(name);
    this.element = h('div', { class: 'stack' },
      h('div', { class: 'heading' },
        h('div', {}, h('h1', {}, name), this.#settings),
        h('div', { class: 'actions' },
          makeButton('Refill', () => this.#runAction(() => this.#refill())),
          makeButton('Delete', () => this.#runAction(() => this.#delete())),
          makeButton('Edit', () => this.#runAction(() => editBudget(name)), 'primary'))),
      this.#errorNotice,
      this.#stats,
      makeCard('Tokens a second', makeNote('Over all agents'), this.#chart.element),
      this.#keys.element,
      makeCard('Leases', this.#leasesNote, this.#leases));
  }

  async refresh() {
    const overview = await getOverview(this.title);
    const [summary] = overview.budgets;
    if (summary?.budget.name !== this.title) throw new Problem(404, 'There is no such budget.');
    const history = recordPoll(summary, overview);
    const { budget } = summary;
    const bucketStats = await (budget.per_key ? this.#showKeys(budget) : this.#showBucket(budget));
    patch(this.#settings, formatSettings(budget));
    patch(this.#stats, makeGapsNotice(overview), makeStats([
      ['Checks allowed', formatRate(history.latest?.allowed), 'allowed'],
      ['Checks refused', formatRate(history.latest?.refused), 'denied'],
      ...bucketStats,
    ]));
    this.#chart.draw(history.rates, '_tokens', getFleetLimit(summary));
  }

  /**
   * Returns the labels and values of its statistics.
   * @type {(budget: Budget) => Promise<[string, string][]>}
   */
  async #showBucket(budget) {
    const usage = await getUsage(budget.name);
    const { allowed, headline } = getKeyStatus(budget, usage);
    const isExhausted = !allowed && (usage.retry_after_ms ?? Infinity) > 1000;
    this.#keys.element.hidden = true;
    patch(this.#leasesNote, isExhausted ? headline : 'How the budget is spread over the agents');
    patch(this.#leases, makeLeasesTable(usage.holders));
    return [['Tokens left', formatCompact(usage.remaining)],
            ['Full in', formatDuration(usage.full_in_ms)]];
  }

  /**
   * Returns the labels and values of its statistics.
   * @type {(budget: Budget) => Promise<[string, string][]>}
   */
  async #showKeys(budget) {
    const keys = await getKeys(budget.name);
    this.#keys.element.hidden = false;
    const selected = await this.#keys.refresh(budget, keys);
    patch(this.#leasesNote, selected ? 'Of the key above' : 'Of the busiest keys');
    patch(this.#leases,
      makeLeasesTable((selected ? [selected] : keys.keys).flatMap((key) => key.holders)));
    return [['Live keys', formatCount(keys.live_keys)]];
  }

  /** @param {() => Promise<void>} action */
  async #runAction(action) {
    patch(this.#errorNotice);
    await action().catch((error) => patch(this.#errorNotice, getErrorMessage(error)));
  }

  async #refill() {
    const key = this.#keys.getSelectedKey();
    if (!confirm(`Reset the usage of ${key ? 'this key' : 'all keys'} in ${this.title}?`)) return;
    const query = key ? `key=${key}` : 'all=true';
    await sendRequest('POST', `${makeBudgetPath(this.title)}/reset?${query}`);
  }

  async #delete() {
    if (!confirm(`Delete ${this.title} and its overrides? Checks on it will get a 404.`)) return;
    await sendRequest('DELETE', makeBudgetPath(this.title));
    location.hash = '#/';
  }
}
