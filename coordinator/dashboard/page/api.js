// The coordinator's API. Paths are relative, so that a proxy can serve it under a prefix.

const REQUEST_TIMEOUT_MS = 10_000;
const TOKEN_STORAGE_KEY = 'allot-token';

export class Problem extends Error {
  /**
   * @param {number} status 0 if there was no reply.
   * @param {string} detail
   */
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

export const hasToken = () => Boolean(sessionStorage.getItem(TOKEN_STORAGE_KEY));

/** @param {string} token */
export const setToken = (token) => sessionStorage.setItem(TOKEN_STORAGE_KEY, token);

/**
 * Throws a Problem unless the status is 2xx.
 * @param {string} method
 * @param {string} path
 * @param {{body?: string, headers?: Record<string, string>}} options
 */
export async function sendRequest(method, path, { body, headers = {} } = {}) {
  if (hasToken()) headers.Authorization = `Bearer ${sessionStorage.getItem(TOKEN_STORAGE_KEY)}`;
  const abort = new AbortController();
  setTimeout(() => abort.abort(), REQUEST_TIMEOUT_MS);
  const request = { method, body, headers, signal: abort.signal };
  const reply = await fetch(`v1/${path}`, { ...request, cache: 'no-store' }).catch(() => {
    throw new Problem(0, 'The coordinator does not answer.');
  });
  if (reply.ok) return reply;
  const problem = await reply.json().catch(() => ({}));
  throw new Problem(reply.status, problem.detail ?? `The reply was a ${reply.status}.`);
}

/** @param {string} path */
const getJson = async (path) => (await sendRequest('GET', path)).json();

/** @param {string} name */
export const makeBudgetPath = (name) => `budgets/${encodeURIComponent(name)}`;

/**
 * A key may be any bytes, so the page passes keys around percent-encoded.
 * @param {Keyed} keyed
 */
export const encodeKey = ({ key = '', key_escaped }) =>
  (key_escaped ? encodeUnescaped(key_escaped) : encodeURIComponent(key));

/**
 * Percent-encodes `text`, except for its existing escapes.
 * @param {string} text
 */
export const encodeUnescaped = (text) => text.replace(/[^%]+/g, encodeURIComponent);

/** @returns {Promise<Overview>} */
export const getOverview = (prefix = '', after = '') =>
  getJson(`overview?${new URLSearchParams({ prefix, after })}`);

/** @returns {Promise<{agents: Agent[], lost: Agent[], rejected?: Agent[]}>} */
export const getAgents = () => getJson('agents');

/** @returns {Promise<Coordinators>} */
export const getCoordinators = () => getJson('coordinators');

/** @type {(name: string) => Promise<KeysUsage>} */
export const getKeys = (name) => getJson(`${makeBudgetPath(name)}/usage`);

/** @type {(name: string, encodedKey?: string) => Promise<Usage>} */
export const getUsage = (name, encodedKey) =>
  getJson(`${makeBudgetPath(name)}/usage${encodedKey ? `?key=${encodedKey}` : ''}`);

/** @param {unknown} error */
export const getErrorMessage = (error) => (error instanceof Error ? error.message : `${error}`);
