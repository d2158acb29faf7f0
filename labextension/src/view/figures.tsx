/** How far a run has come, and what its loaders and their workers are doing. */
import * as React from 'react';

import { Count, Loader, Point, Progress, Report, Worker } from '../api';
import { counted, HEALTHS, loss, percent, rate, size } from '../words';
import { fitted, fromZero, MemoryTimeline, Timeline } from './timeline';

/** The share that is done of the outermost loop whose length is known, or null if none is. */
function shareDone(counts: Count[]): number | null {
  let share: number | null = null;
  let inner = 1; // of the turn that is under way
  for (const { number, total } of [...counts].reverse()) {
    if (total) {
      share = Math.min(1, Math.max(0, (number - 1 + inner) / total));
    }
    inner = total ? (share ?? 0) : 0;
  }
  return share;
}

function Bar({ counts, lead = '' }: { counts: Count[]; lead?: string }): JSX.Element {
  const label = lead + counts.map(counted).join(' · ');
  const share = shareDone(counts);
  return (
    <>
      {share !== null && <progress value={share} aria-label={label} />}
      <div className="nbg-quiet">{label}</div>
    </>
  );
}

/** Where the cell's own loops are, and how long they will still take. */
function Position({ progress }: { progress: Progress }): JSX.Element {
  const { counts, evaluation, evaluation_left: evaluationLeft, left } = progress;
  return (
    <div className="nbg-position">
      {left && <b>{evaluation ? `${left.words} in all` : left.words}</b>}
      <Bar counts={counts} />
      {evaluation && <Bar counts={[evaluation]} lead="evaluating, " />}
      {evaluationLeft && <div className="nbg-quiet">{evaluationLeft.words}</div>}
    </div>
  );
}

function Mark({ health }: Pick<Worker, 'health'>): JSX.Element {
  const { mark, word, tone } = HEALTHS[health];
  return (
    <>
      <span aria-hidden="true" data-tone={tone}>
        {mark}
      </span>{' '}
      {word}
    </>
  );
}

function Workers({ workers }: { workers: Worker[] }): JSX.Element {
  return (
    <table>
      <thead>
        <tr>
          {['Worker', 'CPU', 'Own memory', 'Batches sent'].map(title => (
            <th key={title} scope="col">
              {title}
            </th>
          ))}
        </tr>
      </thead>
      <tbody>
        {workers.map(({ id, pid, health, sample, cpu_percent: cpu, rss, delivered }) => {
          const alive = health !== 'dead' && health !== 'ended';
          const onSample = sample === null ? '' : `sample ${sample}`;
          const about = [`pid ${pid}`, HEALTHS[health].meaning, onSample].filter(Boolean);
          return (
            <tr key={id} data-health={health} title={about.join(', ')}>
              <th scope="row">
                {id} <Mark health={health} />
                {(health === 'stuck' || health === 'dead') && onSample && (
                  <div className="nbg-quiet">on {onSample}</div>
                )}
              </th>
              <td>{alive && percent(cpu / 100)}</td>
              <td>{alive && rss > 0 && size(rss)}</td>
              <td>{delivered?.toLocaleString()}</td>
            </tr>
          );
        })}
      </tbody>
    </table>
  );
}

function Legend(): JSX.Element {
  return (
    <details className="nbg-quiet nbg-small">
      <summary>What the workers’ figures mean</summary>
      {(['busy', 'idle', 'stuck', 'dead', 'ended'] as const).map(health => (
        <div key={health}>
          <Mark health={health} />: {HEALTHS[health].meaning}
        </div>
      ))}
      <p>Own memory leaves out what a worker shares with the kernel or with other workers.</p>
    </details>
  );
}

interface LoaderProps {
  loader: Loader;
  /** Whether the loop's own place is shown above, so that the loader's is not needed. */
  hasPosition: boolean;
}

function LoaderFigures({ loader, hasPosition }: LoaderProps): JSX.Element | null {
  if (hasPosition && !loader.rate && !loader.workers.length) {
    return null;
  }
  const batch = { unit: 'batch', number: loader.batch, total: loader.total };
  const name = loader.name || loader.dataset;
  return (
    <div className="nbg-loader">
      <h4>{name ? `Data: ${name}` : 'Data'}</h4>
      {!hasPosition && <Bar counts={[batch]} lead={`epoch ${loader.epoch} · `} />}
      {loader.rate > 0 && (
        <div className="nbg-quiet">
          {rate(loader.rate)} · {percent(loader.wait_share)} waiting for data
        </div>
      )}
      {loader.workers.length > 0 && <Workers workers={loader.workers} />}
    </div>
  );
}

function Loaders({ loaders, progress }: Pick<Report, 'loaders' | 'progress'>): JSX.Element {
  return (
    <>
      {loaders.map(loader => (
        <LoaderFigures key={loader.key} loader={loader} hasPosition={Boolean(progress)} />
      ))}
    </>
  );
}

interface FiguresProps {
  report: Report;
  points: Point[];
  /** A run that has ended, or whose figures are old, has no time left to tell. */
  isOld: boolean;
}

export function Figures({ report, points, isOld }: FiguresProps): JSX.Element {
  const position = (progress?: Progress | null) =>
    progress && (
      <Position progress={isOld ? { ...progress, left: null, evaluation_left: null } : progress} />
    );
  const hasWorkers = [report, ...report.ranks].some(({ loaders }) =>
    loaders.some(loader => loader.workers.length > 0),
  );
  return (
    <>
      <section aria-label="Progress">
        {position(report.progress)}
        <Timeline
          label="Loss"
          points={points}
          pick={point => point.loss}
          scale={fitted}
          format={loss}
        />
      </section>
      <section aria-label="Data">
        <Loaders {...report} />
      </section>
      {report.ranks.map(rank => (
        <section key={`${rank.name} ${rank.pid}`}>
          <h3>
            {rank.name}: {rank.doing}
          </h3>
          {position(rank.progress)}
          <Loaders {...rank} />
        </section>
      ))}
      {hasWorkers && <Legend />}
      <section aria-label="Speed and memory">
        {points.some(point => point.rate > 0) && (
          <Timeline
            label="Throughput"
            points={points}
            pick={point => point.rate}
            scale={fromZero}
            format={rate}
            tick={value => (value ? `${Number(value.toPrecision(1))}/s` : '0')}
          />
        )}
        <MemoryTimeline label="Memory, with workers" points={points} pick={point => point.rss} />
      </section>
    </>
  );
}
