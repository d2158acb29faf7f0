/** The one word for a kernel's state, and the sentence under it. */
import * as React from 'react';

import { Report, Status } from '../api';
import { Monitor } from '../monitor';
import { clock, duration, lastSignOfLife, verdictOf, VERDICTS } from '../words';

const HOW_TO_GUARD = 'put %%guarded_train at the top of the training cell.';
const ENDINGS: Record<string, string> = {
  finished: 'finished',
  failed: 'ended with an error',
  stopped: 'was stopped',
  interrupted: 'was interrupted',
};

interface Props {
  status: Status;
  monitor: Monitor;
}

/** `words` take the place of the verdict's one word. */
export function VerdictMark({ status, monitor, words }: Props & { words?: string }): JSX.Element {
  const state = verdictOf(status, Boolean(monitor.trouble));
  const { mark, word, tone } = VERDICTS[state];
  return (
    <span className="nbg-verdict" data-state={state}>
      <span aria-hidden="true" data-tone={tone}>
        {mark}
      </span>{' '}
      {words ?? word}
    </span>
  );
}

/** For the status bar, where one word would not say what it is about. */
export function shortSentence({ status, monitor }: Props): string | undefined {
  const at = lastSignOfLife(status, monitor.heardAt);
  switch (verdictOf(status, Boolean(monitor.trouble))) {
    case 'no-answer':
      return `No answer from the server for ${duration(monitor.age)}`;
    case 'died':
      return `Kernel died at ${at}`;
    case 'frozen':
      return `Kernel frozen since ${at}`;
    case 'silent':
      return `Kernel not reporting since ${at}`;
    default:
      return undefined;
  }
}

export function sentence({ status, monitor }: Props): string {
  const { report, problem, run, idle } = status;
  const at = lastSignOfLife(status, monitor.heardAt);
  const elapsed = report?.elapsed ? duration(report.elapsed) : '';
  const running = elapsed && `The cell has been running for ${elapsed}.`;
  switch (verdictOf(status, Boolean(monitor.trouble))) {
    case 'no-answer':
      return `The last reading is ${duration(monitor.age)} old, from ${clock(monitor.heardAt)}.`;
    case 'remote':
      return 'This kernel runs on another machine, so this server cannot see it. The card in the cell still works.';
    case 'unreadable':
      return problem;
    case 'died':
      return `The kernel died at ${at}${elapsed && `, ${elapsed} into the cell`}.`;
    case 'frozen':
    case 'silent':
      return `The kernel has not reported since ${at}. ${running}`;
    case 'idle':
    case 'not-guarded':
      if (!run) {
        return `Run %load_ext nbguard, and ${HOW_TO_GUARD}`;
      }
      return [
        idle ? 'No cell is running.' : 'The running cell has no guard.',
        report && lastEnding(report),
        run.endsWith('.0') && `To begin, ${HOW_TO_GUARD}`,
      ]
        .filter(Boolean)
        .join(' ');
    default:
      return running;
  }
}

function lastEnding({ state, elapsed, ended_at: endedAt }: Report): string {
  const at = endedAt ? ` at ${clock(endedAt * 1000)},` : '';
  return `The last guarded cell ${ENDINGS[state] ?? 'ended'}${at} after ${duration(elapsed)}.`;
}
