import { CommandRegistry } from '@lumino/commands';
import * as React from 'react';

import { Detail, isRunning, Status } from '../api';
import { Cards } from '../cards';
import { COMMANDS } from '../commands';
import { Monitor } from '../monitor';
import { duration, lastSignOfLife } from '../words';
import { Figures } from './figures';
import { Findings } from './findings';
import { Gpus } from './gpus';
import { sentence, VerdictMark } from './verdict';

const STALE_S = 3;
const ACTIONS = [
  COMMANDS.stop,
  COMMANDS.recover,
  COMMANDS.stacks,
  COMMANDS.why,
  COMMANDS.goToCell,
  COMMANDS.copy,
];
const CELL_FATES = {
  same: '',
  changed: 'The cell has changed: its text is not the text that ran.',
  gone: 'The cell that was running cannot be found in the notebook. It may have been changed or deleted.',
};

interface Props {
  monitor: Monitor;
  commands: CommandRegistry;
  cards: Cards;
}

function Actions({ ids, monitor, commands }: Props & { ids: string[] }): JSX.Element {
  const args = { kernel: monitor.followed };
  return (
    <div className="nbg-commands">
      {ids
        .filter(id => commands.isEnabled(id, args))
        .map(id => (
          <button key={id} className="nbg-button" onClick={() => void commands.execute(id, args)}>
            {commands.label(id, args)}
          </button>
        ))}
    </div>
  );
}

function Result(props: Props): JSX.Element {
  const { monitor } = props;
  const outcome = monitor.outcomeOf(monitor.followed);
  return (
    <div aria-live="polite">
      {outcome && (
        <div className="nbg-outcome">
          <div className="nbg-row">
            <span className="nbg-where">{outcome.message}</span>
            <button
              className="nbg-close"
              aria-label="Close this result"
              onClick={() => monitor.tell(monitor.followed, null)}
            >
              ✕
            </button>
          </div>
          {outcome.offerRestart && (
            <Actions ids={[COMMANDS.interrupt, COMMANDS.restart]} {...props} />
          )}
          <Findings findings={outcome.findings ?? []} />
          {outcome.stacks && <pre tabIndex={0}>{outcome.stacks}</pre>}
        </div>
      )}
    </div>
  );
}

function CellFate({ death, cards }: { death: Status; cards: Cards }): JSX.Element | null {
  const words = CELL_FATES[cards.fateOfCell(death.run)];
  return words ? <p>{words}</p> : null;
}

/** A death stays until it is dismissed, though the new kernel is already at work. */
function EarlierDeath({ death, ...props }: Props & { death: Status }): JSX.Element {
  const { cards, monitor } = props;
  return (
    <section>
      <details open={cards.fateOfCell(death.run) === 'gone'}>
        <summary>
          The kernel before this one died at {lastSignOfLife(death, monitor.heardAt)}
        </summary>
        <CellFate death={death} cards={cards} />
        <Findings findings={death.findings} />
        <Actions ids={[COMMANDS.dismiss]} {...props} />
      </details>
    </section>
  );
}

function Followed({ detail, ...props }: Props & { detail: Detail }): JSX.Element {
  const { monitor } = props;
  const { report, timeline: points } = detail;
  const age = detail.age + (monitor.trouble ? monitor.age : 0);
  const isOld = !isRunning(detail) || age >= STALE_S || Boolean(monitor.trouble);
  const isDead = detail.state === 'died';
  return (
    <>
      <header>
        <h3 className="nbg-quiet">{monitor.nameOf(detail.kernel_id)}</h3>
        <div className="nbg-headline" role="status">
          <VerdictMark status={detail} monitor={monitor} />
        </div>
        <p className="nbg-quiet">{sentence({ status: detail, monitor })}</p>
        {isDead && <CellFate death={detail} cards={props.cards} />}
        {isRunning(detail) && !monitor.trouble && report?.where && (
          <p className="nbg-where">{report.where}</p>
        )}
        {report?.checkpoint && (
          <p className="nbg-quiet">
            {report.checkpoint.at
              ? `The last checkpoint, at ${report.checkpoint.place}, is ${duration(report.checkpoint.age + age)} old.`
              : 'There is no checkpoint yet.'}
          </p>
        )}
        <Actions ids={isDead ? [...ACTIONS, COMMANDS.dismiss] : ACTIONS} {...props} />
      </header>
      <Result {...props} />
      <Findings findings={detail.findings} />
      {report?.notices.map(notice => (
        <p key={notice} className="nbg-quiet">
          {notice}
        </p>
      ))}
      {detail.earlier_death && <EarlierDeath death={detail.earlier_death} {...props} />}
      {report && (
        <div className={isOld ? 'nbg-stale' : undefined}>
          {isOld && (report.loaders.length > 0 || points.length > 1) && (
            <p className="nbg-age">The figures below are {duration(age)} old.</p>
          )}
          <Figures report={report} points={points} isOld={isOld} />
          {!detail.has_no_gpu && <Gpus report={report} points={points} />}
        </div>
      )}
      {detail.output && (
        <section>
          <details>
            <summary>Hidden output</summary>
            <pre tabIndex={0}>{detail.output}</pre>
          </details>
        </section>
      )}
    </>
  );
}

export function Sidebar(props: Props): JSX.Element {
  const { monitor } = props;
  const others = monitor.kernels.filter(kernel => kernel.kernel_id !== monitor.followed);
  return (
    <>
      <h2>nbguard</h2>
      {monitor.trouble && (
        <p role="alert" className="nbg-trouble">
          {monitor.trouble}
        </p>
      )}
      {monitor.detail && <Followed detail={monitor.detail} {...props} />}
      {!monitor.detail && !monitor.trouble && (
        <header className="nbg-quiet">Open a notebook with a running kernel.</header>
      )}
      {others.length > 0 && (
        <section>
          <h3>Other kernels</h3>
          {others.map(other => (
            <button
              key={other.kernel_id}
              className="nbg-kernel nbg-row"
              onClick={() => monitor.choose(other.kernel_id)}
            >
              <span>{monitor.nameOf(other.kernel_id)}</span>
              <VerdictMark status={other} monitor={monitor} />
            </button>
          ))}
        </section>
      )}
      {props.commands.isEnabled(COMMANDS.allowNotifications) && (
        <section>
          <p className="nbg-quiet">
            This browser can tell you when a long cell ends, hangs or dies while the page is hidden.
          </p>
          <button
            className="nbg-button"
            onClick={() => void props.commands.execute(COMMANDS.allowNotifications)}
          >
            {props.commands.label(COMMANDS.allowNotifications)}
          </button>
        </section>
      )}
    </>
  );
}
