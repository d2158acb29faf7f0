/** The actions, as commands, so that the sidebar's buttons and the palette share them. */
import { JupyterFrontEnd } from '@jupyterlab/application';
import { Clipboard, Dialog, showDialog } from '@jupyterlab/apputils';
import { KernelAPI } from '@jupyterlab/services';
import { ReadonlyPartialJSONObject } from '@lumino/coreutils';

import { alarms, isRunning, Status } from './api';
import { Cards } from './cards';
import { Monitor, Outcome } from './monitor';

export const COMMANDS = {
  open: 'nbguard:open',
  stop: 'nbguard:stop',
  recover: 'nbguard:recover',
  stacks: 'nbguard:stacks',
  why: 'nbguard:why',
  goToCell: 'nbguard:go-to-cell',
  copy: 'nbguard:copy-report',
  dismiss: 'nbguard:dismiss',
  interrupt: 'nbguard:interrupt',
  restart: 'nbguard:restart',
  allowNotifications: 'nbguard:allow-notifications',
};

const NO_ANSWER =
  'Try Interrupt. If that does nothing, only Restart is left, and it loses the variables.';

export function addCommands(app: JupyterFrontEnd, monitor: Monitor, cards: Cards): void {
  const { api } = monitor;
  const server = app.serviceManager.serverSettings;

  /** The sidebar's buttons say which kernel they mean. The palette means the notebook in front. */
  function add(
    id: string,
    label: string,
    applies: (status: Status) => boolean,
    act: (status: Status) => Promise<Outcome | null>,
    meanwhile = '',
  ): void {
    const target = (args: ReadonlyPartialJSONObject) => {
      const status = monitor.statusOf(String(args.kernel ?? monitor.front));
      return status && applies(status) ? status : undefined;
    };
    app.commands.addCommand(id, {
      label: args => {
        const name = !args.kernel && monitor.front && monitor.nameIfElsewhere(monitor.front);
        return name ? `${label} (${name})` : label;
      },
      isEnabled: args => target(args) !== undefined,
      execute: async args => {
        const status = target(args);
        if (!status) {
          return;
        }
        const kernel = status.kernel_id;
        if (meanwhile) {
          monitor.choose(kernel);
          void app.commands.execute(COMMANDS.open);
        }
        const tell = meanwhile
          ? monitor.begin(kernel, meanwhile)
          : (outcome: Outcome | null) => monitor.tell(kernel, outcome);
        tell(await act(status).catch(error => ({ message: String(error.message) })));
        monitor.refresh();
      },
    });
  }

  add(
    COMMANDS.stop,
    'Stop the cell',
    isRunning,
    async status => {
      const { acknowledged, done, text } = await api.command(status, 'stop');
      return done
        ? null
        : { message: acknowledged ? text : `${text} ${NO_ANSWER}`, offerRestart: !acknowledged };
    },
    'Asking the kernel to stop…',
  );

  const mendable = (status: Status) =>
    status.state === 'stuck' && alarms(status).some(finding => finding.worker !== null);
  add(
    COMMANDS.recover,
    'Recover',
    mendable,
    async status => {
      return { message: (await api.command(status, 'recover')).text };
    },
    'Asking the kernel to replace its workers…',
  );

  add(
    COMMANDS.stacks,
    'Show stacks',
    isRunning,
    async status => {
      const { done, text } = await api.command(status, 'stacks');
      return done ? { message: 'Where each process was:', stacks: text } : { message: text };
    },
    'Reading the stacks…',
  );

  add(
    COMMANDS.why,
    'Why is this stuck?',
    status => status.state === 'not-guarded',
    async status => {
      const { idle, report, stacks, markdown } = await api.inspect(status.kernel_id);
      if (idle) {
        return { message: report.where };
      }
      const message = report.findings.length
        ? 'Seen from outside:'
        : `${report.where}\n\nNo known cause fits. nbguard cannot tell whether this will end by itself.`.trim();
      return { message, findings: report.findings, stacks, markdown };
    },
    'Watching the kernel for a few seconds…',
  );

  add(
    COMMANDS.goToCell,
    'Go to the cell',
    status => status.cell_id !== '',
    async status => {
      const [panel] = monitor.panelsOf(status.kernel_id);
      if (!panel) {
        await app.commands.execute('docmanager:open', { path: monitor.pathOf(status.kernel_id) });
        return null;
      }
      const cell = await cards.cellOf(panel, status);
      if (!cell) {
        return { message: 'That cell is no longer in the notebook.' };
      }
      app.shell.activateById(panel.id);
      panel.content.activeCellIndex = panel.content.widgets.indexOf(cell);
      await panel.content.scrollToCell(cell);
      return null;
    },
  );

  add(
    COMMANDS.copy,
    'Copy the report',
    status => Boolean(monitor.outcomeOf(status.kernel_id)?.markdown || status.report),
    async status => {
      const outcome = monitor.outcomeOf(status.kernel_id);
      const inspected = outcome?.markdown ? outcome : undefined;
      const shown = monitor.detail?.kernel_id === status.kernel_id ? monitor.detail : null;
      Clipboard.copyToSystem(
        inspected?.markdown ?? (shown ?? (await api.detail(status.kernel_id))).markdown,
      );
      return { ...inspected, message: 'Copied as Markdown, without home paths and tokens.' };
    },
  );

  add(
    COMMANDS.dismiss,
    'Dismiss',
    status => status.state === 'died' || status.death !== '',
    async status => {
      await api.command(status, 'dismiss');
      return null;
    },
  );

  add(COMMANDS.interrupt, 'Interrupt', isRunning, async status => {
    await KernelAPI.interruptKernel(status.kernel_id, server);
    return {
      message: 'Interrupt sent. If the cell goes on, only Restart is left.',
      offerRestart: true,
    };
  });

  add(COMMANDS.restart, 'Restart', isRunning, async status => {
    const { button } = await showDialog({
      title: 'Restart the kernel?',
      body: `All variables of ${monitor.nameOf(status.kernel_id)} will be lost.`,
      buttons: [Dialog.cancelButton(), Dialog.warnButton({ label: 'Restart' })],
    });
    if (!button.accept) {
      return monitor.outcomeOf(status.kernel_id) ?? null;
    }
    const [panel] = monitor.panelsOf(status.kernel_id);
    await (panel
      ? panel.sessionContext.restartKernel()
      : KernelAPI.restartKernel(status.kernel_id, server));
    return null;
  });
}
