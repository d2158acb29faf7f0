/** What the server last said of every kernel, and in detail of the one that is followed. */
import { JupyterFrontEnd } from '@jupyterlab/application';
import { INotebookTracker, NotebookPanel } from '@jupyterlab/notebook';
import { ServerConnection, ServiceManager } from '@jupyterlab/services';
import { Poll } from '@lumino/polling';
import { Signal } from '@lumino/signaling';

import { Api, Detail, Finding, Status } from './api';

/** A server that has not answered for this long is said not to answer. */
const LATE_MS = 5000;
const NO_ANSWER = 'The server does not answer. Check that Jupyter is still running.';
const NO_EXTENSION =
  'The server extension is not running. Restart Jupyter, or run "nbguard doctor" in a terminal.';

/** What an action came back with. It stays until the next one, or until it is closed. */
export interface Outcome {
  message: string;
  stacks?: string;
  findings?: Finding[];
  markdown?: string;
  offerRestart?: boolean;
}

export class Monitor {
  readonly changed = new Signal<this, void>(this);
  readonly polled = new Signal<this, void>(this);
  kernels: Status[] = [];
  /** Why there are no fresh figures. */
  trouble = '';
  /** When the server last answered, in milliseconds since the epoch. */
  heardAt = Date.now();

  /** When the oldest question that has had no answer was asked. */
  private askedAt: number | null = null;
  private latest: Detail | null = null;
  private chosen = '';
  private outcomes = new Map<string, Outcome>();
  private awaited = new WeakSet<Outcome>();
  private poll: Poll;

  constructor(
    readonly api: Api,
    private notebooks: INotebookTracker,
    private services: ServiceManager.IManager,
    private shell: JupyterFrontEnd.IShell,
  ) {
    // A hidden tab keeps polling: that is when a death must still reach its cell.
    this.poll = new Poll({
      factory: () => this.update(),
      frequency: { interval: 1000, backoff: 1.5, max: 15_000 },
      standby: 'never',
    });
    notebooks.currentChanged.connect(() => this.choose(''));
    shell.currentChanged?.connect(() => this.changed.emit());
    setInterval(() => this.checkForSilence(), 1000);
  }

  /** Seconds since the server last answered. */
  get age(): number {
    return (Date.now() - this.heardAt) / 1000;
  }

  set seconds(interval: number) {
    this.poll.frequency = {
      ...this.poll.frequency,
      interval: interval * 1000,
      max: Math.max(15_000, interval * 1000),
    };
  }

  /** The kernel of the notebook in front, or of the one that was last in front. */
  get front(): string {
    return this.notebooks.currentWidget?.sessionContext.session?.kernel?.id ?? '';
  }

  /** The sidebar's: the kernel picked from its list, or else the front one. */
  get followed(): string {
    return this.statusOf(this.chosen) ? this.chosen : this.front;
  }

  statusOf(kernel: string): Status | undefined {
    return this.kernels.find(status => status.kernel_id === kernel);
  }

  /** The kernel's name, unless its notebook is what the user is looking at. */
  nameIfElsewhere(kernel: string): string {
    return this.panelsOf(kernel).some(panel => panel === this.shell.currentWidget)
      ? ''
      : this.nameOf(kernel);
  }

  get detail(): Detail | null {
    return this.latest?.kernel_id === this.followed ? this.latest : null;
  }

  outcomeOf(kernel: string): Outcome | undefined {
    return this.outcomes.get(kernel);
  }

  choose(kernel: string): void {
    this.chosen = kernel;
    this.changed.emit();
    this.refresh();
  }

  refresh(): void {
    void this.poll.refresh();
  }

  /** Gives the function that tells an action's result, unless that cell has ended meanwhile. */
  begin(kernel: string, message: string): (outcome: Outcome | null) => void {
    const waiting = { message };
    this.awaited.add(waiting);
    this.tell(kernel, waiting);
    return outcome => this.outcomeOf(kernel) === waiting && this.tell(kernel, outcome);
  }

  tell(kernel: string, outcome: Outcome | null): void {
    if (outcome) {
      this.outcomes.set(kernel, outcome);
    } else {
      this.outcomes.delete(kernel);
    }
    this.changed.emit();
  }

  pathOf(kernel: string): string {
    return (
      [...this.services.sessions.running()].find(session => session.kernel?.id === kernel)?.path ??
      ''
    );
  }

  nameOf(kernel: string): string {
    return this.pathOf(kernel).split('/').pop() || `Kernel ${kernel.slice(0, 8)}`;
  }

  panelsOf(kernel: string): NotebookPanel[] {
    return this.notebooks.filter(panel => panel.sessionContext.session?.kernel?.id === kernel);
  }

  /** A request to a server that is stopped does not fail: it waits. */
  private checkForSilence(): void {
    if (this.askedAt !== null && Date.now() - this.askedAt >= LATE_MS) {
      this.trouble ||= NO_ANSWER;
    }
    if (this.trouble) {
      this.changed.emit();
    }
  }

  /** Null for a kernel that has just been shut down. */
  private async detailOf(kernel: string): Promise<Detail | null> {
    try {
      return this.statusOf(kernel) ? await this.api.detail(kernel) : null;
    } catch (error) {
      if (isNotFound(error)) {
        return null;
      }
      throw error;
    }
  }

  private async update(): Promise<void> {
    const began = Date.now();
    this.askedAt ??= began;
    try {
      const before = new Map(this.kernels.map(kernel => [kernel.kernel_id, kernel]));
      this.kernels = await this.api.list();
      for (const { kernel_id: id, run, state, idle } of this.kernels) {
        const was = before.get(id);
        const outcome = this.outcomeOf(id);
        const changed =
          was?.run !== run || (state === 'not-guarded' && was.state !== state) || was.idle !== idle;
        // A change that is reported while an answer is awaited may be older than the question.
        if (changed && outcome && !this.awaited.has(outcome)) {
          this.outcomes.delete(id);
        }
      }
      this.latest = await this.detailOf(this.followed);
      this.trouble = '';
      this.heardAt = Date.now();
      this.askedAt = null;
      this.polled.emit();
    } catch (error) {
      const isOvertaken = this.heardAt > began; // a later question has had its answer
      if (!isOvertaken) {
        this.trouble = isNotFound(error) ? NO_EXTENSION : NO_ANSWER;
      }
      throw error;
    } finally {
      this.changed.emit();
    }
  }
}

function isNotFound(error: unknown): boolean {
  return error instanceof ServerConnection.ResponseError && error.response.status === 404;
}
