/** What the buttons in a cell's output do. They need no widget, so they outlive a reload and a restart. */
import { Clipboard, Dialog, showDialog } from '@jupyterlab/apputils';
import { CodeCell } from '@jupyterlab/cells';
import { INotebookTracker, NotebookPanel } from '@jupyterlab/notebook';
import { Kernel, KernelMessage } from '@jupyterlab/services';

import { MIME } from './api';
import { codeCells, idOf, sourceOf } from './cells';
import { CellChange, changed } from './changes';
import { CardReport, handleClicks } from './clicks';
import { Executions } from './executions';
import { Restarts } from './restarts';

const LOAD = 'get_ipython().extension_manager.load_extension("nbguard")';
const FREE = 'get_ipython().run_line_magic("nbguard", "free")';
const CUDA_IS_DEAD =
  '__import__("importlib").import_module("nbguard.notebook.rerun").cuda_is_dead()';

export interface Headline {
  code: string;
  title: string;
}

export interface NewCell {
  source: string;
  /** If there is one, it is applied to the guarded cell as that is now, and `source` is not used. */
  change?: CellChange | null;
}

/** Each action takes a node of the output. It returns what to tell the user, or throws that. */
export class Buttons {
  private restarts: Restarts;

  constructor(
    private notebooks: INotebookTracker,
    private executions: Executions,
  ) {
    this.restarts = new Restarts(notebooks);
    handleClicks(this);
  }

  insert(node: Node, { source, change }: NewCell, origin: Omit<CardReport, 'findings'>): string {
    const [panel, home] = this.homeOf(node);
    const { content } = panel;
    const guarded = origin.retold
      ? codeCells(panel).find(each => idOf(each) === origin.cell_id)
      : home;
    const said = ['The new cell is below.'];
    let above = home;
    if (change && guarded) {
      source = changed(sourceOf(guarded), change);
      if (source === sourceOf(guarded)) {
        throw new Error('The cell has this fix already. Run it again.');
      }
      above = guarded;
      said[0] = 'The fixed cell is below the old one.';
    } else if (change) {
      said.push('It has the code as it ran, because the old cell was not found in this notebook.');
    }
    if (change && this.restarts.hasReplaced(panel, origin.kernel)) {
      said.push('The kernel has restarted, so run the earlier cells first.');
    }
    const index = content.widgets.indexOf(above) + 1;
    content.model?.sharedModel.insertCell(index, {
      cell_type: 'code',
      source,
      metadata: { trusted: true },
    });
    content.activeCellIndex = index;
    content.mode = 'edit';
    return said.join(' ');
  }

  /** `session` is that of the kernel which made the button, and `finding` is what the rerun replaces. */
  async rerun(node: Node, session?: string, finding?: Headline): Promise<string> {
    const [panel, cell] = this.homeOf(node);
    const kernel = kernelOf(panel);
    if (!cell.model.trusted && !(await agreesToRun('Run this cell?', 'Read the cell first.'))) {
      return 'Nothing was run.';
    }
    const cudaIsDead = await this.askKernel(panel);
    if (this.restarts.hasReplaced(panel, session)) {
      throw new Error('Nothing was run. The kernel has restarted, so run the earlier cells first.');
    }
    if (cudaIsDead) {
      throw new Error(
        'An error has broken CUDA in this kernel. Restart it, and run the earlier cells first.',
      );
    }
    kernel.requestExecute({ code: LOAD, silent: true }); // it may have been unloaded
    panel.content.activeCellIndex = panel.content.widgets.indexOf(cell);
    panel.content.activate();
    this.executions.begin(panel.content, cell);
    try {
      await CodeCell.execute(cell, panel.sessionContext, {
        nbguardRerun: true,
        nbguardRerunOf: finding ? { ...finding } : null,
      });
    } finally {
      this.executions.end(panel.content, cell);
    }
    return '';
  }

  async free(node: Node, session?: string): Promise<string> {
    const [panel, cell] = this.homeOf(node);
    const kernel = kernelOf(panel);
    const what = 'This runs %nbguard free in your kernel.';
    if (!cell.model.trusted && !(await agreesToRun('Free GPU memory?', what))) {
      return 'Nothing was run.';
    }
    const info = await kernel.requestKernelInfo();
    if (info) {
      this.restarts.note(panel, info);
    }
    if (this.restarts.hasReplaced(panel, session)) {
      return 'Nothing was run. The restart of the kernel has freed that memory.';
    }
    const future = kernel.requestExecute({ code: `${LOAD}\n${FREE}`, store_history: false });
    let said = '';
    future.onIOPub = message => {
      said += KernelMessage.isStreamMsg(message) ? message.content.text : '';
    };
    const { content } = await future.done;
    return content.status === 'error' ? content.evalue : said;
  }

  copy(node: Element, markdown: string): string {
    Clipboard.copyToSystem(markdown);
    (node as HTMLElement).focus({ preventScroll: true }); // copying may have moved the focus
    return 'Copied as Markdown, without home paths and tokens.';
  }

  /** Return false if the node is in no notebook. */
  stop(node: Node): boolean {
    const panel = this.notebooks.find(each => each.node.contains(node));
    void panel?.sessionContext.session?.kernel?.interrupt();
    return panel !== undefined;
  }

  /** Scroll to the card of the panel that holds this node, and give it the focus. */
  showCard(node: Node): string {
    const cards = this.homeOf(node)[1].node.querySelectorAll<HTMLElement>('.nbguard');
    const card = Array.from(cards)
      .filter(each => node.compareDocumentPosition(each) & Node.DOCUMENT_POSITION_PRECEDING)
      .at(-1);
    if (!card) {
      throw new Error('The diagnosis is no longer in this cell. Open the report below to read it.');
    }
    card.tabIndex = -1;
    card.focus({ preventScroll: true });
    card.scrollIntoView({ block: 'nearest' });
    return '';
  }

  /** The report of this run in the node's cell. A cell has one for each block that it guards. */
  reportOf(node: Node, run: string): CardReport {
    const { outputs } = this.homeOf(node)[1].model;
    for (let index = outputs.length - 1; index >= 0; index--) {
      const report = outputs.get(index).data[MIME] as unknown as CardReport | undefined;
      if (report && (report.run ?? '') === run) {
        return report;
      }
    }
    throw new Error('The report is no longer in this cell. Run the cell again.');
  }

  /** Note which kernel answers, and return whether its CUDA context is dead. */
  private async askKernel(panel: NotebookPanel): Promise<boolean> {
    const question = { code: '', silent: true, user_expressions: { dead: CUDA_IS_DEAD } };
    const reply = await kernelOf(panel).requestExecute(question).done;
    this.restarts.note(panel, reply);
    if (reply.content.status !== 'ok') {
      throw new Error('Nothing was run, because the kernel was busy with another cell. Try again.');
    }
    const dead = reply.content.user_expressions.dead as { data?: Record<string, string> };
    return dead?.data?.['text/plain'] === 'True';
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
async function agreesToRun(title: string, advice: string): Promise<boolean> {
  const { button } = await showDialog({
    title,
    body: `This output was saved in a notebook that you have not trusted. ${advice}`,
    buttons: [Dialog.cancelButton(), Dialog.warnButton({ label: 'Run' })],
  });
  return button.accept;
}
