// The first page: the fleet's health, and every budget's traffic.

import { getOverview } from './api.js';
import {
  h, makeBadge, makeBar, makeButton, makeCard, makeGapsNotice, makeLiteral, makeNote, makeStats,
  makeTable, patch,
} from './dom.js';
import { createBudget } from './editor.js';
import { formatCount, formatLimit, formatRate } from './format.js';
import { mapCounts, recordPoll, HISTORY_MS, sum } from './history.js';
import { makeBudgetLink } from './routes.js';
import { TrafficChart } from './traffic.js';

/**
 * @param {Summary} summary
 * @param {Counts | undefined} rates
 */
function makeBudgetRow({ budget, live_keys }, rates) {
  const { allowed = 0, refused = 0 } = rates ?? {};
  const name = h('a', { href: makeBudgetLink(budget.name) }, makeLiteral(budget.name));
  return [
    h('span', {}, name, budget.shadow && makeBadge('shadow')),
    formatLimit(budget),
    formatRate(rates?.allowed),
    h('span', { class: refused > 0 ? 'denied' : '' }, formatRate(rates?.refused)),
    makeBar(refused, allowed + refused, 'Part refused', 'denied'),
    budget.per_key ? formatCount(live_keys) : '–',
  ];
}

/** @param {Overview} overview */
function makeWarnings({ serving, store_failing, agents, gaps }) {
  return [
    store_failing && 'The store is failing. Changes, and grants that must be stored, wait for it.',
    !serving && !gaps && 'A coordinator is taking over the leases of a previous process.',
    agents === 0 && 'No agent is connected. Start allot-agent beside each server.',
  ].map((text) => text && h('p', { class: 'notice' }, text));
}

/**
 * @param {Overview} overview
 * @param {Counts | undefined} rates
 */
function makeFleetStats({ agents, lost_agents, budget_count }, rates) {
  return makeStats([
    ['Allowed', formatRate(rates?.allowed), 'allowed'],
    ['Refused', formatRate(rates?.refused), 'denied'],
    ['Budgets', formatCount(budget_count)],
    ['Agents', formatCount(agents)],
    ['Lost agents', formatCount(lost_agents), lost_agents > 0 ? 'denied' : ''],
  ]);
}

/** @implements {View} */
export class OverviewView {
  title = 'Budgets';
  #summary = h('div', { class: 'stack' });
  #list = h('div', { id: 'budgets' });
  #chart = new TrafficChart();
  #filter = h('input', { type: 'search', placeholder: 'Name starts with', 'aria-label': 'Filter' });
  #firstPageButton = makeButton('First page', () => this.#showPage(''));
  #nextPageButton = makeButton('Next page', () => this.#showPage(this.#next ?? ''));
  #after = '';
  /** @type {string | null} */
  #next = null;
  /**
   * The summed rates of the listed budgets.
   * @type {import('./history.js').Sample[]}
   */
  #rates = [];

  element = h('div', { class: 'stack' },
    h('div', { class: 'heading' }, h('h1', {}, 'Budgets'),
      makeButton('New budget', createBudget, 'primary')),
    this.#summary,
    makeCard('Checks a second', makeNote('The budgets below, over all agents'), this.#chart.element),
    makeCard('By budget',
      h('div', { class: 'actions' }, this.#filter, this.#firstPageButton, this.#nextPageButton),
      this.#list));

  /** @param {() => void} poll Requests an immediate refresh. */
  constructor(poll) {
    this.poll = poll;
    this.#firstPageButton.hidden = this.#nextPageButton.hidden = true;
    this.#filter.addEventListener('input', () => this.#showPage(''));
  }

  /** @param {string} after */
  #showPage(after) {
    this.#after = after;
    this.#rates = [];
    this.poll();
  }

  async refresh() {
    const overview = await getOverview(this.#filter.value.trim(), this.#after);
    const rates = overview.budgets.map((summary) => recordPoll(summary, overview).latest);
    patch(this.#summary, makeGapsNotice(overview), ...makeWarnings(overview),
      makeFleetStats(overview, this.#recordTotalRates(rates)));
    patch(this.#list, makeTable(['Budget', 'Limit', 'Allowed', 'Refused', 'Part refused', 'Keys'],
      overview.budgets.map((summary, index) => makeBudgetRow(summary, rates[index])),
      overview.budget_count > 0 ? 'No budget matches.' : 'There are no budgets yet.'));
    this.#next = overview.next;
    this.#nextPageButton.hidden = overview.next === null;
    this.#firstPageButton.hidden = this.#after === '';
    this.#chart.draw(this.#rates, '');
  }

  /** @param {(Counts | undefined)[]} rates */
  #recordTotalRates(rates) {
    if (rates.length > 0 && !rates.some(Boolean)) return undefined;
    const at = performance.now();
    const counts = mapCounts((name) => sum(rates.map((each) => each?.[name] ?? 0)));
    this.#rates = [...this.#rates.filter((old) => at - old.at <= HISTORY_MS), { at, counts }];
    return counts;
  }
}
