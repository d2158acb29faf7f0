/** What the buttons in a cell's output do. They need no widget, so they outlive a reload and a restart. */
import { Dialog, showDialog } from '@jupyterlab/apputils';
import { CodeCell } from '@jupyterlab/cells';
import { INotebookTracker, NotebookPanel } from '@jupyterlab/notebook';
import { Kernel, KernelMessage } from '@jupyterlab/services';

import { codeCells } from './cells';
import { Executions } from './executions';

const LOAD = 'get_ipython().extension_manager.load_extension("nbguard")';
const FREE = 'get_ipython().run_line_magic("nbguard", "free")';

export class Buttons {
  constructor(
    private notebooks: INotebookTracker,
    private executions: Executions,
  ) {
    // Ahead of Lab's own handler for the card's button, which asks first in an untrusted notebook.
    window.addEventListener('click', event => this.stop(event), true);
  }

  /** Each of these takes a node of the output, and throws an error that is fit to show. */
  insert(node: Node, source: string): void {
    const [{ content }, cell] = this.homeOf(node);
    const index = content.widgets.indexOf(cell) + 1;
    content.model?.sharedModel.insertCell(index, {
      cell_type: 'code',
      source,
      metadata: { trusted: true },
    });
    content.activeCellIndex = index;
    content.mode = 'edit';
  }

  async rerun(node: Node): Promise<void> {
    const [panel, cell] = this.homeOf(node);
    const kernel = kernelOf(panel);
    if (!cell.model.trusted && !(await agreesToRun())) {
      return;
    }
    kernel.requestExecute({ code: LOAD, silent: true }); // the kernel may be a new one
    panel.content.activeCellIndex = panel.content.widgets.indexOf(cell);
    panel.content.activate();
    this.executions.begin(panel.content, cell);
    await CodeCell.execute(cell, panel.sessionContext, { nbguardRerun: true });
    this.executions.end(panel.content, cell);
  }

  async free(node: Node): Promise<string> {
    const kernel = kernelOf(this.homeOf(node)[0]);
    const future = kernel.requestExecute({ code: `${LOAD}\n${FREE}`, store_history: false });
    let said = '';
    future.onIOPub = message => {
      said += KernelMessage.isStreamMsg(message) ? message.content.text : '';
    };
    const { content } = await future.done;
    return content.status === 'error' ? content.evalue : said;
  }

  private stop(event: MouseEvent): void {
    const button = event.target instanceof Element && event.target.closest('.nbguard-stop');
    const panel = button && this.notebooks.find(each => each.node.contains(button));
    if (panel) {
      event.stopPropagation();
      void panel.sessionContext.session?.kernel?.interrupt();
    }
  }

  private homeOf(node: Node): [NotebookPanel, CodeCell] {
    const panel = this.notebooks.find(each => each.node.contains(node));
    const cell = panel && codeCells(panel).find(each => each.node.contains(node));
    if (!panel || !cell) {
      throw new Error('This button works only under its cell, in the notebook.');
    }
    return [panel, cell];
  }
}

function kernelOf(panel: NotebookPanel): Kernel.IKernelConnection {
  const kernel = panel.sessionContext.session?.kernel;
  if (!kernel) {
    throw new Error('This notebook has no kernel. Choose one at its top right.');
  }
  return kernel;
}

/** An output that came with someone else's notebook may have been made to look like ours. */
async function agreesToRun(): Promise<boolean> {
  const { button } = await showDialog({
    title: 'Run this cell?',
    body: 'This output was saved in a notebook that you have not trusted. Read the cell before you run it.',
    buttons: [Dialog.cancelButton(), Dialog.warnButton({ label: 'Run' })],
  });
  return button.accept;
}
