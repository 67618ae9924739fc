// Finding boxes, outlines and run-length masks in a record's values, as the usual tools write them.

import { runsOf } from "./runs.js";

export const BOX_FORMATS = [
  ["xywh", "x, y, width, height"],
  ["xyxy", "x₁, y₁, x₂, y₂"],
  ["yxyx", "y₁, x₁, y₂, x₂"],
  ["cxcywh", "centre, width, height"],
];
const MOST = 2000;
const BOX_NAME = /(^|[^a-z]|b|bounding)box(es)?($|[^a-z])/i;
const OUTLINE_NAME = /segmentation|polygon/i;
const LABEL_NAMES = [
  "label",
  "labels",
  "name",
  "category",
  "categories",
  "category_id",
  "class",
  "classes",
];
const NAMED_BOXES = [
  ["xywh", "x", "y", "width", "height"],
  ["xywh", "x", "y", "w", "h"],
  ["xywh", "left", "top", "width", "height"],
  ["xyxy", "xmin", "ymin", "xmax", "ymax"],
  ["xyxy", "x1", "y1", "x2", "y2"],
];

const areNumbers = (list) => Array.isArray(list) && list.length > 0 && list.every(Number.isFinite);
const arePoints = (list) =>
  Array.isArray(list) &&
  list.length > 0 &&
  list.every((each) => areNumbers(each) && each.length === 2);
const isLabel = (value) => typeof value === "string" || typeof value === "number";

/**
 * Each is {box, format, label}, {points, closed, label} or {runs, size}. A bare list of four has
 * no format.
 */
export function shapesIn(cells) {
  const record = Object.create(null);
  for (const { column, item, kind, text, cut } of cells) {
    // Columns such as image/object/bbox/xmin belong together.
    const [, group, name] = /^(?:(.*)\/)?(.*)$/s.exec(column);
    const isWanted = kind === "text" && !cut && (name === "counts" || LABEL_NAMES.includes(name));
    if (kind !== "json" && !isWanted) continue;
    const value = kind === "json" ? JSON.parse(text) : text;
    const home = group ? (record[`${group}/`] ??= Object.create(null)) : record;
    if (item == null) home[name] = value;
    else (home[name] ??= []).push(value);
  }
  const found = [];
  for (const shape of search(record, "")) if (found.push(shape) === MOST) break;
  return found;
}

/** `label` is that of the object around `value`: one for all of it, or a list with one for each. */
function* search(value, name, label) {
  const labelAt = (at) => (Array.isArray(label) ? label[at] : label);
  if (areNumbers(value)) {
    if (value.length === 4 && BOX_NAME.test(name)) {
      yield { box: value, format: /cxcywh|xywh|xyxy|yxyx/.exec(name)?.[0], label: labelAt(0) };
    } else if (value.length >= 6 && value.length % 2 === 0 && OUTLINE_NAME.test(name)) {
      yield {
        points: value.flatMap((x, at) => (at % 2 ? [] : [[x, value[at + 1]]])),
        closed: true,
      };
    }
  } else if (arePoints(value) && OUTLINE_NAME.test(name)) {
    yield { points: value, closed: true, label: labelAt(0) };
  } else if (Array.isArray(value)) {
    for (const [at, item] of value.entries()) yield* search(item, name, labelAt(at));
  } else if (value && typeof value === "object") {
    const runs = runsOf(value);
    if (runs) return yield { runs, size: value.size };
    label = LABEL_NAMES.map((key) => value[key]).find((each) => each != null) ?? label;
    for (const [format, ...keys] of NAMED_BOXES) {
      const sides = keys.map((key) => [value[key]].flat());
      if (!sides.every((side) => areNumbers(side) && side.length === sides[0].length)) continue;
      for (const at of sides[0].keys())
        yield { box: sides.map((side) => side[at]), format, label: labelAt(at) };
      return;
    }
    if (arePoints(value.points))
      yield { points: value.points, closed: value.closed !== false, label };
    else for (const [key, item] of Object.entries(value)) yield* search(item, key, label);
  }
}

/** In pixels. A box whose numbers all lie between 0 and 1 is in fractions of the picture. */
export function outline(shape, boxFormat, width, height) {
  const label = isLabel(shape.label) ? shape.label : null;
  if (!shape.box) return { ...shape, label };
  const [a, b, c, d] = shape.box;
  const [left, top, right, bottom] = {
    xyxy: [a, b, c, d],
    yxyx: [b, a, d, c],
    cxcywh: [a - c / 2, b - d / 2, a + c / 2, b + d / 2],
  }[shape.format ?? boxFormat] ?? [a, b, a + c, b + d];
  const [across, down] = shape.box.every((number) => number <= 1) ? [width, height] : [1, 1];
  const corners = [
    [left, top],
    [right, top],
    [right, bottom],
    [left, bottom],
  ];
  return { points: corners.map(([x, y]) => [x * across, y * down]), closed: true, label };
}
