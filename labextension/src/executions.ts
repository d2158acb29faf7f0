/** Which cells this page has run, and when. */
import { Cell } from '@jupyterlab/cells';
import { INotebookTracker, Notebook, NotebookActions, NotebookPanel } from '@jupyterlab/notebook';

import { Monitor } from './monitor';

export class Executions {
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

  begin(notebook: Notebook, cell: Cell): void {
    this.times.set(cell, Date.now());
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
    }
  }

  private kernelOf(notebook: Notebook): string {
    const panel = this.notebooks.find(each => each.content === notebook);
    return panel?.sessionContext.session?.kernel?.id ?? '';
  }

  private follow(panel: NotebookPanel): void {
    panel.sessionContext.statusChanged.connect((_, status) => {
      // A death shows as 'restarting' too, just before 'autorestarting'.
      if (status === 'restarting') {
        this.cut.set(panel, this.queued.get(panel.content)?.[0]?.model.sharedModel.getId() ?? '');
        this.queued.delete(panel.content);
        this.monitor.refresh();
      }
    });
  }
}
