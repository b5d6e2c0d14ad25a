// The keys of a per-key budget: the lookup, and the top keys by usage and by denials.

import { encodeKey, getUsage } from './api.js';
import { h, makeBar, makeCard, makeLiteral, makeNote, makeTable, patch } from './dom.js';
import { formatCount, formatDuration, getCapacity } from './format.js';
import { makeBudgetLink, parseRoute } from './routes.js';
import { getKeyStatus } from './key_status.js';

const MAX_ROWS = 10;

/** @param {Usage} usage */
const isNearlySpent = (usage) => usage.remaining <= getCapacity(usage) / 10;

/**
 * @param {Budget} budget
 * @param {Usage} usage
 * @param {KeysUsage} keys
 */
function renderKeyStatus(budget, usage, keys) {
  const { allowed, headline, reason } = getKeyStatus(budget, usage);
  const recentDenials = keys.most_refused.find((other) => encodeKey(other) === encodeKey(usage));
  return [
    h('p', { class: `key-status ${allowed ? 'allowed' : 'denied'}` }, headline),
    h('p', {}, makeLiteral(usage.key_escaped ?? usage.key ?? ''), ': ', reason),
    makeNote(usage.used > 0 && usage.full_in_ms !== null &&
        `Full in ${formatDuration(usage.full_in_ms)}. `,
      recentDenials && `About ${formatCount(recentDenials.refused)} recent checks were refused. `,
      keys.live_keys >= budget.max_keys &&
        'The budget is at max_keys, so a key that is not live is refused as overloaded.'),
  ];
}

/**
 * Skips the update while a link has hover or focus, so that rows do not move under a click.
 * @param {HTMLElement} list
 * @param {HTMLElement} content
 */
function patchUnlessInUse(list, content) {
  if (!list.querySelector('a:hover, a:focus')) patch(list, content);
}

export class KeysPanel {
  #name;
  #input = h('input', { id: 'key', required: '', 'aria-label': 'Key', placeholder: 'Key' });
  #status = h('div', { id: 'key-status' });
  #topUsage = h('div', { id: 'top-usage' });
  #topDenied = h('div', { id: 'top-denied' });

  /** @param {string} name The budget's name. */
  constructor(name) {
    this.#name = name;
    const form = h('form', { class: 'actions', autocomplete: 'off', spellcheck: 'false' },
      this.#input, h('button', {}, 'Look up'));
    form.addEventListener('submit', (event) => {
      event.preventDefault();
      location.hash = makeBudgetLink(name, encodeKey({ key: this.#input.value }));
    });
    const lists = h('div', { class: 'pair' },
      makeCard('Busiest keys', false, this.#topUsage),
      makeCard('Most refused keys', false, this.#topDenied));
    lists.addEventListener('click', ({ target }) => {
      if (target instanceof Element && target.closest('a')) this.#input.focus();
    });
    this.element = h('div', { class: 'stack', hidden: '' },
      makeCard('Why was a key refused?', form, this.#status), lists);
  }

  /** Returns the percent-encoded key that is being looked up, or an empty string. */
  getSelectedKey() {
    return this.element.hidden ? '' : parseRoute().encodedKey;
  }

  /**
   * Returns the usage of the selected key, if there is one.
   * @param {Budget} budget
   * @param {KeysUsage} keys
   */
  async refresh(budget, keys) {
    patchUnlessInUse(this.#topUsage, this.#makeTopUsageTable(keys));
    patchUnlessInUse(this.#topDenied, this.#makeTopDeniedTable(keys));
    if (!this.getSelectedKey()) {
      patch(this.#status, makeNote('Type a key, or choose one below.'));
      return undefined;
    }
    const usage = await getUsage(this.#name, this.getSelectedKey());
    patch(this.#status, ...renderKeyStatus(budget, usage, keys));
    return usage;
  }

  /** @param {Keyed} keyed */
  #makeKeyLink(keyed) {
    const href = makeBudgetLink(this.#name, encodeKey(keyed));
    return h('a', { href }, makeLiteral(keyed.key_escaped ?? keyed.key ?? ''));
  }

  /** @param {KeysUsage} usage */
  #makeTopUsageTable({ keys }) {
    const rows = keys.slice(0, MAX_ROWS).map((key) => [
      this.#makeKeyLink(key),
      `${formatCount(key.used)} of ${formatCount(getCapacity(key))}`,
      makeBar(key.used, getCapacity(key), 'Part used', isNearlySpent(key) ? 'denied' : 'allowed'),
    ]);
    return makeTable(['Key', 'Used', 'Part used'], rows, 'No key has used anything.');
  }

  /** @param {KeysUsage} usage */
  #makeTopDeniedTable({ most_refused }) {
    const rows = most_refused.slice(0, MAX_ROWS).map((key) => [
      this.#makeKeyLink(key),
      formatCount(key.refused),
      makeBar(key.refused, most_refused[0].refused, 'Against the most refused', 'denied'),
    ]);
    return makeTable(['Key', 'Lately', 'Compared'], rows, 'No key was refused lately.');
  }
}
