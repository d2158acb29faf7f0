/** While the page is hidden, tell of a long cell's end, hang or death: by a notification, and on the tab. */
import { INotebookTracker } from '@jupyterlab/notebook';

import { alarms, isRunning, Status } from './api';
import { Ending, Executions } from './executions';
import { Monitor } from './monitor';
import { duration } from './words';

/** The worst is first. A mark on the tab is never replaced by a milder one. */
const MARKS = { error: '✕', warning: '▲', done: '✓' };
const MARKED = /^[✕▲✓] /;
type Kind = keyof typeof MARKS;

/** A guarded cell that was running at the last poll. */
interface Run {
  name: string;
  /** This page has started it, and so hears of its end from the kernel. */
  isOurs: boolean;
  toldOf: Set<string>;
}

export class Away {
  enabled = true;
  /** A cell that has run for less is not worth a word. */
  seconds = 60;
  private mark: Kind | null = null;
  private runs = new Map<string, Run>();
  private deaths = new Set<string>();
  private shown = new Set<Notification>();

  constructor(
    private monitor: Monitor,
    private notebooks: INotebookTracker,
    private executions: Executions,
  ) {
    monitor.polled.connect(() => this.update());
    executions.ended.connect((_, ending) => this.cellEnded(ending));
    document.addEventListener('visibilitychange', () => this.comeBack());
  }

  /** Browsers have no notifications on a page that came over plain HTTP from another machine. */
  get canAsk(): boolean {
    return this.enabled && window.Notification?.permission === 'default';
  }

  /** Call this only for a click. */
  async ask(): Promise<void> {
    await Notification.requestPermission();
    this.monitor.changed.emit();
  }

  private cellEnded({ kernel, seconds, outcome, cause }: Ending): void {
    if (seconds >= this.seconds && outcome !== 'interrupted') {
      const what = outcome === 'died' ? 'The kernel died' : `The cell ${outcome}`;
      const kind = outcome === 'finished' ? (cause ? 'warning' : 'done') : 'error';
      this.tell(kernel, kind, `${what} after ${duration(seconds)}`, cause);
    }
  }

  private update(): void {
    for (const status of this.monitor.kernels) {
      if (this.monitor.panelsOf(status.kernel_id).length > 0) {
        this.follow(status);
      }
    }
    this.markTheTab(); // JupyterLab may have written a new title
  }

  private follow(status: Status): void {
    const { kernel_id: kernel, report } = status;
    const last = this.runs.get(kernel);
    const seconds = report?.elapsed ?? 0;
    const isLong = seconds >= this.seconds;
    const cause = alarms(status)[0];
    if (status.state === 'died') {
      // This takes the place of the page's own notification, which could name no cause.
      if (isLong && !this.deaths.has(status.run)) {
        this.tell(kernel, 'error', `The kernel died after ${duration(seconds)}`, cause?.title);
      }
      this.deaths.add(status.run);
      this.runs.delete(kernel);
    } else if (isRunning(status)) {
      const isOurs = this.executions.isRunningIn(kernel);
      const run =
        last?.name === status.run ? last : { name: status.run, isOurs, toldOf: new Set<string>() };
      this.runs.set(kernel, run);
      if (cause && isLong && !run.toldOf.has(cause.code)) {
        run.toldOf.add(cause.code);
        this.tell(kernel, 'warning', 'The cell needs attention', cause.title);
      }
    } else {
      this.runs.delete(kernel);
      if (last?.name === status.run && !last.isOurs && report?.state !== 'interrupted') {
        const outcome = report?.state === 'finished' ? 'finished' : 'failed';
        this.cellEnded({ kernel, seconds, outcome, cause: cause?.title ?? '' });
      }
    }
  }

  private tell(kernel: string, kind: Kind, what: string, cause = ''): void {
    if (!this.enabled || !document.hidden) {
      return;
    }
    const kinds = Object.keys(MARKS);
    if (!this.mark || kinds.indexOf(kind) < kinds.indexOf(this.mark)) {
      this.mark = kind;
    }
    this.markTheTab();
    if (window.Notification?.permission !== 'granted') {
      return;
    }
    // With the same tag, a later notification replaces an earlier one, also from another tab.
    const notification = new Notification(`${this.monitor.nameOf(kernel)}: ${what}`, {
      body: cause,
      tag: `nbguard ${kernel} ${kind} ${Math.floor(Date.now() / 60_000)}`,
    });
    notification.onclick = () => {
      window.focus();
      this.notebooks.find(panel => panel.sessionContext.session?.kernel?.id === kernel)?.activate();
    };
    this.shown.add(notification);
  }

  private comeBack(): void {
    if (!document.hidden && this.mark) {
      this.mark = null;
      document.title = document.title.replace(MARKED, '');
      this.shown.forEach(notification => notification.close());
      this.shown.clear();
    }
  }

  private markTheTab(): void {
    if (this.mark) {
      document.title = `${MARKS[this.mark]} ${document.title.replace(MARKED, '')}`;
    }
  }
}
