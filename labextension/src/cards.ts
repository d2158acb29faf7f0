/** Keep each card true when its kernel cannot: it is frozen, dead or restarted, or the page was reloaded. */
import { CodeCell } from '@jupyterlab/cells';
import { INotebookTracker, NotebookPanel } from '@jupyterlab/notebook';

import { Account, CellFacts, isRunning, isSilent, Status } from './api';
import { cardIn, codeCells, findCell, idOf, lastLineOf, sourceOf, unfinishedCardIn } from './cells';
import { Executions } from './executions';
import { Monitor } from './monitor';
import { isLive, put, tidy } from './placing';

const CLOCKS_APART_MS = 1000;

/** What has become of the cell in which a kernel died. */
type Fate = 'same' | 'changed' | 'gone';

interface Death extends Account {
  run: string;
  at: number;
  /** The user may have cleared it since. */
  shown?: boolean;
  fate?: Fate;
}

export class Cards {
  enabled = true;
  private deaths = new WeakMap<NotebookPanel, Death>();
  private hasLooked = new WeakSet<NotebookPanel>();
  private tending = new WeakSet<NotebookPanel>();

  constructor(
    private monitor: Monitor,
    private notebooks: INotebookTracker,
    private executions: Executions,
  ) {
    monitor.polled.connect(() => notebooks.forEach(panel => void this.tend(panel)));
  }

  async cellOf(panel: NotebookPanel, status: Status): Promise<CodeCell | undefined> {
    const account = await this.monitor.api.account(status.run);
    return findCell(panel, status.run, { ...account, cell_id: status.cell_id });
  }

  fateOfCell(run: string): Fate {
    const panel = this.notebooks.find(each => this.deaths.get(each)?.run === run);
    return (panel && this.deaths.get(panel)?.fate) ?? 'same';
  }

  private async tend(panel: NotebookPanel): Promise<void> {
    if (this.tending.has(panel) || !panel.context.isReady) {
      return;
    }
    this.tending.add(panel);
    const status = this.monitor.statusOf(panel.sessionContext.session?.kernel?.id ?? '');
    try {
      if (status?.death) {
        await this.tellOfDeath(panel, status);
      }
      const isUntold = status?.state === 'frozen' || (status?.state === 'died' && !status.death);
      if (this.enabled && isUntold) {
        await this.putCard(await this.cellOf(panel, status), status.run);
      } else if (this.enabled && status) {
        await this.addMissedCard(panel, status);
      }
      for (const cell of this.enabled ? codeCells(panel) : []) {
        tidy(cell);
        await this.refresh(cell, status).catch(console.warn);
      }
    } catch (error) {
      console.warn(error);
    } finally {
      this.tending.delete(panel);
    }
  }

  private factsOf(cell: CodeCell): CellFacts {
    const hasSeenItRun = this.executions.lastOf(cell) > 0;
    return { source: sourceOf(cell), last_shown: hasSeenItRun ? undefined : lastLineOf(cell) };
  }

  private async putCard(cell: CodeCell | undefined, run: string): Promise<void> {
    if (cell) {
      put(cell, (await this.monitor.api.account(run, this.factsOf(cell))).card);
    }
  }

  /** The page that started the latest run may have been closed before its card was saved. */
  private async addMissedCard(panel: NotebookPanel, status: Status): Promise<void> {
    if (this.hasLooked.has(panel)) {
      return;
    }
    this.hasLooked.add(panel);
    const cell = codeCells(panel).find(each => idOf(each) === status.cell_id);
    const savedAt = Date.parse(panel.context.contentsModel?.last_modified ?? '');
    const endedSinceSaved = (status.report?.ended_at ?? 0) * 1000 > savedAt;
    if (!cell || this.executions.lastOf(cell) || cardIn(cell)?.report.run === status.run) {
      return;
    }
    if (isRunning(status) || endedSinceSaved) {
      await this.putCard(cell, status.run);
    }
  }

  /** The server remembers a death until its cell is run again, so a page that is reloaded gets it too. */
  private async tellOfDeath(panel: NotebookPanel, status: Status): Promise<void> {
    const { api } = this.monitor;
    let death = this.deaths.get(panel);
    if (death?.run !== status.death) {
      const account = await api.account(status.death);
      death = { ...account, run: status.death, at: Date.now() - account.age * 1000 };
      this.deaths.set(panel, death);
    }
    const after = death.at + CLOCKS_APART_MS;
    const hasRunSince = (cell: CodeCell) => this.executions.lastOf(cell) > after;
    // With no record, only the page that saw the death knows which cell was running.
    const cell = findCell(panel, death.run, {
      ...death,
      cell_id: death.cell_id || this.executions.cutOff(panel),
    });
    // The new kernel's record shows a run that another page or program has started.
    const ranElsewhere = cell && status.state !== 'died' && status.cell_id === idOf(cell);
    if (cell && (hasRunSince(cell) || ranElsewhere)) {
      await api.command(status, 'dismiss');
      return;
    }
    if (!cell) {
      death.fate = death.cell_id || death.source ? 'gone' : 'same';
    } else if (this.enabled && !death.shown) {
      const { card, changed } = await api.account(death.run, this.factsOf(cell));
      if (hasRunSince(cell)) {
        return;
      }
      death.shown = true;
      death.fate = changed ? 'changed' : 'same';
      put(cell, card);
      await api.command(status, 'seen', {
        cell_id: idOf(cell),
        source: death.source || sourceOf(cell),
      });
    }
    if (status.state === 'died' && codeCells(panel).some(hasRunSince)) {
      await api.command(status, 'used');
    }
  }

  private async refresh(cell: CodeCell, status?: Status): Promise<void> {
    const shown = unfinishedCardIn(cell)?.report;
    if (!shown) {
      return;
    }
    const running = status && isRunning(status) ? status : undefined;
    const run = shown.run || (running?.cell_id === idOf(cell) ? running.run : '');
    if (run === running?.run) {
      const kernelUpdatesIt = isLive(cell) && shown.state === 'running' && !isSilent(running);
      if (running.state === 'frozen' || kernelUpdatesIt) {
        return;
      }
    }
    const { card, known } = await this.monitor.api.account(run, {
      ...this.factsOf(cell),
      report: shown,
    });
    const outOfSight = isLive(cell) || (status?.state === 'remote' && !status.idle);
    if (unfinishedCardIn(cell)?.report === shown && (known || !outOfSight)) {
      put(cell, card, true);
    }
  }
}
