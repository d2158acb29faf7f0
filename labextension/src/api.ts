/** The server extension's routes, and the shapes that they answer with. */
import { URLExt } from '@jupyterlab/coreutils';
import { ServerConnection } from '@jupyterlab/services';
import { JSONObject } from '@lumino/coreutils';

export const MIME = 'application/vnd.nbguard.report+json';

export type Verdict =
  | 'training'
  | 'retrying'
  | 'slow'
  | 'at-risk'
  | 'stuck'
  | 'frozen'
  | 'died'
  | 'not-guarded'
  | 'remote'
  | 'unreadable';

export interface Fix {
  /** It goes with the first fix, and is no alternative to it. */
  follows?: boolean;
  summary: string;
  code: string;
}

/** The user's own line, with a few lines around it. */
export interface Excerpt {
  place: string;
  line: number;
  first_line: number;
  lines: string[];
}

export interface Finding {
  code: string;
  worker: number | null;
  severity: 'error' | 'warning' | 'note' | 'unknown';
  title: string;
  explanation: string;
  evidence: string[];
  fixes: Fix[];
  excerpt?: Excerpt | null;
}

export interface Worker {
  id: number;
  pid: number;
  health: 'busy' | 'idle' | 'stuck' | 'dead' | 'ended' | 'unknown';
  cpu_percent: number;
  /** The bytes that no other process has, or 0 if that is not known. */
  rss: number;
  delivered: number | null;
  sample: number | null;
}

export interface Loader {
  key: number;
  name: string;
  dataset: string;
  epoch: number;
  batch: number;
  total: number | null;
  rate: number;
  wait_share: number;
  workers: Worker[];
}

export interface Gpu {
  index: number;
  uuid: string;
  name: string;
  utilisation: number | null;
  memory_used: number | null;
  memory_total: number | null;
  memory_ours: number | null;
  temperature: number | null;
  power: number | null;
  power_limit: number | null;
  throttles: string[];
  ecc_errors: number | null;
  xids: number[];
  lost: string;
  unknown: string;
}

export interface Count {
  unit: string;
  number: number;
  total: number | null;
}

export interface Progress {
  counts: Count[];
  loss: number | null;
  left: { words: string } | null;
  evaluation: Count | null;
  evaluation_left: { words: string } | null;
}

export interface Rank {
  name: string;
  pid: number;
  doing: string;
  loaders: Loader[];
  progress?: Progress | null;
}

export interface Report {
  ranks: Rank[];
  progress?: Progress | null;
  gpus: Gpu[];
  gpu_note: string;
  where: string;
  checkpoint?: { at: number; age: number; place: string; notes: string[] } | null;
  run?: string;
  state: string;
  elapsed: number;
  printed?: string[];
  /** In seconds since the epoch, or 0. */
  ended_at?: number;
  findings: Finding[];
  loaders: Loader[];
  notices: string[];
}

export interface Point {
  at: number;
  rate: number;
  rss: number;
  gpu_utilisation: number | null;
  gpu_memory: number | null;
  loss?: number | null;
}

export interface Status {
  kernel_id: string;
  pid: number;
  state: Verdict;
  run: string;
  cell_id: string;
  age: number;
  problem: string;
  report: Report | null;
  findings: Finding[];
  idle: boolean;
  death: string;
}

/** What a page says of the cell that it wants a card for. */
export interface CellFacts {
  source?: string;
  report?: Report;
  /** The last line of its output, if this page has missed the lines after that. */
  last_shown?: string;
}

/** What has become of a run. */
export interface Account {
  known: boolean;
  card: JSONObject | null;
  cell_id: string;
  source: string;
  age: number;
  changed: boolean;
}

export interface Detail extends Status {
  timeline: Point[];
  output: string;
  markdown: string;
  card: JSONObject | null;
  has_no_gpu: boolean;
  earlier_death: Status | null;
}

export interface Reply {
  acknowledged: boolean;
  done: boolean;
  text: string;
}

export interface Inspection {
  idle: boolean;
  report: Report;
  stacks: string;
  markdown: string;
}

const GIVE_UP_MS = 60_000;

export class Api {
  constructor(private settings: ServerConnection.ISettings) {}

  async list(): Promise<Status[]> {
    return (await this.request<{ kernels: Status[] }>(['kernels'])).kernels;
  }

  detail(kernel: string): Promise<Detail> {
    return this.request(['kernels', kernel]);
  }

  command(
    status: Status,
    name: 'stop' | 'recover' | 'stacks' | 'seen' | 'used' | 'dismiss',
    more: object = {},
  ): Promise<Reply> {
    return this.request(['kernels', status.kernel_id, name], { run: status.run, ...more });
  }

  inspect(kernel: string): Promise<Inspection> {
    return this.request(['kernels', kernel, 'inspect'], {});
  }

  /** `cell` is what the run's cell has now: its text, and the report that it shows. */
  account(run: string, cell: CellFacts = {}): Promise<Account> {
    return this.request(['card'], { run, ...cell });
  }

  private async request<T>(path: string[], body?: object): Promise<T> {
    const url = URLExt.join(this.settings.baseUrl, 'nbguard', ...path.map(encodeURIComponent));
    const init = {
      signal: AbortSignal.timeout(GIVE_UP_MS),
      ...(body && { method: 'POST', body: JSON.stringify(body) }),
    };
    const response = await ServerConnection.makeRequest(url, init, this.settings).catch(() => {
      throw new Error(
        'The Jupyter server does not answer. Check that it is still running, and then try again.',
      );
    });
    if (!response.ok) {
      throw await ServerConnection.ResponseError.create(response);
    }
    return response.json();
  }
}

export function alarms(status: Status): Finding[] {
  return status.findings.filter(finding => finding.severity !== 'note');
}

/** The kernel is alive and cannot report: it is frozen, paused, or inside one long call. */
export function isSilent(status: Status): boolean {
  return status.findings.some(finding => finding.code === 'kernel-frozen') && isRunning(status);
}

/** A guarded cell is running, whether or not it is getting anywhere. */
export function isRunning(status: Status): boolean {
  return ['training', 'retrying', 'slow', 'at-risk', 'stuck', 'frozen'].includes(status.state);
}
