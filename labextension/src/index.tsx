import { ILayoutRestorer, JupyterFrontEnd, JupyterFrontEndPlugin } from '@jupyterlab/application';
import { ICommandPalette } from '@jupyterlab/apputils';
import { INotebookTracker } from '@jupyterlab/notebook';
import { IRenderMimeRegistry } from '@jupyterlab/rendermime';
import { ISettingRegistry } from '@jupyterlab/settingregistry';
import { IStatusBar } from '@jupyterlab/statusbar';
import { LabIcon, ReactWidget, UseSignal } from '@jupyterlab/ui-components';
import * as React from 'react';

import { Api } from './api';
import { Away } from './away';
import { Buttons } from './buttons';
import { Cards } from './cards';
import { addCommands, COMMANDS } from './commands';
import { Executions } from './executions';
import { Monitor } from './monitor';
import { Notices } from './notices';
import { panelRenderer } from './view/panel';
import { Sidebar } from './view/sidebar';
import { shortSentence, VerdictMark } from './view/verdict';

const ID = 'nbguard:plugin';

const icon = new LabIcon({
  name: 'nbguard:shield',
  svgstr:
    '<svg xmlns="http://www.w3.org/2000/svg" width="16" viewBox="0 0 24 24">' +
    '<g class="jp-icon3" stroke="#616161" stroke-width="2" stroke-linejoin="round" style="fill:none">' +
    '<path d="M12 2.5 4 5.5v6c0 5 3.4 8.5 8 10 4.6-1.5 8-5 8-10v-6z"/><path d="M6.5 12h3l1.5-4 2 7 1.5-3h3"/></g></svg>',
});

/** A button goes away when its work is done, and the focus would then fall to the page. */
function keepFocus(node: HTMLElement): void {
  let focused: Element | null = null;
  document.addEventListener('focusin', ({ target }) => {
    focused = target instanceof Element && node.contains(target) ? target : null;
  });
  new MutationObserver(() => {
    if (focused?.isConnected === false && document.activeElement === document.body) {
      node.focus({ preventScroll: true });
    }
  }).observe(node, { childList: true, subtree: true });
}

function activate(
  app: JupyterFrontEnd,
  notebooks: INotebookTracker,
  renderers: IRenderMimeRegistry,
  settings: ISettingRegistry | null,
  palette: ICommandPalette | null,
  statusBar: IStatusBar | null,
  restorer: ILayoutRestorer | null,
): void {
  const monitor = new Monitor(
    new Api(app.serviceManager.serverSettings),
    notebooks,
    app.serviceManager,
    app.shell,
  );
  const live = (render: () => React.ReactNode) =>
    ReactWidget.create(<UseSignal signal={monitor.changed}>{render}</UseSignal>);

  const executions = new Executions(monitor, notebooks);
  const cards = new Cards(monitor, notebooks, executions);
  const away = new Away(monitor, notebooks, executions);
  const sidebar = live(() => <Sidebar monitor={monitor} commands={app.commands} cards={cards} />);
  sidebar.id = 'nbguard-sidebar';
  sidebar.addClass('nbg-sidebar');
  sidebar.node.tabIndex = -1;
  keepFocus(sidebar.node);
  sidebar.title.icon = icon;
  sidebar.title.caption = 'nbguard';
  app.shell.add(sidebar, 'right', { rank: 500 });
  restorer?.add(sidebar, sidebar.id);

  const open = () => {
    if (!sidebar.isVisible && app.commands.hasCommand('application:toggle-panel')) {
      // Notebook 7 keeps its side areas closed until this command opens one.
      void app.commands.execute('application:toggle-panel', { side: 'right', id: sidebar.id });
    }
    app.shell.activateById(sidebar.id);
    const focus = () => sidebar.node.contains(document.activeElement) || sidebar.node.focus();
    focus();
    // The palette hands the focus back to the notebook as it closes.
    requestAnimationFrame(() => requestAnimationFrame(focus));
  };
  renderers.addFactory(panelRenderer(new Buttons(notebooks, executions)));
  const notices = new Notices(monitor, open);
  app.commands.addCommand(COMMANDS.open, { label: 'Show the nbguard sidebar', execute: open });
  app.commands.addCommand(COMMANDS.allowNotifications, {
    label: 'Notify me when I am away',
    isEnabled: () => away.canAsk,
    execute: () => away.ask(),
  });
  addCommands(app, monitor, cards);
  for (const command of Object.values(COMMANDS)) {
    palette?.addItem({ command, category: 'nbguard' });
  }

  let inStatusBar = true;
  statusBar?.registerStatusItem(ID, {
    align: 'left',
    rank: 900,
    item: live(() => {
      const status = monitor.statusOf(monitor.front);
      const elsewhere = status && monitor.nameIfElsewhere(status.kernel_id);
      const show = () => {
        monitor.choose('');
        open();
      };
      return (
        status && (
          <button className="nbg-status" title="Show the nbguard sidebar" onClick={show}>
            <icon.react tag="span" height="14px" />
            {elsewhere && `${elsewhere} · `}
            <VerdictMark
              status={status}
              monitor={monitor}
              words={shortSentence({ status, monitor })}
            />
          </button>
        )
      );
    }),
    isActive: () => inStatusBar,
    activeStateChanged: monitor.changed,
  });

  void settings?.load(ID).then(loaded => {
    const apply = () => {
      const values = loaded.composite;
      monitor.seconds = Number(values.pollSeconds);
      notices.enabled = Boolean(values.notify);
      away.enabled = Boolean(values.notifyWhenHidden);
      away.seconds = Number(values.notifyAfterSeconds);
      cards.enabled = Boolean(values.reportInCell);
      inStatusBar = Boolean(values.statusBar);
    };
    apply();
    loaded.changed.connect(apply);
  });
}

const plugin: JupyterFrontEndPlugin<void> = {
  id: ID,
  description: 'Shows why a training cell hangs, even when its kernel is frozen or dead.',
  autoStart: true,
  requires: [INotebookTracker, IRenderMimeRegistry],
  optional: [ISettingRegistry, ICommandPalette, IStatusBar, ILayoutRestorer],
  activate,
};

export default plugin;
