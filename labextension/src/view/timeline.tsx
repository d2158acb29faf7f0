/** A small chart of one figure against the cell's time. */
import * as React from 'react';

import { Point } from '../api';
import { duration, size } from '../words';

const SIDE = 100; // of the drawing, which is stretched to fit

/** The lowest and the highest value of the upright axis. */
type Scale = (values: number[]) => [number, number];

/** Steps of 1, 2 or 5 times a power of ten. */
function roundUp(value: number): number {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * ([1, 2, 5].find(step => step * power >= value) ?? 10);
}

export const fromZero: Scale = values => [0, roundUp(Math.max(...values) || 1)];

export const toHundred: Scale = () => [0, 100];

export const ofBytes: Scale = values => [
  0,
  2 ** Math.ceil(Math.log2(Math.max(...values, 2 ** 20))),
];

/** For a figure whose changes matter more than its size. */
export const fitted: Scale = values => {
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const step = roundUp(Math.max((high - low) / 5, Math.abs(high) / 100) || 1);
  const floor = Math.floor(low / step) * step;
  return [floor, Math.max(Math.ceil(high / step) * step, floor + step)];
};

interface Props {
  label: string;
  points: Point[];
  pick: (point: Point) => number | null | undefined;
  scale: Scale;
  format: (value: number) => string;
  /** For the axis, where `format` is too long. */
  tick?: (value: number) => string;
}

export function Timeline(props: Props): JSX.Element | null {
  const { label, points, pick, scale, format, tick = format } = props;
  const known = points.flatMap(point => {
    const value = pick(point);
    return typeof value === 'number' ? [{ at: point.at, value }] : [];
  });
  const [first, last] = [known[0], known[known.length - 1]];
  if (!first || !last || first.at === last.at) {
    return null;
  }
  const values = known.map(point => point.value);
  const [bottom, top] = scale(values);
  const span = last.at - first.at;
  const line = known
    .map(({ at, value }) => {
      const x = ((at - first.at) / span) * SIDE;
      const y = ((top - value) / (top - bottom)) * SIDE;
      return `${x.toFixed(2)},${y.toFixed(2)}`;
    })
    .join(' ');
  const range = `${format(Math.min(...values))} to ${format(Math.max(...values))}`;
  return (
    <div className="nbg-timeline">
      <div className="nbg-row">
        <span>{label}</span>
        <b>{format(last.value)}</b>
      </div>
      <div className="nbg-axis nbg-values">
        <span>{tick(top)}</span>
        <span>{tick(bottom)}</span>
      </div>
      <svg
        viewBox={`0 0 ${SIDE} ${SIDE}`}
        preserveAspectRatio="none"
        role="img"
        aria-label={`${label} over the last ${duration(span)}: ${range}`}
      >
        {bottom === 0 && <polygon points={`0,${SIDE} ${line} ${SIDE},${SIDE}`} />}
        <polyline points={line} />
      </svg>
      <div className="nbg-axis nbg-times" title="Time since the cell began">
        <span>{duration(first.at)}</span>
        <span>{duration(last.at)}</span>
      </div>
    </div>
  );
}

export function MemoryTimeline(props: Pick<Props, 'label' | 'points' | 'pick'>): JSX.Element {
  const tick = (bytes: number) => (bytes ? size(bytes).replace('.0 ', ' ') : '0');
  return <Timeline {...props} scale={ofBytes} format={size} tick={tick} />;
}
