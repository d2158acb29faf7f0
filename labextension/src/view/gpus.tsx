import * as React from 'react';

import { Gpu, Point, Report } from '../api';
import { size } from '../words';
import { MemoryTimeline, Timeline, toHundred } from './timeline';

/** A row for each reading that the driver gives. */
function readings(gpu: Gpu): [string, string][] {
  const {
    memory_used: used,
    memory_total: total,
    memory_ours: ours,
    power,
    power_limit: limit,
  } = gpu;
  const rows: [string, string | false][] = [
    ['Lost', gpu.lost],
    ['Busy', gpu.utilisation !== null && `${gpu.utilisation}%`],
    ['Memory', used !== null && total !== null && `${size(used)} of ${size(total)}`],
    ['This kernel', ours !== null && size(ours)],
    ['Others', ours !== null && used !== null && size(Math.max(0, used - ours))],
    ['Temperature', gpu.temperature !== null && `${gpu.temperature} °C`],
    ['Power', power !== null && `${Math.round(power)}${limit ? ` of ${Math.round(limit)}` : ''} W`],
    ['Held back by', gpu.throttles.join(', ')],
    ['ECC errors', gpu.ecc_errors !== null && String(gpu.ecc_errors)],
    ['Xid', gpu.xids.join(', ')],
  ];
  return rows.filter((row): row is [string, string] => Boolean(row[1]));
}

export function Gpus({ report, points }: { report: Report; points: Point[] }): JSX.Element | null {
  if (!report.gpus.length && !report.gpu_note) {
    return null;
  }
  return (
    <section aria-label="GPU">
      {!report.gpus.length && <h3>GPU</h3>}
      {report.gpus.map(gpu => (
        <div key={`${gpu.index} ${gpu.uuid}`} className="nbg-gpu">
          <h3>
            GPU {gpu.index}
            {gpu.name && `: ${gpu.name}`}
          </h3>
          {readings(gpu).map(([label, value]) => (
            <div key={label} className="nbg-row">
              <span className="nbg-quiet">{label}</span>
              <span data-tone={label === 'Lost' ? 'error' : undefined}>{value}</span>
            </div>
          ))}
          {gpu.unknown && <p className="nbg-quiet">{gpu.unknown}</p>}
        </div>
      ))}
      {report.gpu_note && <p className="nbg-quiet">{report.gpu_note}</p>}
      <Timeline
        label="GPU busy"
        points={points}
        pick={point => point.gpu_utilisation}
        scale={toHundred}
        format={value => `${value}%`}
      />
      <MemoryTimeline label="GPU memory" points={points} pick={point => point.gpu_memory} />
    </section>
  );
}
