/** Apply a fix to a cell as it is now. `nbguard/model/cell_change.py` does the same to it as it ran. */

const MAGIC = '%%guarded_train';
const WORD = /(?:[^\s"']|"[^"]*"|'[^']*'|["'])+/g;

export interface CellChange {
  flags: string;
  drops: string[];
  old: string;
  new: string;
}

/** Throws an error that is fit to show, if there is nothing to change. */
export function changed(source: string, change: CellChange): string {
  let lines = source.split('\n');
  if (change.old) {
    lines = withLine(lines, change);
  }
  let at = indexOfMagic(lines);
  if (at < 0) {
    at = 0;
    lines.unshift(MAGIC);
  }
  if (change.flags) {
    lines[at] = withFlags(lines[at] ?? MAGIC, change);
  }
  return lines.join('\n');
}

function withLine(lines: string[], change: CellChange): string[] {
  const has = (wanted: string) => lines.some(line => line.trim() === wanted);
  if (has(change.old)) {
    return lines.map(line =>
      line.trim() === change.old ? line.replace(change.old, () => change.new) : line,
    );
  }
  if (has(change.new)) {
    throw new Error('The cell has this fix already. Run it again.');
  }
  throw new Error(
    `Nothing was inserted, because the cell no longer has this line: ${change.old}\n` +
      `The fix would have changed it to: ${change.new}`,
  );
}

/** The new flags go where the first dropped one was, or else after the others. */
function withFlags(line: string, { flags, drops }: CellChange): string {
  const end = line.indexOf(MAGIC) + MAGIC.length;
  const rest = line.slice(end);
  const words = [];
  let comment = '';
  let isDropped = false;
  let isPlaced = false;
  for (const { 0: word, index } of rest.matchAll(WORD)) {
    if (word.startsWith('#')) {
      comment = `  ${rest.slice(index)}`;
      break;
    }
    const [name = ''] = word.replace(/^[–—]/, '--').split('=');
    if (name.startsWith('--')) {
      isDropped = drops.includes(name); // and so is the value after it
    }
    if (!isDropped) {
      words.push(word);
    } else if (!isPlaced) {
      words.push(flags);
      isPlaced = true;
    }
  }
  if (!isPlaced) {
    words.push(flags);
  }
  return `${line.slice(0, end)} ${words.join(' ')}${comment}`;
}

/** Only blank lines and other cell magics can be above it. */
function indexOfMagic(lines: string[]): number {
  for (const [index, line] of lines.entries()) {
    const [first] = line.trim().split(/\s+/);
    if (first === MAGIC) {
      return index;
    }
    if (first && !first.startsWith('%%')) {
      break;
    }
  }
  return -1;
}
