/**
 * Know which kernel process a notebook has, and hide the buttons that an earlier one has made.
 *
 * A kernel keeps its id through a restart, but the session id in its messages changes. A report has that
 * session id, and each row of buttons has it in a class.
 */
import { INotebookTracker, NotebookPanel } from '@jupyterlab/notebook';
import { KernelMessage } from '@jupyterlab/services';

export class Restarts {
  private sessions = new WeakMap<NotebookPanel, string>();
  private sheets = new WeakMap<NotebookPanel, HTMLStyleElement>();

  constructor(notebooks: INotebookTracker) {
    notebooks.forEach(panel => this.follow(panel));
    notebooks.widgetAdded.connect((_, panel) => this.follow(panel));
  }

  /** Whether the notebook's kernel has been seen to be another than this one. */
  hasReplaced(panel: NotebookPanel, session = ''): boolean {
    const present = this.sessions.get(panel);
    return Boolean(session && present && session !== present);
  }

  /** Call this only with a message that the kernel itself has sent. */
  note(panel: NotebookPanel, { header }: KernelMessage.IMessage): void {
    const sheet = this.sheets.get(panel);
    if (!sheet || header.session === this.sessions.get(panel)) {
      return;
    }
    this.sessions.set(panel, header.session);
    // A rule also holds for the outputs that are drawn later, as the notebook scrolls or is edited.
    const notebook = `[data-nbguard-session="${CSS.escape(header.session)}"]`;
    const own = `.${CSS.escape(`nbguard-kernel-${header.session}`)}`;
    panel.node.dataset.nbguardSession = header.session;
    sheet.textContent = `${notebook} .nbguard-actions:not(${own}) {
      --nbguard-same-kernel: none;
      --nbguard-other-kernel: block;
    }`;
  }

  private follow(panel: NotebookPanel): void {
    const sheet = document.head.appendChild(document.createElement('style'));
    this.sheets.set(panel, sheet);
    panel.disposed.connect(() => sheet.remove());
    panel.sessionContext.iopubMessage.connect((_, message) => {
      // The server sends statuses too, but not this one. Any request makes the kernel send it.
      if (KernelMessage.isStatusMsg(message) && message.content.execution_state === 'busy') {
        this.note(panel, message);
      }
    });
  }
}
