/** Handle the buttons in a card's HTML. Each says in its value what it does, and to which fix. */
import { Buttons, Headline } from './buttons';
import { CellChange } from './changes';

type Order =
  | { does: 'copy'; text: string }
  | { does: 'free'; run: string }
  | { does: 'rerun'; run: string; finding: string }
  | { does: 'insert'; run: string; finding: string; fix: number };

/** The parts of a report that its buttons need. An older report lacks those that are optional. */
export interface CardReport {
  run?: string;
  kernel?: string;
  cell_id?: string;
  retold?: boolean;
  findings: (Headline & { fixes: { code: string; cell: string; change?: CellChange | null }[] })[];
}

export function handleClicks(buttons: Buttons): void {
  // Both come before Lab's own handlers. Those would ask before Stop in an untrusted notebook, and
  // would take Enter to mean "edit this cell".
  window.addEventListener('click', event => onClick(event, buttons), true);
  window.addEventListener('keydown', onKey, true);
}

/** Show what the work returns or throws, in the line under the button's row. */
export async function answer(button: Element, work: () => string | Promise<string>): Promise<void> {
  const line = button.closest('.nbguard-actions')?.querySelector('.nbguard-answer');
  if (!line || button.ariaBusy === 'true') {
    return;
  }
  line.setAttribute('aria-live', 'polite'); // an untrusted notebook has lost it
  line.textContent = '';
  button.ariaBusy = 'true';
  try {
    line.textContent = await work();
  } catch (error) {
    line.textContent = (error as Error).message;
  } finally {
    button.ariaBusy = null;
  }
}

function closest(event: Event, selector: string): HTMLButtonElement | null {
  return event.target instanceof Element ? event.target.closest(selector) : null;
}

function onKey(event: KeyboardEvent): void {
  const hasModifier = event.shiftKey || event.ctrlKey || event.altKey || event.metaKey;
  const presses = ['Enter', ' '].includes(event.key) && !hasModifier;
  if (
    presses &&
    closest(event, '.nbguard-action, .nbguard-stop, .nbguard summary, .nbg-panel summary')
  ) {
    event.stopPropagation();
  }
}

function onClick(event: MouseEvent, buttons: Buttons): void {
  const stop = closest(event, '.nbguard-stop');
  if (stop && buttons.stop(stop)) {
    event.stopPropagation();
  }
  const button = closest(event, 'button.nbguard-action[value]');
  if (button) {
    void answer(button, () => obey(JSON.parse(button.value), button, buttons));
  }
}

function obey(order: Order, button: Element, buttons: Buttons): string | Promise<string> {
  if (order.does === 'copy') {
    return buttons.copy(button, order.text);
  }
  const report = buttons.reportOf(button, order.run);
  if (order.does === 'free') {
    return buttons.free(button, report.kernel);
  }
  const finding = report.findings.find(each => each.code === order.finding);
  if (finding && order.does === 'rerun') {
    return buttons.rerun(button, report.kernel, { code: finding.code, title: finding.title });
  }
  const fix = order.does === 'insert' && finding?.fixes[order.fix];
  if (!fix) {
    throw new Error('This button does not fit the report in this cell. Run the cell again.');
  }
  return buttons.insert(button, { source: fix.cell || fix.code, change: fix.change }, report);
}
