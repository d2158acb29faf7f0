/** The panel at a cell's end. Its output also holds widgets, for front ends that lack this extension. */
import { IRenderMime } from '@jupyterlab/rendermime';
import { ReactWidget } from '@jupyterlab/ui-components';
import * as React from 'react';

import { Buttons, Headline, NewCell } from '../buttons';
import { answer } from '../clicks';

const MIME = 'application/vnd.nbguard.panel+json';
const SCHEMA = 1;

/** A panel from an older nbguard lacks the fields that are optional. */
interface Offers {
  schema: number;
  rerun: string;
  free: boolean;
  inserts: (NewCell & { label: string; recommended?: boolean })[];
  markdown: string;
  headline?: Headline;
  severity?: string;
  fix?: string;
  action?: string;
  kernel?: string;
}

interface ActionProps {
  label: string;
  act: (node: Element) => string | Promise<string>;
  primary?: boolean;
  /** It is hidden once the kernel that made it has gone. */
  needsKernel?: boolean;
}

function Action({ label, act, primary, needsKernel }: ActionProps): JSX.Element {
  const classes = [
    'nbguard-action',
    primary && 'nbguard-primary',
    needsKernel && 'nbguard-same-kernel',
  ];
  return (
    <button
      type="button"
      className={classes.filter(Boolean).join(' ')}
      onClick={({ currentTarget }) => void answer(currentTarget, () => act(currentTarget))}
    >
      {label}
    </button>
  );
}

function AboutRerun({ knowsKernel }: { knowsKernel: boolean }): JSX.Element {
  const repeats =
    'A rerun starts this cell from the top, so it repeats the training steps already done.';
  if (!knowsKernel) {
    return (
      <div className="nbguard-remark">
        {repeats} If the kernel has restarted, run the earlier cells first.
      </div>
    );
  }
  return (
    <>
      <div className="nbguard-remark nbguard-same-kernel">{repeats}</div>
      <div className="nbguard-remark nbguard-other-kernel">
        The kernel has restarted since this ran. Run the earlier cells first, and then the fixed
        cell.
      </div>
    </>
  );
}

function Panel({ offers, buttons }: { offers: Offers; buttons: Buttons }): JSX.Element {
  const { headline, kernel } = offers;
  const knowsKernel = Boolean(kernel);
  const rerunIsBest = Boolean(offers.rerun) && offers.action === 'workers-zero';
  const insert = (each: Offers['inserts'][number]) => (
    <Action
      key={each.label}
      label={each.label}
      act={node => buttons.insert(node, each, { kernel })}
      primary={each.recommended && !rerunIsBest}
    />
  );
  return (
    <div className="nbg-panel-frame" data-severity={offers.severity}>
      {headline && (
        <div>
          <b>{headline.title}</b> <code>[{headline.code}]</code>
        </div>
      )}
      {offers.fix && (
        <div>
          <b>Fix:</b> {offers.fix}
        </div>
      )}
      <div className={`nbguard-actions nbguard-kernel-${kernel ?? ''}`}>
        {offers.inserts.filter(each => each.recommended && !rerunIsBest).map(insert)}
        {offers.rerun && (
          <Action
            label="Rerun with num_workers=0"
            act={node => buttons.rerun(node, kernel, headline)}
            primary={rerunIsBest}
            needsKernel={knowsKernel}
          />
        )}
        {offers.free && (
          <Action
            label="Free GPU memory"
            act={node => buttons.free(node, kernel)}
            primary={offers.action === 'free-gpu'}
            needsKernel={knowsKernel}
          />
        )}
        {offers.inserts.filter(each => !each.recommended || rerunIsBest).map(insert)}
        <Action label="Show the diagnosis" act={node => buttons.showCard(node)} />
        <Action label="Copy the report" act={node => buttons.copy(node, offers.markdown)} />
        {offers.rerun && <AboutRerun knowsKernel={knowsKernel} />}
        <div className="nbguard-answer" aria-live="polite" />
      </div>
      <details>
        <summary>Report to paste in a forum (home paths and tokens removed)</summary>
        <textarea readOnly rows={12} aria-label="The report" value={offers.markdown} />
      </details>
    </div>
  );
}

class PanelOutput extends ReactWidget implements IRenderMime.IRenderer {
  private offers: Offers | null = null;

  constructor(private buttons: Buttons) {
    super();
    this.addClass('nbg-panel');
    this.addClass('mathjax_ignore');
  }

  async renderModel(model: IRenderMime.IMimeModel): Promise<void> {
    this.offers = model.data[MIME] as unknown as Offers;
    this.update();
  }

  render(): JSX.Element | null {
    if (this.offers && this.offers.schema !== SCHEMA) {
      return <p className="nbg-quiet">These buttons need a newer nbguard.</p>;
    }
    return this.offers && <Panel offers={this.offers} buttons={this.buttons} />;
  }
}

export function panelRenderer(buttons: Buttons): IRenderMime.IRendererFactory {
  return {
    safe: true,
    mimeTypes: [MIME],
    defaultRank: -100, // ahead of the widgets
    createRenderer: () => new PanelOutput(buttons),
  };
}
