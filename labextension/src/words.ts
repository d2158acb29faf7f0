/** Verdicts and numbers as people read them. Each state has a shape, so that none needs colour. */
import { Verdict, Worker } from './api';

export const VERDICTS: Record<Verdict, { mark: string; word: string }> = {
  training: { mark: '●', word: 'Training' },
  slow: { mark: '◐', word: 'Slow' },
  'at-risk': { mark: '▲', word: 'At risk' },
  stuck: { mark: '▲', word: 'Stuck' },
  frozen: { mark: '■', word: 'Frozen' },
  died: { mark: '✕', word: 'Died' },
  'not-guarded': { mark: '○', word: 'Not guarded' },
  remote: { mark: '○', word: 'Remote' },
  unreadable: { mark: '?', word: 'Unreadable' },
};

export const DOTS: Record<Worker['health'], string> = {
  busy: '●',
  idle: '○',
  stuck: '▲',
  dead: '✕',
  ended: '◌',
  unknown: '?',
};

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
  return `${perSecond.toFixed(perSecond >= 100 ? 0 : 1)} batches/s`;
}

export function percent(share: number): string {
  return `${Math.round(share * 100)}%`;
}
