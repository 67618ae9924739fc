// A folder of the bucket, or a group.

import { ask } from "./api.js";
import { el, problem, table } from "./dom.js";
import { counted, sizeText, timeText } from "./format.js";
import { heading, reference } from "./heading.js";
import { bindArrows } from "./keys.js";
import { pager } from "./pager.js";
import { join, link, whole } from "./route.js";

const COUNT = 200;

export async function folderScreen(screen) {
  const { path, params, signal } = screen;
  const start = whole(params.start, 0);
  let page;
  try {
    page = await ask("entries", path, { start, count: COUNT }, signal);
  } catch (error) {
    // A folder that cannot be listed may still be entered with `@`.
    return { view: [heading(screen, "Folder"), problem(error.message)] };
  }
  const { entries, total } = page;
  const row = ({ name, size, modified }) => [
    el(
      size == null ? "a.entry.folder" : "a.entry.file",
      { href: link(join(path, name), { enter: "" }) },
      name,
    ),
    size == null ? "" : sizeText(size),
    size == null ? "" : timeText(modified),
  ];
  bindArrows("a.entry", signal);
  const facts = total === null ? `Over ${counted(start + COUNT, "name")}` : counted(total, "name");
  return {
    view: el(
      "div.column",
      {},
      heading(screen, facts, pager({ start, count: COUNT, total, signal })),
      entries.length
        ? table(["Name", "Size", "Modified"], entries.map(row), 2)
        : el("p.empty", {}, "Nothing is here."),
      reference(screen),
    ),
  };
}
