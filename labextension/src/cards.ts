/** Keep each card true when its kernel cannot: it is frozen, dead or restarted, or the page was reloaded. */
import { CodeCell } from '@jupyterlab/cells';
import { INotebookTracker, NotebookPanel } from '@jupyterlab/notebook';
import { JSONExt, JSONObject } from '@lumino/coreutils';

import { Account, isRunning, MIME, Report, Status } from './api';
import { cardIn, codeCells, findCell, idOf, sourceOf, unfinishedCardIn } from './cells';
import { Executions } from './executions';
import { Monitor } from './monitor';

const CLOCKS_APART_MS = 1000;

interface Death extends Account {
  run: string;
  at: number;
  /** The user may have cleared it since. */
  shown?: boolean;
}

export class Cards {
  enabled = true;
  private deaths = new WeakMap<NotebookPanel, Death>();
  private tending = new WeakSet<NotebookPanel>();

  constructor(
    private monitor: Monitor,
    notebooks: INotebookTracker,
    private executions: Executions,
  ) {
    monitor.polled.connect(() => notebooks.forEach(panel => void this.tend(panel)));
  }

  async cellOf(panel: NotebookPanel, status: Status): Promise<CodeCell | undefined> {
    const account = await this.monitor.api.account(status.run);
    return findCell(panel, status.run, { ...account, cell_id: status.cell_id });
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
      } else if (this.enabled && (status?.state === 'frozen' || status?.state === 'died')) {
        const account = await this.monitor.api.account(status.run);
        put(findCell(panel, status.run, account), account.card);
      }
      for (const cell of this.enabled ? codeCells(panel) : []) {
        await this.refresh(cell, status).catch(console.warn);
      }
    } catch (error) {
      console.warn(error);
    } finally {
      this.tending.delete(panel);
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
    if (cell && (hasRunSince(cell) || this.wasMendedElsewhere(cell, death))) {
      await api.command(status, 'dismiss');
    } else if (cell && this.enabled && !death.shown) {
      death.shown = true;
      put(cell, death.card);
      await api.command(status, 'seen', { cell_id: idOf(cell), source: sourceOf(cell) });
    } else if (status.state === 'died' && codeCells(panel).some(hasRunSince)) {
      await api.command(status, 'used');
    }
  }

  private wasMendedElsewhere(cell: CodeCell, { source, shown }: Death): boolean {
    const untouched = !shown && !this.executions.lastOf(cell) && cell.model.executionCount !== null;
    return untouched && source !== '' && !sourceOf(cell).startsWith(source.trimEnd());
  }

  private async refresh(cell: CodeCell, status?: Status): Promise<void> {
    const shown = unfinishedCardIn(cell)?.report;
    if (!shown) {
      return;
    }
    const running = status && isRunning(status) ? status : undefined;
    const run = shown.run || (running?.cell_id === idOf(cell) ? running.run : '');
    if (
      run === running?.run &&
      (running.state === 'frozen' || (isLive(cell) && shown.state === 'running'))
    ) {
      return;
    }
    const { card, known } = await this.monitor.api.account(run, shown);
    const outOfSight = isLive(cell) || (status?.state === 'remote' && !status.idle);
    if (unfinishedCardIn(cell)?.report === shown && (known || !outOfSight)) {
      put(cell, card, true);
    }
  }
}

/** This page still gets the kernel's own updates. */
function isLive(cell: CodeCell): boolean {
  return cell.outputArea.future?.isDisposed === false;
}

/** In place of the same run's card, or of one that never ended. */
function put(cell: CodeCell | undefined, data: JSONObject | null, replaces = false): void {
  if (!cell || !data) {
    return;
  }
  const report = data[MIME] as unknown as Report;
  const [old, outputs] = [cardIn(cell), cell.model.outputs];
  const output = { output_type: 'display_data' as const, data, metadata: {} };
  if (!old || !(replaces || old.report.run === report.run || unfinishedCardIn(cell))) {
    outputs.add(output);
  } else if (!JSONExt.deepEqual(gist(old.report), gist(report))) {
    outputs.set(old.index, output);
  }
}

/** Each update undoes a selection, so a card that has a finding to read is updated seldom. */
function gist({ run, state, elapsed, findings }: Report): JSONObject {
  return {
    run: run ?? '',
    state,
    time: state === 'running' ? Math.floor(elapsed / (findings.length ? 5 : 2)) : 0,
    findings: findings.map(each =>
      state === 'died' ? each.title : `${each.code} ${each.severity}`,
    ),
  };
}
