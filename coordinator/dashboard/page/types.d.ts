// The API's replies, and what the modules share. Only the type checker reads this file.

interface Budget {
  name: string;
  kind: string;
  limit: number;
  per?: string;
  burst?: number;
  time_zone?: string;
  per_key: boolean;
  max_keys: number;
  enforcement: string;
  on_outage: string;
  shadow: boolean;
  key_from: string;
  tiers?: object;
  envoy?: {domain: string, descriptor: object[], charge_denied?: boolean};
}

interface Counts {
  allowed: number;
  refused: number;
  allowed_tokens: number;
  refused_tokens: number;
}

interface Summary {
  budget: Budget;
  limit_per_second: number;
  live_keys: number;
  counts: Counts;
}

/** Only a cluster's replies have these. */
interface Coverage {
  basis?: string;
  gaps?: string[];
}

interface Coordinators {
  clustered: boolean;
  in_touch: boolean;
  coordinators: { url: string; shards: number; self: boolean }[];
  unowned_shards: number;
}

interface Overview extends Coverage {
  budget_count: number;
  agents: number;
  lost_agents: number;
  serving: boolean;
  store_failing: boolean;
  budgets: Summary[];
  next: string | null;
}

interface Keyed {
  key?: string;
  key_escaped?: string;
}

interface Lease {
  agent: string;
  unspent: number;
  rate_per_second: number;
  demand_per_second: number;
  age_ms: number;
}

interface Usage extends Keyed {
  tier?: string;
  overridden?: boolean;
  unlimited?: boolean;
  limit: number;
  burst?: number;
  used: number;
  remaining: number;
  leased: number;
  full_in_ms: number | null;
  retry_after_ms: number | null;
  holders: Lease[];
}

interface KeysUsage {
  live_keys: number;
  keys: Usage[];
  most_refused: (Keyed & { refused: number })[];
}

interface Agent {
  name: string;
  version: string;
  incarnation: string;
  silent_ms: number;
}

/** One page of the dashboard. `refresh` runs periodically while it is shown. */
interface View {
  title: string;
  element: HTMLElement;
  refresh(): Promise<void>;
}

type Child = Node | string | false | undefined;

/** The part of Chart.js that is used. */
declare class Chart {
  static defaults: { color: string; borderColor: string; font: { family: string } };
  static instances: Record<string, Chart>;
  constructor(canvas: HTMLElement, config: object);
  data: { datasets: object[] };
  options: { scales: { x: { min: number } } };
  update(): void;
  destroy(): void;
}
