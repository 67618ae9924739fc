// Moving through pages. `total` is null while the end has not been seen.

import { el } from "./dom.js";
import { grouped } from "./format.js";
import { bindKeys } from "./keys.js";
import { go, varied, whole } from "./route.js";

export function pager({ start, count, total, signal }) {
  if (!start && total !== null && total <= count) return null;
  const last = total === null ? null : Math.max(0, Math.ceil(total / count) - 1) * count;
  const stop = Math.min(start + count, total ?? Infinity);
  const to = (place) => go(varied({ start: place || null, open: null }));
  const button = (id, text, title, place, disabled) =>
    el("button", { id, title, "aria-label": title, disabled, onclick: () => to(place) }, text);
  const previous = button("previous", "‹", "Previous page", Math.max(0, start - count), !start);
  const next = button("next", "›", "Next page", stop, stop === total);
  const press = (which) => () => !document.querySelector("dialog[open]") && which.click();
  bindKeys({ n: press(next), p: press(previous) }, signal);
  const jump = el("input", {
    id: "start",
    value: grouped(start),
    inputmode: "numeric",
    "aria-label": "Start at",
    size: grouped(total ?? stop).length,
    onchange: () => to(whole(jump.value.replace(/[\s,_]/g, ""), start, 0, (total ?? Infinity) - 1)),
  });
  return el(
    "div.pager",
    {},
    button("first", "«", "First page", 0, !start),
    previous,
    jump,
    el("span.faint", {}, `to ${grouped(Math.max(start, stop - 1))}`),
    next,
    last !== null && button("last", "»", "Last page", last, stop === total),
  );
}
