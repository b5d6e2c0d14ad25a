// The live chart of allowed and denied rates.

import { h } from './dom.js';
import { formatCompact, formatRate } from './format.js';

const MIN_DURATION_S = 30;
// A hidden tab does not poll, and the chart must not interpolate across that gap.
const MAX_GAP_S = 4;

/** @param {string} name */
const getColor = (name) =>
  getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

/** @param {number} seconds At most 0. */
const formatAge = (seconds) => (seconds > -0.5 ? 'now' : `−${Math.round(-seconds)} s`);

/** @typedef {{dataset: {label: string}, parsed: {x: number, y: number}}} Item */

const makeChartOptions = () => ({
  animation: false,
  maintainAspectRatio: false,
  parsing: false,
  spanGaps: MAX_GAP_S,
  interaction: { mode: 'index', intersect: false },
  elements: { point: { radius: 0 }, line: { borderWidth: 2, cubicInterpolationMode: 'monotone' } },
  scales: {
    x: {
      type: 'linear', max: 0, grid: { display: false },
      ticks: {
        callback: formatAge, maxTicksLimit: 7, maxRotation: 0, includeBounds: false,
        color: () => getColor('muted'),
      },
    },
    y: {
      min: 0, suggestedMax: 1, grid: { drawBorder: false, color: () => getColor('line') },
      ticks: { callback: formatCompact, maxTicksLimit: 6, color: () => getColor('muted') },
    },
  },
  plugins: {
    legend: { position: 'bottom', onClick: null, labels: { boxWidth: 18, boxHeight: 0 } },
    tooltip: {
      callbacks: {
        title: (/** @type {Item[]} */ items) => formatAge(items[0].parsed.x),
        label: (/** @type {Item} */ item) => `${item.dataset.label}: ${formatRate(item.parsed.y)}`,
      },
    },
  },
});

export class TrafficChart {
  #canvas = h('canvas', { role: 'img' });
  element = h('div', { class: 'chart' }, this.#canvas);
  /** @type {Chart | undefined} */
  #chart;

  /**
   * @param {import('./history.js').Sample[]} rates
   * @param {'' | '_tokens'} unit Checks or tokens.
   * @param {number} [limit] Per second.
   */
  draw(rates, unit, limit) {
    if (!this.element.isConnected) return;
    Chart.defaults.color = getColor('muted');
    Chart.defaults.font.family = getComputedStyle(document.body).fontFamily;
    this.#chart ??= new Chart(this.#canvas, { type: 'line', options: makeChartOptions() });
    const chart = this.#chart;
    const now = performance.now();
    /** @param {(counts: Counts) => number} value */
    const makeSeries = (value) =>
      rates.map(({ at, counts }) => ({ x: (at - now) / 1000, y: value(counts) }));
    const allowed = makeSeries((counts) => counts[`allowed${unit}`]);
    const denied = makeSeries((counts) => counts[`refused${unit}`]);
    const areaStyle = { fill: 'origin', backgroundColor: `${getColor('allowed')}22` };
    chart.data.datasets = [
      { label: 'Allowed', data: allowed, borderColor: getColor('allowed'), ...areaStyle },
      { label: 'Refused', data: denied, borderColor: getColor('denied') },
    ];
    if (limit !== undefined) {
      const dashedStyle = { borderColor: getColor('text'), borderDash: [5, 5], borderWidth: 1.25 };
      chart.data.datasets.push({ label: 'Limit', data: makeSeries(() => limit), ...dashedStyle });
    }
    chart.options.scales.x.min = Math.min(-MIN_DURATION_S, allowed[0]?.x ?? 0);
    chart.update();
    this.#canvas.setAttribute('aria-label',
      `Allowed ${formatRate(allowed.at(-1)?.y)}, refused ${formatRate(denied.at(-1)?.y)}`);
  }
}

/** Chart.js keeps a reference to each chart until it is destroyed. */
export function destroyCharts() {
  for (const chart of Object.values(Chart.instances)) chart.destroy();
}
