/**
 * Put a card among a cell's outputs, where the user will see it.
 *
 * JupyterLab finds an output that a kernel updates by its index. So while the cell's kernel may still
 * wake up, outputs are only overwritten or added at the end, and never removed.
 */
import { CodeCell } from '@jupyterlab/cells';
import type { IOutput } from '@jupyterlab/nbformat';
import { JSONExt, JSONObject } from '@lumino/coreutils';

import { MIME, Report } from './api';
import { cardIn, unfinishedCardIn } from './cells';

/** After this many lines of output, a card above them may be off the screen. */
const LONG_LOG_LINES = 8;

/** What an output's metadata says of it. The kernel adds a reminder, and this file adds the others. */
type Role = 'reminder' | 'moved' | 'filler';

/** This page still gets the kernel's own updates. */
export function isLive(cell: CodeCell): boolean {
  return cell.outputArea.future?.isDisposed === false;
}

/** Put the card in place of the same run's card, or of one that never ended. */
export function put(cell: CodeCell | undefined, data: JSONObject | null, replaces = false): void {
  if (!cell || !data) {
    return;
  }
  const report = data[MIME] as unknown as Report;
  const found = cardIn(cell);
  const isOutdated = replaces || found?.report.run === report.run || unfinishedCardIn(cell);
  const old = isOutdated ? found : undefined;
  if (old && JSONExt.deepEqual(gist(old.report), gist(report))) {
    return;
  }
  if (old?.report.state === report.state && isSelected(cell)) {
    return;
  }
  if (report.state === 'died' || (report.state !== 'running' && !isLive(cell))) {
    rearrange(cell, data, old?.index);
  } else {
    overwrite(cell, data, old?.index);
  }
}

/** Clear away what a freeze has left in the cell, once its kernel updates its own card again. */
export function tidy(cell: CodeCell): void {
  const outputs = cell.model.outputs;
  const card = cardIn(cell);
  if (!card) {
    return;
  }
  const before = cardIn(cell, card.index);
  if (before && before.report.run === card.report.run) {
    const ours = [card, before].find(({ index }) => roleOf(cell, index) === 'moved');
    if (ours) {
      outputs.set(ours.index, filler(''));
    }
  }
  if (!isLive(cell) && indicesOf(cell, 'filler').length > 0) {
    outputs.fromJSON(outputs.toJSON().filter((_, index) => roleOf(cell, index) !== 'filler'));
  }
}

/** For a cell that its kernel will never write to again. */
function rearrange(cell: CodeCell, data: JSONObject, old?: number): void {
  const outputs = cell.model.outputs;
  const stale = [...indicesOf(cell, 'reminder'), ...indicesOf(cell, 'filler')];
  const moves = old === undefined || belongsAtTheEnd(cell, data, old);
  if (!moves) {
    outputs.set(old, display(data));
  }
  if (!moves && !stale.length) {
    return;
  }
  const kept = outputs
    .toJSON()
    .filter((_, index) => !stale.includes(index) && !(moves && index === old));
  if (moves) {
    const lastShown = cell.outputArea.maxNumberOutputs - 1; // JupyterLab hides those after it
    kept.splice(Math.min(kept.length, lastShown), 0, display(data));
  }
  outputs.fromJSON(kept);
}

/** For a cell whose kernel may update its outputs again. */
function overwrite(cell: CodeCell, data: JSONObject, old?: number): void {
  const outputs = cell.model.outputs;
  const hasRoom = outputs.length < cell.outputArea.maxNumberOutputs;
  if ((data[MIME] as unknown as Report).state === 'frozen') {
    indicesOf(cell, 'reminder').forEach(index => outputs.set(index, filler('')));
  }
  if (old === undefined) {
    outputs.add(display(data, 'moved'));
  } else if (hasRoom && belongsAtTheEnd(cell, data, old)) {
    outputs.set(old, filler('The report on this cell is at the end of its output.'));
    outputs.add(display(data, 'moved'));
  } else {
    outputs.set(old, display(data, roleOf(cell, old)));
  }
}

/** Whether the card has bad news that its kernel could not tell, with a long log below it. */
function belongsAtTheEnd(cell: CodeCell, data: JSONObject, index: number): boolean {
  const { state, findings } = data[MIME] as unknown as Report;
  const hasAlarm = findings.some(finding => finding.severity !== 'note');
  if (!hasAlarm || !['frozen', 'died', 'ended'].includes(state)) {
    return false;
  }
  let lines = 0;
  for (let below = index + 1; below < cell.model.outputs.length; below++) {
    const output = cell.model.outputs.get(below);
    if (output.type === 'stream') {
      const text = String(output.toJSON().text);
      lines += text.split('\n').length + Math.floor(text.length / 200); // long lines wrap
    } else if (!roleOf(cell, below)) {
      return true; // a picture or a table can have any height
    }
  }
  return lines > LONG_LOG_LINES;
}

function display(data: JSONObject, role?: Role): IOutput {
  return { output_type: 'display_data', data, metadata: role ? { nbguard: role } : {} };
}

/** An output that only keeps the others at their indices. */
function filler(text: string): IOutput {
  return display({ 'text/plain': text }, 'filler');
}

function roleOf(cell: CodeCell, index: number): Role | undefined {
  const output = cell.model.outputs.get(index);
  return output.type === 'display_data' ? (output.metadata.nbguard as Role | undefined) : undefined;
}

function indicesOf(cell: CodeCell, role: Role): number[] {
  const indices = [...Array(cell.model.outputs.length).keys()];
  return indices.filter(index => roleOf(cell, index) === role);
}

/** An update would undo the selection. */
function isSelected(cell: CodeCell): boolean {
  const selection = document.getSelection();
  return selection?.isCollapsed === false && cell.outputArea.node.contains(selection.anchorNode);
}

/** What is worth an update. A card that has a finding to read is updated seldom. */
function gist({ run, state, elapsed, findings, notices, printed }: Report): JSONObject {
  const goesOn = state === 'running' || state === 'frozen';
  return {
    run: run ?? '',
    state,
    time: goesOn ? Math.floor(elapsed / (findings.length ? 5 : 2)) : 0,
    findings: findings.map(each =>
      state === 'died' ? each.title : `${each.code} ${each.severity}`,
    ),
    notices: state === 'died' ? notices : [],
    printed: goesOn ? [] : (printed ?? []),
  };
}
