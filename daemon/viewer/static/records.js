// A page of a record dataset, and the dialog that shows one record.

import { ask } from "./api.js";
import { diffScreen } from "./diff.js";
import { choice, el, put, table, tellIn } from "./dom.js";
import { counted } from "./format.js";
import { heading, reference } from "./heading.js";
import { bindArrows, bindKeys } from "./keys.js";
import { bindOverlays, overlayControls } from "./overlays.js";
import { pager } from "./pager.js";
import { copyPath, showPath } from "./pathbar.js";
import { arranged, card, enlarged, opener, titleOf } from "./record.js";
import { go, join, varied, whole } from "./route.js";
import { shownValue } from "./values.js";
import { versionBar } from "./versions.js";

const COUNTS = [24, 48, 96, 192];
const TABLE_COLUMNS = 30;

export async function recordsScreen(screen) {
  const { path, params, about, signal } = screen;
  if (about.versions && params.from) return diffScreen(screen);
  const total = about.info.length;
  const count = whole(params.count, COUNTS[0], 2, COUNTS.at(-1));
  const start = whole(params.start, 0, 0, Math.max(0, total - 1));
  const records = (await ask("records", path, { start, count }, signal)).records.map((each) =>
    arranged(each, path),
  );
  const pagePath =
    records.length === total ? path : join(path, `slice=${start}:${start + records.length}`);
  const options = { signal, boxFormat: params.boxes };
  const detail = recordDialog(path, total, options);
  const sizes = choice(
    "count",
    COUNTS.map((each) => [each, `${each} a page`]),
    count,
    (each) => go(varied({ count: each })),
  );
  sizes.setAttribute("aria-label", "Records in a page");
  bindOverlays(signal);
  bindArrows("a.title", signal);
  return {
    view: [
      heading(
        screen,
        counted(total, "record"),
        overlayControls(records, "page"),
        total > COUNTS[0] && sizes,
        pager({ start, count, total, signal }),
      ),
      versionBar(screen),
      total ? laidOut(records, options) : el("p.empty", {}, "There are no records."),
      reference(screen),
      detail.dialog,
    ],
    update(wanted) {
      if (["start", "count", "boxes", "from"].some((name) => wanted[name] !== params[name]))
        return false;
      if (wanted.open == null || !total) showPath(pagePath);
      detail.show(total ? wanted : {});
      return true;
    },
  };
}

/** Records are shown as cards, unless a table can show all their values. */
function laidOut(records, options) {
  const columns = [
    ...new Set(records.flatMap((record) => record.cells.map((cell) => cell.column))),
  ];
  if (
    columns.length > TABLE_COLUMNS ||
    records.some((record) => record.error || record.media.length)
  ) {
    return el(
      "div.cards",
      {},
      records.map((record) => card(record, options)),
    );
  }
  const hrefOf =
    ({ position }) =>
    () =>
      varied({ open: position });
  const sheet = table(
    ["Record", ...columns],
    records.map((record) => [
      el("a.title", { href: hrefOf(record)(), id: `record-${record.position}` }, titleOf(record)),
      ...columns.map((column) =>
        record.cells
          .filter((cell) => cell.column === column)
          .map((cell) => shownValue(cell, options)),
      ),
    ]),
  );
  records.forEach((record, at) =>
    sheet.tBodies[0].rows[at].addEventListener("click", opener(hrefOf(record))),
  );
  return el("div.rows", {}, sheet);
}

function recordDialog(path, total, options) {
  const [title, controls, body] = [el("h2"), el("span.controls"), el("div.body")];
  let position, showing;
  const step = (by) => () => {
    if (!dialog.open) return false;
    if (position + by >= 0 && position + by < total)
      location.replace(varied({ open: position + by, show: null }));
  };
  const close = () => go(varied({ open: null, show: null }));
  const button = (text, label, onclick) =>
    el("button", { title: label, "aria-label": label, onclick }, text);
  const [code, copyButton] = [
    el("code"),
    button("Copy", "Copy the path", () => copyPath(copyButton)),
  ];
  const dialog = el(
    "dialog.record",
    {
      "aria-label": "Record",
      tabindex: -1,
      oncancel(event) {
        event.preventDefault();
        close();
      },
      onclick: (event) => event.target === dialog && close(),
    },
    el(
      "div.toolbar",
      {},
      title,
      code,
      copyButton,
      el("span.spacer"),
      controls,
      button("‹", "Previous record", step(-1)),
      button("›", "Next record", step(1)),
      button("×", "Close", close),
    ),
    body,
  );
  bindKeys({ n: step(1), ArrowRight: step(1), p: step(-1), ArrowLeft: step(-1) }, options.signal);

  async function load(chosen, signal) {
    const record = arranged(
      (await ask("records", path, { start: position, count: 1 }, signal)).records[0],
      path,
    );
    const focused = dialog.contains(document.activeElement) && document.activeElement.id;
    put(title, titleOf(record));
    put(controls, overlayControls([record], "record"));
    put(
      body,
      enlarged(record, chosen, (show) => location.replace(varied({ show })), {
        ...options,
        signal,
      }),
    );
    if (focused) (document.getElementById(focused) ?? dialog).focus();
  }

  function show(params) {
    showing?.abort();
    if (params.open == null) {
      dialog.close();
      put(body);
      return document.getElementById(`record-${position}`)?.focus();
    }
    position = whole(params.open, 0, 0, total - 1);
    put(code, join(path, `records/${position}`));
    showPath(code.textContent);
    if (!dialog.open) {
      put(title, titleOf({ position }));
      dialog.showModal();
      dialog.focus();
    }
    const signal = AbortSignal.any([options.signal, (showing = new AbortController()).signal]);
    load(whole(params.show, 0), signal).catch(tellIn(body));
  }

  return { dialog, show };
}
