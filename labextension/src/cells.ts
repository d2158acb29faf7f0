/** Finding a run's cell, and the card in a cell. */
import { CodeCell } from '@jupyterlab/cells';
import { NotebookPanel } from '@jupyterlab/notebook';
import { IOutputModel } from '@jupyterlab/rendermime';

import { MIME, Report } from './api';

export interface Card {
  index: number;
  report: Report;
}

/** Reading an output's data copies it, and an update replaces the output, so each is read once. */
const reports = new WeakMap<IOutputModel, Report | undefined>();

export function codeCells(panel: NotebookPanel): CodeCell[] {
  return panel.content.widgets.filter((cell): cell is CodeCell => cell.model.type === 'code');
}

/** The last one, or the last one above the output with the index `end`. */
export function cardIn(cell: CodeCell, end = cell.model.outputs.length): Card | undefined {
  const outputs = cell.model.outputs;
  for (let index = end - 1; index >= 0; index--) {
    const output = outputs.get(index);
    if (output.type === 'display_data' && !reports.has(output)) {
      reports.set(output, output.data[MIME] as unknown as Report | undefined);
    }
    const report = reports.get(output);
    if (report) {
      return { index, report };
    }
  }
  return undefined;
}

export function unfinishedCardIn(cell: CodeCell): Card | undefined {
  const card = cardIn(cell);
  return card && ['running', 'frozen'].includes(card.report.state) ? card : undefined;
}

/** The last whole line that the cell's output has, or ''. */
export function lastLineOf(cell: CodeCell): string {
  const outputs = cell.model.outputs;
  for (let index = outputs.length - 1; index >= 0; index--) {
    const output = outputs.get(index);
    const lines = output.type === 'stream' ? String(output.toJSON().text).split('\n') : [];
    if (lines.length > 1) {
      return (lines[lines.length - 2] ?? '').trimEnd();
    }
  }
  return '';
}

export function idOf(cell: CodeCell): string {
  return cell.model.sharedModel.getId();
}

export function sourceOf(cell: CodeCell): string {
  return cell.model.sharedModel.getSource();
}

/** Notebooks of nbformat 4.4 and older get new ids each time that they are read. */
export function findCell(
  panel: NotebookPanel,
  run: string,
  { cell_id: id, source }: { cell_id: string; source?: string },
): CodeCell | undefined {
  const cells = codeCells(panel);
  const alike = cells.filter(cell => source && sourceOf(cell).trim() === source.trim());
  return (
    cells.find(cell => idOf(cell) === id) ??
    cells.find(cell => unfinishedCardIn(cell)?.report.run === run) ??
    alike.find(cell => cardIn(cell)?.report.run === run) ??
    alike.find(cell => cell.model.executionCount === null) ??
    alike[0]
  );
}

/** Whether the end of its output, where the card's news is, can be seen. */
export function isInView(panel: NotebookPanel, cell: CodeCell): boolean {
  const [output, view] = [cell.outputArea.node, panel.content.node].map(node =>
    node.getBoundingClientRect(),
  ) as [DOMRect, DOMRect];
  return (
    !document.hidden &&
    panel.isVisible &&
    !cell.outputHidden &&
    cell.node.isConnected &&
    output.top < view.bottom &&
    output.bottom > view.top
  );
}
