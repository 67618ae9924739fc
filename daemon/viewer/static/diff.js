// The rows that were added, removed and changed between two versions.

import { ask } from "./api.js";
import { el } from "./dom.js";
import { grouped } from "./format.js";
import { heading } from "./heading.js";
import { bindArrows } from "./keys.js";
import { bindOverlays, overlayControls } from "./overlays.js";
import { pager } from "./pager.js";
import { arranged, card } from "./record.js";
import { link, whole } from "./route.js";
import { versionBar, versionPath } from "./versions.js";

const COUNT = 24;

export async function diffScreen(screen) {
  const { path, params, about, signal } = screen;
  const start = whole(params.start, 0);
  const { from, changes, counts, total } = await ask(
    "diff",
    path,
    { from: params.from, start, count: COUNT },
    signal,
  );
  const shown = [];

  function side(record, version, marked) {
    if (!record) return null;
    const place = versionPath(about, version);
    shown.push(arranged({ ...record, key: `in ${version}` }, place));
    const href = () => link(place, { start: record.position, open: record.position });
    return card(shown.at(-1), { signal, marked, boxFormat: params.boxes }, href);
  }

  const rows = changes.map(({ change, key, columns, ...sides }) =>
    el(
      `section.change.${change}`,
      {},
      el(
        "h2",
        {},
        el("span.badge", {}, change),
        el("span.key", { title: key }, key),
        el("span.faint", {}, columns.join(", ")),
      ),
      side(sides.old, from, columns),
      side(sides.new, about.info.version, columns),
    ),
  );
  const tally = ["added", "removed", "changed"].map((change) =>
    el(
      `span.${change}`,
      {},
      el("span.badge", {}, `${grouped(counts[change] ?? 0)}${total === null ? "+" : ""} ${change}`),
    ),
  );
  bindOverlays(signal);
  bindArrows("a.title", signal);
  return {
    view: [
      heading(
        screen,
        `From ${from} to ${about.info.version}`,
        tally,
        overlayControls(shown, "page"),
        pager({ start, count: COUNT, total, signal }),
      ),
      versionBar(screen),
      total === 0 ? el("p.empty", {}, "They have the same rows.") : el("div.cards", {}, rows),
    ],
  };
}
