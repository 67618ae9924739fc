// The line above a screen: what this is, and the ways between a stored thing and its inside.

import { el, folded, problem } from "./dom.js";
import { link } from "./route.js";

export function heading({ path, about }, facts, ...controls) {
  const stored = about.format && path.endsWith("@") && path.replace(/@$/, "").replace(/\/$/, "");
  return [
    el(
      "div.toolbar",
      {},
      about.format && el("span.badge", {}, about.format),
      el("h1", {}, facts),
      about.inside && el("a.button.primary", { href: link(about.inside) }, "Look inside @"),
      stored !== false && stored != null && el("a.faint", { href: link(stored) }, "as stored"),
      el("span.spacer"),
      controls,
    ),
    about.problem && problem(about.problem),
    about.info?.warnings?.map((warning) => el("p.warning", {}, warning)),
  ];
}

export function reference({ about }) {
  return (
    about.info &&
    el(
      "div.reference",
      {},
      folded(
        "Details",
        JSON.stringify(about.info, null, 2).replace(/\[[^[\]{}"]*\]/g, (list) =>
          list.replace(/\s+/g, " "),
        ),
      ),
      about.views.length > 0 && folded("Views to add to the path", about.views.join("\n")),
    )
  );
}
