/** A Lab notification for each new warning or error. */
import { Notification } from '@jupyterlab/apputils';

import { alarms } from './api';
import { Monitor } from './monitor';

const SHOWN_MS = 15_000;

export class Notices {
  enabled = true;
  /** Null until the first answer, since what was found before the page loaded is no news. */
  private known: Set<string> | null = null;

  constructor(monitor: Monitor, open: () => void) {
    monitor.polled.connect(() => {
      const now = new Set<string>();
      for (const status of monitor.kernels) {
        for (const finding of alarms(status)) {
          const key = `${status.run} ${finding.code}`;
          now.add(key);
          if (this.enabled && this.known && !this.known.has(key)) {
            const show = () => {
              monitor.choose(status.kernel_id);
              open();
            };
            Notification.emit(
              `${monitor.nameOf(status.kernel_id)}: ${finding.title}`,
              finding.severity === 'error' ? 'error' : 'warning',
              { autoClose: SHOWN_MS, actions: [{ label: 'Show', callback: show }] },
            );
          }
        }
      }
      this.known = now;
    });
  }
}
