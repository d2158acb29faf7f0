/** The panel under a card. Its output also holds widgets, for front ends that lack this extension. */
import { Clipboard } from '@jupyterlab/apputils';
import { IRenderMime } from '@jupyterlab/rendermime';
import { ReactWidget } from '@jupyterlab/ui-components';
import * as React from 'react';

import { Buttons } from '../buttons';

const MIME = 'application/vnd.nbguard.panel+json';
const SCHEMA = 1;

interface Offers {
  schema: number;
  rerun: string;
  free: boolean;
  inserts: { label: string; source: string }[];
  markdown: string;
}

function Panel({ offers, buttons }: { offers: Offers; buttons: Buttons }): JSX.Element {
  const [said, say] = React.useState('');
  const button = (label: string, act: (node: Node) => unknown) => (
    <button
      key={label}
      className="nbg-button"
      onClick={async ({ currentTarget }) => {
        try {
          say(String((await act(currentTarget)) ?? ''));
        } catch (error) {
          say((error as Error).message);
        }
      }}
    >
      {label}
    </button>
  );
  const copy = () => {
    Clipboard.copyToSystem(offers.markdown);
    return 'Copied as Markdown, without home paths and tokens.';
  };
  return (
    <>
      {offers.rerun && (
        <div className="nbg-actions">
          {button('Rerun with num_workers=0', node => buttons.rerun(node))}
          <span className="nbg-quiet">
            A rerun starts this cell from the top, so it repeats the training steps already done.
          </span>
        </div>
      )}
      <div className="nbg-actions">
        {offers.free && button('Free GPU memory', node => buttons.free(node))}
        {offers.inserts.map(each => button(each.label, node => buttons.insert(node, each.source)))}
        {button('Copy the report', copy)}
      </div>
      <div className="nbg-where" aria-live="polite">
        {said}
      </div>
      <details>
        <summary>Report to paste in a forum (home paths and tokens removed)</summary>
        <textarea readOnly rows={12} aria-label="The report" value={offers.markdown} />
      </details>
    </>
  );
}

class PanelOutput extends ReactWidget implements IRenderMime.IRenderer {
  private offers: Offers | null = null;

  constructor(private buttons: Buttons) {
    super();
    this.addClass('nbg-panel');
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
