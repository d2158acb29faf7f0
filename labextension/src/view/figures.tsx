import * as React from 'react';

import { Loader, Point } from '../api';
import { DOTS, duration, percent, rate, size } from '../words';

const WIDTH = 200;
const HEIGHT = 28;

interface TimelineProps {
  label: string;
  points: Point[];
  pick: (point: Point) => number;
  format: (value: number) => string;
}

export function Timeline({ label, points, pick, format }: TimelineProps): JSX.Element | null {
  const [first, last] = [points[0], points[points.length - 1]];
  if (!first || !last || first === last) {
    return null;
  }
  const [peak, span] = [Math.max(...points.map(pick)), last.at - first.at];
  const line = points
    .map(
      point =>
        `${((point.at - first.at) / span) * WIDTH},${HEIGHT - 1 - (pick(point) / (peak || 1)) * (HEIGHT - 3)}`,
    )
    .join(' ');
  const summary = `${label} over the last ${duration(span)}: at most ${format(peak)}`;
  return (
    <div className="nbg-timeline">
      <div className="nbg-row">
        <span>{label}</span>
        <span>{format(pick(last))}</span>
      </div>
      <svg
        viewBox={`0 0 ${WIDTH} ${HEIGHT}`}
        preserveAspectRatio="none"
        role="img"
        aria-label={summary}
      >
        <title>{summary}</title>
        <polygon points={`0,${HEIGHT} ${line} ${WIDTH},${HEIGHT}`} />
        <polyline points={line} />
      </svg>
    </div>
  );
}

export function Progress({ loader }: { loader: Loader }): JSX.Element {
  const name = loader.name || loader.dataset || 'Loader';
  return (
    <section>
      <h3>{name}</h3>
      <div className="nbg-row">
        <span>Epoch {loader.epoch}</span>
        <span>
          batch {loader.batch.toLocaleString()}
          {loader.total !== null && ` of ${loader.total.toLocaleString()}`}
        </span>
      </div>
      {loader.total !== null && (
        <progress value={loader.batch} max={loader.total} aria-label={`Batches of ${name}`} />
      )}
      {loader.rate > 0 && (
        <div className="nbg-row nbg-quiet">
          <span>{rate(loader.rate)}</span>
          <span>{percent(loader.wait_share)} waiting for data</span>
        </div>
      )}
      {loader.workers.length > 0 && (
        <table>
          <thead>
            <tr>
              {['Worker', 'CPU', 'Memory', 'Sent', 'Sample'].map(title => (
                <th key={title} scope="col">
                  {title}
                </th>
              ))}
            </tr>
          </thead>
          <tbody>
            {loader.workers.map(worker => {
              const alive = worker.health !== 'dead' && worker.health !== 'ended';
              return (
                <tr key={worker.id} data-health={worker.health} title={`pid ${worker.pid}`}>
                  <th scope="row">
                    <span aria-hidden="true">{DOTS[worker.health]}</span> {worker.id}{' '}
                    {worker.health}
                  </th>
                  <td>{alive && percent(worker.cpu_percent / 100)}</td>
                  <td>{alive && size(worker.rss)}</td>
                  <td>{worker.delivered}</td>
                  <td>{worker.sample}</td>
                </tr>
              );
            })}
          </tbody>
        </table>
      )}
    </section>
  );
}
