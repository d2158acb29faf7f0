/** A Lab notification for each new warning or error, unless its cell is in view and says so itself. */
import { Notification } from '@jupyterlab/apputils';

import { alarms, Status } from './api';
import { findCell, isInView } from './cells';
import { Monitor } from './monitor';
import { lastSignOfLife } from './words';

const SHOWN_MS = 15_000;

export class Notices {
  enabled = true;
  /** Null until the first answer, since what was found before the page loaded is no news. */
  private known: Set<string> | null = null;
  private toasts = new Map<string, string>();

  constructor(
    private monitor: Monitor,
    private open: () => void,
  ) {
    monitor.polled.connect(() => this.update());
  }

  private update(): void {
    const now = new Set<string>();
    for (const status of this.monitor.kernels) {
      const found = alarms(status);
      const seen = found.length > 0 && this.isSeen(status);
      for (const { code, title, severity } of found) {
        const key = `${status.run} ${code}`;
        now.add(key);
        if (seen) {
          this.withdraw(key);
        } else if (this.enabled && this.known && !this.known.has(key)) {
          const show = () => {
            this.monitor.choose(status.kernel_id);
            this.open();
          };
          const at = lastSignOfLife(status, this.monitor.heardAt);
          const id = Notification.emit(
            `${this.monitor.nameOf(status.kernel_id)}, at ${at}: ${title}`,
            severity === 'error' ? 'error' : 'warning',
            { autoClose: SHOWN_MS, actions: [{ label: 'Show', callback: show }] },
          );
          this.toasts.set(key, id);
        }
      }
    }
    [...this.toasts.keys()].filter(key => !now.has(key)).forEach(key => this.withdraw(key));
    this.known = now;
  }

  private isSeen(status: Status): boolean {
    return this.monitor.panelsOf(status.kernel_id).some(panel => {
      const cell = findCell(panel, status.run, status);
      return cell !== undefined && isInView(panel, cell);
    });
  }

  private withdraw(key: string): void {
    const id = this.toasts.get(key);
    if (id) {
      this.toasts.delete(key);
      Notification.dismiss(id);
    }
  }
}
