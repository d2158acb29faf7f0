/** Put the report in its cell when the kernel cannot: it is frozen or dead, or the page was reloaded. */
import { CodeCell } from '@jupyterlab/cells';
import { INotebookTracker, Notebook, NotebookActions, NotebookPanel } from '@jupyterlab/notebook';

import { alarms, MIME, Report, Status } from './api';
import { Monitor } from './monitor';

function codeCells(panel: NotebookPanel): CodeCell[] {
  return panel.content.widgets.filter((cell): cell is CodeCell => cell.model.type === 'code');
}

/** The index and the report of the cell's last card. */
function cardIn(cell: CodeCell): [number, Report | undefined] {
  const outputs = cell.model.outputs;
  for (let index = outputs.length - 1; index >= 0; index--) {
    if (MIME in outputs.get(index).data) {
      return [index, outputs.get(index).data[MIME] as unknown as Report];
    }
  }
  return [-1, undefined];
}

export class Cards {
  enabled = true;
  /** For a kernel with no record, only the front end knows which cell was running. */
  private queued = new WeakMap<Notebook, string[]>();
  private diedIn = new WeakMap<NotebookPanel, string | undefined>();
  private written = new WeakMap<CodeCell, string>();

  constructor(
    private monitor: Monitor,
    notebooks: INotebookTracker,
  ) {
    NotebookActions.executionScheduled.connect((_, { notebook, cell }) => {
      this.queued.set(notebook, [...(this.queued.get(notebook) ?? []), cell.model.id]);
    });
    NotebookActions.executed.connect((_, { notebook, cell }) => {
      this.queued.set(
        notebook,
        (this.queued.get(notebook) ?? []).filter(id => id !== cell.model.id),
      );
    });
    notebooks.forEach(panel => this.follow(panel));
    notebooks.widgetAdded.connect((_, panel) => this.follow(panel));
    monitor.polled.connect(() => {
      for (const status of this.enabled ? monitor.kernels : []) {
        for (const panel of monitor.panelsOf(status.kernel_id)) {
          this.write(panel, status).catch(console.warn);
        }
      }
    });
  }

  cellOf(panel: NotebookPanel, status: Status): CodeCell | undefined {
    const id = status.cell_id || this.diedIn.get(panel);
    return codeCells(panel).find(cell => cell.model.id === id);
  }

  private follow(panel: NotebookPanel): void {
    panel.sessionContext.statusChanged.connect((_, status) => {
      // A death shows as 'restarting' too, just before 'autorestarting'.
      if (status === 'restarting') {
        this.diedIn.set(panel, this.queued.get(panel.content)?.[0]);
        this.queued.delete(panel.content);
        this.monitor.refresh();
      }
    });
  }

  private async write(panel: NotebookPanel, status: Status): Promise<void> {
    const cell = this.cellOf(panel, status);
    if (!cell || !status.report) {
      return;
    }
    const shown = cardIn(cell)[1];
    const unfinished = shown !== undefined && ['running', 'frozen'].includes(shown.state);
    const orphaned = unfinished && status.cell_id !== '' && !cell.outputArea.future;
    const silenced = status.state === 'frozen' || status.state === 'died';
    // Elapsed time is part of the news only where nothing else keeps the card moving.
    const gist = JSON.stringify([
      status.run,
      status.state,
      alarms(status).map(f => f.code),
      orphaned && Math.floor(status.report.elapsed / 2),
    ]);
    const key = `nbguard:${status.run}`;
    if (
      !(silenced || orphaned) ||
      this.written.get(cell) === gist ||
      (status.state === 'died' && sessionStorage.getItem(key))
    ) {
      return;
    }
    this.written.set(cell, gist);
    const { card, run } = await this.monitor.api.detail(status.kernel_id);
    if (!card || run !== status.run) {
      return;
    }
    const output = { output_type: 'display_data' as const, data: card, metadata: {} };
    const [index] = cardIn(cell);
    if (index < 0) {
      cell.model.outputs.add(output);
    } else {
      cell.model.outputs.set(index, output);
    }
    if (status.state === 'died') {
      sessionStorage.setItem(key, 'shown');
      this.diedIn.delete(panel);
      await this.monitor.api.command(status, 'seen');
    }
  }
}
