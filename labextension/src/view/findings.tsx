import * as React from 'react';

import { Finding, Status } from '../api';
import { verdictOf, VERDICTS } from '../words';

const SEVERITIES = {
  error: '✕ Error',
  warning: '▲ Warning',
  note: 'Note',
  unknown: '? Unknown severity',
};

export function VerdictMark({ status }: { status: Status }): JSX.Element {
  const state = verdictOf(status);
  return (
    <span className="nbg-verdict" data-state={state}>
      <span aria-hidden="true">{VERDICTS[state].mark}</span> {VERDICTS[state].word}
    </span>
  );
}

export function Findings({ findings }: { findings: Finding[] }): JSX.Element {
  return (
    <>
      {findings.map(finding => (
        <article key={finding.code} className="nbg-finding" data-severity={finding.severity}>
          <div className="nbg-quiet">
            {SEVERITIES[finding.severity]} · <code>{finding.code}</code>
          </div>
          <h4>{finding.title}</h4>
          {finding.explanation && <p>{finding.explanation}</p>}
          <ul>
            {finding.evidence.map((line, index) => (
              <li key={index}>{line}</li>
            ))}
          </ul>
          <ol>
            {finding.fixes.map((fix, index) => (
              <li key={index}>
                {fix.summary}
                {fix.code && <pre>{fix.code}</pre>}
              </li>
            ))}
          </ol>
        </article>
      ))}
    </>
  );
}
