// Creates and edits budgets. The coordinator validates the values; its error is shown unchanged.

import { getErrorMessage, makeBudgetPath, sendRequest } from './api.js';
import { getElement, patch } from './dom.js';
import { makeBudgetLink } from './routes.js';

const dialog = /** @type {HTMLDialogElement} */ (getElement('editor'));
const form = /** @type {HTMLFormElement} */ (getElement('editor-form'));
const fields = /** @type {HTMLInputElement[]} */ ([...form.querySelectorAll('[name]')]);
// It edits a member of `envoy`, so it has no name of its own in the form.
const chargeDenied = /** @type {HTMLInputElement} */ (getElement('charge-denied'));

/** @param {string} name */
const getField = (name) => /** @type {HTMLInputElement} */ (form.elements.namedItem(name));

/**
 * The budget being edited, or undefined for a new one.
 * @type {{budget: Budget, etag: string} | undefined}
 */
let original;

export function createBudget() {
  original = undefined;
  openEditor('New budget', {});
}

/** @param {string} name */
export async function editBudget(name) {
  const reply = await sendRequest('GET', makeBudgetPath(name));
  original = { budget: await reply.json(), etag: reply.headers.get('ETag') ?? '' };
  // A burst that equals the limit is the default, and must track a new limit.
  const { limit, burst } = original.budget;
  openEditor(`Edit ${name}`, { ...original.budget, burst: burst === limit ? undefined : burst });
}

/**
 * @param {string} title
 * @param {Record<string, unknown>} values
 */
function openEditor(title, values) {
  form.reset();
  for (const input of fields) fillInput(input, values[input.name]);
  getField('name').readOnly = Boolean(original);
  patch(getElement('editor-title'), title);
  patch(getElement('editor-problem'));
  showFieldsOfKind();
  showChargeDenied();
  dialog.showModal();
  getField(original ? 'limit' : 'name').focus();
}

/**
 * @param {HTMLInputElement} input
 * @param {unknown} value
 */
function fillInput(input, value) {
  if (typeof value === 'boolean') input.checked = value;
  else if (typeof value === 'string') input.value = value;
  else if (value !== undefined) input.value = JSON.stringify(value);
}

function showFieldsOfKind() {
  for (const label of form.querySelectorAll('label')) {
    label.hidden = label.dataset.kinds?.split(' ').includes(getField('kind').value) === false;
  }
}

/**
 * Returns undefined if the text is not a JSON object.
 * @returns {Budget['envoy']}
 */
function parseEnvoy() {
  try {
    const envoy = JSON.parse(getField('envoy').value);
    return envoy?.constructor === Object ? envoy : undefined;
  } catch {
    return undefined;
  }
}

function showChargeDenied() {
  const envoy = parseEnvoy();
  chargeDenied.disabled = !envoy;
  chargeDenied.checked = envoy?.charge_denied !== false;
}

function writeChargeDenied() {
  const charge_denied = chargeDenied.checked ? undefined : false;
  getField('envoy').value = JSON.stringify({ ...parseEnvoy(), charge_denied });
}

/**
 * Returns the value as JSON. A number is sent as typed, so that JavaScript does not round it.
 * @param {HTMLInputElement} input
 */
function serializeInput(input) {
  const text = input.value.trim();
  if (input.type === 'checkbox') return `${input.checked}`;
  if (input.dataset.as !== 'json') return JSON.stringify(text);
  try {
    JSON.parse(text);
    return text;
  } catch {
    throw new Error(`${input.name} must be ${input.type === 'textarea' ? 'JSON' : 'a number'}`);
  }
}

function serializeForm() {
  const filledInputs =
    fields.filter((input) => input.value.trim() && !input.closest('label')?.hidden);
  return `{${filledInputs.map((input) => `"${input.name}":${serializeInput(input)}`).join()}}`;
}

const reinitializesBuckets = () => original !== undefined &&
  (original.budget.kind !== getField('kind').value ||
   original.budget.per_key !== getField('per_key').checked);

async function saveBudget() {
  const name = getField('name').value.trim();
  const force = reinitializesBuckets();
  if (force && !confirm('Changing the kind or the keys discards recorded usage. Continue?')) return;
  /** @type {Record<string, string>} */
  const headers = original ? { 'If-Match': original.etag } : { 'If-None-Match': '*' };
  await sendRequest('PUT', `${makeBudgetPath(name)}?force=${force}`,
    { body: serializeForm(), headers });
  dialog.close();
  if (!original) location.hash = makeBudgetLink(name);
}

/** @param {unknown} error */
function formatSaveError(error) {
  if (Object(error).status !== 412) return getErrorMessage(error);
  return original ? 'Someone else has changed this budget. Cancel, and edit it again.'
    : 'There is already a budget of that name.';
}

getField('kind').addEventListener('change', showFieldsOfKind);
getField('envoy').addEventListener('input', showChargeDenied);
chargeDenied.addEventListener('change', writeChargeDenied);
form.addEventListener('submit', (event) => {
  event.preventDefault();
  saveBudget().catch((error) => patch(getElement('editor-problem'), formatSaveError(error)));
});
