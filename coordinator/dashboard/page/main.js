// Shows the view that the URL selects, polls for its data, and prompts for a token.

import { AgentsView } from './agents.js';
import { getErrorMessage, hasToken, Problem, setToken } from './api.js';
import { BudgetView } from './budget.js';
import { getElement, patch } from './dom.js';
import { parseRoute } from './routes.js';
import { OverviewView } from './overview.js';
import { destroyCharts } from './traffic.js';

// Differs from the agents' report interval of 1 s, to avoid aliasing.
const POLL_MS = 600;

/** @type {View} */
let view;
let timer = 0;
let polling = false;
let pollAgain = false;

const tokenDialog = /** @type {HTMLDialogElement} */ (getElement('token-dialog'));
const tokenInput = /** @type {HTMLInputElement} */ (getElement('token'));

function promptForToken(errorMessage = '') {
  patch(getElement('token-problem'), errorMessage);
  if (!tokenDialog.open) tokenDialog.showModal();
}

function showView() {
  const { agents, name } = parseRoute();
  destroyCharts();
  if (agents) view = new AgentsView();
  else view = name ? new BudgetView(name) : new OverviewView(poll);
  document.title = `${view.title} · Allot`;
  getElement('to-agents').setAttribute('aria-current', `${agents}`);
  getElement('to-budgets').setAttribute('aria-current', `${!agents}`);
  getElement('view').replaceChildren(view.element);
  poll();
}

function navigate() {
  // Another key of the same budget keeps the page, and the focus.
  if (view instanceof BudgetView && view.title === parseRoute().name) return poll();
  showView();
  scrollTo(0, 0);
  getElement('view').focus({ preventScroll: true });
}

/** Runs one refresh at a time, so that a stale reply never overwrites a newer one. */
async function poll() {
  pollAgain = polling;
  if (polling || document.hidden) return;
  clearTimeout(timer);
  polling = true;
  const canContinue = await refreshView();
  polling = false;
  if (canContinue || pollAgain) timer = setTimeout(poll, pollAgain ? 0 : POLL_MS);
}

/** Returns false if polling must stop until the user enters another token. */
async function refreshView() {
  const error = await view.refresh().catch((thrown) => thrown);
  patch(getElement('error-banner'), error && getErrorMessage(error));
  document.body.classList.toggle('stale', Boolean(error));
  if (!(error instanceof Problem && [401, 403].includes(error.status))) return true;
  promptForToken(hasToken() ? `That token was rejected: ${error.message}` : '');
  return false;
}

for (const cancel of document.querySelectorAll('[data-close]')) {
  cancel.addEventListener('click', () => cancel.closest('dialog')?.close());
}
getElement('change-token').addEventListener('click', () => promptForToken());
getElement('editor').addEventListener('close', poll);
getElement('token-form').addEventListener('submit', (event) => {
  event.preventDefault();
  setToken(tokenInput.value.trim());
  tokenInput.value = '';
  tokenDialog.close();
  showView();
});
addEventListener('hashchange', navigate);
document.addEventListener('visibilitychange', poll);
showView();
