// One record: as a card in a page, and large in a dialog.

import { el, problem } from "./dom.js";
import { counted, grouped, shapeText, sizeText } from "./format.js";
import { go, join, link, varied } from "./route.js";
import { shapesIn } from "./shapes.js";
import { isMedia, shownValue } from "./values.js";
import { zoomable } from "./zoom.js";

const MASK_NAME = /mask|(^|[^a-z])seg(s|map|ment\w*)?($|[^a-z])|annotation|label_?map/i;
const CARD_FIELDS = 6;
const CARD_MEDIA = 4;

/** Sorts the values of a record, which lies at `path`, by how they are shown. */
export function arranged(record, path) {
  const cells = record.cells.map((cell) => ({ ...cell, path: join(path, cell.path) }));
  const pictures = cells.filter((cell) => cell.kind === "image");
  let masks = pictures.filter((cell) => cell.mask || MASK_NAME.test(cell.column));
  if (masks.length === pictures.length) masks = masks.filter((cell) => cell.mask);
  if (masks.length === pictures.length) masks = [];
  return {
    ...record,
    cells,
    masks,
    shapes: pictures.length ? shapesIn(cells) : [],
    media: cells.filter((cell) => isMedia(cell) && !masks.includes(cell)),
    fields: cells.filter((cell) => !isMedia(cell)),
  };
}

/** In a sequence, each picture has the mask of its own place. */
function medium(record, cell, options) {
  const masks = record.masks.filter(
    (mask) => mask.item == null || cell.item == null || mask.item === cell.item,
  );
  return shownValue(cell, { ...options, masks, shapes: record.shapes });
}

const nameOf = (cell) => (cell.item == null ? cell.column : `${cell.column}[${cell.item}]`);

export function titleOf({ position, number, key }) {
  const origin =
    key ?? (number != null && number !== position ? `record ${grouped(number)}` : null);
  return [
    el("b", {}, grouped(position)),
    origin != null && origin !== `${position}` && el("span.faint", {}, origin),
  ];
}

/** A click anywhere but on a player follows `href`, unless it has selected text. */
export const opener = (href) => (event) => {
  if (
    event.ctrlKey ||
    event.metaKey ||
    event.target.closest("audio, video, .wave") ||
    `${getSelection()}`
  )
    return;
  event.preventDefault();
  go(href());
};

/** What is drawn on the picture need not be spelt out under it. */
function shapeCount(record, cell) {
  const count = record.shapes.length && shapesIn([cell]).length;
  return count && el("span.faint", {}, counted(count, "shape"));
}

/** The columns in `options.marked` come first, and stand out. */
export function card(record, options, href = () => varied({ open: record.position })) {
  const isMarked = (cell) =>
    options.marked?.some((name) => `${cell.column}/`.startsWith(`${name}/`)) ?? false;
  const first = (cells, most) =>
    cells.toSorted((a, b) => isMarked(b) - isMarked(a) || !!a.item - !!b.item).slice(0, most);
  const [media, fields] = [first(record.media, CARD_MEDIA), first(record.fields, CARD_FIELDS)];
  const hidden = record.media.length + record.fields.length - media.length - fields.length;
  return el(
    "article.card",
    { onclick: opener(href) },
    el(
      "a.title",
      { href: href(), id: !options.marked && `record-${record.position}` },
      titleOf(record),
    ),
    media.length > 0 &&
      el(
        "div.media",
        {},
        media.map((cell) => medium(record, cell, options)),
      ),
    record.error && problem(record.error),
    el(
      "dl",
      {},
      fields.map((cell) => [
        el("dt", { title: nameOf(cell) }, nameOf(cell)),
        el(
          isMarked(cell) ? "dd.marked" : "dd",
          {},
          (!isMarked(cell) && shapeCount(record, cell)) || shownValue(cell, options),
        ),
      ]),
    ),
    hidden > 0 && el("p.faint.more", {}, "and more"),
  );
}

/** `chosen` is the number of the medium that fills the stage. */
export function enlarged(record, chosen, choose, options) {
  const all = [...record.media, ...record.masks];
  const staged = all[chosen] ?? all[0];
  const large = { ...options, large: true };
  const shown =
    staged &&
    (record.masks.includes(staged)
      ? shownValue(staged, { ...large, asMask: true })
      : medium(record, staged, large));
  const thumbnail = (cell) =>
    all.length > 1 &&
    el(
      "button.thumbnail",
      {
        id: `show-${all.indexOf(cell)}`,
        title: nameOf(cell),
        "aria-label": `Show ${nameOf(cell)}`,
        "aria-pressed": `${cell === staged}`,
        onclick: () => choose(all.indexOf(cell)),
      },
      ["image", "svg"].includes(cell.kind)
        ? shownValue(cell, { ...options, asMask: record.masks.includes(cell) })
        : cell.kind,
    );

  function entry(column) {
    const cells = record.cells.filter((cell) => cell.column === column);
    const { path, items, shape, dtype, size } = cells[0];
    const note =
      items == null
        ? shape
          ? `${dtype} ${shapeText(shape)}`
          : sizeText(size)
        : `${cells.length < items ? `the first ${cells.length} of ` : ""}${counted(items, "item")}`;
    return [
      el(
        "dt",
        {},
        el("a", { href: link(items == null ? path : join(path, "..")) }, column),
        el("span.faint", {}, note),
      ),
      el(
        "dd",
        {},
        cells.map((cell) => (isMedia(cell) ? thumbnail(cell) : shownValue(cell, large))),
      ),
    ];
  }

  const columns = new Set([...all, ...record.cells].map((cell) => cell.column));
  return el(
    "div.enlarged",
    {},
    staged &&
      (staged.kind === "image"
        ? zoomable(shown, options.signal)
        : el("div.stage.still", {}, shown)),
    el("dl", {}, record.error && problem(record.error), [...columns].map(entry)),
  );
}
