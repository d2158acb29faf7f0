/** A finding: its headline, the user's own line, one fix, and then the rest. */
import { Clipboard } from '@jupyterlab/apputils';
import * as React from 'react';

import { Excerpt, Finding, Fix } from '../api';
import { Tone } from '../words';

const SEVERITIES: Record<Finding['severity'], { label: string; tone: Tone }> = {
  error: { label: '✕ Error', tone: 'error' },
  warning: { label: '▲ Warning', tone: 'warning' },
  note: { label: 'Note', tone: 'plain' },
  unknown: { label: '? Unknown severity', tone: 'plain' },
};

function OwnLines({ excerpt }: { excerpt: Excerpt }): JSX.Element {
  const indents = excerpt.lines.filter(line => line.trim()).map(line => line.search(/\S/));
  const shared = Math.min(...indents); // the sidebar is too narrow to spend room on it
  return (
    <figure className="nbg-excerpt">
      <figcaption className="nbg-quiet">{excerpt.place}</figcaption>
      {excerpt.lines.map((line, index) => {
        const number = excerpt.first_line + index;
        const Line = number === excerpt.line ? 'mark' : 'div';
        return (
          <Line key={number} className="nbg-line">
            <span aria-hidden="true">{number}</span>
            <code>{line.slice(shared)}</code>
          </Line>
        );
      })}
    </figure>
  );
}

function FixWords({ fix }: { fix: Fix }): JSX.Element {
  return (
    <>
      <p>{fix.summary}</p>
      {fix.code && <pre tabIndex={0}>{fix.code}</pre>}
    </>
  );
}

function Recommended({ fix }: { fix: Fix }): JSX.Element {
  const [copied, setCopied] = React.useState('');
  const copy = ({ currentTarget }: React.MouseEvent<HTMLElement>) => {
    Clipboard.copyToSystem(fix.code);
    currentTarget.focus();
    setCopied(fix.code);
  };
  return (
    <div className="nbg-fix">
      <h5>{fix.follows ? 'And' : 'What to do'}</h5>
      <FixWords fix={fix} />
      {fix.code && (
        <div className="nbg-commands">
          <button className="nbg-button" aria-live="polite" onClick={copy}>
            {copied === fix.code ? 'Copied' : 'Copy the code'}
          </button>
        </div>
      )}
    </div>
  );
}

function OneFinding({ finding }: { finding: Finding }): JSX.Element {
  const { severity, excerpt, explanation, evidence } = finding;
  const { label, tone } = SEVERITIES[severity];
  const isAlarm = severity !== 'note';
  const steps = finding.fixes.filter((fix, index) => index === 0 || fix.follows);
  const others = finding.fixes.filter(fix => !steps.includes(fix));
  return (
    <article className="nbg-finding" data-severity={severity}>
      <div className="nbg-row nbg-small">
        <b data-tone={tone}>{label}</b>
        <code className="nbg-quiet">{finding.code}</code>
      </div>
      <h4>{finding.title}</h4>
      {excerpt && <OwnLines excerpt={excerpt} />}
      {steps.map((fix, index) => (
        <Recommended key={index} fix={fix} />
      ))}
      {others.length > 0 && (
        <details className="nbg-quiet">
          <summary>{others.length > 1 ? `${others.length} other fixes` : 'Another fix'}</summary>
          <ul>
            {others.map((fix, index) => (
              <li key={index}>
                <FixWords fix={fix} />
              </li>
            ))}
          </ul>
        </details>
      )}
      {(explanation || evidence.length > 0) && (
        // With no line to show above, only the evidence says where it happened.
        <details className="nbg-quiet" open={isAlarm && !excerpt}>
          <summary>Evidence</summary>
          {explanation && <p>{explanation}</p>}
          <ul className="nbg-small">
            {evidence.map((line, index) => (
              <li key={index}>{line}</li>
            ))}
          </ul>
        </details>
      )}
    </article>
  );
}

export function Findings({ findings }: { findings: Finding[] }): JSX.Element {
  return (
    <>
      {findings.map(finding => (
        <OneFinding key={finding.code} finding={finding} />
      ))}
    </>
  );
}
