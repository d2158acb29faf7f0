/** Verdicts and numbers as people read them. Each state has a shape, so that none needs colour. */
import { Count, isSilent, Status, Verdict, Worker } from './api';

/** The server's verdicts, and three that the page tells apart itself. */
export type Shown = Verdict | 'idle' | 'silent' | 'no-answer';
export type Tone = 'good' | 'warning' | 'error' | 'plain';

export const VERDICTS: Record<Shown, { mark: string; word: string; tone: Tone }> = {
  training: { mark: '●', word: 'Training', tone: 'good' },
  retrying: { mark: '↻', word: 'Retrying', tone: 'warning' },
  slow: { mark: '◐', word: 'Slow', tone: 'plain' },
  'at-risk': { mark: '▲', word: 'At risk', tone: 'warning' },
  stuck: { mark: '▲', word: 'Stuck', tone: 'warning' },
  frozen: { mark: '■', word: 'Frozen', tone: 'warning' },
  silent: { mark: '□', word: 'Not reporting', tone: 'plain' },
  died: { mark: '✕', word: 'Died', tone: 'error' },
  'not-guarded': { mark: '○', word: 'Not guarded', tone: 'plain' },
  idle: { mark: '○', word: 'Idle', tone: 'plain' },
  remote: { mark: '○', word: 'Remote', tone: 'plain' },
  unreadable: { mark: '?', word: 'Unreadable', tone: 'plain' },
  'no-answer': { mark: '?', word: 'No answer', tone: 'warning' },
};

/** `isOld` says that the server has stopped answering since it gave this status. */
export function verdictOf(status: Status, isOld: boolean): Shown {
  const { state, idle, run } = status;
  if (isOld) {
    return 'no-answer';
  }
  if (state === 'training' && isSilent(status)) {
    return 'silent';
  }
  // Between one guarded cell and the next, nothing is going unguarded.
  return state === 'not-guarded' && idle && /\.[1-9]\d*$/.test(run) ? 'idle' : state;
}

interface Health {
  mark: string;
  word: string;
  meaning: string;
  tone: Tone;
}

export const HEALTHS: Record<Worker['health'], Health> = {
  busy: { mark: '●', word: 'loading', meaning: 'it is making a batch', tone: 'good' },
  idle: { mark: '○', word: 'ready', meaning: 'it waits until more is needed', tone: 'plain' },
  stuck: { mark: '▲', word: 'stuck', meaning: 'its batch is not coming', tone: 'warning' },
  dead: { mark: '✕', word: 'dead', meaning: 'it crashed, or was killed', tone: 'error' },
  ended: { mark: '◌', word: 'ended', meaning: 'its work is over', tone: 'plain' },
  unknown: { mark: '?', word: 'unknown', meaning: 'this needs a newer nbguard', tone: 'plain' },
};

/** The time of day, with the date if that is not today. */
export function clock(milliseconds: number): string {
  const date = new Date(milliseconds);
  const time = date.toLocaleTimeString([], { hour: 'numeric', minute: '2-digit' });
  if (date.toDateString() === new Date().toDateString()) {
    return time;
  }
  return `${time} on ${date.toLocaleDateString([], { month: 'short', day: 'numeric' })}`;
}

/** When the kernel died, or last reported. `heardAt` is when the server gave this status. */
export function lastSignOfLife({ report, age, state }: Status, heardAt: number): string {
  const endedAt = state === 'died' ? report?.ended_at : 0;
  return clock(endedAt ? endedAt * 1000 : heardAt - age * 1000);
}

export function duration(seconds: number): string {
  const whole = Math.round(seconds);
  if (whole >= 3600) {
    return `${Math.floor(whole / 3600)} h ${Math.floor((whole % 3600) / 60)} min`;
  }
  return whole >= 60 ? `${Math.floor(whole / 60)} min ${whole % 60} s` : `${whole} s`;
}

export function size(bytes: number): string {
  return bytes >= 2 ** 30
    ? `${(bytes / 2 ** 30).toFixed(1)} GiB`
    : `${Math.round(bytes / 2 ** 20)} MiB`;
}

export function rate(perSecond: number): string {
  const digits = perSecond >= 100 ? 0 : perSecond >= 0.095 || !perSecond ? 1 : 3;
  return `${perSecond.toFixed(digits)} batches/s`;
}

export function counted({ unit, number, total }: Count): string {
  const words = `${unit} ${number.toLocaleString()}`;
  return total === null ? words : `${words} of ${total.toLocaleString()}`;
}

export function loss(value: number): string {
  return String(Number(value.toPrecision(3)));
}

export function percent(share: number): string {
  return `${Math.round(share * 100)}%`;
}
