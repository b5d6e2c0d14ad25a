// Builds and parses the URLs of the dashboard's pages.

import { encodeUnescaped } from './api.js';

/**
 * @param {string} name
 * @param {string} [encodedKey]
 */
export const makeBudgetLink = (name, encodedKey) =>
  `#/budgets/${name}${encodedKey ? `/keys/${encodedKey}` : ''}`;

/** Parses `location.hash`. A budget's name never needs percent-encoding. */
export function parseRoute() {
  const [, name = '', key = ''] = /^#\/budgets\/([^/]+)(?:\/keys\/(.+))?/.exec(location.hash) ?? [];
  return {
    agents: location.hash === '#/agents',
    name: name.replace(/%3A/gi, ':'),
    encodedKey: encodeUnescaped(key),
  };
}
