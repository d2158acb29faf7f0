/** Which cells this page has run, and when. */
import { Cell, CodeCell } from '@jupyterlab/cells';
import { INotebookTracker, Notebook, NotebookActions, NotebookPanel } from '@jupyterlab/notebook';
import { Signal } from '@lumino/signaling';

import { cardIn } from './cells';
import { Monitor } from './monitor';

/** How a cell that was running has ended. */
export interface Ending {
  kernel: string;
  seconds: number;
  outcome: 'finished' | 'failed' | 'interrupted' | 'died';
  cause: string;
}

export class Executions {
  readonly ended = new Signal<this, Ending>(this);
  /** When each notebook's running cell began: its place in the queue does not count. */
  private began = new WeakMap<Notebook, number>();
  private times = new WeakMap<Cell, number>();
  private queued = new WeakMap<Notebook, Cell[]>();
  private cut = new WeakMap<NotebookPanel, string>();

  constructor(
    private monitor: Monitor,
    private notebooks: INotebookTracker,
  ) {
    NotebookActions.executionScheduled.connect((_, { notebook, cell }) =>
      this.begin(notebook, cell),
    );
    NotebookActions.executed.connect((_, { notebook, cell }) => this.end(notebook, cell));
    notebooks.forEach(panel => this.follow(panel));
    notebooks.widgetAdded.connect((_, panel) => this.follow(panel));
  }

  /** 0 for one that it never has. */
  lastOf(cell: Cell): number {
    return this.times.get(cell) ?? 0;
  }

  /** The id of the cell that was running when the kernel last restarted. */
  cutOff(panel: NotebookPanel): string {
    return this.cut.get(panel) ?? '';
  }

  isRunningIn(kernel: string): boolean {
    return this.monitor.panelsOf(kernel).some(panel => this.queued.get(panel.content)?.length);
  }

  begin(notebook: Notebook, cell: Cell): void {
    this.times.set(cell, Date.now());
    if (!this.queued.get(notebook)?.length) {
      this.began.set(notebook, Date.now());
    }
    this.queued.set(notebook, [...(this.queued.get(notebook) ?? []), cell]);
    if (this.monitor.statusOf(this.kernelOf(notebook))?.death) {
      this.monitor.refresh();
    }
  }

  end(notebook: Notebook, cell: Cell): void {
    const [queued, kernel] = [this.queued.get(notebook) ?? [], this.kernelOf(notebook)];
    this.queued.set(
      notebook,
      queued.filter(other => other !== cell),
    );
    if (queued[0] === cell) {
      this.monitor.tell(kernel, null); // what was said of that cell no longer holds
      this.ended.emit({
        kernel,
        seconds: this.secondsOf(notebook),
        ...outcomeOf(cell as CodeCell),
      });
      this.began.set(notebook, Date.now());
    }
  }

  private secondsOf(notebook: Notebook): number {
    return (Date.now() - (this.began.get(notebook) ?? Date.now())) / 1000;
  }

  private kernelOf(notebook: Notebook): string {
    const panel = this.notebooks.find(each => each.content === notebook);
    return panel?.sessionContext.session?.kernel?.id ?? '';
  }

  private follow(panel: NotebookPanel): void {
    let cutAfter: number | null = null; // the seconds that the cell had run, at the last restart
    panel.sessionContext.statusChanged.connect((_, status) => {
      if (status === 'autorestarting' && cutAfter !== null) {
        const kernel = this.kernelOf(panel.content);
        this.ended.emit({ kernel, seconds: cutAfter, outcome: 'died', cause: '' });
        cutAfter = null;
      }
      // A death shows as 'restarting' too, just before 'autorestarting'.
      if (status === 'restarting') {
        this.cut.set(panel, this.queued.get(panel.content)?.[0]?.model.sharedModel.getId() ?? '');
        cutAfter = this.queued.get(panel.content)?.length ? this.secondsOf(panel.content) : null;
        this.queued.delete(panel.content);
        this.monitor.refresh();
      }
    });
  }
}

function outcomeOf(cell: CodeCell): Pick<Ending, 'outcome' | 'cause'> {
  const alarm = cardIn(cell)?.report.findings.find(finding => finding.severity !== 'note');
  const error = cell.model.outputs.toJSON().find(output => output.output_type === 'error');
  if (!error) {
    return { outcome: 'finished', cause: alarm?.title ?? '' };
  }
  const outcome = error.ename === 'KeyboardInterrupt' ? 'interrupted' : 'failed';
  return { outcome, cause: alarm?.title ?? String(error.ename) };
}
