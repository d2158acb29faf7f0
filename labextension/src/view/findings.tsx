import * as React from 'react';

import { Finding, Verdict } from '../api';
import { VERDICTS } from '../words';

const SEVERITIES = {
  error: '✕ Error',
  warning: '▲ Warning',
  note: 'Note',
  unknown: '? Unknown severity',
};

export function VerdictMark({ state }: { state: Verdict }): JSX.Element {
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
